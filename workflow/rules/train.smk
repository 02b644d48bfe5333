# One job trains a whole run, and outlives Snakemake. So `train` only starts it and waits, on the submitting host:
# in one thread under `executor: samerun`, and otherwise as a local rule.


rule rehearse:
    """Acts out a step on tensors without values, to see whether the run fits its GPUs."""
    input:
        plan.inputs("rehearse", after=["check"]),
    output:
        "results/{experiment}/.stages/rehearse/{job}.json",
    log:
        "results/{experiment}/logs/rehearse/{job}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=2000,
    shell:
        'bash "$SAMERUN_PLAN"/rehearse/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule train:
    """Waits until a run has saved a step. A run that starts from another's weights needs their export."""
    input:
        plan.inputs("train", after=["check", "rehearse", "train", "export"]),
    output:
        "results/{experiment}/.stages/train/{job}.json",
    log:
        "results/{experiment}/logs/train/{job}.log",
    retries: 0
    conda:
        plan.environment
    threads: 0
    resources:
        mem_mb=200,
    shell:
        'bash "$SAMERUN_PLAN"/train/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


checkpoint halve:
    """Compares the runs of a sweep at one step, after which only the better ones go on."""
    input:
        plan.inputs("halve", after=["check", "train", "evaluate", "export"]),
    output:
        "results/{experiment}/.stages/halve/{job}.json",
    log:
        "results/{experiment}/logs/halve/{job}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=500,
    shell:
        'bash "$SAMERUN_PLAN"/halve/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


checkpoint fit_mixture:
    """Proposes a mixture from the runs of a search, for those with `data.mixture: best`."""
    input:
        plan.inputs("fit_mixture", after=["check", "train", "evaluate", "export"]),
    output:
        "results/{experiment}/.stages/fit_mixture/{job}.json",
    log:
        "results/{experiment}/logs/fit_mixture/{job}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=500,
    shell:
        'bash "$SAMERUN_PLAN"/fit_mixture/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'
