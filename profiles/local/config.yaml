# Everything on this machine, with a process per rank.

# Snakemake would unfold the aliases of a --configfile without end, so samerun looks at the file first.
__use_yte__: true
__definitions__:
  - |
    import contextlib, importlib.util, sys
    is_installed = bool(importlib.util.find_spec("snakemake_logger_plugin_samerun"))
    with contextlib.suppress(ImportError):
        from training.settings.guard import refuse_endless_files
        refuse_endless_files(sys.argv[1:])

cores: all
scheduler: greedy
quiet: [host, reason]

# The store decides what is stale, and samerun has a lock of its own that a kill cannot leave behind.
rerun-triggers: mtime
rerun-incomplete: true
nolock: true

# One run's failure must not stop the others.
keep-going: true

# samerun's plugins are faster and show a table of the runs. A bundle, in which samerun is not installed, does without.
?if is_installed:
  executor: samerun-local
  logger: samerun
?else:
  executor: local
