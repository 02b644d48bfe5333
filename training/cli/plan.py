"""`samerun plan`: what each run needs and costs, and what of it is stale. It writes nothing to the store."""

import json
import os
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from training.cli.common import chosen_names, chosen_specs, print_table, read_experiment
from training.devices.catalog import GPU_NAMES, find_gpu
from training.errors import UserError
from training.launch.devices import settle_devices
from training.plan.any_step import replay_to
from training.plan.plan import Plan, Planner
from training.plan.staleness import stale_reasons
from training.settings.experiment import Experiment, site_defaults
from training.settings.run import Settings
from training.store.run.inventory import Inventory

GPUS_OF_A_NODE = 8  # for `devices_per_node: auto` on GPUs that are not here


def main(arguments: Namespace) -> None:
    if not 0 < arguments.mfu <= 1:
        raise UserError("--mfu: must be a share of the GPU's peak, such as 0.4")
    planner = Planner(_experiment(arguments), arguments.profile)
    names = chosen_names(planner, arguments.runs)
    if arguments.step is not None:
        _show_replays(planner, names, arguments.step, as_json=arguments.json)
        return
    try:
        plan, obstacle = planner.plan(), []
    except UserError as error:  # such as data that is not there yet, which the model's figures do not need
        plan, obstacle = Plan([]), [str(error)]
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from training.plan.forecast.row import Forecaster

    with tempfile.TemporaryDirectory() as scratch:
        forecaster = Forecaster(planner, plan, arguments.mfu, Path(scratch))
        rows = [forecaster.forecast(name) for name in names]
    for row in rows:
        row["stale"] = obstacle + stale_reasons(row["run"], planner.experiment.runs[row["run"]], plan, planner.results)
    if arguments.json:
        print(json.dumps(rows, indent=1))
    else:
        _print(rows)


def _show_replays(planner: Planner, names: list[str], step: int, *, as_json: bool) -> None:
    rows = []
    for spec in chosen_specs(planner, names):
        replay = replay_to(Inventory(spec), step)
        cost = {"from_step": replay.begin, "device_hours": replay.device_hours} if replay else {"device_hours": 0}
        rows.append({"run": spec.name, "step": step, "kept": not replay, **cost})
        if not as_json:
            asks = " That is above checkpoint.restore_hours." * bool(replay and not replay.is_within_budget)
            print(f"{spec.name}: step {step} {f'takes {replay}' if replay else 'is kept'}.{asks}")
    if as_json:
        print(json.dumps(rows, indent=1))


def _experiment(arguments: Namespace) -> Experiment:
    def on_gpus(run: Settings) -> dict[str, Any]:
        per_node = GPUS_OF_A_NODE if run.resources.devices_per_node == "auto" else run.resources.ranks_per_node
        changes = {"device": "cuda", "gpu": arguments.gpu, "devices_per_node": per_node}
        return {"resources": run.resources.model_copy(update=changes)}

    experiment = read_experiment(arguments, site_defaults(arguments.profile))
    if arguments.gpu and not find_gpu(arguments.gpu):
        raise UserError(f"--gpu: must be {GPU_NAMES}")
    experiment = experiment.with_each_run(on_gpus) if arguments.gpu else experiment
    return settle_devices(experiment, arguments.profile, strict=False)


def _print(rows: list[dict[str, Any]]) -> None:
    from training.trainer.rehearsal.fit import gibibytes

    columns: dict[str, tuple[str, Any]] = {
        "run": ("run", str),
        "parameters": ("parameters", "{:,}".format),
        "non_embedding_parameters": ("non-embedding", "{:,}".format),
        "tokens": ("tokens", "{:,}".format),
        "flops": ("FLOPs", "{:.2e}".format),
        "devices": ("devices", str),
        "memory_bytes": ("memory each", gibibytes),
        "fits": ("fits", lambda fits: "yes" if fits else "no"),
        "device_hours": ("device-hours", lambda hours: f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}"),
        "checkpoint_bytes": ("checkpoint", gibibytes),
    }
    cells = [["-" if row[key] is None else show(row[key]) for key, (_, show) in columns.items()] for row in rows]
    print_table([[title for title, _ in columns.values()], *cells])
    for note in dict.fromkeys(note for row in rows for note in row["notes"]):
        print(note)
    for row in rows:
        print(f"\n{row['run']} is {'stale:' if row['stale'] else 'up to date.'}")
        for reason in row["stale"]:
            print(f"  {reason}")
        if row["advice"]:
            print(f"{row['run']} does not fit: {row['advice']}.")
