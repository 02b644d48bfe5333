"""`samerun verify`: exits with 1 if any bit differs."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from training.cli.common import chosen_specs, open_planner
from training.errors import UserError
from training.results.comparison import compare_with_bundle
from training.spec import RunSpec
from training.store.files import read_json
from training.store.states import PARTS


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    specs = chosen_specs(planner, arguments.runs)
    if arguments.against:
        same = compare_with_bundle(specs, arguments.against)
    else:
        planner.snapshot.write()  # the user's own model is imported from there
        same = all([_verify(spec, arguments) for spec in specs])  # noqa: C419 (every run is to be reported)
    sys.exit(0 if same else 1)


def _verify(spec: RunSpec, arguments: Namespace) -> bool:
    first, last = _steps(spec, arguments.first, arguments.last)
    ranks = spec.settings.resources.ranks if arguments.ranks is None else arguments.ranks
    if ranks < 1:
        raise UserError("--ranks: must be at least 1")
    for state in map(spec.trajectory.state, (first, last)):
        parts = tuple(part for part in PARTS if state.has(part))
        if parts and (damaged := state.damaged_files(parts)):
            print(f"{spec.name}: the checkpoint of step {state.step} is damaged: {', '.join(damaged)}")
            return False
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


def _steps(spec: RunSpec, first: int | None, last: int | None) -> tuple[int, int]:
    way = spec.trajectory
    saved = [state for state in way.states() if state.record.tensors and state.step > way.start]
    if not saved:
        raise UserError(f"run {spec.name} has saved no step yet")
    starts = [state.step for state in saved if state.resumable and state.step < (last or saved[-1].step)]
    if spec.origin_state is None or spec.origin_state.resumable:
        starts.insert(0, way.start)
    first = max(starts, default=None) if first is None else first
    if first is None or first not in starts:
        raise UserError(f"--from: run {spec.name} can be replayed from these steps: {', '.join(map(str, starts))}")
    ends = [state.step for state in saved if state.step > first]
    if last is not None and last not in ends:
        raise UserError(f"--to: run {spec.name} can be compared at these steps: {', '.join(map(str, ends))}")
    return first, last or ends[0]


def _replay(spec: RunSpec, first: int, last: int, ranks: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        run_file, answer = Path(name, "run.json"), Path(name, "difference.json")
        here = spec.model_copy(update={"engine": spec.engine.model_copy(update={"devices_per_node": ranks})})
        run_file.write_text(here.model_dump_json(by_alias=True), encoding="utf-8")
        subprocess.run([sys.executable, "-m", "training.launch.replay", *map(str, (run_file, first, last, ranks))])
        if not answer.exists():
            raise UserError(f"the replay of run {spec.name} failed; the cause is above")
        return read_json(answer)
