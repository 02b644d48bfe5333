"""`samerun export`: a kept step as a folder that transformers or peft loads."""

from argparse import Namespace
from pathlib import Path

from training.cli.common import chosen_names, chosen_specs, open_planner
from training.errors import UserError
from training.store.entries import committing
from training.store.model_files import point_to_own_base
from training.store.run.inventory import Inventory, kept_checkpoint


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    names = chosen_names(planner, [arguments.run] if arguments.run else [])
    if len(names) > 1:
        raise UserError(f"name the run to export; there are {', '.join(names)}")
    [spec] = chosen_specs(planner, names)
    checkpoint, settings = kept_checkpoint(Inventory(spec), arguments.step), spec.settings
    averaged = settings.export.ema if arguments.ema is None else arguments.ema
    merge = settings.export.merge_adapter if arguments.merge_adapter is None else arguments.merge_adapter
    if averaged and not settings.train.ema:
        raise UserError(f"--ema: run {spec.name} has no averaged weights, because train.ema is not set")
    if merge and not settings.peft:
        raise UserError(f"--merge-adapter: run {spec.name} trains no adapter")
    folder: Path = arguments.output
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists already and is not an empty folder; nothing was changed")

    from training.launch.stages.export import write_export  # late: torch takes seconds to import

    try:
        with committing(folder.resolve(), sealed=False) as draft:
            write_export(spec, checkpoint, draft, merge=merge, averaged=averaged)
        point_to_own_base(folder)
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror or error}") from None
    print(f"Wrote {'the averaged weights of ' * averaged}step {checkpoint.step} of run {spec.name} to {folder}")
