"""What `micro_batch_size: auto` comes to. It is an estimate: trying sizes out would depend on the free memory."""

from training.engine.sharding import ranks_per_replica
from training.model.build import build_skeleton
from training.model.precision import COMPUTE_DTYPE
from training.model.structure import blocks_of
from training.model.teacher import teacher_skeleton
from training.optim.choices import state_bytes
from training.settings.resolved import EngineSpec

# Larger micro-batches than this are no faster.
ENOUGH_TOKENS = {"cpu": 2048, "cuda": 32768}
# Under `exact` the size must suit any later allocation, so it is chosen as if for this many ranks.
EXACT_RANKS = 8
USABLE_MEMORY = 0.7


def choose_micro_batch_size(spec: EngineSpec, precision: str, device_type: str, memory: int, ranks: int) -> int:
    ranks = EXACT_RANKS if spec.exact else ranks
    state_share, token_bytes = estimate_memory(spec, precision, ranks)
    free = USABLE_MEMORY * memory - state_share
    if spec.exact:  # the state may be split over fewer ranks than assumed
        free = min(free, 0.5 * USABLE_MEMORY * memory)
    limit = min(free / token_bytes, ENOUGH_TOKENS[device_type]) / sample_tokens(spec)
    ranks = max(ranks // spec.train.context_parallel, 1)  # those that share a micro-batch count as one

    rows = spec.train.first_batch_size  # so that a run with a ramp begins like one without
    sizes = [size for size in range(1, rows + 1) if rows % size == 0 and size <= min(limit, rows / ranks)]
    # The fewest rows on the busiest rank, then the fewest rounds.
    return min(sizes, key=lambda size: (-(-rows // size // ranks) * size, -size), default=1)


def sample_tokens(spec: EngineSpec) -> float:
    """How many tokens of a sample one rank holds at most."""
    return spec.sequence_length * (1 + spec.has_pairs) / spec.train.context_parallel


def estimate_memory(spec: EngineSpec, precision: str, ranks: int) -> tuple[float, float]:
    """A rank's bytes for weights, gradients and the optimizer, and its bytes for each token of a micro-batch."""
    model = build_skeleton(spec, precision)
    state = sum(
        2 * p.nbytes + state_bytes(spec.optimizer, p) if p.requires_grad else p.nbytes for p in model.parameters()
    )
    if spec.train.ema:
        state += 4 * sum(p.numel() for p in model.parameters() if p.requires_grad)
    if spec.teacher:
        state += sum(p.nbytes for p in teacher_skeleton(spec, precision).parameters())
    # A block keeps about two values for each input and output of its matrices.
    blocks = [sum(sum(p.shape[-2:]) for p in b.parameters() if p.ndim > 1) for b in blocks_of(model) or [model]]
    kept_share = {False: 1.0, "selective": 0.5, True: 0.05}[spec.train.activation_checkpointing]
    token_bytes = 2 * COMPUTE_DTYPE[precision].itemsize * (kept_share * sum(blocks) + max(blocks) + 1)
    return state if spec.model.quantization else state / ranks_per_replica(spec, ranks), token_bytes
