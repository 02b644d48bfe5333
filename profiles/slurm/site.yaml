# Your site's defaults for `resources`, used with `--profile slurm`. An experiment's own values win.
resources: {}
# resources:
#   partition: gpu
#   cpu_partition: cpu
#   account: my-lab
#   memory: 256G
#   cpus_per_device: 8
#   setup: [module load cuda]
