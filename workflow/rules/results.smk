rule publish:
    """Write the CSV files, manifests and models under their fixed names."""
    input:
        session.needs("publish"),
    output:
        RECEIPT.format(stage="publish"),
    retries: 0
    localrule: True
    conda:
        session.environment
    params:
        label=session.label("publish"),
    message:
        "{params.label}"
    shell:
        RUN_TASK


rule plots:
    """Draw the figures and the summary table."""
    input:
        session.needs("plots"),
    output:
        RECEIPT.format(stage="plots"),
    retries: 0
    localrule: True
    conda:
        session.environment
    params:
        label=session.label("plots"),
    message:
        "{params.label}"
    shell:
        RUN_TASK


rule report:
    """Write report.html."""
    input:
        session.needs("report"),
    output:
        RECEIPT.format(stage="report"),
    retries: 0
    localrule: True
    conda:
        session.environment
    params:
        label=session.label("report"),
    message:
        "{params.label}"
    shell:
        RUN_TASK
