# Which documents `tokenize` leaves out. These have jobs only under `filter`, `dedup` or `decontaminate`.


rule index_evaluated:
    """Collects the runs of words in the validation and test sources and in the benchmark tasks."""
    input:
        plan.inputs("index_evaluated"),
    output:
        "results/{experiment}/.stages/index_evaluated/{job}.json",
    log:
        "results/{experiment}/logs/index_evaluated/{job}.log",
    conda:
        plan.environment
    threads: plan.cores("index_evaluated")
    resources:
        **plan.slurm_resources("index_evaluated"),
    shell:
        'bash "$SAMERUN_PLAN"/index_evaluated/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule survey:
    """Reads some pieces of one source: for its filters, for signatures, or for overlaps with that index."""
    input:
        plan.inputs("survey", after=["index_evaluated"]),
    output:
        "results/{experiment}/.stages/survey/{job}.json",
    log:
        "results/{experiment}/logs/survey/{job}.log",
    conda:
        plan.environment
    threads: plan.cores("survey")
    resources:
        **plan.slurm_resources("survey"),
    shell:
        'bash "$SAMERUN_PLAN"/survey/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule deduplicate:
    """Finds the copies among all training documents, by one part of their signatures' bands."""
    input:
        plan.inputs("deduplicate", after=["survey"]),
    output:
        "results/{experiment}/.stages/deduplicate/{job}.json",
    log:
        "results/{experiment}/logs/deduplicate/{job}.log",
    conda:
        plan.environment
    threads: plan.cores("deduplicate")
    resources:
        **plan.slurm_resources("deduplicate"),
    shell:
        'bash "$SAMERUN_PLAN"/deduplicate/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'
