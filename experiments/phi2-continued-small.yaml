# phi2-continued.yaml in a minute on a CPU. First: python experiments/stand_ins.py
extends: phi2-continued.yaml
name: phi2-continued-small

model: {pretrained: stand-ins/models/phi-2}
data:
  sequence_length: 32
  mixture: "519177757 stand-ins/data/megatron/wiki_text_document 519177757 stand-ins/data/megatron/wiki_text_document"
  validation: stand-ins/data/megatron/wiki_text_document
  test: stand-ins/data/megatron/wiki_text_document
train: {steps: 30, global_batch_size: 4}
optimizer: {lr: 1e-2}
schedule: {warmup_steps: 3}
checkpoint: {every_steps: 5}
evaluation: {every_steps: 15, samples: 16}
resources: {device: cpu, devices_per_node: 2}
