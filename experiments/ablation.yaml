# Does it pay to clean the data? All runs share the tokenizer and the held-out text. See docs/studies.md.
#     snakemake --profile local all --configfile experiments/ablation.yaml
#     samerun inspect --removed clean --configfile experiments/ablation.yaml
#     samerun diff raw clean --configfile experiments/ablation.yaml
name: ablation

tokenizer:
  train: {vocab_size: 512}

data:
  sequence_length: 64
  sources:
    docs: {format: python}
  holdout: 0.15

model:
  architecture: llama
  settings: {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 2}

train: {steps: 300, global_batch_size: 8, micro_batch_size: 8}
optimizer: {lr: 6e-3}
schedule: {name: linear, warmup_steps: 30}

runs:
  raw: {}
  clean:
    data.dedup: near
    data.sources.docs.filter: ["experiments/own_code/filters.py:is_prose"]
  small: {data.sources.docs.max_tokens: 20_000}

evaluation: {inline: true, micro_batch_size: 32}
resources: {device: cpu, devices_per_node: 1}
