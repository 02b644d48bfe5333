"""Evaluates kept steps beside the training job."""

import textwrap
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from training.devices.local import take_gpus
from training.errors import UserError, notify
from training.hub_patience import without_token
from training.launch.side_jobs import IDLE_BYTES, SHARE_FOR_WEIGHTS, evaluated_bytes, evaluation_gpus
from training.store.checkpoints import Checkpoint, DamagedCheckpoint
from training.store.files import read_checked_json, write_checked_json
from training.store.hashes import require_unchanged
from training.store.ranking import overall, require_ranked_figure
from training.store.retention import prune
from training.store.run.inventory import Inventory, partial_key
from training.store.run.items import items_key
from training.store.run.spec import RunSpec, Split


def run(run: Path, steps: list[int], launcher: str) -> None:
    """Also takes any other step that is ready and that no job has begun, which saves those jobs their start-up."""
    spec = RunSpec.read(run)
    gpus = cache(lambda: _get_gpus(spec, launcher))
    tried: set[tuple[Checkpoint, Split]] = set()
    while ready := _next_ready(spec, steps, tried):
        checkpoint, split = ready
        tried.add(ready)
        result = checkpoint.result(spec.evaluation_keys[split])
        result.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(result.with_suffix(".lock"), blocking=checkpoint.step in steps):
                if (stored := read_checked_json(result)) is None or Inventory(spec).is_outdated(stored):
                    _evaluate(spec, checkpoint, split, gpus())
        except Timeout:
            continue
        except DamagedCheckpoint as error:
            notify(f"warning: {error}")
        except BaseException:  # torch.distributed.checkpoint raises one
            if checkpoint.folder.exists():  # else an audit has withdrawn the step, which is going to come again
                raise
        prune(spec.claim)


def _next_ready(spec: RunSpec, own_steps: list[int], tried: Collection[object]) -> tuple[Checkpoint, Split] | None:
    run = Inventory(spec)
    failed_elsewhere = {point for point in run.partial_evaluations if point[0] not in own_steps}
    due = (point for point in run.due_evaluations if point not in failed_elsewhere)
    kept = ((checkpoint, split) for step, split in due if (checkpoint := run.kept(step)))
    return next((each for each in kept if each not in tried), None)


def _get_gpus(spec: RunSpec, launcher: str) -> int:
    if count := evaluation_gpus(spec):
        if launcher == "local":  # else Slurm has dealt them already
            take_gpus(count, or_share_with=int(evaluated_bytes(spec) / count / SHARE_FOR_WEIGHTS + IDLE_BYTES))
        from training.devices.driver import require_gpu

        require_gpu()
    return count


def _evaluate(spec: RunSpec, checkpoint: Checkpoint, split: Split, gpus: int) -> None:
    """The loss is stored before samples and tasks are begun, so that no failure of theirs can take it along."""
    from training.evaluation.scores.checkpoint import evaluate_checkpoint  # late: often another job has done the work

    key = spec.evaluation_keys[split]
    whole_file, partial_file = checkpoint.result(key), checkpoint.result(partial_key(key))
    items_file, stored = checkpoint.result(items_key(key)), read_checked_json(partial_file) or {}
    known = {name: value for name, value in stored.items() if name not in ("lacks", "failure")}
    outcome: dict[str, Any] = {}
    try:
        for outcome in evaluate_checkpoint(spec, checkpoint, split, gpus, known):
            require_unchanged(spec.read_in_place | spec.task_files)
            if (items := outcome.pop("items", None)) is not None:
                write_checked_json(items_file, (read_checked_json(items_file) or {}) | items)
            write_checked_json(partial_file if "lacks" in outcome else whole_file, outcome)
        partial_file.unlink(missing_ok=True)
    except Exception as error:
        require_unchanged(spec.read_in_place | spec.task_files)
        if "lacks" not in outcome:
            raise
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        failure = textwrap.shorten(kind + without_token(error), 500)
        write_checked_json(partial_file, outcome | {"failure": failure})
        notify(f"warning: run {spec.name}: the {outcome['lacks']} of step {checkpoint.step} failed: {failure}")
    if split == "validation" and "lacks" not in outcome:
        require_ranked_figure(outcome, spec.claim.ranking)
    metric = "reward" if spec.engine.sample.is_sampled else "loss"
    if (figure := overall(outcome, metric)) is not None:
        notify(f"{spec.name}: {split} {metric} at step {checkpoint.step}: {figure:.4f}")
