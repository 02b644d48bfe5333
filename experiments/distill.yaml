# A smaller model learns from the default experiment's, beside one that learns alone:
#     snakemake --profile local all
#     snakemake --profile local all --configfile experiments/distill.yaml
extends: config.yaml
name: distill
tokenizer: {pretrained: results/demo/runs/main/model}
model:
  settings: {hidden_size: 64, intermediate_size: 192}
runs:
  alone: {}
  taught:
    objective: {name: distill, teacher: results/demo/runs/main/model, temperature: 1, weight: 0.5}
resources: {devices_per_node: 1}
