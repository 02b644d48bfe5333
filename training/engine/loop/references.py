"""Before a run on preference pairs takes a step, its ranks score the pairs with the starting model."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice

import torch
import torch.distributed as dist

from training.data.batches.references import References
from training.data.batches.samples import MicroBatch, stack
from training.engine.between_ranks import Gather, from_first_rank
from training.engine.engine import Engine
from training.engine.loop.feed import Feed
from training.errors import notify
from training.fingerprint import fingerprint
from training.store.hashes import require_unchanged
from training.store.run.spec import RunSpec


def provide_references(
    spec: RunSpec, engine: Engine, step: int, gather: Gather, evaluated: Iterable[MicroBatch] = ()
) -> None:
    """For the steps after `step`, and the `evaluated` pairs. If it is given up, what is done so far is kept."""
    if spec.references is None:
        return
    leads, trajectory = dist.get_rank() == 0, spec.trajectory
    # Rank 0 reads for all, since another run may be adding to the folder.
    references = engine.references = from_first_rank(_read(spec, engine) if leads else None)
    inline = spec.settings.evaluation.inline and spec.evaluation_keys
    demand = fingerprint(trajectory.lineage.parts[-2:], trajectory.name(trajectory.steps), inline)
    if from_first_rank(leads and references.covers(demand, step)):
        return
    missing, count = references.missing(chain(_training_pairs(spec, step), evaluated)), 0
    with ExitStack() as meanwhile:
        meanwhile.callback(references.save)
        # Each pair is scored alone, so that its bits depend on neither its neighbours nor the number of ranks.
        while pairs := list(islice(missing, dist.get_world_size())):
            if step and not count:
                meanwhile.enter_context(engine.with_starting_weights())
                require_unchanged(spec.read_in_place)
            own = pairs[dist.get_rank()] if dist.get_rank() < len(pairs) else None
            if (scores := gather(engine.row_log_probs(own))) is None:
                return
            for pair, log_probs in zip(pairs, scores, strict=False):
                references.add(pair, log_probs, saves=leads)
            count += len(pairs)
    if leads:
        references.note_covered(demand, step)
        notify(f"{spec.name}: scored {count:,} new pairs with the starting model")


def _read(spec: RunSpec, engine: Engine) -> References:
    assert spec.references
    backends, level, on_gpu = engine.backends, spec.engine.determinism, engine.device.type == "cuda"
    device = torch.cuda.get_device_name(engine.device) if on_gpu else [backends.cpu_threads, backends.cpu_kernels]
    return References(spec.references / fingerprint(backends.precision, backends.attention, device, level))


def _training_pairs(spec: RunSpec, after: int) -> Iterator[MicroBatch]:
    feed, seen = Feed(spec), set()
    for step in range(after + 1, spec.trajectory.steps + 1):
        for pair in feed.rows(step):
            if (place := (pair[0].shard.prefix, pair[0].start)) not in seen:
                seen.add(place)
                yield stack([pair], spec.data.settings)
