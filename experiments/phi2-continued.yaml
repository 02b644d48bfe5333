# Continued pretraining of Phi-2 on Megatron files, after llm-recipes.
name: phi2-continued

model:
  pretrained: models/phi-2
  attention: auto # or eager, sdpa, flash
  sliding_window: 131072

data:
  sequence_length: 4096
  # As in the original, the prefix stands twice and is also validated on. samerun warns of both.
  mixture: "519177757 data/megatron/wiki_text_document 519177757 data/megatron/wiki_text_document"
  validation: "519177757 data/megatron/wiki_text_document"
  test: data/megatron/wiki_text_document

train:
  steps: 20000
  global_batch_size: 320
  micro_batch_size: 1
  precision: bf16-true
  clip_norm: 1.0
  sharding: full # or grad_op, hybrid, none
  activation_checkpointing: true

optimizer:
  name: anyprecision
  lr: 2e-5
  betas: [0.9, 0.95]
  eps: 1e-6
  weight_decay: 0.1
  no_decay: []
  kahan: true
  momentum_dtype: bfloat16
  variance_dtype: bfloat16

schedule: {name: cosine, warmup_steps: 500, warmup_start_lr: 1e-6, min_lr: 1e-6, cosine_from: warmup_end}

checkpoint: {every_steps: 500, keep_last: 10}
evaluation: {every_steps: 500, samples: 3200, micro_batch_size: 1} # 10 global batches
tracking: {wandb: {project: phi2-continued, mode: offline}} # also entity, name, notes
# upload: {repo: my-lab/phi2-continued, checkpoints: all, retries: 2}
resources: {nodes: 1, devices_per_node: auto, time: "24:00:00"}
