"""One rank of a training job. It needs neither Snakemake nor Slurm."""
