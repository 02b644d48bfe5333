"""Tiny models, made-up batches and a plain reference, for the tests of the model, the optimizers and the engine."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from tokenizers import Tokenizer, models
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from training.data.batches.samples import MicroBatch
from training.data.batches.sizes import batch_size_at
from training.engine.backends import resolve_backends
from training.engine.engine import Engine
from training.engine.hardware import common_hardware
from training.settings.resolved import EngineSpec

CPU = torch.device("cpu")
VOCABULARY, LENGTH, LR = 101, 12, 3e-3
SMALL = {"hidden_size": 24, "intermediate_size": 38, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = SMALL | {"num_key_value_heads": 1}
SIXTEENS = GROUPED | {"hidden_size": 32, "intermediate_size": 48}  # sizes that fp8 and flash-attn 3 take
SETTINGS = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 22, "n_layer": 2, "n_head": 2, "n_positions": 16},
    "gpt_neox": SMALL | {"partial_rotary_factor": 0.5},
    "phi": SMALL,
    "mistral": GROUPED | {"sliding_window": 5},
    "qwen2": GROUPED,
    "gemma2": GROUPED | {"head_dim": 12, "final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5},
    "mixtral": GROUPED | {"intermediate_size": 40, "num_local_experts": 3, "output_router_logits": True},
    "cohere": GROUPED | {"logit_scale": 3.0},
    "granite": GROUPED | {"logits_scaling": 0.25},
}


def write_tokenizer(folder, size=VOCABULARY):
    words = {f"w{index}": index for index in range(size)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, "w1")), eos_token="w0")
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_pretrained(folder, architecture, **settings):
    """A model made by plain transformers, with no parameter left at its special initial value."""
    torch.manual_seed(0)
    ids = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(architecture, **ids | SETTINGS[architecture] | settings)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


def make_spec(tokenizer, architecture="llama", *, pretrained=None, model=None, train=None, optimizer=None, **rest):
    origin = {"architecture": architecture, "settings": SETTINGS.get(architecture, {})}
    return EngineSpec(
        model=({"pretrained": pretrained} if pretrained else origin) | (model or {}),
        train={"steps": 9, "global_batch_size": 8, "micro_batch_size": 2, "cpu_threads": 1} | (train or {}),
        optimizer=optimizer or {},
        tokenizer=tokenizer,
        pretrained=pretrained,
        **{"seed": 7, "sequence_length": LENGTH} | rest,
    )


def start(spec, device=CPU, *, resuming=False, **backends):
    return Engine(
        spec,
        resolve_backends(spec, common_hardware(device, 1), None).model_copy(update=backends),
        device,
        resuming=resuming,
    )


def global_batch(step, rows=8, length=LENGTH, *, isolated=False):
    """Rows differ in their number of supervised tokens, and rows 2 and 3 have none."""
    random = np.random.default_rng(step)
    tokens = random.integers(VOCABULARY, size=(rows, length + 1))
    targets = np.where(random.random((rows, length)) < 0.3, -100, tokens[:, 1:])
    targets[2:4] = -100
    cuts = random.integers(1, length, size=rows)
    positions = np.array([[*range(cut), *range(length - cut)] for cut in cuts]) if isolated else None
    return MicroBatch(input_ids=tokens[:, :-1].copy(), targets=targets, position_ids=positions)


def paired(batch):
    """With made-up references, near what an untrained model gives."""
    reference = (batch.targets != -100).sum(axis=1) * -np.log(VOCABULARY)
    return replace(batch, is_paired=True, reference=reference.astype(np.float32))


def rows_of(batch, first, rows):
    part = slice(first * (1 + batch.is_paired), (first + rows) * (1 + batch.is_paired))
    return replace(batch, **{name: value[part] for name, value in vars(batch).items() if isinstance(value, np.ndarray)})


def supervised(batch):
    return int((batch.targets != -100).sum())


def take_step(engine, step, batch=None, lr=LR, **options):
    spec = engine.spec
    batch = batch or global_batch(
        step, batch_size_at(spec.train, step), spec.sequence_length, isolated=spec.isolate_documents
    )
    if spec.has_pairs and not batch.is_paired:
        batch = paired(global_batch(step, 2 * len(batch.targets), spec.sequence_length))
    parts = [rows_of(batch, *part) for part in engine.micro_batches(step)]
    return engine.step(step, parts, batch.terms, lr, **options)


def step_with_gradients(engine, step, **options):
    gradients = {}

    def keep():
        gradients.update(whole({name: p.grad for name, p in engine.module.named_parameters() if p.grad is not None}))

    return take_step(engine, step, before_update=keep, **options), gradients


def whole(tensors):
    return {
        name: (t.full_tensor() if isinstance(t, DTensor) else t).detach().cpu().clone() for name, t in tensors.items()
    }


def digest(tensors):
    parts = [tensor.flatten().view(torch.uint8).numpy().tobytes() for _, tensor in sorted(whole(tensors).items())]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def save(engine, folder):
    dcp.save(engine.weights(), checkpoint_id=Path(folder, "weights"))
    dcp.save(engine.optimizer_state(), checkpoint_id=Path(folder, "optimizer"))


def resume(spec, folder, device=CPU, **backends):
    engine = start(spec, device, resuming=True, **backends)
    dcp.load(engine.weights(), checkpoint_id=Path(folder, "weights"))
    entries = dcp.FileSystemReader(Path(folder, "optimizer")).read_metadata().state_dict_metadata
    stored = {key: (entry.size, entry.properties.dtype) for key, entry in entries.items()}
    engine.load_optimizer_state(stored, lambda tensors: dcp.load(tensors, checkpoint_id=Path(folder, "optimizer")))
    return engine


def plain_loss_sum(model, batch):
    """Plain transformers. Packed documents go through the model one at a time."""
    total = 0.0
    for row, (ids, targets) in enumerate(zip(torch.tensor(batch.input_ids), torch.tensor(batch.targets), strict=True)):
        cuts = [] if batch.position_ids is None else np.flatnonzero(batch.position_ids[row] == 0)[1:].tolist()
        logits = torch.cat([model(input_ids=document[None]).logits[0] for document in ids.tensor_split(cuts)])
        total = total + torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
    return total
