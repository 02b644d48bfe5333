"""What a model comes to in parameters, bytes and FLOPs, found from a skeleton without weights where possible."""

from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from training.engine.grpo.needs import require_cache
from training.engine.optim.choices import check_optimizer, state_bytes
from training.engine.optim.groups import treatments
from training.engine.optim.muon import matrix_names
from training.errors import UserError
from training.model.build import build_model, build_skeleton, embedding_rows
from training.model.checks import check_model
from training.model.config import balancing_key, count_experts, is_user_model, unquantized
from training.model.experts import routers_of
from training.model.objectives import check_objective
from training.model.on_disk import large_tensors_on_disk
from training.model.structure import all_weights, count_parameters, output_layer_of, saved_weights, trainable
from training.model.teacher import check_teacher, teacher_spec
from training.settings.resolved import EngineSpec
from training.store.model_files import tensor_names
from training.trainer.flops import flops_per_token


def describe_model(spec: EngineSpec) -> dict[str, int]:
    """Raises a UserError if the model cannot be trained as set."""
    model = build_skeleton(spec, "fp32" if spec.train.precision == "auto" else spec.train.precision)
    check_model(spec, model)
    check_optimizer(spec.optimizer)
    treatments(model, spec.optimizer)
    matrices = matrix_names(model) if spec.optimizer.name == "muon" else set()
    if spec.optimizer.name == "muon" and not matrices:
        raise UserError("optimizer.name: muon is for the matrices of a model's blocks, and none of those is trained")
    trained = trainable(model).values()
    optimizer_bytes = sum(
        p.nbytes if name in matrices else state_bytes(spec.optimizer, p) for name, p in trainable(model).items()
    )
    weights_bytes = sum(tensor.nbytes for tensor in saved_weights(model).values())
    weights_bytes += 4 * sum(parameter.numel() for parameter in trained) if spec.train.ema else 0
    check_objective(spec, embedding_rows(spec, model))
    _require_balancing(spec, model)
    if spec.sample.is_sampled:
        require_cache(model)
    teacher = check_teacher(spec) if spec.teacher else None
    return ({"teacher_parameters": count_parameters(teacher)} if teacher else {}) | {
        "embedding_rows": embedding_rows(spec, model),
        "parameters": count_parameters(model),
        "non_embedding_parameters": count_parameters(model) - _embedding_parameters(model),
        "flops_per_token": _all_flops_per_token(spec, model, teacher),
        "largest_tensor": max(parameter.numel() for parameter in model.parameters()),
        "trainable": sum(parameter.numel() for parameter in trained),
        "weights_bytes": weights_bytes,
        "checkpoint_bytes": weights_bytes + optimizer_bytes,
    }


def require_weights(spec: EngineSpec) -> None:
    """Where the names in the files are not plainly the model's, only transformers can tell, by loading them."""
    for each in [spec, *([teacher_spec(spec)] if spec.teacher else [])]:
        if each.pretrained and not is_user_model(each):
            plain, folder = unquantized(each).model_copy(update={"peft": None}), each.pretrained
            if each.model.settings or all_weights(build_skeleton(plain, "fp32")).keys() - set(tensor_names(folder)):
                with large_tensors_on_disk(None):
                    build_model(plain, "bf16-true")


def _require_balancing(spec: EngineSpec, model: Any) -> None:
    if is_user_model(spec) or spec.peft or not spec.model.balance_experts or not routers_of(model):
        return
    config = model.config.get_text_config()
    if count_experts(config) != 1 and not balancing_key(config):
        raise UserError(
            f"model.balance_experts: transformers has no balancing loss for {config.model_type}, so a few experts may "
            "get all tokens. Set it to false to train without one; experts.csv shows their load"
        )


def _embedding_parameters(model: nn.Module) -> int:
    """The tables of tokens and positions, and the output layer. A tied one counts once."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return count_parameters(nn.ModuleList([*tables, output_layer_of(model) or nn.Module()]))


def _all_flops_per_token(spec: EngineSpec, skeleton: Any, teacher: Any) -> int:
    """With the teacher, the reference model and the sampling. Pairs are scored once, so later epochs cost less."""
    if is_user_model(spec):
        forward = _forward_flops(spec, skeleton)
        trained = sum(each.numel() for each in trainable(skeleton).values()) / count_parameters(skeleton)
        own = round(forward * (2 + trained))
    else:
        own = flops_per_token(skeleton, spec.sequence_length)
        forward = _inference_flops(skeleton, spec.sequence_length)
    of_teacher = _inference_flops(teacher, spec.sequence_length) if teacher else 0
    passes = spec.sample.has_reference + spec.sample.is_sampled + spec.objective.needs_starting_model
    return own + forward * passes + of_teacher


def _inference_flops(model: Any, length: int) -> int:
    """A pass that is not differentiated costs a third."""
    return flops_per_token(model, length, all_trained=True) // 3


@torch.no_grad()
def _forward_flops(spec: EngineSpec, skeleton: Any) -> int:
    """Counted in a pass, since a user's model may use a weight for some tokens only, or several times."""
    shape, generator = (1, spec.sequence_length), torch.Generator().manual_seed(0)
    tokens = torch.randint(embedding_rows(spec, skeleton), shape, generator=generator)
    try:
        tensors = {name: buffer.to("meta") for name, buffer in skeleton.named_buffers()}
        with torch.device("meta"):
            return _count_flops(lambda: torch.func.functional_call(skeleton, tensors, tokens.to("meta"))) // shape[1]
    except (RuntimeError, NotImplementedError):  # what it computes depends on values
        with large_tensors_on_disk(None):
            model = build_model(spec.model_copy(update={"pretrained": None}), "fp32")
        return _count_flops(lambda: model(tokens)) // shape[1]


def _count_flops(forward: Any) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        forward()
    return counter.get_total_flops()
