rule train_tokenizer:
    """Train a tokenizer on the training sources."""
    input:
        session.needs("train_tokenizer"),
    output:
        RECEIPT.format(stage="train_tokenizer"),
    conda:
        session.environment
    resources:
        **session.resources("train_tokenizer"),
    params:
        label=session.label("train_tokenizer"),
    message:
        "{params.label}"
    shell:
        RUN_TASK


rule tokenize:
    """Turn some pieces of a source into Megatron .bin/.idx files."""
    input:
        session.needs("tokenize"),
    output:
        RECEIPT.format(stage="tokenize"),
    conda:
        session.environment
    resources:
        **session.resources("tokenize"),
    params:
        label=session.label("tokenize"),
    message:
        "{params.label}"
    shell:
        RUN_TASK


checkpoint check:
    """Find mistakes in data and model, and count the data, which a run given in epochs waits for."""
    input:
        session.needs("check"),
    output:
        RECEIPT.format(stage="check"),
    conda:
        session.environment
    resources:
        **session.resources("check"),
    params:
        label=session.label("check"),
    message:
        "{params.label}"
    shell:
        RUN_TASK
