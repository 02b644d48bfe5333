# A run that meets twelve batches of garbage, goes back, skips them and goes on:
#     python experiments/poisoned_text.py
#     snakemake --profile local all --configfile experiments/rollback.yaml
#     samerun inspect --configfile experiments/rollback.yaml
extends: config.yaml
name: rollback
rollback: {max_times: 3}

tokenizer:
  train: {vocab_size: 300}
data:
  sequence_length: 32
  batching: padding # one line of text for each row, so that garbage can be put into chosen batches
  sources:
    docs: {format: jsonl, path: stand-ins/poisoned.jsonl}
    held: {format: jsonl, path: stand-ins/clean.jsonl}
  holdout: 0
  validation: [held]
model:
  settings: {hidden_size: 64, intermediate_size: 192}
train: {steps: 140, global_batch_size: 8, micro_batch_size: 2}
checkpoint: {every_steps: 20}
evaluation: {every_steps: 20}
resources: {devices_per_node: 1}
