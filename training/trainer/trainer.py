"""What happens around the steps: recording, evaluating, saving and stopping."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist

from training.engine.between_ranks import Gather, from_all_ranks, from_first_rank
from training.engine.engine import Engine, StepResult
from training.engine.grpo.feed import AnswerFeed
from training.engine.loop.feed import Batch, Feed, NoBatch
from training.engine.loop.loop import train
from training.engine.loop.references import provide_references
from training.errors import UserError
from training.evaluation.scores.loss import evaluate_loss, evaluated_pairs, with_average
from training.evaluation.scores.rewards import evaluate_rewards
from training.store.attempts import Attempt
from training.store.checkpoints import PARTS, Checkpoint, Part
from training.store.files import read_checked_json, write_checked_json
from training.store.hashes import require_unchanged
from training.store.retention import prune
from training.store.run.items import items_key, keeps_items
from training.store.run.platform import other_platform
from training.store.run.spec import RunSpec, Split
from training.trainer.audit.audits import Audits
from training.trainer.digest import WeightsDigest
from training.trainer.guards import Guard
from training.trainer.monitors import Monitors
from training.trainer.pace.hook import Pace
from training.trainer.recorder import Recorder
from training.trainer.repetition import why_not_repeatable
from training.trainer.replay.guard import HeldToRecord
from training.trainer.rollback.hook import Rollbacks
from training.trainer.saving import Evaluations, Saver
from training.trainer.watch import Flag, Watch

GUARDS: tuple[type[Guard], ...] = (HeldToRecord, Rollbacks)


def open_feed(spec: RunSpec, engine: Engine, gather: Gather) -> Feed:
    return AnswerFeed(spec, engine, gather) if spec.engine.sample.is_sampled else Feed(spec, engine.micro_batches)


class Trainer:
    """All ranks make the same calls, and take each decision from what they have agreed on."""

    def __init__(
        self, spec: RunSpec, attempt: Attempt, engine: Engine, watch: Watch, resumed: Checkpoint | None
    ) -> None:
        self.spec, self.attempt, self.engine, self._watch, self._resumed = spec, attempt, engine, watch, resumed
        self.step = resumed.step if resumed else 0
        self._leads = dist.get_rank() == 0
        self._recorder = Recorder(spec, attempt, engine, resumed)
        self.feed = open_feed(spec, engine, self._gather_for_a_step)
        self._monitors = Monitors(spec, engine, self._recorder)
        self.saver = Saver(spec.trajectory, attempt, engine, resumed, self._after_commit)
        self._guards = [guard(spec, engine, resumed) for guard in GUARDS]
        self._audits = Audits(spec, attempt, engine, self.feed, resumed, self.saver.wait, watch.made_progress)
        self._digest, self._pace = WeightsDigest(engine.module, engine.device), Pace(spec, attempt, engine)
        self._saved_at, self._saved_step = time.monotonic(), self.step
        self._last_batch: Batch | None = None
        self._holding: list[Checkpoint] | None = None

        self._parts_at: dict[int, tuple[Part, ...]] = dict.fromkeys(spec.records_at, ())
        self._parts_at |= dict.fromkeys(spec.weight_steps(), ("weights",))
        self._parts_at |= dict.fromkeys([*spec.checkpoint_steps(), *spec.claim.branches], PARTS)
        self._awaited = {key: set(steps) for key, steps in spec.claim.awaited.items()}
        inline = spec.evaluation_keys if spec.settings.evaluation.inline else {}
        self._inline = {split: set(spec.evaluation_steps(split)) for split in inline}
        self._agreed, self._diverged, self._evaluation_cut_short = Flag.NONE, False, False
        self._rejecting: list[Guard] = []

    def run(self) -> bool:
        """Trains until the run's end, a request to stop or a rejected step. Returns whether to start again."""
        self._begin()
        if not self._agreed.ends_attempt:
            self._train()
        self.saver.wait()
        self._monitors.close()
        if self._rejecting:
            self._rejecting[0].send_back(self.step)
            if self._agreed.ends_attempt:
                self._finish(self._agreed.name.lower())
            return not self._agreed.ends_attempt
        is_complete = self.step >= self.spec.goal and not self._evaluation_cut_short
        self._finish("diverged" if self._diverged else "finished" if is_complete else self._agreed.name.lower())
        return False

    def flag(self) -> Flag:
        self.saver.raise_if_failed()
        minutes = self.spec.settings.checkpoint.every_minutes
        is_due = minutes is not None and time.monotonic() - self._saved_at > minutes * 60
        return max(self._watch.flag, Flag.SAVE if is_due else Flag.NONE)

    @contextmanager
    def watching(self, step: int, batch: Batch) -> Iterator[Callable[[], None]]:
        """The inner ones see only the step's own passes, and not those of the outer."""
        with (
            self._monitors.watching(step, batch) as measure_norms,
            self._audits.watching(step, batch) as audit,
            self._pace.watching(step, batch),
        ):

            def before_update() -> None:
                audit()
                if measure_norms:
                    measure_norms()

            yield before_update

    def after_step(self, step: int, lr: float, batch: Batch, result: StepResult) -> bool:
        self.step, self._agreed, self._diverged = step, Flag(result.flag), not result.finite
        self._last_batch = batch
        self._recorder.add_step(step, lr, batch, result, self._digest.take())
        self._watch.made_progress()
        self._rejecting = [guard for guard in self._guards if guard.rejects(step, result)]
        if self._diverged or self._rejecting:
            self._audits.check_devices(step, batch)  # a faulty one may be the cause
            self._commit((), {})
            return False
        for guard in self._guards:
            guard.at_step(step, self._gather)
        # Evaluation comes first, or a kill could leave a step behind that is saved but never evaluated.
        evaluations = self._evaluate(self._due())
        parts = PARTS if self._agreed else self._parts_at.get(step)
        if evaluations or parts is not None:
            self._commit(parts or (), evaluations)
        self._recorder.start_clock()
        return not self._agreed.ends_attempt

    def _train(self) -> None:
        """Making a batch can be cut short by a signal, or fail. The steps before it are then saved."""
        try:
            train(self.engine, self.feed, self.spec.trajectory.until(self.spec.goal), self.step, self)
        except NoBatch:
            self._save_last_step()
            self.saver.wait()
            dist.barrier()
            raise
        if self._agreed.ends_attempt and not (self._diverged or self._rejecting):
            self._save_last_step()

    def _save_last_step(self) -> None:
        if self._saved_step < self.step:
            self._commit(PARTS, {})
        if self._last_batch:  # after the save has begun, which must not wait for it
            self._audits.check_devices(self.step, self._last_batch)

    def _begin(self) -> None:
        """Does what is due at the step that training starts from, and learns whether a signal came meanwhile."""
        evaluated = (pair for split in self._inline for pair in evaluated_pairs(self.spec, split))
        provide_references(self.spec, self.engine, self.step, self._gather, evaluated)
        if self._agreed.ends_attempt:
            self._evaluation_cut_short = True
            return
        if self.step < self.spec.goal and self.spec.engine.determinism != "fast":
            self._require_repeatable_pass()
        for guard in self._guards:
            guard.at_step(self.step, self._gather)
        resumed, keys = self._resumed, self.spec.evaluation_keys
        due = [split for split in self._due() if not (resumed and read_checked_json(resumed.result(keys[split])))]
        evaluations = self._evaluate(from_first_rank(due))
        if resumed:
            for key, evaluation in evaluations.items() if self._leads else ():
                write_checked_json(resumed.result(key), evaluation, self.attempt.staging)
        elif evaluations or 0 in self.spec.weights_at:
            self._commit(("weights",) if 0 in self.spec.weights_at else (), evaluations)
        self._recorder.start_clock()
        # Slurm's warning of the time limit leaves room for a step and a save, so even the shortest job gets further.
        if (early := max(from_all_ranks(self._watch.flag))) != Flag.WARNED:
            self._agreed = max(self._agreed, early)

    def _require_repeatable_pass(self) -> None:
        if not (problem := why_not_repeatable(self.engine, self.feed.trial_batch(self.step + 1))):
            return
        if self.step == self.spec.trajectory.start:
            raise UserError(
                f"train.determinism: {problem}. Mend the code or choose another kernel, or else set "
                "`train.determinism: fast`, which promises no bits"
            )
        warning = other_platform(self.spec, problem, "train on other nodes")
        if self._leads:
            setup = self.attempt.note("setup")
            self.attempt.write_note("setup", **setup | {"warnings": [*setup["warnings"], warning]})

    def _finish(self, reason: str) -> None:
        if self._leads:
            self._recorder.write_progress()
            self.attempt.write_note("ending", reason=reason, ended=time.time())
        dist.barrier()

    def _commit(self, parts: tuple[Part, ...], evaluations: Evaluations) -> None:
        if self._leads:
            require_unchanged(self.spec.token_files)
        awaited = [key for key, steps in self._awaited.items() if self.step in steps]
        self.saver.save(*self._recorder.close_draft(self.step, awaited, diverged=self._diverged), parts, evaluations)
        if parts == PARTS:
            self._saved_at, self._saved_step = time.monotonic(), self.step
        self._watch.made_progress()

    def _after_commit(self, checkpoint: Checkpoint) -> None:
        self._holding = prune(self.spec.claim, self._holding and [*self._holding, checkpoint]) or None

    def _due(self) -> list[Split]:
        return [split for split, steps in self._inline.items() if self.step in steps]

    def _gather(self, mine: Any, ignored: Flag = Flag.NONE) -> list[Any] | None:
        """Each rank's value. None once a signal has come."""
        self._watch.made_progress()
        everyone = from_all_ranks((mine, self._watch.flag))
        self._agreed = max([self._agreed, *(flag for _, flag in everyone if flag != ignored)])
        return None if self._agreed.ends_attempt else [part for part, _ in everyone]

    def _gather_for_a_step(self, mine: Any) -> list[Any] | None:
        """As in `_begin`, a warning of the time limit does not keep an attempt from its first step."""
        return self._gather(mine, Flag.WARNED if self._last_batch is None else Flag.NONE)

    def _evaluate(self, splits: list[Split]) -> Evaluations:
        """An evaluation yields to a signal. It is then done after the resume, which is from this very step."""
        done = {}
        for split in splits:
            outcome = with_average(partial(self._measure, split), self.spec)
            if outcome is None:
                self._evaluation_cut_short = True
                break
            if (items := outcome.pop("items", None)) is not None:
                done[items_key(self.spec.evaluation_keys[split])] = items
            done[self.spec.evaluation_keys[split]] = outcome
        return done

    def _measure(self, split: Split, averaged: bool) -> dict[str, Any] | None:
        if self._agreed.ends_attempt:
            return None
        options: dict[str, Any] = {"rank": dist.get_rank(), "ranks": dist.get_world_size(), "gather": self._gather}
        options["by_document"] = keeps_items(self.spec, self.step) and not averaged
        with self.engine.with_averaged_weights() if averaged else nullcontext():
            if self.spec.engine.sample.is_sampled:
                return evaluate_rewards(self.spec, split, self.step, self.engine.run_with_whole_weights, **options)
            return evaluate_loss(self.spec, split, self.engine.sums, **options)
