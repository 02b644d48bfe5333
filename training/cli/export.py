"""`samerun export`: any step as a folder that transformers or peft loads."""

import sys
from argparse import Namespace
from pathlib import Path

from training.cli.common import chosen_spec, open_planner
from training.errors import UserError
from training.plan.any_step import checkpoint_at
from training.plan.replays.replay import Replay
from training.store.entries import committing
from training.store.model_files import point_to_own_base
from training.store.run.inventory import Inventory


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments, arguments.profile)
    spec = chosen_spec(planner, arguments.run)
    settings = spec.settings
    averaged = settings.export.ema if arguments.ema is None else arguments.ema
    merge = settings.export.merge_adapter if arguments.merge_adapter is None else arguments.merge_adapter
    if averaged and not settings.train.ema:
        raise UserError(f"--ema: run {spec.name} has no averaged weights, because train.ema is not set")
    if merge and not settings.peft:
        raise UserError(f"--merge-adapter: run {spec.name} trains no adapter")
    folder: Path = arguments.output
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists already and is not an empty folder; nothing was changed")
    checkpoint = checkpoint_at(planner, Inventory(spec), arguments.step, lambda replay: arguments.yes or _ask(replay))

    from training.launch.stages.export import write_export  # late: torch takes seconds to import

    try:
        with committing(folder.resolve(), sealed=False) as draft:
            write_export(spec, checkpoint, draft, merge=merge, averaged=averaged)
        point_to_own_base(folder)
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror or error}") from None
    print(f"Wrote {'the averaged weights of ' * averaged}step {checkpoint.step} of run {spec.name} to {folder}")


def _ask(replay: Replay) -> bool:
    if not sys.stdin.isatty():
        return False
    print(f"Step {replay.last} is not kept, and takes {replay}. Go on? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
