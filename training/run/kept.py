"""The steps of a run whose weights a user can ask for."""

from training.errors import UserError
from training.run.inventory import Inventory
from training.store.checkpoints import Checkpoint


def kept_steps(run: Inventory) -> list[int]:
    return [step for step in run.chain.own if run.kept(step)]


def kept_checkpoint(run: Inventory, step: int | None) -> Checkpoint:
    """Without a step, the newest that is kept."""
    steps, name = kept_steps(run), run.spec.name
    if not steps:
        raise UserError(f"run {name} has no kept step yet")
    if checkpoint := run.kept(steps[-1] if step is None else step):
        return checkpoint
    raise UserError(
        f"run {name}: step {step} is not kept; the kept steps are {', '.join(map(str, steps))}. "
        "To keep more of a run, set checkpoint.keep_every_steps before it trains"
    )
