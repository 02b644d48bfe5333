# A small model is taught to answer with any one of five digits, and then finds out by reward that the largest is wanted:
#     python experiments/largest_digit.py
#     snakemake --profile local all --configfile experiments/grpo.yaml
name: grpo
tokenizer: {train: {vocab_size: 280}}
model:
  architecture: llama
  settings: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 4}
data:
  sequence_length: 24
  holdout: 0.03
  sources:
    digits: {path: stand-ins/digits.jsonl, prompt: "Pick from {digits}:"}
train: {steps: 150, global_batch_size: 64, micro_batch_size: 32}
schedule: {warmup_steps: 10}
evaluation: {every_steps: 25, at_start: true}
runs:
  tuned:
    data.sources.digits.completion: " {guess}"
    train.steps: 300
    optimizer.lr: 3e-3
  rewarded:
    from: {run: tuned, load: weights}
    objective:
      name: grpo
      rewards: [{function: exact_match, field: largest}]
      max_new_tokens: 4
      beta: 0.05 # without it, the model settles on 9 and 8 and stops trying other digits
    optimizer.lr: 3e-4
