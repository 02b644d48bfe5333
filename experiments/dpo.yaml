# The default experiment's model learns to prefer a sentence's true ending to the same words shuffled:
#     snakemake --profile local all
#     python experiments/preference_pairs.py
#     snakemake --profile local all --configfile experiments/dpo.yaml
extends: config.yaml
name: dpo
model: {pretrained: results/demo/runs/main/model}
tokenizer: {pretrained: results/demo/runs/main/model}
data:
  batching: padding
  sources:
    docs: null
    pairs: {path: stand-ins/pairs.jsonl, prompt: "{beginning}", chosen: " {ending}", rejected: " {shuffled}"}
objective: {name: dpo, beta: 0.1}
train: {steps: 50}
optimizer: {lr: 2e-4}
schedule: {warmup_steps: 5}
evaluation: {every_steps: 25}
