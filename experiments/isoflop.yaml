# Five sizes at each of three budgets of compute: which size makes the most of a budget? See docs/studies.md.
#     snakemake --profile local all --configfile experiments/isoflop.yaml
extends: ladder.yaml
name: isoflop

sweep:
  model.settings.hidden_size: [16, 24, 32, 40, 48]
  train.tokens: null
  train.flops: [5e10, 1e11, 2e11]
