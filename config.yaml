# A small Llama learns Python's own documentation. It needs no network, GPU or download.
# Every setting: docs/reference.md
name: demo
seed: 1111

tokenizer:
  train: {vocab_size: 2048}

data:
  sequence_length: 128
  sources:
    docs: {format: python} # your own text: {path: "data/*.jsonl"}
  holdout: 0.1

model:
  architecture: llama
  settings:
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 2
    num_attention_heads: 4
    tie_word_embeddings: true

train:
  steps: 200
  global_batch_size: 16

optimizer: {lr: 3e-3}
schedule: {name: cosine, warmup_steps: 20, min_lr_ratio: 0.1}
checkpoint: {every_steps: 50}
evaluation: {every_steps: 50, at_start: true}
