# yaml-language-server: $schema=samerun.schema.json
# The line above lets an editor complete and check this file. `samerun schema --markdown` lists every setting.

# Three learning rates with two seeds each, on a tiny Llama that learns Python's own documentation.
# It needs no network, GPU or download. To build one of the six runs alone:
#     snakemake --profile local results/sweep/runs/lr=0.003,seed=1
name: sweep

sweep: # a run for every combination
  optimizer.lr: [1e-3, 3e-3, 1e-2]
  seed: [1, 2]

tokenizer:
  train: {vocab_size: 1024}

data:
  sequence_length: 64
  sources:
    docs: {format: python} # your own text: {path: "data/*.jsonl"}
  holdout: 0.1

model:
  architecture: llama
  settings:
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 4
    tie_word_embeddings: true

train:
  steps: 100
  global_batch_size: 16

schedule: {name: cosine, warmup_steps: 10, min_lr_ratio: 0.1}
checkpoint: {keep_every_steps: 50} # `samerun export --step 50 RUN -o DIR` writes a kept step as a model
evaluation: {every_steps: 25}
resources: {devices_per_node: 1} # so the runs train side by side
