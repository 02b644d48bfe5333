"""Today's code computes a release's bits, and what a release stored is neither recomputed nor dropped."""

import itertools
from pathlib import Path

import pytest

from tests.store.migrations.release import EXPERIMENT, LATEST, RELEASES, TO_RESULTS, run_release, write_inputs
from tests.support.faults import crashing_at
from training.plan.actions import PREPARATION
from training.store.store import Store

pytestmark = pytest.mark.slow

RUNS = EXPERIMENT["runs"]
RELEASED_DEFAULTS = {"train.determinism": "repeatable", "train.sum_group": 1, "train.cpu_kernels": "standard"}


def results(lab):
    """Without the holdout of `text`, in which the documents that are like training data no longer count."""
    tables = {run: lab.table("evaluations.csv", run) for run in RUNS}
    return {
        run: (lab.outcome(run), [row for row in rows if row["source"] != "text" and "unseen" not in row["metric"]])
        for run, rows in tables.items()
    }


def computing(lab):
    """A release exported a chat model without its template, so that is always among them."""
    return {action.label for action in lab.stale() if action.stage not in ("publish", "plots", "report")}


def tokens(lab):
    patterns = ("tokens/*/*/*.bin", "tokens/*/*/*.idx", "tokenizers/*/*/tokenizer.json")
    files = [file for pattern in patterns for file in lab.store.glob(pattern)]
    return {(file.parents[1].name, file.name): file.read_bytes() for file in files}


def test_tokens_losses_and_weights_are_those_of_the_release(released_lab, new_lab):
    lab = new_lab(EXPERIMENT | RELEASED_DEFAULTS)
    write_inputs(lab)
    lab.run_to_results()
    assert len(tokens(lab)) > 8 and tokens(lab) == tokens(released_lab)
    ours, theirs = results(lab), results(released_lab)
    for run in RUNS:
        assert ours[run] == theirs[run], run


@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_an_upgrade_recomputes_and_drops_nothing(release, released_lab):
    lab, before = released_lab, results(released_lab)
    lab.set({"on_code_change": "keep"} if release.name != LATEST else {})  # or format 1's conversations are stale
    assert {row["step"] for row in before["exact-1"][1]} == {"2", "4", "6"}
    stored = tokens(lab)
    lab.run(PREPARATION)
    assert computing(lab) - {"evaluate mixture at step 6"} == {"export chat"} and tokens(lab) == stored
    lab.run()
    assert results(lab) == before and lab.attempts() == len(RUNS)
    assert lab.samerun("check", "--deep") == lab.samerun("gc", "--delete") == 0 and not lab.stale()
    assert [lab.manifest(run)["determinism"] for run in ("exact-1", "mixture")] == ["exact", "repeatable"]


@pytest.mark.parametrize("release", [LATEST], indirect=True)
def test_stored_runs_go_on_as_they_began(release, new_lab):
    """The one sums micro-batches one by one, and the other was not `exact`. Neither config says so."""
    runs = {name: RUNS[name] for name in ("exact-3", "mixture")}
    runs["mixture"] = {key: value for key, value in runs["mixture"].items() if key != "schedule"}
    lab, whole = new_lab(EXPERIMENT | {"runs": runs, "train.steps": 3}), new_lab(EXPERIMENT | {"runs": runs})
    for each in (lab, whole):
        write_inputs(each)
        run_release(release, each, *TO_RESULTS)
    lab.set({"train.steps": 6, "train.activation_checkpointing": True})
    lab.run_to_results()
    for run in runs:
        assert lab.outcome(run) == whole.outcome(run)
        assert [each["first_step"] for each in lab.manifest(run)["allocations"]] == [1, 4]


def test_a_migration_can_be_interrupted_at_any_write(released_lab):
    lab, before = released_lab, results(released_lab)
    lab.set({"on_code_change": "keep"})
    stored = {file: file.read_bytes() for file in lab.store.rglob("*") if file.is_file() and file.name != "format.json"}
    for interruptions in itertools.count():
        with crashing_at(interruptions * 2):  # each time it gets a little further
            Store(lab.store).open_for_writing()
        if Store(lab.store).format == 2:
            break
        assert computing(lab) == {"export chat"}
    assert interruptions > 5 and all(file.read_bytes() == content for file, content in stored.items())
    assert {action.stage for action in lab.run().actions} == {"export", "publish", "plots", "report"}
    assert results(lab) == before


def test_what_was_purged_before_the_upgrade_is_noticed(released_lab):
    lab, before = released_lab, results(released_lab)
    lab.set({"on_code_change": "keep"})
    run = lab.stored("exact-1")
    evaluation = run.chain.own[2].result(run.spec.evaluation_keys["validation"])
    tokens = Path(run.spec.data.sources["text"].entries[0], "0.idx")
    for file in (run.export / "model.safetensors", run.chain.own[4].folder / "metrics.csv", evaluation, tokens):
        file.unlink()
    lab.run_to_results()
    assert results(lab) == before and lab.attempts() == len(RUNS) and tokens.exists()


@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_steps_without_digests_are_replayed_to_the_releases_bits(release, released_lab):
    lab = released_lab
    lab.set({"on_code_change": "keep"})
    lab.run(PREPARATION)
    for step in "34":
        assert lab.samerun("export", "exact-1", "--step", step, "-o", step) == 0
    assert lab.stored("exact-1").chain.own[4].resumable  # which takes the checksums that the release has recorded
