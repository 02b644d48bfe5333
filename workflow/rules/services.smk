rule track:
    """Send W&B what it still lacks."""
    input:
        session.needs("track"),
    output:
        RECEIPT.format(stage="track"),
    retries: 0
    localrule: True
    conda:
        session.environment
    params:
        label=session.label("track"),
    message:
        "{params.label}"
    shell:
        RUN_TASK


rule upload:
    """Upload checkpoints or the final model to the Hub."""
    input:
        session.needs("upload"),
    output:
        RECEIPT.format(stage="upload"),
    retries: 0
    localrule: True
    conda:
        session.environment
    params:
        label=session.label("upload"),
    message:
        "{params.label}"
    shell:
        RUN_TASK
