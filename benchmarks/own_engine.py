"""samerun's engine as a contender, with whatever its settings come to when they are left out."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count

import numpy as np
import torch

from benchmarks.shapes import DEVICE, ON_GPU
from benchmarks.turns import Contender, Seat
from training.data.batches.samples import MicroBatch
from training.engine.backends import resolve_backends
from training.engine.engine import Engine
from training.engine.hardware import common_hardware
from training.engine.micro_batch import ranks_for_cores
from training.settings.resolved import EngineSpec
from training.store.files import write_json


def spec_of(seat: Seat) -> EngineSpec:
    shape, train, tokenizer = seat.shape, dict(seat.settings), seat.folder / f"tokenizer-{seat.rank}"
    write_json(tokenizer / "tokenizer.json", {"model": {"vocab": {"</s>": 0}}, "added_tokens": []})
    write_json(tokenizer / "tokenizer_config.json", {"eos_token": "</s>"})
    return EngineSpec.model_validate(
        {
            "model": {"architecture": "llama", "settings": shape.settings, "attention": train.pop("attention", "auto")},
            "train": {"steps": 1, "global_batch_size": shape.rows} | train,
            "optimizer": {},
            "seed": 0,
            "sequence_length": shape.length,
            "tokenizer": str(tokenizer),
            "devices_per_node": seat.ranks,
        }
    )


def as_contender(seat: Seat) -> Contender:
    """On as many ranks as a run without `resources` gets."""
    spec = spec_of(seat)
    ranks = ranks_for_cores(spec, seat.cores, {}) if spec.exact and not ON_GPU else 1
    return Contender(f"{__name__}:run", *(replace(seat, rank=rank, ranks=ranks) for rank in range(ranks)))


def steps(seat: Seat) -> Iterator[None]:
    """Trains on random tokens, and yields after each step."""
    shape, spec = seat.shape, spec_of(seat)
    backend = "cpu:gloo,cuda:nccl" if ON_GPU else "gloo"
    torch.distributed.init_process_group(backend, f"file://{seat.folder}/group", rank=seat.rank, world_size=seat.ranks)
    engine = Engine(spec, resolve_backends(spec, common_hardware(DEVICE, seat.ranks), None), DEVICE, resuming=False)
    for step in count():
        tokens = np.random.default_rng(step).integers(shape.settings["vocab_size"], size=(shape.rows, shape.length + 1))
        parts = [tokens[first : first + rows] for first, rows in engine.micro_batches()]
        assert engine.step(
            step, [MicroBatch(each[:, :-1], each[:, 1:], None) for each in parts], shape.tokens, 6e-4
        ).finite
        yield


def run(seat: Seat, next_turn: Callable[[], None]) -> None:
    for _ in steps(seat):
        next_turn()
