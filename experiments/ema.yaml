# At a constant rate, a moving average of the weights beside the weights themselves:
#     snakemake --profile local all --configfile experiments/ema.yaml
extends: config.yaml
name: ema
train: {ema: 0.95}
schedule: {name: constant, min_lr_ratio: null}
export: {ema: true}
