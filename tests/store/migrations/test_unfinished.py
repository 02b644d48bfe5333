"""An upgrade in the middle of the release's work."""

import json
import shutil

import pytest

from tests.store.migrations.release import TO_RESULTS, run_release
from tests.support.lab import wait_until
from training.launch.jobs import is_alive
from training.store.run.spec import RunSpec

RUN = {
    "train.steps": 40,
    "checkpoint": {"every_steps": 4, "keep_last": 1},
    "evaluation": {"samples": 9, "every_steps": 3, "inline": True},
}


@pytest.fixture
def undisturbed(release, copied_lab):
    return copied_lab("released run", RUN, lambda lab: run_release(release, lab, *TO_RESULTS))


@pytest.mark.slow
def test_a_job_of_the_release_goes_on_and_a_longer_run_reaches_its_bits(release, new_lab, faults, undisturbed):
    lab = new_lab(RUN | {"train.steps": 30})
    faults.brake()
    released = run_release(release, lab, *TO_RESULTS[:5], wait=False)
    try:
        wait_until(lambda: list(lab.store.glob("runs/*/*/steps/*")), "the release to save")
    finally:
        released.kill()
    lab.set({"checkpoint.restore_hours": 2})  # a key that the running job does not know
    lab.run(())
    spec = lab.spec()
    upgraded_at = spec.trajectory.resume_step()
    wait_until(lambda: spec.trajectory.resume_step() > upgraded_at + 4 or not is_alive(spec.job), "two more saves")
    assert is_alive(spec.job) and lab.samerun("gc", "--delete") == lab.samerun("stop") == 0
    assert len(spec.job.attempts()) == 1 and spec.trajectory.resume_step() < 30

    faults.release()
    lab.set({"train.steps": 40})
    lab.run_to_results()
    assert lab.everything() == undisturbed.everything() and lab.manifest()["warnings"] == []
    first, second = lab.manifest()["allocations"]
    assert second["first_step"] == first["last_step"] + 1


@pytest.mark.slow
def test_folders_that_wrote_over_one_registration_are_recovered(release, undisturbed, new_lab, tmp_path):
    first, second, store = undisturbed, new_lab({"seed": 1}), tmp_path / "lab store"
    first.store.rename(store)
    for lab in (first, second):
        lab.store.symlink_to(store)
        run_release(release, lab, "scan")
    assert len(list(store.glob("experiments/*"))) == 1
    assert second.samerun("gc", "--delete", "--forget-missing") == 0
    first.run(())  # the second folder has also written over the hashes of files with the same names
    assert first.kept() == {40: True} and {action.stage for action in first.stale()} <= {"publish", "plots", "report"}


def test_keys_of_a_later_version_are_ignored(finished_lab):
    def with_more(value):
        is_section = isinstance(value, dict) and any(
            key in value for key in ("keep_last", "steps", "step", "head", "uses")
        )
        inner = {key: with_more(item) for key, item in value.items()} if isinstance(value, dict) else value
        return {key: item for key, item in inner.items() if key != "checksum"} | {"later": 1} if is_section else inner

    lab, before = finished_lab, finished_lab.everything()
    patterns = (
        "runs/*/*/claims/*",
        "runs/*/*/refs/*",
        "runs/*/*/steps*/*/record.json",
        "experiments/*",
        "plans/*/runs/*.json",
    )
    for pattern in patterns:
        for file in lab.store.glob(pattern):
            file.write_text(json.dumps(with_more(json.loads(file.read_text()))))
        assert "later" in file.read_text()
    assert RunSpec.read_if_sound(file)
    assert lab.samerun("check") == lab.samerun("gc", "--delete") == 0
    shutil.rmtree(lab.results / "runs")
    lab.run_to_results()
    assert lab.everything() == before and lab.attempts() == 1
