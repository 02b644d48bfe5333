"""Each page's commands and Python, in their order, in a folder where the default experiment has finished.

The tutorial needs a cluster, and is in tests/slurm/test_tutorial.py.
"""

import contextlib
import json
import re
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest

from tests.support.lab import REPOSITORY, edit
from tests.support.manual import PAGES, Shell, blocks_of, shrink

pytestmark = pytest.mark.slow

LAW = {"E": 1.7, "A": 400, "alpha": 0.34, "B": 410, "beta": 0.28}


def has_something_to_run(block):
    return block.commands() or (block.language == "python" and not block.file and block.unmarked())


RUN_HERE = [page for page in PAGES if page != "tutorial.md" and any(map(has_something_to_run, blocks_of(page)))]


def finish_the_default_experiment(lab):
    config = lab.folder / "config.yaml"
    config.write_text((REPOSITORY / "config.yaml").read_text() + "resources: {device: cpu, devices_per_node: 1}\n")
    shrink(config)
    edit(config, "evaluation: {every_steps: 50, at_start: true}", "evaluation: {samples: 32, inline: true}")
    edit(lab.folder / "experiments/rollback.yaml", "evaluation: {every_steps: 20}\n", "")
    lab.run()


def write_tables(folder):
    grid = [(size, length) for size in (1e7, 1e8, 1e9, 1e10) for length in (1e9, 1e10, 1e11)]
    runs = pd.DataFrame(grid, columns=["parameters", "tokens"])
    loss = LAW["E"] + LAW["A"] / runs.parameters ** LAW["alpha"] + LAW["B"] / runs.tokens ** LAW["beta"]
    runs.assign(loss=loss).to_csv(folder / "runs.csv", index=False)

    shares = np.linspace(0.05, 0.95, 19)
    mixtures = pd.DataFrame({"share.a": shares, "share.b": 1 - shares})
    mixtures.assign(loss=3 + (shares - 0.7) ** 2).to_csv(folder / "mixtures.csv", index=False)
    mixtures[:2].to_csv(folder / "others.csv", index=False)


def write_other_experiments(folder, home):
    (folder / "muon.yaml").write_text("extends: config.yaml\nname: muon\n")
    for copy in (folder / "results/baseline", folder / "results/muon", home / "from-the-cluster/results/large"):
        shutil.copytree(folder / "results/demo", copy, ignore=shutil.ignore_patterns(".*"), symlinks=True)
        index = json.loads((copy / "experiment.json").read_text())
        (copy / "experiment.json").write_text(json.dumps(index | {"name": copy.name}))


def shrink_the_template(config):
    shrink(config)
    edit(config, "steps: 100", "steps: 12")
    edit(config, "evaluation: {every_steps: 25}", "evaluation: {micro_batch_size: 512, inline: true}")


def follow(page, shell):
    """Returns the variables that its Python has left."""
    variables = {}
    for block in blocks_of(page):
        if block.file:
            block.save(shell.folder)
        elif block.language == "snakemake":
            with (shell.folder / "workflow/Snakefile").open("a") as file:
                file.write(f"\n\n{block.text}")
        elif block.language == "python":
            with contextlib.chdir(shell.folder):
                exec(block.unmarked(), variables)
        for command in block.commands():
            shell.run(command)
            if command.startswith("samerun init"):
                shrink_the_template(shell.folder / "config.yaml")
                write_tables(shell.folder)
    return variables


def check_studies(folder, output, _):
    summary = pd.read_csv(folder / "study/results/sweep/summary.csv")
    assert list(summary.state) == ["finished"] * 6 and (folder / "study/results/sweep/report.html").exists()
    assert "B minus A at their last steps" in output
    assert float(re.search(r"^alpha +(\S+)", output, re.MULTILINE)[1]) == pytest.approx(LAW["alpha"], abs=0.01)
    proposal = json.loads(output[output.rindex("\n{\n") :])
    assert proposal["mixture"]["a"] == pytest.approx(0.7, abs=0.05) and len(proposal["predictions"]) == 2


def check_ideas(folder, output, _):
    with tarfile.open(folder / "archives/main.tar.gz") as archive:
        assert "./model.safetensors" in archive.getnames()
    assert "digraph" in output


def check_reproducibility(folder, output, _):
    assert "steps 151 to 200 on 2 rank(s) give the same bits" in output and (folder / "study.tar.gz").exists()
    assert json.loads((folder / "step-60/samerun.json").read_text())["step"] == 60 and "step 60 is pinned" in output


def check_troubleshooting(_, output, __):
    [announced, *_] = [block.text for block in blocks_of("troubleshooting.md") if block.language == "text"]
    assert announced in output and "source docs: stand-ins/poisoned.jsonl, line" in output


def check_using_results(folder, _, variables):
    recorded = pd.read_csv(folder / "results/demo/runs/main/metrics.csv").set_index("step").loss
    assert variables["loss"].item() == pytest.approx(recorded[151], rel=1e-5) and (folder / "losses.png").exists()
    assert variables["study"].kept_steps("main") == [150, 200]


def check_settings(_, output, __):
    assert "train main to step 400" in output and re.search(r"^main +pending +0 +400", output, re.MULTILINE)


def check_reinforcement_learning(folder, output, _):
    runs = folder / "results/grpo/runs"
    rewards = pd.read_csv(runs / "rewarded/evaluations.csv").query("metric == 'reward'").value
    assert rewards.iloc[0] < 0.3 and rewards.iloc[-1] > 0.8 and "Pick from" in output
    tuned, rewarded = (
        pd.read_csv(runs / run / "items.csv").text.str.partition(":")[0] for run in ("tuned", "rewarded")
    )
    assert set(tuned) == set(rewarded) and len(set(tuned)) > 200, "both runs hold out the same prompts"


# Every command has to succeed. These pages also say what comes of them.
CHECKS = {
    "ideas.md": check_ideas,
    "reinforcement-learning.md": check_reinforcement_learning,
    "reproducibility.md": check_reproducibility,
    "settings.md": check_settings,
    "studies.md": check_studies,
    "troubleshooting.md": check_troubleshooting,
    "using-results.md": check_using_results,
}


@pytest.mark.parametrize("page", sorted({*RUN_HERE, *CHECKS}))
def test_a_reader_can_follow(page, copied_lab, tmp_path):
    lab = copied_lab("default experiment", {}, finish_the_default_experiment)
    lab.run(())  # the copy registers with its store
    write_other_experiments(lab.folder, tmp_path)
    with contextlib.closing(Shell(lab.folder, tmp_path)) as shell:
        variables = follow(page, shell)
    if page in CHECKS:
        CHECKS[page](lab.folder, shell.output, variables)
