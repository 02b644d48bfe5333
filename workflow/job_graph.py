"""One plan as Snakemake's graph of jobs.

Snakemake goes by the times of files, and the plan by what the store holds. One file joins the two: the stamp, which is
written with each plan. A stale job whose output exists has it as an input, and so runs again.
"""

import os
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from snakemake.io import ancient

from training.launch.terminal.board import BOARD
from training.plan.actions import ALL, STAGES, Action
from training.plan.plan import Plan, Planner
from training.results.files import RECEIPTS
from training.store.files import read_checked_json, write_json, write_text

# Every graph has a job of each, in this order.
MAIN_STAGES = ("train_tokenizer", "tokenize", "check", "train", "evaluate", "export", "publish", "plots", "report")
# By the checkpoint that a plan ends with, the first stage whose jobs it does not know. Otherwise it knows none.
FIRST_UNKNOWN = {"check_length": "check", "halve": "train", "fit_mixture": "train"}
STORE_FOLDERS = {"train_tokenizer": "tokenizers", "tokenize": "tokens", "check": "checks"}


class JobGraph:
    def __init__(self, planner: Planner, plan: Plan, python: str | None) -> None:
        """Without a `python`, no job is going to run."""
        self.plan, self._planner, self._python = plan, planner, python
        self.actions = {action.id: action for action in (*plan.actions, *plan.done)}
        self._stale, self._unknown = set(plan.actions), set[Action]()
        self._stamp = planner.experiment.results / RECEIPTS / "stamp"
        self._has_files = python is not None or planner.results.exists()  # a dry run leaves a fresh folder as it is
        if self._has_files:
            write_text(self._stamp, uuid.uuid4().hex)
        self._add_whole_stages()

    def inputs(self, action: Action, after: Collection[str], outputs: Collection[Path] = ()) -> list[str]:
        """What the action needs, and the `all` jobs of the stages in `after`. `outputs` lie beside its receipt."""
        BOARD.labels[action.id] = action.label
        stamp, is_stale = [str(self._stamp)] * self._has_files, action in self._stale
        earlier = [stage for stage in after if stage in MAIN_STAGES and _comes_before(stage, action.stage)]
        whole = [each for stage in earlier if (each := self.actions.get(f"{stage}/{ALL}"))]
        stored = self.receipts(each for each in whole if each not in self._stale and self._has_files)
        if not is_stale:
            return ancient(stored + stamp)
        if present := list(filter(Path.exists, (self._planner.receipt(action), *outputs))):
            self._outdate(*present)
        unknown = [each for each in whole if each in self._unknown and action in self._unknown]
        return [*self.receipts([*action.needs, *unknown]), *ancient(stored), *(stamp if present or outputs else [])]

    def receipts(self, actions: Iterable[Action]) -> list[str]:
        return [str(self._planner.receipt(action)) for action in actions]

    def add(self, action: Action, *, is_stale: bool) -> Action:
        """One that is not in the plan, since only some targets need it."""
        if action.id not in self.actions:
            self.actions[action.id] = action
            self._stale.update([action] * is_stale)
            if self._python:
                self._planner.write_action(action, self._python)
        return self.actions[action.id]

    def add_unknown(self, stage: str, key: str) -> Action:
        """It waits for the plan's checkpoints, after which Snakemake asks for its inputs again."""
        action = Action(stage, key, f"{stage}, as far as that is stale", {}, self.plan.goals)
        self._unknown.add(self.actions.setdefault(action.id, action))
        self._stale.add(self.actions[action.id])
        # Under --until it is a target that nothing needs, and such a job runs only if its output is there and old.
        if self._python and not self._planner.receipt(action).exists():
            write_json(self._planner.receipt(action), {})
        return self.actions[action.id]

    def _add_whole_stages(self) -> None:
        plan, runs = self.plan, self._planner.experiment.runs.values()
        applies = {
            "train_tokenizer": any(run.tokenizer and run.tokenizer.train for run in runs),
            "evaluate": any(run.evaluates or run.data.test for run in runs),
        }
        first_unknown = None if plan.is_final else FIRST_UNKNOWN.get(plan.goals[0].stage, MAIN_STAGES[0])
        stale = defaultdict(list)
        for action in plan.actions:
            stale[action.stage].append(action)
        for stage in (stage for stage in MAIN_STAGES if applies.get(stage, True)):
            if first_unknown and not _comes_before(stage, first_unknown):
                self.add_unknown(stage, ALL)
            elif _comes_before(stage, "publish"):  # the stages from there on have only this one job
                whole = Action(
                    stage, ALL, f"{stage}: the store has the rest", {}, stale[stage], next(iter(runs)).resources
                )
                self._note_entries(whole)
                self.add(whole, is_stale=bool(whole.needs))

    def _note_entries(self, whole: Action) -> None:
        """The store is the memory, so the receipt of a stage that it holds is simply written."""
        if folder := STORE_FOLDERS.get(whole.stage):
            whole.entries = sorted(entry for entry in self.plan.entries if entry.parents[1].name == folder)
        else:
            whole.entries = [spec.trajectory.ref_file for spec in self.plan.specs]
        frozen = self._planner.frozen(whole)
        if self._has_files and not whole.needs and read_checked_json(frozen.receipt) != frozen.record:
            frozen.write_receipt()

    def _outdate(self, *outputs: Path) -> None:
        """Clocks are coarse, and differ between hosts."""
        for output in outputs:
            for path in filter(Path.exists, (output, output / ".snakemake_timestamp")):
                if path.stat().st_mtime >= (stamped := self._stamp.stat().st_mtime):
                    os.utime(path, (stamped - 2, stamped - 2))


def _comes_before(stage: str, other: str) -> bool:
    order = list(STAGES)
    return order.index(stage) < order.index(other)
