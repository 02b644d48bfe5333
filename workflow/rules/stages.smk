# A rule for each stage. They differ only in where they run, and in whether the planner waits for their result.
for stage, kind in session.stages.items():
    if kind["decides"]:

        checkpoint:
            name:
                stage
            input:
                session.needs(stage),
            output:
                RECEIPT.format(stage=stage),
            retries: 0
            localrule: not kind["queued"]
            conda:
                session.environment
            params:
                label=session.label(stage),
            message:
                "{params.label}"
            shell:
                session.command

    else:

        rule:
            name:
                stage
            input:
                session.needs(stage),
            output:
                RECEIPT.format(stage=stage),
            retries: 0
            localrule: not kind["queued"]
            conda:
                session.environment
            threads: kind["threads"]
            resources:
                results_folder=kind["results_folder"],
            params:
                label=session.label(stage),
            message:
                "{params.label}"
            shell:
                session.command
