"""What a Snakemake user types, under samerun's plugins and under Snakemake's own executor."""

import json
import os
import re
import shutil

import pytest

from tests.support.lab import REPOSITORY, edit
from training.plan.actions import STAGES

MAIN_STAGES = ["train_tokenizer", "tokenize", "check", "train", "evaluate", "export", "publish", "plots", "report"]
# With a length in epochs, the plan ends at a checkpoint, and the jobs after it are not known at the start.
LENGTHS = {"steps": {}, "epochs": {"train.steps": None, "train.epochs": 0.1}}
OWN_RULES = """
rule last_row:
    input:
        "results/tiny/runs/main/{table}.csv",
    output:
        "last-{table}.txt",
    shell:
        "tail -n 1 {input} > {output}"

rule page_size:
    input:
        "results/tiny/report.html",
    output:
        "size.txt",
    shell:
        "wc -c < {input} > {output}"
"""


def counts(output):
    """Of a dry run, the number of jobs of each rule."""
    return {rule: int(count) for rule, count in re.findall(r"^(\w+) +(\d+)$", output, re.MULTILINE) if rule != "total"}


def times(lab, *names):
    return [(lab.folder / name).stat().st_mtime_ns for name in names]


def test_every_stage_has_a_rule_with_a_description_and_a_log():
    text = "".join(file.read_text() for file in REPOSITORY.glob("workflow/rules/*.smk"))
    rules = dict(re.findall(r"^(?:rule|checkpoint) (\w+):\n((?: .*\n)+)", text, re.MULTILINE))
    assert set(rules) == set(STAGES)
    for name, body in rules.items():
        assert all(part in body for part in ('"""', "input:", "output:", "log:", "resources:")), name
        assert ("slurm_resources" in body) == STAGES[name].queued, name


@pytest.mark.slow
@pytest.mark.parametrize("length", LENGTHS)
def test_a_fresh_folder_shows_all_stages_and_stays_fresh(new_lab, length):
    lab = new_lab(LENGTHS[length])
    assert set(MAIN_STAGES) <= set(counts(lab.snakemake("-n", targets=())))
    for flag in ("--dag", "--rulegraph"):
        drawn = lab.snakemake(flag)
        numbers = {name: number for number, name in re.findall(r'(\d+)\[label = "(\w+)', drawn)}
        assert set(MAIN_STAGES) <= set(numbers)
    for earlier, later in (("check", "train"), ("train", "evaluate"), ("export", "publish"), ("publish", "report")):
        assert f"{numbers[earlier]} -> {numbers[later]}\n" in drawn
    assert "good condition" in lab.snakemake("--lint")
    assert not lab.store.exists() and not lab.results.exists()


@pytest.mark.slow
@pytest.mark.parametrize("length", LENGTHS)
def test_until_and_omit_from_stop_there(new_lab, length):
    lab = new_lab(LENGTHS[length])
    assert "Report" not in lab.snakemake("--until", "tokenize")
    assert len(list(lab.store.glob("tokens/*/*/*.bin"))) == 2 and not list(lab.store.glob("checks/*"))
    lab.snakemake("--until", "train")
    assert lab.stored().is_trained and not (lab.stored().is_exported or lab.stored().evaluations)
    assert "Report" not in lab.snakemake("--omit-from", "report")
    assert (lab.results / "summary.csv").exists() and not (lab.results / "report.html").exists()
    assert "Report" in lab.snakemake()
    assert "Report" not in lab.snakemake("--omit-from", "report", "--config", "evaluation={samples: 5}")
    assert lab.attempts() == 1


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["samerun-local", "local"])
def test_forced_rules_run_again_and_the_store_spares_the_training(finished_lab, executor):
    lab, files = finished_lab, ("results/tiny/summary.csv", "results/tiny/report.html")
    outcome, (summary, report) = lab.outcome(), times(lab, *files)
    lab.snakemake("--executor", executor, "--forcerun", "plots")
    assert times(lab, *files)[0] > summary and times(lab, *files)[1] == report
    assert set(counts(lab.snakemake("-n", "--forceall"))) == {*MAIN_STAGES, "all"}
    receipt = "results/tiny/.stages/train/all.json"
    before = times(lab, receipt, *files)
    assert "Report" in lab.snakemake("--executor", executor, "--forceall")
    assert all(now > then for now, then in zip(times(lab, receipt, *files), before, strict=True))
    assert lab.attempts() == 1 and lab.outcome() == outcome and "Nothing to be done" in lab.snakemake("-n")
    [ref] = json.loads((lab.folder / receipt).read_text())["entries"]
    assert lab.store / ref == lab.spec().trajectory.ref_file


