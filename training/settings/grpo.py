"""What `objective: {name: grpo}` asks of the other sections."""

from typing import Any

from training.settings.data import Data
from training.settings.model import Model
from training.settings.objective import Objective
from training.settings.train import Train


def with_messages_as_prompts(values: dict[str, Any]) -> dict[str, Any]:
    """Of a run's settings before they are validated: under grpo, `messages: chat` means `prompt: "{chat}"`."""

    def as_prompt(source: Any) -> Any:
        if not (isinstance(source, dict) and isinstance(source.get("messages"), str)) or source.get("prompt"):
            return source
        return source | {"prompt": f"{{{source['messages']}}}", "messages": None}

    match values:
        case {"objective": {"name": "grpo"}, "data": {"sources": dict(sources)} as data}:
            return values | {"data": data | {"sources": {name: as_prompt(each) for name, each in sources.items()}}}
    return values


def check_grpo(objective: Objective, data: Data, model: Model, train: Train, *, rolls_back: bool) -> None:
    """Raises a ValueError with the reason if they do not fit."""
    for name in data.used_sources():
        if objective.samples and not data.sources[name].is_prompt:
            raise ValueError(f"data.sources.{name}: grpo needs prompts alone: `messages`, or `prompt` and no answer")
        if data.sources[name].is_prompt and not objective.samples:
            raise ValueError(f"data.sources.{name}: `prompt` and `completion` go together, except under grpo")
    if not objective.samples:
        return
    group, length = objective.group_size, data.sequence_length
    refusals = {
        f"train.global_batch_size: it counts answers, and must be a multiple of objective.group_size ({group})": (
            train.batch_divisor % group
        ),
        f"data.sequence_length: {length} leaves no room for a prompt beside objective.max_new_tokens "
        f"({objective.max_new_tokens})": length <= objective.max_new_tokens,
        f"data.batching: grpo takes one prompt at a time, and not {data.batching}": (
            data.batching not in ("auto", "padding")
        ),
        "data.isolate_documents: grpo packs nothing": data.isolate_documents,
        "model.architecture: grpo samples with transformers' caches, which your own class lacks": model.user_file(),
        "train.context_parallel: under grpo an answer cannot be split over ranks": train.context_parallel > 1,
        "train.fp8: grpo would sample in other numbers than it trains in": train.fp8,
        "rollback: it looks for spikes of the loss, which under grpo says nothing of the model": rolls_back,
    }
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(reason)
