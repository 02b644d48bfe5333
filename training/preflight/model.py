"""What a model comes to in parameters and bytes, found without allocating a weight."""

from torch import nn

from training.engine.flops import flops_per_token
from training.errors import UserError
from training.model.build import build_skeleton, embedding_rows
from training.model.checks import check_model
from training.model.config import is_user_model
from training.model.experts import has_routers
from training.model.objectives import check_objective
from training.model.structure import count_parameters, output_layer_of, saved_weights, trainable
from training.model.teacher import check_teacher
from training.optim.choices import check_optimizer, state_bytes
from training.optim.groups import treatments
from training.optim.muon import matrix_names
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
    teacher = {"teacher_parameters": count_parameters(check_teacher(spec))} if spec.teacher else {}
    return teacher | {
        "embedding_rows": embedding_rows(spec, model),
        "parameters": count_parameters(model),
        "non_embedding_parameters": count_parameters(model) - _embedding_parameters(model),
        "flops_per_token": flops_per_token(model, spec.sequence_length),
        "largest_tensor": max(parameter.numel() for parameter in model.parameters()),
        "trainable": sum(parameter.numel() for parameter in trained),
        "weights_bytes": weights_bytes,
        "checkpoint_bytes": weights_bytes + optimizer_bytes,
    }


def model_warnings(spec: EngineSpec) -> list[str]:
    if is_user_model(spec) or not has_routers(model := build_skeleton(spec, "fp32")):
        return []
    config = model.config.get_text_config()
    weight = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", None))
    if weight and getattr(config, "output_router_logits", False):
        return []
    way_on = "Set model.settings.output_router_logits: true and a router_aux_loss_coef above 0"
    return [
        "model: it is a mixture of experts and trains without a balancing loss, so a few experts may get all tokens. "
        f"{way_on if weight is not None else 'transformers has none for this architecture'}; experts.csv shows the load"
    ]


def _embedding_parameters(model: nn.Module) -> int:
    """The tables of tokens and positions, and the output layer. A tied one counts once."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return count_parameters(nn.ModuleList([*tables, output_layer_of(model) or nn.Module()]))
