# Four sizes of a tiny Llama, each trained for three lengths, on Python's own documentation. See docs/studies.md.
#     snakemake --profile local all --configfile experiments/ladder.yaml
#     samerun fit --configfile experiments/ladder.yaml
name: ladder

tokenizer:
  train: {vocab_size: 512}

data:
  sequence_length: 64
  sources:
    docs: {format: python}
  holdout: 0.1

model:
  architecture: llama
  settings:
    intermediate_size: {$formula: 3 * model.settings.hidden_size}
    num_attention_heads: {$formula: model.settings.hidden_size / 8}
    num_hidden_layers: 2
    tie_word_embeddings: true

train: {global_batch_size: 16, micro_batch_size: 16}
optimizer:
  name: muon
  lr: {$formula: 0.06 / model.settings.hidden_size ** 0.5}

# The three lengths of a size are one run until their cooldowns begin, and those steps are trained once.
schedule: {name: wsd, warmup_steps: 30, cooldown_ratio: 0.2}

sweep:
  model.settings.hidden_size: [16, 24, 32, 48]
  train.tokens: [200_000, 400_000, 800_000]

evaluation: {inline: true, micro_batch_size: 32}
resources: {device: cpu, devices_per_node: 1}
