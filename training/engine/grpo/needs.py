"""What sampling needs of a model, of the records and of a device, as far as that shows before a job is queued."""

from typing import Any

from training.data.batches.corpus import Corpus
from training.engine.grpo.prompts import Prompts
from training.engine.grpo.reward_functions import Call, check_reward
from training.engine.grpo.sampler import accepted_inputs, cache_name
from training.errors import UserError
from training.model.build import build_skeleton, embedding_rows
from training.model.config import head_size
from training.model.precision import COMPUTE_DTYPE
from training.model.structure import blocks_of, count_parameters, saved_weights
from training.settings.resolved import DataSpec, EngineSpec

BYTES_PER_LOGIT = 32  # the sampler holds four fp32 tensors of that shape, and two of int64


def require_cache(model: Any) -> None:
    has_attention = hasattr(model.config.get_text_config(), "num_attention_heads")  # Mamba's cache is of another kind
    if not (has_attention and cache_name(model) and "attention_mask" in accepted_inputs(model)):
        raise UserError(f"objective.name: grpo samples with a key-value cache, which {model.config.model_type} lacks")


def check_rewards(spec: EngineSpec, data: DataSpec) -> None:
    """On the first record of each source. No reward is called, since it may need what only a node has."""
    for name in data.settings.used_sources() if spec.objective.rewards else ():
        prompt = Prompts(data).read(Corpus(data.sources[name]).document(0))
        for number, reward in enumerate(spec.objective.rewards):
            check_reward(reward, f"objective.rewards.{number}", Call(prompt.asked, prompt.fields, [""], [[]], 0, 0))


def sampling_bytes(spec: EngineSpec, precision: str) -> int:
    """What a device holds while it samples, beside its shards: the whole weights, the cache, a pass, the logits."""
    model, size = build_skeleton(spec, precision), COMPUTE_DTYPE[precision].itemsize
    require_cache(model)
    config, objective = model.config.get_text_config(), spec.objective
    answers = min(objective.answers_at_once(spec.train.first_batch_size), spec.train.global_batch_size)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    layers = config.num_hidden_layers + 1  # one is being copied
    cache = 2 * layers * heads * head_size(config) * answers * spec.sequence_length
    prompt_tokens = answers // objective.group_size * (spec.sequence_length - objective.max_new_tokens)
    one_block = sum(max(each.shape[-2:]) for each in blocks_of(model)[0].parameters() if each.ndim > 1)
    weights = 0 if spec.model.quantization else count_parameters(model)  # a quantized base is whole already
    logits = BYTES_PER_LOGIT * answers * embedding_rows(spec, model)
    return size * (weights + cache + prompt_tokens * one_block) + logits


def starting_model_bytes(spec: EngineSpec, precision: str) -> int:
    """Over all ranks of a replica, for the KL term."""
    weights = saved_weights(build_skeleton(spec, precision)) if spec.objective.needs_starting_model else {}
    return sum(tensor.nbytes for tensor in weights.values())
