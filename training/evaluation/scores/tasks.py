"""Benchmark scores from lm-evaluation-harness, and text samples, for a model that is loaded and in eval mode."""

import difflib
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, takewhile
from numbers import Real
from pathlib import Path
from typing import Any
from unittest.mock import patch

from training.data.tokenizing.chat_template import TEMPLATE_DATE
from training.errors import UserError
from training.settings.services import Generation, Tasks

# For a metric whose standard error has no formula, such as perplexity. This many leave it uncertain by about 2%.
BOOTSTRAP_DRAWS = 1000
CACHE_NAMES = ("cache", "past_key_values")  # in newer and older versions of transformers
Answers = dict[str, list[dict[str, Any]]]
"""By task, the harness's record of each item."""


def check_tasks(tasks: Tasks) -> None:
    known = _task_manager(tasks).all_tasks
    for name in tasks.names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean `{close[0]}`?" if close else "A task of your own needs `include_path`."
            raise UserError(f"evaluation.tasks: lm-eval has no task `{name}`. {advice}")


def score_tasks(
    model: Any,
    tokenizer: Any,
    tasks: Tasks,
    batch_size: int,
    *,
    stops: Sequence[int] = (),
    is_chat_model: bool = False,
) -> tuple[list[dict[str, Any]], Answers]:
    """A row (source, metric, value) per score and standard error of each task, subtask and group."""
    check_tasks(tasks)
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    if stops and hasattr(model, "generation_config"):
        model.generation_config.eos_token_id = list(stops)
    in_chat = is_chat_model if tasks.chat is None else tasks.chat
    # The harness keeps its results from any rank but 0, and would fork a process per core for its standard errors.
    with patch.dict(os.environ, LOCAL_RANK="0", DISABLE_MULTIPROC="1"):
        results = simple_evaluate(
            HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=batch_size),
            tasks=list(dict.fromkeys(tasks.names)),
            task_manager=_task_manager(tasks),
            num_fewshot=tasks.num_fewshot,
            limit=tasks.limit,
            apply_chat_template=in_chat,
            fewshot_as_multiturn=in_chat,
            bootstrap_iters=BOOTSTRAP_DRAWS,
        )
    return [
        {"source": task, "metric": metric_name(key), "value": float(value)}
        for task, scores in results["results"].items()
        for key, value in scores.items()
        if "," in key and isinstance(value, Real)
    ], results["samples"]


def texts_of_items(tasks: Tasks) -> dict[str, list[str]]:
    """By task, each item as it is asked, and each of its fields."""
    check_tasks(tasks)
    try:
        loaded = _task_manager(tasks).load(list(dict.fromkeys(tasks.names)))["tasks"]
    except OSError as error:
        raise UserError(
            f"data.decontaminate: cannot read the items of evaluation.tasks ({type(error).__name__})"
        ) from None
    return {
        name: [text for item in task.eval_docs for text in texts_in([task.doc_to_text(item), item])]
        for name, task in sorted(loaded.items())
    }


def texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list | tuple):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in texts_in(each)]
    return [value] if isinstance(value, str) else []


def generate_samples(
    model: Any,
    codec: Any,
    generation: Generation,
    sequence_length: int | None = None,
    *,
    stops: Sequence[int] = (),
    is_chat_model: bool = False,
) -> list[dict[str, str]]:
    """Greedy, and by forward passes alone: a checkpoint's own generation settings have no say.

    A model that does not say how many tokens it takes is shown at most `sequence_length`.
    """
    import torch

    context = getattr(getattr(model, "config", None), "max_position_embeddings", None) or sequence_length or sys.maxsize
    samples = []
    with torch.no_grad():
        for prompt in generation.prompts:
            specials = (token.content for token in codec.added_tokens_decoder.values() if token.special)
            is_plain = not any(special in prompt for special in specials)
            text, turn = prompt, [{"role": "user", "content": prompt}]
            if generation.chat or (generation.chat is None and is_chat_model and is_plain):
                text = codec.apply_chat_template(
                    turn, tokenize=False, add_generation_prompt=True, strftime_now=TEMPLATE_DATE.strftime
                )
            ids = codec.encode(text, add_special_tokens=False)
            if (with_specials := codec.encode(text))[:1] == [codec.bos_token_id] and with_specials[:1] != ids[:1]:
                ids.insert(0, codec.bos_token_id)
            tokens = islice(_greedy_tokens(model, ids, context, len(codec)), generation.max_new_tokens)
            written = list(takewhile(lambda token: token not in (codec.eos_token_id, *stops), tokens))
            # Decoded alone, the continuation could lose its leading space.
            samples.append({"prompt": prompt, "text": codec.decode(ids + written)[len(codec.decode(ids)) :]})
    return samples


def _greedy_tokens(model: Any, prompt: list[int], context: int, vocabulary: int) -> Iterator[int]:
    """A model that hands back a key-value cache reads each token once. Any other reads the whole text each time."""
    import torch
    from transformers import PreTrainedConfig

    takes_cache = isinstance(getattr(model, "config", None), PreTrainedConfig)
    ids, device = list(prompt), next(model.parameters()).device
    past: dict[str, Any] = {}
    while True:
        if past and len(ids) <= context:
            output = model(torch.tensor([ids[-1:]], device=device), use_cache=True, **past)
        else:  # once the text outgrows the context, every token moves to another position, and a cache is of no use
            options = {"use_cache": len(ids) < context} if takes_cache else {}
            output = model(torch.tensor([ids[-context:]], device=device), **options)
        past = {name: part for name, part in output.items() if name in CACHE_NAMES} if isinstance(output, dict) else {}
        # The embedding may be padded beyond the vocabulary.
        ids.append(int(getattr(output, "logits", output)[0, -1, :vocabulary].argmax()))
        yield ids[-1]


def metric_name(key: str) -> str:
    """The harness writes `metric,filter` and `metric_stderr,filter`. `loss` is reserved for the validation sources."""
    metric, _, filter_name = key.partition(",")
    suffix = "_stderr" if metric.endswith("_stderr") else ""
    name = metric.removesuffix(suffix) + ("" if filter_name == "none" else f"/{filter_name}")
    return ("task_loss" if name == "loss" else name) + suffix


def _task_manager(tasks: Tasks) -> Any:
    if tasks.include_path:
        if not Path(tasks.include_path).is_dir():
            raise UserError(f"evaluation.tasks.include_path: there is no folder {tasks.include_path}")
        # Indexing the harness's own thousands of task files takes many seconds.
        local = _index_tasks(tasks.include_path, built_in=False)
        if set(tasks.names) <= set(local.all_subtasks):
            return local
    return _index_tasks(tasks.include_path, built_in=True)


@cache
def _index_tasks(include_path: str | None, *, built_in: bool) -> Any:
    try:
        from lm_eval.tasks import TaskManager
    except ImportError:
        raise UserError("evaluation.tasks needs lm-evaluation-harness: pip install lm-eval accelerate") from None
    return TaskManager(include_path=include_path, include_defaults=built_in)
