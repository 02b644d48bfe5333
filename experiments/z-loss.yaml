# The default experiment without a z-loss, and with one:
#     snakemake --profile local all --configfile experiments/z-loss.yaml
extends: config.yaml
name: z-loss
runs:
  plain: {}
  z-loss: {objective.z_loss: 1e-4}
resources: {devices_per_node: 1}
