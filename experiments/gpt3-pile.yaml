# GPT-3 125M from scratch on the Pile, after the recipe in flash-attention's training/ folder.
# 355M: n_layer 24, n_embd 1024, n_head 16. 1.3B: n_layer 24, n_embd 2048, n_head 16.
name: gpt3-pile
seed: 1111

tokenizer: {pretrained: openai-community/gpt2}

data:
  sequence_length: 2048
  sources:
    pile: {path: "data/pile/train/*.jsonl.zst"}
    pile-validation: {path: data/pile/val.jsonl.zst}
    pile-test: {path: data/pile/test.jsonl.zst}
  validation: [pile-validation]
  test: [pile-test]

model:
  architecture: gpt2
  settings: {n_layer: 12, n_embd: 768, n_head: 12, n_positions: 2048, tie_word_embeddings: true}
  pad_vocabulary_to: 64

train:
  steps: 800000
  global_batch_size: 256
  micro_batch_size: 16 # or auto
  precision: bf16-mixed
  clip_norm: 1.0
  sharding: none # replicated, like DDP; `full` for the larger sizes
  loss_backend: auto # flash-attn's cross-entropy where it is installed

optimizer:
  name: adamw
  backend: auto # apex FusedAdam where it is installed
  lr: 6e-4
  betas: [0.9, 0.999]
  eps: 1e-8
  weight_decay: 0.1
  no_decay: [bias, norm, embedding]

schedule:
  name: cosine
  warmup_steps: 8000
  warmup_start_lr: 1e-6
  min_lr: 6e-5
  decay_until_step: 600000
  cosine_from: start

evaluation: {every_steps: 2000, micro_batch_size: 16}
checkpoint: {every_steps: 1000, keep_last: 1, keep_best: 3, keep_every_steps: 50000}
monitor: {norms_every_steps: 1000}
tracking: {wandb: {project: gpt3-pile, mode: offline}}
resources: {nodes: 1, devices_per_node: 8, time: "24:00:00"}
