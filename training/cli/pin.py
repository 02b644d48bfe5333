"""`samerun pin`."""

from argparse import Namespace

from training.cli.common import chosen_specs, open_planner
from training.errors import UserError
from training.store.files import write_text


def main(arguments: Namespace) -> None:
    for spec in chosen_specs(open_planner(arguments), arguments.runs):
        states = spec.trajectory.states()
        if arguments.remove:
            candidates = {state.step: state for state in states if state.pin.exists()}
        else:
            candidates = {state.step: state for state in states if state.has("weights")}
        step = max(candidates, default=None) if arguments.step is None else arguments.step
        if step not in candidates:
            have = ", ".join(map(str, candidates)) or "none"
            raise UserError(f"run {spec.name}: no such step; {'pinned' if arguments.remove else 'kept'} are: {have}")
        if arguments.remove:
            candidates[step].pin.unlink()
        else:
            write_text(candidates[step].pin, "")
        print(f"{spec.name}: step {step} is {'no longer ' if arguments.remove else ''}pinned")
