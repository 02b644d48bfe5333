# The files under results/NAME. They are written from the store, so they can be deleted and made again.

# A job that writes the runs' folders takes both units. The plots and the report, which read them, take one each.
workflow.register_resource("results_folder", 2)


checkpoint restore:
    """Puts files that the store has lost back from the results."""
    input:
        plan.inputs("restore"),
    output:
        "results/{experiment}/.stages/restore/{job}.json",
    log:
        "results/{experiment}/logs/restore/{job}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=500,
    shell:
        'bash "$SAMERUN_PLAN"/restore/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule publish:
    """Writes every run's folder: its tables, its manifest and its model."""
    input:
        plan.inputs("publish", after=["check", "train", "evaluate", "export"]),
    output:
        "results/{experiment}/.stages/publish/{job}.json",
    log:
        "results/{experiment}/logs/publish/{job}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=1000,
        results_folder=2,
    shell:
        'bash "$SAMERUN_PLAN"/publish/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule plots:
    """The summary, and the figures in plots/ as PDF, SVG and PNG."""
    input:
        plan.figure_inputs("plots"),
    output:
        report("results/{experiment}/summary.csv"),
        "results/{experiment}/.stages/plots/all.json",
    log:
        "results/{experiment}/logs/plots/all.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=1000,
        results_folder=1,
    shell:
        'bash "$SAMERUN_PLAN"/plots/all.sh 2>&1 | tee {log:q} >&2'


rule report:
    """The page with the loss curves."""
    input:
        plan.figure_inputs("report"),
    output:
        report("results/{experiment}/report.html"),
        "results/{experiment}/.stages/report/all.json",
    log:
        "results/{experiment}/logs/report/all.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=1000,
        results_folder=1,
    shell:
        'bash "$SAMERUN_PLAN"/report/all.sh 2>&1 | tee {log:q} >&2'


rule publish_run:
    """Writes one run's folder. It comes before the next two, for which Snakemake deletes what was there."""
    input:
        plan.inputs("publish_run", after=["check", "train", "evaluate", "export"]),
    output:
        "results/{experiment}/.stages/publish_run/{job}.json",
    log:
        "results/{experiment}/logs/publish_run/{job}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=1000,
        results_folder=2,
    shell:
        'bash "$SAMERUN_PLAN"/publish_run/{wildcards.job:q}.sh 2>&1 | tee {log:q} >&2'


rule publish_table:
    """One of a run's tables, as a target or for a rule of your own."""
    input:
        plan.run_inputs("publish_table"),
    output:
        "results/{experiment}/runs/{run,[^/]+}/{table,metrics[.]csv|evaluations[.]csv|manifest[.]json}",
    log:
        "results/{experiment}/logs/publish_table/{run}/{table}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=1000,
        results_folder=2,
    shell:
        'bash "$SAMERUN_PLAN"/publish_table/{wildcards.run:q}.sh 2>&1 | tee {log:q} >&2'


rule publish_model:
    """A run's model, as a target or for a rule of your own."""
    input:
        plan.run_inputs("publish_model"),
    output:
        directory("results/{experiment}/runs/{run,[^/]+}/model"),
    log:
        "results/{experiment}/logs/publish_model/{run}.log",
    retries: 0
    localrule: True
    conda:
        plan.environment
    resources:
        mem_mb=1000,
        results_folder=2,
    shell:
        'bash "$SAMERUN_PLAN"/publish_model/{wildcards.run:q}.sh 2>&1 | tee {log:q} >&2'


# A run's folder as a target. It gets a rule of that name, since Snakemake would delete it if it were an output.
for folder in plan.typed_run_folders:

    rule:
        name:
            folder
        input:
            plan.run_folder(folder),
