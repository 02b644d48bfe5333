"""What a model comes to in parameters and bytes, found without allocating a weight."""

from typing import Any

from torch import nn

from training.errors import UserError
from training.model.build import build_model, build_skeleton, embedding_rows
from training.model.checks import check_model
from training.model.config import balancing_key, count_experts, is_user_model
from training.model.experts import has_routers
from training.model.objectives import check_objective
from training.model.on_disk import large_tensors_on_disk
from training.model.structure import all_weights, count_parameters, output_layer_of, saved_weights, trainable
from training.model.teacher import check_teacher, teacher_spec
from training.optim.choices import check_optimizer, state_bytes
from training.optim.groups import treatments
from training.optim.muon import matrix_names
from training.preflight.work import all_flops_per_token
from training.run.weight_files import tensor_names
from training.settings.resolved import EngineSpec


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
    teacher = check_teacher(spec) if spec.teacher else None
    return ({"teacher_parameters": count_parameters(teacher)} if teacher else {}) | {
        "embedding_rows": embedding_rows(spec, model),
        "parameters": count_parameters(model),
        "non_embedding_parameters": count_parameters(model) - _embedding_parameters(model),
        "flops_per_token": all_flops_per_token(spec, model, teacher),
        "largest_tensor": max(parameter.numel() for parameter in model.parameters()),
        "trainable": sum(parameter.numel() for parameter in trained),
        "weights_bytes": weights_bytes,
        "checkpoint_bytes": weights_bytes + optimizer_bytes,
    }


def require_weights(spec: EngineSpec) -> None:
    """Where the names in the files are not plainly the model's, only transformers can tell, by loading them."""
    for each in [spec, *([teacher_spec(spec)] if spec.teacher else [])]:
        if each.pretrained and not is_user_model(each):
            plain = each.model_copy(
                update={"peft": None, "model": each.model.model_copy(update={"quantization": None})}
            )
            if each.model.settings or all_weights(build_skeleton(plain, "fp32")).keys() - set(
                tensor_names(each.pretrained)
            ):
                with large_tensors_on_disk(None):
                    build_model(plain, "bf16-true")


def _require_balancing(spec: EngineSpec, model: Any) -> None:
    if is_user_model(spec) or spec.peft or not spec.model.balance_experts:
        return
    if (
        has_routers(model)
        and count_experts(config := model.config.get_text_config()) != 1
        and not balancing_key(config)
    ):
        raise UserError(
            f"model.balance_experts: transformers has no balancing loss for {config.model_type}, so a few experts may "
            "get all tokens. Set it to false to train without one; experts.csv shows their load"
        )


def _embedding_parameters(model: nn.Module) -> int:
    """The tables of tokens and positions, and the output layer. A tied one counts once."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return count_parameters(nn.ModuleList([*tables, output_layer_of(model) or nn.Module()]))
