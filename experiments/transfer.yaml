# Does the best learning rate carry over from a narrow model to a wide one? See docs/studies.md.
#     samerun check --mup --configfile experiments/transfer.yaml
#     snakemake --profile local all --configfile experiments/transfer.yaml
name: transfer

tokenizer:
  train: {vocab_size: 512}

data:
  sequence_length: 64
  sources:
    docs: {format: python}
  holdout: 0.05

model:
  architecture: llama
  mup: {base_width: 64}
  settings:
    intermediate_size: {$formula: 2 * model.settings.hidden_size}
    num_attention_heads: {$formula: model.settings.hidden_size / 32}
    num_hidden_layers: 2
    tie_word_embeddings: true

train: {steps: 150, global_batch_size: 8, micro_batch_size: 8}
schedule: {name: linear, warmup_steps: 15}

sweep:
  model.settings.hidden_size: [64, 256]
  optimizer.lr: [2e-3, 4e-3, 8e-3, 1.6e-2]

evaluation: {inline: true, micro_batch_size: 32}
resources: {device: cpu, devices_per_node: 1}
