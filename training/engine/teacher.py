"""The teacher beside the model that is trained: frozen, and sharded like it."""

from pathlib import Path
from typing import Any

import torch

from training.engine.initial_weights import fill_initial_weights
from training.engine.sharding import Sharding
from training.model.attention import use_mask_free_attention
from training.model.precision import COMPUTE_DTYPE
from training.model.teacher import teacher_attention, teacher_precision, teacher_skeleton, teacher_spec
from training.model.with_loss import ModelWithLoss
from training.settings.resolved import Backends, EngineSpec


class ShardedTeacher:
    def __init__(
        self, spec: EngineSpec, backends: Backends, device: torch.device, scratch: Path | None, skeleton: Any = None
    ) -> None:
        """A `skeleton` gets no weights."""
        attention, precision = teacher_attention(spec, backends.attention), backends.precision
        model = teacher_skeleton(spec, precision, attention) if skeleton is None else skeleton
        use_mask_free_attention(model.config, attention, spec.sequence_length)
        root = ModelWithLoss(model.requires_grad_(False))
        sharding = Sharding(root, teacher_spec(spec), COMPUTE_DTYPE[precision], device)
        root.fuse_head(device)
        sharding.release_weights()
        if skeleton is None:
            fill_initial_weights(model, teacher_spec(spec), teacher_precision(precision), device, scratch)
        self.head, self.release_weights = root.head, sharding.release_weights
