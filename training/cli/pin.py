"""`samerun pin`."""

from argparse import Namespace

from training.cli.common import chosen_specs, open_planner
from training.errors import UserError
from training.store.files import write_text
from training.store.run.inventory import Inventory


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    for spec in chosen_specs(planner, arguments.runs):
        planner.open_store()
        own = Inventory(spec).checkpoints
        if arguments.remove:
            stored = [*spec.claim.abandoned(), *spec.trajectory.stored()]
            candidates = {each.step: each for each in stored if each.pin.exists()}
        else:
            candidates = {step: checkpoint for step, checkpoint in own.items() if checkpoint.has("weights")}
        step = max(candidates, default=None) if arguments.step is None else arguments.step
        if step not in candidates:
            have = ", ".join(map(str, candidates)) or "none"
            raise UserError(f"run {spec.name}: no such step; {'pinned' if arguments.remove else 'kept'} are: {have}")
        if arguments.remove:
            candidates[step].pin.unlink()
        else:
            write_text(candidates[step].pin, "")
        print(f"{spec.name}: step {step} is {'no longer ' if arguments.remove else ''}pinned")
