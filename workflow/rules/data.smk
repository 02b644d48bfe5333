# From the user's files to checked tokens. After a checkpoint, the plan is made again.


checkpoint fetch:
    """Downloads a model, a tokenizer or a data set from the Hub."""
    input:
        plan.inputs("fetch"),
    output:
        "results/{experiment}/.stages/fetch/{job}.json",
    log:
        "results/{experiment}/logs/fetch/{job}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=500,
    shell:
        'bash "$SAMERUN_PLAN"/fetch/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


checkpoint hash:
    """Hashes new or touched input files, if they are too large for the planner to do that itself."""
    input:
        plan.inputs("hash"),
    output:
        "results/{experiment}/.stages/hash/{job}.json",
    log:
        "results/{experiment}/logs/hash/{job}.log",
    conda:
        plan.environment
    threads: plan.cores("hash")
    resources:
        **plan.slurm_resources("hash"),
    shell:
        'bash "$SAMERUN_PLAN"/hash/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule train_tokenizer:
    """Trains a tokenizer on the training sources."""
    input:
        plan.inputs("train_tokenizer"),
    output:
        "results/{experiment}/.stages/train_tokenizer/{job}.json",
    log:
        "results/{experiment}/logs/train_tokenizer/{job}.log",
    conda:
        plan.environment
    threads: plan.cores("train_tokenizer")
    resources:
        **plan.slurm_resources("train_tokenizer"),
    shell:
        'bash "$SAMERUN_PLAN"/train_tokenizer/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule load_tokenizer:
    """Reads a pretrained tokenizer once for all jobs that use it."""
    input:
        plan.inputs("load_tokenizer"),
    output:
        "results/{experiment}/.stages/load_tokenizer/{job}.json",
    log:
        "results/{experiment}/logs/load_tokenizer/{job}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=1000,
    shell:
        'bash "$SAMERUN_PLAN"/load_tokenizer/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule tokenize:
    """Turns some pieces of one source into token files."""
    input:
        plan.inputs("tokenize", after=["train_tokenizer", "load_tokenizer", "survey", "deduplicate"]),
    output:
        "results/{experiment}/.stages/tokenize/{job}.json",
    log:
        "results/{experiment}/logs/tokenize/{job}.log",
    conda:
        plan.environment
    threads: plan.cores("tokenize")
    resources:
        **plan.slurm_resources("tokenize"),
    shell:
        'bash "$SAMERUN_PLAN"/tokenize/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule check:
    """Looks for mistakes in the data and the model, before a GPU is queued for."""
    input:
        plan.inputs("check", after=["train_tokenizer", "tokenize"]),
    output:
        "results/{experiment}/.stages/check/{job}.json",
    log:
        "results/{experiment}/logs/check/{job}.log",
    conda:
        plan.environment
    threads: plan.cores("check")
    resources:
        **plan.slurm_resources("check"),
    shell:
        'bash "$SAMERUN_PLAN"/check/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


checkpoint check_length:
    """The check of a run whose length follows from what is counted there, such as one in epochs."""
    input:
        plan.inputs("check_length", after=["train_tokenizer", "tokenize"]),
    output:
        "results/{experiment}/.stages/check_length/{job}.json",
    log:
        "results/{experiment}/logs/check_length/{job}.log",
    conda:
        plan.environment
    threads: plan.cores("check_length")
    resources:
        **plan.slurm_resources("check_length"),
    shell:
        'bash "$SAMERUN_PLAN"/check_length/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'
