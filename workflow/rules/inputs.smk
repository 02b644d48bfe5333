checkpoint fetch:
    """Pin a Hub name to a commit and download it. Compute nodes often have no network."""
    input:
        session.needs("fetch"),
    output:
        RECEIPT.format(stage="fetch"),
    retries: 0
    localrule: True
    conda:
        session.environment
    params:
        label=session.label("fetch"),
    message:
        "{params.label}"
    shell:
        RUN_TASK


checkpoint scan:
    """Hash the input files that are new or touched. All fingerprints start from these hashes."""
    input:
        session.needs("scan"),
    output:
        RECEIPT.format(stage="scan"),
    retries: 0
    localrule: True
    conda:
        session.environment
    params:
        label=session.label("scan"),
    message:
        "{params.label}"
    shell:
        RUN_TASK
