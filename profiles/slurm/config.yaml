# Training, evaluation and tokenization as Slurm jobs. Your site's partition, account and the like go into site.yaml.

# Snakemake would unfold the aliases of a --configfile without end, so samerun looks at the file first.
__use_yte__: true
__definitions__:
  - |
    import contextlib, importlib.util, sys
    is_installed = bool(importlib.util.find_spec("snakemake_logger_plugin_samerun"))
    with contextlib.suppress(ImportError):
        from training.settings.guard import refuse_endless_files
        refuse_endless_files(sys.argv[1:])

scheduler: greedy
quiet: [host, reason]
latency-wait: 90

# Each run that is queued or trains takes one of these places, and so does each job beside training.
jobs: 500
cores: 2000
local-cores: 2

# How often a job beside training may crash. Training has `resources.max_restarts`.
retries: 3

# The store decides what is stale, and samerun has a lock of its own that a kill cannot leave behind.
rerun-triggers: mtime
rerun-incomplete: true
nolock: true

# One run's failure must not stop the others.
keep-going: true

# samerun's plugins follow all jobs in one thread, and show a table of the runs. A bundle has to do without them.
# The other options are for rules of your own: squeue works without accounting, and knows of requeued jobs.
?if is_installed:
  executor: samerun
  logger: samerun
  samerun-status-command: squeue
  samerun-init-seconds-before-status-checks: 8
  samerun-requeue: true
?else:
  executor: slurm
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 8
slurm-requeue: true
