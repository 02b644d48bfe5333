# Two runs whose batch grows. They part after step 100, and the steps before are trained once:
#     snakemake --profile local all --configfile experiments/batch-ramp.yaml
extends: config.yaml
name: batch-ramp
runs:
  early: {train.batch_ramp: {0: 8, 100: 16}}
  late: {train.batch_ramp: {0: 8, 150: 16}}
