"""The peak memory of a rank: the real engine takes a step on fake tensors, while torch's tracker counts them."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

from training.data.batches.samples import MicroBatch, Sampled
from training.engine.engine import Engine
from training.engine.optim.sharded import local
from training.model.attention import stock_implementation
from training.model.build import build_skeleton
from training.model.structure import blocks_of
from training.model.teacher import teacher_attention, teacher_skeleton
from training.settings.resolved import Backends, EngineSpec
from training.trainer.rehearsal.make_believe import fake_tensors

# A block in the middle, with one before and the two that FSDP treats specially after it.
FEW_BLOCKS = 3
# Of gradient accumulation. The second holds the first one's gradients; what later ones hold beyond that is calculated.
ROUNDS = 2


class _PhaseTracker(MemTracker):
    """Keeps a peak for each phase of a step, because each grows in its own way with the number of blocks."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.peaks: dict[Any, int] = defaultdict(int)
        self.phase: Any = None
        self._device = device

    def __enter__(self) -> "_PhaseTracker":
        super().__enter__()
        self._mod_tracker.__exit__()  # its figures per module refuse a second pass through the model
        return self

    def _update_peak_stats(self, *_: Any) -> None:
        held = self._curr_mem_snap.get(self._device, {}).get("Total", 0)
        self.peaks[self.phase] = max(self.peaks[self.phase], held)

    def begin(self, phase: str) -> None:
        self.phase = phase

    def follow(self, blocks: list[nn.Module]) -> None:
        def mark_backward(phase: str, output: Any) -> None:
            tensor = output[0] if isinstance(output, tuple) else output
            if tensor.requires_grad:
                tensor.register_hook(lambda _: self.begin(phase))

        if blocks:
            blocks[0].register_forward_pre_hook(lambda *_: self.begin("forward"))
            blocks[-1].register_forward_hook(lambda _, __, output: mark_backward("backward", output))
            blocks[0].register_forward_hook(lambda _, __, output: mark_backward("end of backward", output))


def peak_bytes(spec: EngineSpec, backends: Backends, device: torch.device) -> int:
    """Inside `first_rank_of`. A deep model of equal blocks is rehearsed at two small depths, to save time."""
    blocks = blocks_of(_skeleton(spec, backends))
    layouts = {tuple((p.shape, p.requires_grad) for p in block.parameters()) for block in blocks}
    if len(blocks) <= 2 * FEW_BLOCKS or len(layouts) > 1:
        return max(_phase_peaks(spec, backends, device, len(blocks)).values())
    few, more = (_phase_peaks(spec, backends, device, depth) for depth in (FEW_BLOCKS, FEW_BLOCKS + 1))
    return max(few[phase] + (more[phase] - few[phase]) * (len(blocks) - FEW_BLOCKS) for phase in few)


def blank_batches(engine: Engine) -> list[MicroBatch]:
    """Of full length, with a loss on every token."""
    spec = engine.spec
    rows, length = engine.backends.micro_batch_size * spec.sample.rows, spec.sequence_length
    tokens = np.zeros((rows, length), dtype=np.int64)
    positions = np.tile(np.arange(length), (rows, 1)) if spec.isolate_documents else None
    reference = np.zeros(rows, np.float32) if spec.sample.has_reference else None
    sampled = Sampled(*np.zeros((3, tokens.size), np.float32)) if spec.sample.is_sampled else None
    batch = MicroBatch(tokens, tokens, positions, spec.sample.rows > 1, reference, sampled)
    return [batch] * len(engine.micro_batches())


def _phase_peaks(spec: EngineSpec, backends: Backends, device: torch.device, depth: int) -> dict[Any, int]:
    at_once = torch.distributed.get_world_size() // spec.train.context_parallel * backends.micro_batch_size
    rows = max(spec.train.batch_sizes)
    batch = {"global_batch_size": min(rows, ROUNDS * at_once), "batch_ramp": None}
    spec = spec.model_copy(update={"train": spec.train.model_copy(update=batch)})
    # Real compilation needs the device. It only lowers the peak, as do apex and flash-attn's loss.
    backends = backends.model_copy(update={"compile": False, "optimizer": "torch", "loss": "chunked"})
    skeleton = _skeleton(spec, backends)
    for holder in [module for module in skeleton.modules() if isinstance(module, nn.ModuleList)]:
        if list(holder) == blocks_of(skeleton):
            del holder[depth:]
    teacher = None
    if spec.teacher:
        teacher = teacher_skeleton(spec, backends.precision, teacher_attention(spec, backends.attention))
    with fake_tensors(nn.ModuleList([skeleton, teacher or nn.Module()]), device), _PhaseTracker(device) as tracker:
        engine = Engine(spec, backends, device, resuming=True, skeleton=skeleton, teacher_skeleton=teacher)
        tracker.follow(blocks_of(skeleton))
        tracker.peaks.clear()
        engine.step(1, blank_batches(engine), 1, 0.0, before_update=lambda: tracker.begin("update"))
        # The first update has made the optimizer's state, which later steps hold throughout.
        state = sum(local(tensor).nbytes for tensor in engine.optimizer_state().values())
    sums = engine.bytes_between_rounds(rows) - engine.bytes_between_rounds(spec.train.global_batch_size)
    return {phase: peak + (state + sums) * (phase != "update") for phase, peak in tracker.peaks.items()}


def _skeleton(spec: EngineSpec, backends: Backends) -> Any:
    return build_skeleton(spec, backends.precision, stock_implementation(backends.attention))
