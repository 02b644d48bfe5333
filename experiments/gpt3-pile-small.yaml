# gpt3-pile.yaml in a minute on a CPU. First: python experiments/stand_ins.py
extends: gpt3-pile.yaml
name: gpt3-pile-small

tokenizer: {pretrained: stand-ins/models/llama}
data:
  sequence_length: 32
  sources:
    pile: {path: "stand-ins/data/pile/train/*.jsonl.zst"}
    pile-validation: {path: stand-ins/data/pile/val.jsonl.zst}
    pile-test: {path: stand-ins/data/pile/test.jsonl.zst}
model:
  settings: {n_layer: 2, n_embd: 16, n_head: 2, n_positions: 32}
train: {steps: 30, global_batch_size: 4, micro_batch_size: 2}
optimizer: {lr: 1e-2}
schedule: {warmup_steps: 3, decay_until_step: 24}
evaluation: {every_steps: 15, samples: 16}
checkpoint: {every_steps: 5, keep_every_steps: 20}
monitor: {norms_every_steps: 10}
resources: {device: cpu, devices_per_node: 2}
