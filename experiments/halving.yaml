# Eight learning rates on the default experiment. The better four go on after step 30, and the better two after step 70:
#     snakemake --profile local all --configfile experiments/halving.yaml
extends: config.yaml
name: halving
sweep:
  optimizer.lr: [1e-4, 3e-4, 1e-3, 2e-3, 3e-3, 6e-3, 1e-2, 3e-2]
halving: {at_steps: [30, 70], keep: 0.5}
evaluation: {inline: true, at_start: false}
resources: {devices_per_node: 1}
