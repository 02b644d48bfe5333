"""`samerun verify`: exits with 1 if any bit differs."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from training.cli.common import chosen_specs, read_experiment
from training.errors import UserError
from training.launch.devices import settle_devices
from training.launch.shell import importing_from
from training.plan.plan import Planner
from training.results.comparison import compare_with_bundle
from training.store.checkpoints import PARTS, Checkpoint
from training.store.files import read_json
from training.store.run.spec import RunSpec
from training.trainer.rollback.account import abandoned_rows, numbered_rollback


def main(arguments: Namespace) -> None:
    experiment = settle_devices(read_experiment(arguments), "local", strict=False)
    if not arguments.against:  # after an edit, the stored run is the one to hold the new code against
        experiment = experiment.with_each_run(lambda _: {"on_code_change": "keep"})
    planner = Planner(experiment)
    specs = chosen_specs(planner, arguments.runs)
    if arguments.against:
        same = compare_with_bundle(specs, arguments.against)
    else:
        planner.open_store()
        planner.snapshot.write()  # the replay runs from there
        same = all([_verify(spec, arguments) for spec in specs])  # noqa: C419 (every run is to be reported)
    sys.exit(0 if same else 1)


def _verify(spec: RunSpec, arguments: Namespace) -> bool:
    if arguments.rollback is None:
        first, last = _steps(spec, arguments.first, arguments.last)
    else:
        spec, first, last = _abandoned_steps(spec, arguments)
    ranks = spec.settings.resources.ranks if arguments.ranks is None else arguments.ranks
    if ranks < 1:
        raise UserError("--ranks: must be at least 1")
    for checkpoint in filter(None, map(spec.trajectory.chain().own.get, (first, last))):
        parts = tuple(filter(checkpoint.occupies, PARTS))
        if parts and (damaged := checkpoint.damaged_files(parts)):
            print(f"{spec.name}: the checkpoint of step {checkpoint.step} is damaged: {', '.join(damaged)}")
            return False
    spec.require_tokens(sources := spec.data.settings.training_sources())
    entries = spec.data.entries(sources)
    if any(entry.name != spec.provenance["fingerprints"]["code"]["tokenize"] for entry in entries):
        print(f"{spec.name}: the tokenizing code has changed; this replay, like a kept run, uses the stored tokens")
    difference = _replay(spec, first, last, ranks)
    if not difference:
        print(f"{spec.name}: steps {first + 1} to {last} on {ranks} rank(s) give the same bits")
        return True
    print(f"{spec.name}: on {ranks} rank(s), the first difference is at step {difference['step']}")
    if "metric" in difference:
        print(f"  {difference['metric']}: recorded {difference['recorded']}, replayed {difference['replayed']}")
    if tensors := difference.get("tensors"):
        print(f"  at step {difference['tensors_at']}, {len(tensors)} tensor(s) differ; the first is {tensors[0]}")
    if not spec.engine.exact:
        print("  only `train.determinism: exact` promises the same bits on another number of ranks")
    return False


def _abandoned_steps(spec: RunSpec, arguments: Namespace) -> tuple[RunSpec, int, int]:
    """The run as it went before a rollback, from a kept step to the one at which the spike showed."""
    if arguments.last is not None:
        raise UserError("--to: with --rollback, the replay ends where the spike was detected")
    left, note = numbered_rollback(spec.trajectory, arguments.rollback)
    if len(list(abandoned_rows(left, note))) < note.detected_at - note.back_to:
        raise UserError(f"--rollback: the metrics of the steps that run {spec.name} abandoned are lost")
    before = spec.on(left.model_copy(update={"rollback": None}))  # else it would follow the rollback
    return before, _first_step(before, arguments.first, note.back_to + 1), note.detected_at


def _own_checkpoints(spec: RunSpec) -> list[Checkpoint]:
    return [each for step, each in spec.trajectory.chain().own.items() if step > spec.trajectory.start]


def _steps(spec: RunSpec, first: int | None, last: int | None) -> tuple[int, int]:
    saved = [each.step for each in _own_checkpoints(spec) if each.link and not each.diverged]
    if not saved:
        raise UserError(f"run {spec.name} has saved no step yet")
    if last is not None and not spec.trajectory.start < last <= saved[-1]:
        raise UserError(f"--to: run {spec.name} has steps {spec.trajectory.start + 1} to {saved[-1]} on record")
    first = _first_step(spec, first, last or saved[-1])
    return first, last or next(step for step in saved if step > first)


def _first_step(spec: RunSpec, wanted: int | None, before: int) -> int:
    starts = [each.step for each in _own_checkpoints(spec) if each.step < before and each.resumable]
    if not spec.takes_over or ((origin := spec.origin_checkpoint()) and origin.resumable):
        starts.insert(0, spec.trajectory.start)
    first = max(starts, default=None) if wanted is None else wanted
    if first is None or first not in starts:
        raise UserError(f"--from: run {spec.name} can be replayed from these steps: {', '.join(map(str, starts))}")
    return first


def _replay(spec: RunSpec, first: int, last: int, ranks: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        run_file, answer = Path(name, "run.json"), Path(name, "difference.json")
        here = spec.model_copy(update={"engine": spec.engine.model_copy(update={"devices_per_node": ranks})})
        run_file.write_text(here.model_dump_json(by_alias=True), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "training.launch.replay", *map(str, (run_file, first, last, ranks))]
        subprocess.run(command, env=importing_from(spec.code))
        if not answer.exists():
            raise UserError(f"the replay of run {spec.name} failed; the cause is above")
        return read_json(answer)
