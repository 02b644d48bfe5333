"""What `micro_batch_size: auto` comes to. It is an estimate: trying sizes out would depend on the free memory."""

from typing import Any

from training.devices.local import host_memory
from training.engine.optim.choices import state_bytes
from training.engine.sharding import SMALL_ON_CPU, ranks_per_replica
from training.model.build import build_skeleton
from training.model.precision import COMPUTE_DTYPE
from training.model.structure import blocks_of, count_parameters
from training.model.teacher import teacher_skeleton
from training.settings.resolved import EngineSpec

# Larger micro-batches than this are no faster.
ENOUGH_TOKENS = {"cpu": 2048, "cuda": 32768}
# Under `exact` the size must suit any later allocation, so it is chosen as if for this many ranks, and on a CPU as if
# each had this much memory.
EXACT_RANKS, EXACT_HOST_BYTES = 8, 16 << 30
USABLE_MEMORY = 0.7
PROCESS_BYTES = 300 << 20


def choose_micro_batch_size(spec: EngineSpec, precision: str, device_type: str, memory: int, ranks: int) -> int:
    if not spec.exact:
        state, token_bytes = estimate_memory(spec, precision, ranks)
        return _best_size(spec, (USABLE_MEMORY * memory - state) / token_bytes, device_type, ranks)
    # Settings that leave the bits alone must not change them by way of this choice.
    train = spec.train.model_copy(update={"sharding": "full", "activation_checkpointing": False})
    state, token_bytes = estimate_memory(spec.model_copy(update={"train": train}), precision, EXACT_RANKS)
    usable = USABLE_MEMORY * (EXACT_HOST_BYTES if device_type == "cpu" else memory)
    tokens = min(usable - state, usable / 2) / token_bytes  # the state may be split over fewer ranks
    size, ranks = _best_size(spec, tokens, device_type, EXACT_RANKS), max(ranks, spec.most_ranks)
    has_work_for_all = spec.train.first_batch_size // size * spec.train.context_parallel >= ranks
    return size if has_work_for_all else _best_size(spec, tokens, device_type, ranks)


def ranks_for_cores(spec: EngineSpec, cores: int, stored: dict[str, Any]) -> int:
    """As many as the cores, the micro-batches and the memory allow. `stored` is what a first start has decided."""
    written = {key: value for key, value in spec.train if value != "auto"}
    chosen: dict[str, Any] = {"precision": "fp32", "cpu_threads": 1} | stored | written
    rows = chosen.get("micro_batch_size") or choose_micro_batch_size(spec, chosen["precision"], "cpu", 0, 1)
    micro_batches = min(spec.train.batch_sizes) // rows
    state, token_bytes = estimate_memory(spec, chosen["precision"], 1)
    is_sharded = spec.train.sharding == "full" and count_parameters(build_skeleton(spec, "fp32")) > SMALL_ON_CPU
    each = PROCESS_BYTES + token_bytes * rows * sample_tokens(spec) + state * (0.25 if is_sharded else 1.5)
    fitting = int((USABLE_MEMORY * host_memory() - state) / each)
    most = max(1, min(cores // chosen["cpu_threads"], micro_batches, fitting))
    per_rank = -(-micro_batches // most)
    return -(-micro_batches // per_rank)  # with more ranks, the busiest would have as many micro-batches


def _best_size(spec: EngineSpec, tokens: float, device_type: str, ranks: int) -> int:
    limit = min(tokens, ENOUGH_TOKENS[device_type]) / sample_tokens(spec)
    ranks = max(ranks // spec.train.context_parallel, 1)  # those that share a micro-batch count as one
    rows = spec.train.first_batch_size  # so that a run with a ramp begins like one without
    sizes = [size for size in range(1, rows + 1) if rows % size == 0 and size <= min(limit, rows / ranks)]
    # The fewest rows on the busiest rank, then the fewest micro-batches.
    return min(sizes, key=lambda size: (-(-rows // size // ranks) * size, -size), default=1)


def sample_tokens(spec: EngineSpec) -> float:
    """How many tokens of a sample one rank holds at most."""
    return spec.sequence_length * spec.sample.rows / spec.train.context_parallel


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
    kept = {False: 1.0, "selective": 0.5, True: 0.05}[spec.train.activation_checkpointing]
    token_bytes = 2 * COMPUTE_DTYPE[precision].itemsize * (kept * sum(blocks) + max(blocks) + 1)
    return state if spec.model.quantization else state / ranks_per_replica(spec, ranks), token_bytes
