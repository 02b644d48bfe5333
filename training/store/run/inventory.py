"""What the store holds of one run at one moment, and what it lacks."""

import bisect
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from training.settings.ranking import Ranking
from training.store.attempts import Attempt
from training.store.chains import Stretch
from training.store.checkpoints import Checkpoint
from training.store.evaluation_history import SAMPLES, TASK, Covered, validation_history
from training.store.files import read_checked_json
from training.store.ranking import METHOD, cost
from training.store.replays import replayed
from training.store.run.spec import EXPORT_SUMMARY, RunSpec, Split
from training.store.store import Store

Point = tuple[int, Split]
RELEASED = "which also counted documents that are cut off or like training data"


class Evaluation(NamedTuple):
    content: dict[str, Any]
    earlier_code: str | None
    """None if the present code made it."""


class Measured(NamedTuple):
    rows: list[dict[str, Any]]
    """Of validation sources."""
    tasks: dict[str, list[dict[str, Any]]]
    samples: list[dict[str, str]]


def partial_key(key: str) -> str:
    """Where an evaluation lies while it has its loss but lacks its samples or its task scores."""
    return f"{key}-partial"


class Inventory:
    def __init__(self, spec: RunSpec, store: Store | None = None) -> None:
        spec = spec.current()
        self.spec, self._store = spec, store or Store(spec.store)
        self.chain = spec.trajectory.chain()
        head = self.chain.head
        self.final = head if head and head.step == spec.trajectory.steps else None

    @cached_property
    def diverged(self) -> bool:
        head = self.chain.head
        return bool(head and head.diverged) or any(trajectory.divergence() for trajectory in self.spec.ancestors)

    @property
    def last_step(self) -> int:
        """The last on record that has updated the weights."""
        head = self.chain.head
        return head.step - head.diverged if head else self.spec.trajectory.start

    @cached_property
    def is_trained(self) -> bool:
        """The last weights may be gone once the model is exported."""
        return bool(self.final and (self.final.has("weights") or self.is_exported))

    def how_to_restore(self, checkpoint: Checkpoint) -> str:
        attempt = Attempt.that_wrote(checkpoint)
        ranks = attempt.note("start").get("ranks") if attempt and not self.spec.engine.exact else None
        return (
            "Once the run has finished, Snakemake trains the steps again if checkpoint.restore_hours allows it. That "
            f"takes the same kind of device{f' and {ranks} rank(s)' if ranks else ''}."
        )

    @cached_property
    def checkpoints(self) -> dict[int, Checkpoint]:
        """By step, in order: its own, and those that replays have added between them."""
        added = {each.step: each for each in replayed(self.spec.trajectory.lineage, self.chain.checkpoints)}
        return dict(sorted((added | self.chain.own).items())) if added else self.chain.own

    def kept(self, step: int) -> Checkpoint | None:
        checkpoint = self.checkpoints.get(step)
        return checkpoint if checkpoint and checkpoint.has("weights") else None

    def results_at(self, step: int) -> Path | None:
        if checkpoint := self.checkpoints.get(step):
            return checkpoint.results
        # In format 1 the trainer's own evaluations need no checkpoint, and belong to the next one.
        index = bisect.bisect(self.chain.checkpoints, step, key=lambda checkpoint: checkpoint.step)
        is_format_1 = any(checkpoint.is_format_1 for checkpoint in self.chain.checkpoints[index : index + 1])
        return self.spec.trajectory.format_1_place(step).results if is_format_1 else None

    def result(self, step: int, key: str) -> dict[str, Any] | None:
        return read_checked_json(folder / f"{key}.json") if (folder := self.results_at(step)) else None

    @cached_property
    def points(self) -> list[Point]:
        """Where the settings ask for an evaluation."""
        return [(step, split) for split in self.spec.evaluation_keys for step in self.spec.evaluation_steps(split)]

    @cached_property
    def evaluations(self) -> dict[Point, Evaluation]:
        """Where the present code has made none, that of earlier code stands in."""
        keys_by_code = [(None, self.spec.evaluation_keys), *self.spec.earlier_evaluation_keys.items()]
        found = {}
        for step, split in self.points if self.chain.head else ():
            for code, keys in keys_by_code:
                key = keys.get(split)
                if key and (content := self.result(step, key) or self.result(step, partial_key(key))):
                    found[step, split] = Evaluation(content, code or (RELEASED if self.is_outdated(content) else None))
                    break
        return found

    def is_outdated(self, evaluation: dict[str, Any]) -> bool:
        """Whether it lacks today's method, and so counts documents that are to be set aside."""
        return not METHOD.items() <= evaluation.items() and self._sets_documents_aside

    @cached_property
    def _sets_documents_aside(self) -> bool:
        rows = self.spec.checked().get("sources", [])
        return any(row.get("set_aside") or row.get("too_long") for row in rows if row["role"] != "train")

    def measured_before(self, step: int, *, even_if_outdated: bool = False) -> Measured:
        """The parts of a step's validation that were measured when the run had other sources, tasks or prompts."""
        wanted = dict(self.spec.validations.get(self.spec.evaluation_keys["validation"], {}))
        rows, tasks, samples = Measured([], {}, [])
        for key, covered in self.other_validations.items():
            same = {name for name, _ in wanted.items() & covered.items()}
            if same and (found := self.result(step, key)) and (even_if_outdated or not self.is_outdated(found)):
                scores = found.get("tasks", {})
                rows += [row for row in found["rows"] if row["source"] in same]
                tasks |= {name: its_rows for name, its_rows in scores.items() if TASK + name in same}
                samples += found.get("samples", []) if SAMPLES in same else []
                wanted = {name: value for name, value in wanted.items() if name not in same}
        return Measured(rows, tasks, samples)

    @cached_property
    def other_validations(self) -> dict[str, Covered]:
        return validation_history(self.spec.trajectory.lineage) | self.spec.validations

    @cached_property
    def partial_evaluations(self) -> dict[Point, dict[str, Any]]:
        """Each says what it `lacks` and, once that has failed, the `failure`."""
        return {point: made.content for point, made in self.evaluations.items() if "lacks" in made.content}

    @property
    def due_evaluations(self) -> list[Point]:
        """Those that the present code has yet to make, whether it still can or not."""
        made = {point for point, each in self.evaluations.items() if not each.earlier_code}
        return [point for point in self.points if point not in made or point in self.partial_evaluations]

    @cached_property
    def gaps(self) -> list[Point]:
        """Evaluations that are missing although training is past them, and whose weights are not kept."""
        reached = self.chain.head.step if self.chain.head else -1
        passed = [(step, split) for step, split in self.points if step < reached + self.is_trained]
        return [point for point in passed if point not in self.evaluations and not self.kept(point[0])]

    @property
    def lost_evaluations(self) -> list[Point]:
        """The gaps at which there was an evaluation once, as opposed to those that new settings ask for."""
        return [(step, split) for step, split in self.gaps if self._was_evaluated(step, split)]

    @cached_property
    def lost_stretches(self) -> list[Stretch]:
        return self.chain.lost_stretches()

    @cached_property
    def validation_losses(self) -> dict[int, float]:
        return self._figures(Ranking())

    @cached_property
    def ranked_steps(self) -> dict[int, float]:
        """By what the run is ranked by. Lower is better."""
        return self._figures(self.spec.claim.ranking) if self.spec.claim.ranking else self.validation_losses

    def _figures(self, ranking: Ranking) -> dict[int, float]:
        """Of the weights that are exported. Figures from other documents cannot be ranked with today's."""
        found = {step: made for (step, split), made in self.evaluations.items() if split == "validation"}
        found = {step: made for step, made in found.items() if made.earlier_code != RELEASED} or found
        losses = {step: cost(made.content, ranking, self.spec.claim.ranks_averaged) for step, made in found.items()}
        return {step: loss for step, loss in losses.items() if loss is not None}

    @property
    def step_to_export(self) -> int | None:
        """None if the best is asked for and there is no finite validation loss."""
        if self.spec.settings.export.which == "last":
            return self.spec.trajectory.steps
        return min(self.ranked_steps, key=lambda step: self.ranked_steps[step], default=None)

    @property
    def export(self) -> Path | None:
        """Where the export lies or belongs."""
        return self.final.results / self.spec.export_key if self.final else None

    @cached_property
    def export_summary(self) -> dict[str, Any]:
        """Empty unless the export is whole, and of the step that the settings ask for."""
        if not (self.export and self._store.holds(self.export)):
            return {}
        summary = read_checked_json(self.export / EXPORT_SUMMARY) or {}
        is_known = self.spec.settings.export.which == "best" and summary.get("step") in self.ranked_steps
        return {} if is_known and summary["step"] != self.step_to_export else summary

    @property
    def is_exported(self) -> bool:
        return bool(self.export_summary)

    def _was_evaluated(self, step: int, split: Split) -> bool:
        checkpoint, key = self.chain.own.get(step), self.spec.evaluation_keys[split]
        if not (checkpoint and (record := checkpoint.record)):
            return checkpoint is not None
        return key in record.awaited or any(checkpoint.results.glob(f"{key}.*"))  # a damaged file, or its lock


def kept_steps(run: Inventory) -> list[int]:
    return [step for step in run.checkpoints if run.kept(step)]
