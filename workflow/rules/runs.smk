# A job that writes the runs' folders takes both units. The plots and the report, which read them, take one each.
workflow.register_resource("results_folder", 2)


# A rule that is named like the folder, since Snakemake would delete the folder if it were an output.
for word, target in session.folder_targets.items():

    rule:
        name:
            word
        input:
            session.next_decisions,
            session.run_folder(target),


rule publish_model:
    input:
        session.model_needs,
        session.next_decisions,  # second, or a decision that is made already would count as a newer input
    output:
        directory("results/{experiment,[^/]+}/runs/{run,[^/]+}/model"),
    retries: 0
    localrule: True
    conda:
        session.environment
    resources:
        results_folder=2,
    params:
        action=session.model_action,
    message:
        "write the model of {wildcards.run}"
    shell:
        'bash "$SAMERUN_PLAN/{params.action}.sh" results/{wildcards.experiment:q}/.receipts/{params.action}'
