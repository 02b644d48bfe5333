"""The numbers of nodes that a run may train on."""

from training.errors import UserError
from training.store.backends import read_backends
from training.store.run.spec import RunSpec


def sizes_of(spec: RunSpec) -> list[int]:
    """What `micro_batch_size: auto` came to is known from the run's first start on."""
    kept = read_backends(spec.trajectory.lineage, spec.settings.resources.device) or {}
    return spec.settings.busy_sizes(kept.get("micro_batch_size", 1)) or spec.settings.busy_sizes()


def require_enough_micro_batches(spec: RunSpec) -> None:
    """Under `exact`, their size stays what the first start has made it."""
    train, resources = spec.engine.train, spec.settings.resources
    kept = read_backends(spec.trajectory.lineage, resources.device)
    if not (kept and spec.engine.exact and train.micro_batch_size == "auto"):
        return
    most = min(train.batch_sizes) // kept["micro_batch_size"] * train.context_parallel
    if (ranks := sizes_of(spec)[0] * resources.ranks_per_node) > most:
        raise UserError(
            f"resources: {ranks} ranks, but run {spec.name} began with micro-batches of {kept['micro_batch_size']}, "
            f"which are work for {most}. Use at most that many, or set a smaller train.micro_batch_size, which "
            "gives other bits and so starts a new run"
        )
