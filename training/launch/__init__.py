"""Starting, watching and restarting training jobs. Only this package knows Slurm and submitit."""
