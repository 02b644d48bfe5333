"""How each `auto` is settled, at a first start and at a restart."""

import pytest
import torch
import torch.distributed as dist

from tests.engine import tiny
from training.engine import backends
from training.engine.backends import Hardware, resolve_backends
from training.engine.micro_batch import choose_micro_batch_size
from training.errors import UserError

GPU, MEMORY = torch.device("cuda"), 80 * 2**30
AUTO = {"micro_batch_size": "auto", "cpu_threads": "auto"}
EXACT = AUTO | {"determinism": "exact"}


@pytest.fixture
def resolve(tokenizer, monkeypatch):
    """Resolves on made-up hardware."""

    def resolve(device, libraries=(), stored=None, ranks=1, **options):
        monkeypatch.setattr(backends, "_common_hardware", lambda *_: Hardware(frozenset(libraries), MEMORY, 6, True))
        monkeypatch.setattr(dist, "get_world_size", lambda: ranks)
        monkeypatch.setattr(dist, "get_rank", lambda: 0)
        return resolve_backends(tiny.make_spec(tokenizer, **{"train": AUTO} | options), device, stored)

    return resolve


def kernels(chosen):
    return chosen.precision, chosen.attention, chosen.optimizer, chosen.loss, chosen.compile


def test_auto_takes_the_fastest_that_is_there(resolve):
    both = backends.GPU_LIBRARIES
    assert kernels(resolve(tiny.CPU)) == ("fp32", "sdpa", "torch", "chunked", False)
    assert kernels(resolve(GPU)) == ("bf16-mixed", "sdpa", "torch", "chunked", True)
    assert kernels(resolve(GPU, both)) == ("bf16-mixed", "flash", "apex", "flash", True)
    assert kernels(resolve(GPU, both, train=EXACT | {"precision": "fp32"})) == ("fp32", "sdpa", "apex", "flash", False)
    assert resolve(GPU, both, train={"precision": "bf16-true"}).optimizer == "torch"
    assert resolve(tiny.CPU, architecture="gemma2").attention == "eager"
    assert (resolve(tiny.CPU).cpu_threads, resolve(tiny.CPU, train=EXACT).cpu_threads) == (6, 1)


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"optimizer": {"backend": "apex"}}, "optimizer.backend"),
        ({"model": {"attention": "flash"}}, "model.attention"),
        ({"train": {"loss_backend": "flash"}}, "train.loss_backend"),
    ],
)
def test_a_named_backend_must_be_there(resolve, options, key):
    with pytest.raises(UserError, match=f"{key}: .* installed"):
        resolve(GPU, **options)


def test_a_restart_keeps_what_was_stored(resolve, capsys):
    plain, tuned = resolve(GPU, ranks=2), resolve(GPU, ["apex"], ranks=2)
    assert resolve(GPU, backends.GPU_LIBRARIES, plain) == plain
    assert resolve(GPU, stored=plain, train={"micro_batch_size": 1}).micro_batch_size == 1
    assert (plain.micro_batch_size, resolve(GPU, stored=plain, ranks=4).micro_batch_size) == (4, 2)
    assert resolve(GPU, stored=tuned) == plain
    assert "started with apex" in capsys.readouterr().err
    with pytest.raises(UserError, match="started with apex"):
        resolve(GPU, stored=tuned, train=EXACT)


def test_the_micro_batch_follows_the_memory_and_under_exact_ignores_the_ranks(tokenizer):
    def size(memory, ranks, **train):
        train = AUTO | {"global_batch_size": 256} | train
        spec = tiny.make_spec(tokenizer, "gpt2", model={"settings": {}}, sequence_length=1024, train=train)
        return choose_micro_batch_size(spec, "bf16-mixed", "cuda", memory, ranks)

    small = MEMORY // 10
    assert 1 < size(small, 8) < size(MEMORY, 8) == size(small, 8, activation_checkpointing=True)
    assert size(MEMORY, 64) == 4
    assert len({size(small, ranks, determinism="exact") for ranks in (1, 3, 64)}) == 1
