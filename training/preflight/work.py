"""The FLOPs that a token costs in all: in the model as it really runs, and in a teacher or a reference model."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from training.engine.flops import flops_per_token
from training.model.build import build_model, embedding_rows
from training.model.config import is_user_model
from training.model.on_disk import large_tensors_on_disk
from training.model.structure import count_parameters, trainable
from training.settings.resolved import EngineSpec


def all_flops_per_token(spec: EngineSpec, skeleton: Any, teacher: Any) -> int:
    """A pass that is not differentiated costs a third. Pairs are scored once, so later epochs cost less."""
    if is_user_model(spec):
        forward = _forward_flops(spec, skeleton)
        trained = sum(each.numel() for each in trainable(skeleton).values()) / count_parameters(skeleton)
        own = round(forward * (2 + trained))
    else:
        own = flops_per_token(skeleton, spec.sequence_length)
        forward = _a_third(skeleton, spec.sequence_length)
    return own + forward * spec.has_pairs + (_a_third(teacher, spec.sequence_length) if teacher else 0)


def _a_third(model: Any, length: int) -> int:
    return flops_per_token(model, length, all_trained=True) // 3


@torch.no_grad()
def _forward_flops(spec: EngineSpec, skeleton: Any) -> int:
    """Counted in a pass, since a user's model may use a weight for some tokens only, or several times."""
    shape, generator = (1, spec.sequence_length), torch.Generator().manual_seed(0)
    tokens = torch.randint(embedding_rows(spec, skeleton), shape, generator=generator)
    try:
        tensors = {name: buffer.to("meta") for name, buffer in skeleton.named_buffers()}
        with torch.device("meta"):
            return _count(lambda: torch.func.functional_call(skeleton, tensors, tokens.to("meta"))) // shape[1]
    except (RuntimeError, NotImplementedError):  # what it computes depends on values
        with large_tensors_on_disk(None):
            model = build_model(spec.model_copy(update={"pretrained": None}), "fp32")
        return _count(lambda: model(tokens)) // shape[1]


def _count(forward: Any) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        forward()
    return counter.get_total_flops()
