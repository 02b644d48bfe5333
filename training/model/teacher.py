"""The frozen model that `objective.teacher` names."""

from pathlib import Path
from typing import Any

from training.errors import UserError
from training.model.attention import stock_implementation, supported_backends
from training.model.build import build_skeleton
from training.model.checks import check_model
from training.model.config import build_config, is_user_model, stored_values
from training.model.precision import COMPUTE_DTYPE, cast
from training.settings.model import Model
from training.settings.objective import Objective
from training.settings.resolved import EngineSpec
from training.store.files import read_json


def teacher_spec(spec: EngineSpec) -> EngineSpec:
    """The teacher as if it were the run's own model."""
    train = spec.train.model_copy(update={"fp8": False, "activation_checkpointing": False, "ema": None})
    attention = spec.model.attention if spec.train.context_parallel > 1 else "auto"
    model = Model(pretrained=spec.objective.teacher, attention=attention)
    changes = {"model": model, "pretrained": spec.teacher, "train": train, "peft": None, "teacher": None}
    return spec.model_copy(update=changes | {"objective": Objective()})


def teacher_precision(precision: str) -> str:
    """It is never updated, so it needs no fp32 weights."""
    return "bf16-true" if precision == "bf16-mixed" else precision


def teacher_attention(spec: EngineSpec, of_student: str) -> str:
    supported = supported_backends(build_config(teacher_spec(spec)))
    wanted = ["sdpa", "eager"] if is_user_model(spec) else [of_student, "sdpa", "eager"]
    return next(name for name in wanted if name in supported)


def teacher_skeleton(spec: EngineSpec, precision: str, attention: str = "eager") -> Any:
    model = build_skeleton(teacher_spec(spec), teacher_precision(precision), stock_implementation(attention))
    cast(model.parameters(), COMPUTE_DTYPE[precision])
    return model.eval()


def check_teacher(spec: EngineSpec) -> Any:
    """Returns its skeleton."""
    try:
        model = teacher_skeleton(spec, "fp32")
        check_model(teacher_spec(spec), model)
    except UserError as error:
        raise UserError(f"objective.teacher: {str(error).removeprefix('model.pretrained: ')}") from None
    stored = type(model.config)(**stored_values(str(spec.teacher))).get_text_config().vocab_size
    ours, theirs = (_token_ids(folder) for folder in (spec.tokenizer, str(spec.teacher)))
    ids_differ = theirs and len(ours) > 1 and not ours.items() <= theirs.items()  # `samerun plan` has only one token
    if model.config.get_text_config().vocab_size > stored or ids_differ:
        raise UserError(
            f"objective.teacher: {spec.objective.teacher} has another tokenizer than this run, so its logits are about "
            f"other tokens. Set `tokenizer: {{pretrained: {spec.objective.teacher}}}`"
        )
    return model


def _token_ids(folder: str) -> dict[str, int]:
    """Empty where the files do not say."""
    tokenizer = read_json(Path(folder, "tokenizer.json"))
    vocabulary = tokenizer["model"].get("vocab", {}) if tokenizer else read_json(Path(folder, "vocab.json"), {})
    return vocabulary if isinstance(vocabulary, dict) else {token: index for index, (token, _) in enumerate(vocabulary)}
