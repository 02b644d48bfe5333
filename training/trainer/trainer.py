"""What happens around the steps: recording, evaluating, saving and stopping."""

import time

import torch.distributed as dist

from training.engine.engine import Engine, StepResult
from training.engine.messages import from_all_ranks
from training.evaluation import evaluate_loss
from training.results.tracking import open_log, sync_log
from training.spec import RunSpec, Split
from training.store.attempts import Attempt
from training.store.files import write_json
from training.store.retention import prune
from training.store.states import PARTS, Part, State
from training.trainer.feed import Batch, Feed
from training.trainer.monitors import Monitors
from training.trainer.recorder import Recorder
from training.trainer.saving import Saver
from training.trainer.watch import Flag, Watch


class Trainer:
    """All ranks make the same calls, and take each decision from what they have agreed on."""

    def __init__(self, spec: RunSpec, attempt: Attempt, engine: Engine, watch: Watch, resumed: State | None) -> None:
        self.spec, self.attempt, self.engine, self._watch = spec, attempt, engine, watch
        self.step = resumed.step if resumed else 0
        self._leads = dist.get_rank() == 0
        self._recorder = Recorder(spec, attempt, engine, resumed)
        self.feed = Feed(spec, engine.micro_batches())
        self.monitors = Monitors(spec, engine, self._recorder)
        self._tracker = open_log(spec) if self._leads else None
        self.saver = Saver(attempt, engine, self._after_commit)
        self._saved_at = time.monotonic()

        self._checkpoints = {*spec.checkpoint_steps(), *spec.claim.branches}
        self._snapshots = set(spec.snapshots)
        inline = spec.evaluation_keys if spec.settings.evaluation.inline else {}
        self._inline = {split: set(spec.evaluation_steps(split)) for split in inline}
        self._evaluation_cut_short = False

    def begin(self) -> Flag:
        """Does what is due at the step that training starts from, and says whether a signal came meanwhile."""
        if self.step == 0 and 0 in self._snapshots:
            self._commit(("weights",))
        flag = self._evaluate(only_missing=True)
        self._recorder.start_clock()
        # A warning leaves time for a step and a save. Using it moves a run on even if all warnings come this early.
        early = max(from_all_ranks(self._watch.flag))
        return flag if early == Flag.WARNED else max(flag, early)

    def flag(self) -> Flag:
        self.saver.raise_if_failed()
        minutes = self.spec.claim.checkpoint.every_minutes
        is_due = minutes is not None and time.monotonic() - self._saved_at > minutes * 60
        return max(self._watch.flag, Flag.SAVE if is_due else Flag.NONE)

    def record(self, step: int, lr: float, batch: Batch, result: StepResult) -> None:
        self.step = step
        self._recorder.add_step(step, lr, batch, result)
        self._watch.made_progress()

    def evaluate_and_save(self, flag: Flag) -> Flag:
        # Evaluation comes first, or a kill could leave a step behind that is saved but never evaluated.
        flag = max(flag, self._evaluate(given_up=flag.ends_attempt))
        if flag or self.step in self._checkpoints:
            self._commit(PARTS)
            self._saved_at = time.monotonic()
        elif self.step in self._snapshots:
            self._commit(("weights",))
        self._recorder.start_clock()
        return flag

    def is_complete(self) -> bool:
        return self.step == self.spec.trajectory.steps and not self._evaluation_cut_short

    def finish(self, reason: str) -> None:
        if reason == "diverged":
            self._commit((), diverged=True)
        self.saver.wait()
        self.monitors.close()
        if self._leads:
            self._recorder.write_progress()
            self.attempt.write_note("ending", reason=reason, ended=time.time())
            if self._tracker:
                self._tracker.close(wait=20 if reason in ("finished", "diverged") else 0)
        dist.barrier()

    def _commit(self, parts: tuple[Part, ...], *, diverged: bool = False) -> None:
        state = self.spec.trajectory.state(self.step)
        self.saver.save(state, *self._recorder.close_draft(state, diverged=diverged), parts)
        self._watch.made_progress()

    def _after_commit(self) -> None:
        prune(self.spec.claim)
        if self._tracker:
            sync_log(self._tracker, self.spec)

    def _evaluate(self, *, only_missing: bool = False, given_up: bool = False) -> Flag:
        """An evaluation yields to a signal. It is then done after the resume, which is from this very step."""
        agreed = Flag.NONE

        def gather(mine: tuple[float, int]) -> list[tuple[float, int]] | None:
            nonlocal agreed
            self._watch.made_progress()
            everyone = from_all_ranks((mine, self._watch.flag))
            agreed = max(agreed, *(flag for _, flag in everyone))
            return None if agreed.ends_attempt else [part for part, _ in everyone]

        due: list[Split] = [split for split, steps in self._inline.items() if self.step in steps]
        for split in due:
            result = self.spec.trajectory.state(self.step).result(self.spec.evaluation_keys[split])
            if (only_missing or self.spec.engine.exact) and all(from_all_ranks(result.exists())):
                continue
            place = {"rank": dist.get_rank(), "ranks": dist.get_world_size()}
            outcome = (
                None if given_up else evaluate_loss(self.spec, split, self.engine.loss_sum, gather=gather, **place)
            )
            if outcome is None:
                self._evaluation_cut_short = True
                break
            if self._leads and not self.attempt.fenced:
                write_json(result, outcome)
        return agreed