@pytest.mark.slow
def test_result_files_are_made_and_kept_up_to_date(new_lab):
    lab, made = new_lab(), ("last-metrics.txt", "last-evaluations.txt", "size.txt")
    with (lab.folder / "workflow/Snakefile").open("a") as file:
        file.write(OWN_RULES)
    lab.snakemake(targets=["results/tiny/runs/main/metrics.csv"])
    assert len(lab.table("metrics.csv")) == 12 and not (lab.results / "report.html").exists()
    lab.snakemake(targets=made)
    before = times(lab, *made)
    os.utime(lab.folder / "train.jsonl")
    assert "Nothing to be done" in lab.snakemake(targets=[*made, "results/tiny/report.html"])

    lab.set({"train.steps": 15})
    lab.snakemake(targets=made)
    assert [(lab.folder / name).read_text().split(",")[0] for name in made[:2]] == ["15", "15"]
    assert int((lab.folder / "size.txt").read_text()) == (lab.results / "report.html").stat().st_size
    assert all(now > then for now, then in zip(times(lab, *made), before, strict=True))
    assert "Nothing to be done" in lab.snakemake(targets=made)

    lab.set({"train.steps": 12})  # the store has it, and the files of step 15 look new to Snakemake
    os.utime(lab.results / "report.html", (2**32, 2**32))
    lab.snakemake(targets=["all", "results/tiny/runs/main/evaluations.csv"])
    assert lab.table("evaluations.csv")[-1]["step"] == "12" and not lab.stale() and lab.attempts() == 2


@pytest.mark.slow
def test_odd_targets_and_a_failing_planner_are_never_taken_for_done(finished_lab):
    lab = finished_lab
    assert "write the model of all" in lab.snakemake(
        "-n", "--config", "runs={all: {seed: 3}}", targets=["results/tiny/runs/all/model"]
    )
    for target in ("runs/main/metrics_csv", ".stages/export/gone.json"):
        assert "Missing" in lab.snakemake("-n", targets=[f"results/tiny/{target}"], succeeds=False)
    shutil.copytree(REPOSITORY / "workflow", lab.folder / "workflow", dirs_exist_ok=True)
    edit(lab.folder / "workflow/job_graph.py", "        BOARD.labels[", "        1 / 0\n        BOARD.labels[")
    call = lab.start_snakemake("-n", "--config", "seed=1")
    assert call.wait() and "ZeroDivisionError" in call.output()


@pytest.mark.slow
def test_summary_report_and_set_resources(finished_lab):
    lab = finished_lab
    lab.snakemake("--forcerun", "report")
    rows = {row[0]: row for row in (line.split("\t") for line in lab.snakemake("--summary").splitlines())}
    assert rows["results/tiny/report.html"][2::3] == ["report", "no update"]
    assert "update pending" in lab.snakemake("--summary", "--config", "seed=1")
    lab.snakemake("--report", "snakemake.html")
    assert "summary.csv" in (lab.folder / "snakemake.html").read_text()
    assert "mem_mb=777" in lab.snakemake(
        "-n", "--verbose", "--set-resources", "export:mem_mb=777", "--config", "seed=1"
    )


@pytest.mark.slow
def test_as_a_module_with_renamed_rules_and_no_profile_code(new_lab):
    lab = new_lab(LENGTHS["epochs"])
    (lab.folder / "config.yaml").rename(lab.folder / "study.yaml")
    (lab.folder / "workflow/Snakefile").write_text(
        'configfile: "study.yaml"\n\n'
        f'module samerun:\n    snakefile: "{REPOSITORY}/workflow/Snakefile"\n    config: config\n\n'
        "use rule * from samerun as lm_*\n\n"
        "use rule evaluate from samerun as lm_evaluate with:\n    threads: 2\n"
    )
    output = lab.snakemake("--executor", "local", "--verbose", targets=["lm_all"])
    assert re.search(r"rule lm_evaluate:\n(    .*\n)*    threads: 2", output) and "Report" in output
    shutil.copy(lab.folder / "study.yaml", lab.folder / "config.yaml")
    assert lab.manifest()["state"] == "finished" and not lab.stale()


@pytest.mark.slow
def test_large_files_are_hashed_by_a_job_after_which_the_plan_goes_on(new_lab):
    lab = new_lab(own_code=True)
    edit(lab.folder / "training/plan/inputs.py", "HASHED_IN_PLACE_BYTES = 1 << 30", "HASHED_IN_PLACE_BYTES = 1000")
    assert {"hash", *MAIN_STAGES} <= set(counts(lab.snakemake("-n")))
    lab.snakemake("--until", "tokenize")
    assert len(list(lab.store.glob("tokens/*/*/*.bin"))) == 2 and not list(lab.store.glob("checks/*"))
    os.utime(lab.folder / "train.jsonl")
    assert "Report" in lab.snakemake("--until", "report")
    os.utime(lab.folder / "train.jsonl")
    before = times(lab, "results/tiny/report.html")
    assert "Report" in lab.snakemake() and times(lab, "results/tiny/report.html") == before
