# llama-finetune.yaml in a minute on a CPU. First: python experiments/stand_ins.py
extends: llama-finetune.yaml
name: llama-finetune-small

model: {pretrained: stand-ins/models/llama}
data:
  sequence_length: 112
  batching: padding
  sources:
    samsum: {path: stand-ins/data/samsum/train.jsonl}
    samsum-validation: {path: stand-ins/data/samsum/validation.jsonl}
train: {global_batch_size: 4, micro_batch_size: 2}
optimizer: {lr: 1e-2}
evaluation: {every_steps: 10}
checkpoint: {every_steps: 5}
monitor: {flop_counter: true}
resources: {device: cpu, devices_per_node: 2}
