# What is made from a saved step, while training goes on.


rule evaluate:
    """Validation loss, benchmark scores and text samples of some saved steps."""
    input:
        plan.inputs("evaluate", after=["check", "train"]),
    output:
        "results/{experiment}/.stages/evaluate/{job}.json",
    log:
        "results/{experiment}/logs/evaluate/{job}.log",
    conda:
        plan.environment
    threads: plan.cores("evaluate")
    resources:
        **plan.slurm_resources("evaluate"),
    shell:
        'bash "$SAMERUN_PLAN"/evaluate/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule export:
    """Turns a saved step into a folder that transformers or peft loads."""
    input:
        plan.inputs("export", after=["check", "rehearse", "train", "evaluate"]),
    output:
        "results/{experiment}/.stages/export/{job}.json",
    log:
        "results/{experiment}/logs/export/{job}.log",
    conda:
        plan.environment
    threads: plan.cores("export")
    resources:
        **plan.slurm_resources("export"),
    shell:
        'bash "$SAMERUN_PLAN"/export/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'
