"""Whatever a ref reaches is unchanged or reported, after any sequence of what users, crashes and purges do.

The planner, the store and the commands are the real ones. Training is a stand-in that takes milliseconds.
"""

import contextlib
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from benchmarks.made_up_runs import train
from tests.support.faults import crashing_at
from tests.support.lab import Lab
from training.plan import code
from training.results.shortfalls import remarks, shortfalls
from training.store.checkpoints import METRICS, lineage_checkpoints
from training.store.run.inventory import Inventory

pytestmark = pytest.mark.slow

BASE = {"train.determinism": "repeatable", "checkpoint": {"keep_last": 1}, "data.validation": [], "store": "../store"}
WHO, RANKS = st.integers(0, 1), st.integers(1, 2)


class Users(RuleBasedStateMachine):
    """Two experiments with the same name in one store."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=self.parent))
        self.labs = [Lab(self.folder / name, BASE) for name in "ab"]
        self.specs, self.seen, self.pinned, self.bits, self.purged = [{}, {}], {}, set(), {}, set()
        for who in (0, 1):
            self.labs[who].run(())
            self.work(who, ranks=1)

    def work(self, who, ranks, every=2, until=None):
        """What Snakemake does: plans, and has each leg trained in turn."""
        with contextlib.chdir(self.labs[who].folder):
            planner = self.labs[who].planner()
            plan = planner.plan()
            planner.freeze(plan, sys.executable)
        self.specs[who] = {run.spec.trajectory.ref_file: run.spec for run in plan.runs.values()}
        specs = {spec.name: spec for spec in plan.specs}
        for name in dict.fromkeys(action.spec.name for action in plan.actions if action.stage == "train"):
            origin = specs[name].resumable_origin()
            if origin or specs[name].trajectory.resume_checkpoint() or not specs[name].takes_over:
                list(train(specs[name].claim, ranks, every, until, origin))

    @rule(
        who=WHO,
        steps=st.sampled_from([4, 6, 9]),
        branch=st.sampled_from([None, 2, 3, 4]),
        ranks=RANKS,
        every=st.integers(1, 3),
        until=st.sampled_from([None, None, 3, 5]),
        crash=st.none() | st.integers(0, 70),
    )
    def train(self, who, steps, branch, ranks, every, until, crash):
        child = {"child": {"from": {"run": "main", "step": branch}, "train.steps": 7}} if branch else {}
        self.labs[who].set({"train.steps": steps, "runs": {"main": {}} | child})
        self.specs[who] = {}
        with contextlib.nullcontext() if crash is None else crashing_at(crash):
            self.work(who, ranks, every, until)

    @rule(who=WHO, remove=st.booleans())
    def pin(self, who, remove):
        self.labs[who].samerun("pin", "main", *["--remove"] * remove)
        self.pinned = {each for each in self.checkpoints() if each.pin.exists() and each.has("weights")}

    @rule(who=WHO, crash=st.none() | st.integers(0, 30))
    def gc(self, who, crash):
        with contextlib.nullcontext() if crash is None else crashing_at(crash):
            assert self.labs[who].samerun("gc", "--delete") == 0

    @rule(number=st.integers(0, 1000), truncate=st.booleans())
    def purge(self, number, truncate):
        files = sorted(file for each in self.checkpoints() for file in each.folder.rglob("*") if file.is_file())
        files = [file for file in files if ".aside" not in str(file)]
        if files:
            file = files[number % len(files)]
            file.write_text("") if truncate and file.name != "bits" else file.unlink()
            self.purged.add(file.parents[file.name == "bits"])
            assert self.labs[0].samerun("check") == 1

    def checkpoints(self):
        lineages = (self.folder / "a" / BASE["store"]).glob("runs/*/*/")
        return [checkpoint for lineage in lineages for checkpoint in lineage_checkpoints(lineage)]

    @invariant()
    def a_name_keeps_its_bits(self):
        for checkpoint in self.checkpoints():
            if checkpoint.has("weights"):
                bits = (checkpoint.folder / "weights" / "bits").read_text()
                assert self.bits.setdefault(checkpoint.folder, bits) == bits

    @invariant()
    def pins_hold(self):
        assert all(each.has("weights") or each.folder in self.purged for each in self.pinned)

    @invariant()
    def runs_are_unchanged_or_reported(self):
        now = {}
        for ref, spec in (self.specs[0] | self.specs[1]).items():
            if not ref.exists():
                assert ref not in self.seen
                continue
            run = Inventory(spec)
            losses = {int(row["step"]): row["loss"] for row in run.chain.rows(METRICS)}
            forks = sum("second time" in remark for remark in remarks(run))
            is_whole = list(losses) == list(range(1, run.chain.head.step + 1))
            assert is_whole or (self.purged and shortfalls(run))
            if ref in self.seen:
                before, forks_before, resume_step, was_trained = self.seen[ref]
                changed = [step for step in before if losses.get(step, before[step]) != before[step]]
                assert not changed or (forks > forks_before and (self.purged or not was_trained)), changed
                assert self.purged or (spec.trajectory.resume_step() >= resume_step and run.is_trained >= was_trained)
            now[ref] = losses, forks, spec.trajectory.resume_step(), run.is_trained
        self.seen = now

    def teardown(self):
        shutil.rmtree(self.folder)


def test_whatever_a_ref_reaches_is_unchanged_or_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(Users, "parent", tmp_path, raising=False)
    # Only time is saved by these: no flush to the disk, and a snapshot of the two files that a plan reads.
    monkeypatch.setattr(os, "fsync", lambda _: None)
    source = {name: text for name, text in code.read_source().items() if name.endswith(".json")}
    monkeypatch.setattr(code, "read_source", source.copy)
    examples = int(os.environ.get("EXAMPLES", 25))
    seeded = settings(
        max_examples=examples,
        stateful_step_count=20,
        derandomize=True,
        database=None,
        deadline=None,
        phases=["generate"],
        suppress_health_check=list(HealthCheck),
    )
    with contextlib.redirect_stdout(io.StringIO()):
        run_state_machine_as_test(Users, settings=seeded)
