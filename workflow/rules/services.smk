# These need the network, which compute nodes often lack.


rule track:
    """Sends W&B what it does not have yet of a run."""
    input:
        plan.inputs("track", after=["train", "evaluate"]),
    output:
        "results/{experiment}/.stages/track/{job}.json",
    log:
        "results/{experiment}/logs/track/{job}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=500,
    shell:
        'bash "$SAMERUN_PLAN"/track/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule upload:
    """Uploads saved steps or the final model to the Hub."""
    input:
        plan.inputs("upload", after=["train", "evaluate", "export"]),
    output:
        "results/{experiment}/.stages/upload/{job}.json",
    log:
        "results/{experiment}/logs/upload/{job}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=3000,
    shell:
        'bash "$SAMERUN_PLAN"/upload/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'
