"""How each `auto` is settled, at a first start and at a restart."""

import pytest
import torch.distributed as dist

from tests.engine import tiny
from training.engine.backends import cost_of_determinism, resolve_backends
from training.engine.hardware import Hardware
from training.engine.micro_batch import choose_micro_batch_size
from training.errors import UserError

MEMORY = 80 * 2**30
CPU, V100, GPU, H100, B200 = None, (7, 0), (8, 0), (9, 0), (10, 0)
BOTH, ALL = ("apex", "flash-attn"), ("apex", "flash-attn", "flash-attn 3")
AUTO = {"micro_batch_size": "auto", "cpu_threads": "auto"}
EXACT, FAST = AUTO | {"determinism": "exact"}, AUTO | {"determinism": "fast"}


@pytest.fixture
def resolve(tokenizer, monkeypatch):
    """Resolves on made-up hardware."""

    def resolve(capability, libraries=(), stored=None, ranks=1, cost=False, trial=lambda *_: True, **options):
        monkeypatch.setattr(dist, "get_world_size", lambda: ranks)
        monkeypatch.setattr(dist, "get_rank", lambda: 0)
        spec = tiny.make_spec(tokenizer, **{"train": AUTO} | options)
        hardware = Hardware("made-up GPU", MEMORY, 6, capability, frozenset(libraries))
        chosen = resolve_backends(spec, hardware, stored, trial)
        return cost_of_determinism(spec, hardware, chosen) if cost else chosen

    return resolve


def kernels(chosen):
    return chosen.precision, chosen.attention, chosen.optimizer, chosen.loss, chosen.compile


def test_auto_takes_the_fastest_that_is_there(resolve):
    assert kernels(resolve(CPU)) == ("fp32", "sdpa", "torch", "chunked", False)
    assert kernels(resolve(GPU)) == ("bf16-mixed", "sdpa", "torch", "chunked", True)
    assert kernels(resolve(GPU, BOTH)) == ("bf16-mixed", "flash", "apex", "flash", True)
    assert kernels(resolve(GPU, BOTH, train=EXACT | {"precision": "fp32"})) == ("fp32", "sdpa", "apex", "flash", True)
    assert resolve(GPU, BOTH, train={"precision": "bf16-true"}).optimizer == "torch"
    assert resolve(CPU, architecture="gemma2").attention == "eager"
    assert resolve(H100, train={"fp8": True}).compile
    assert (resolve(CPU, train=FAST).cpu_threads, resolve(CPU).cpu_threads) == (6, 1)
    assert (resolve(CPU).cpu_kernels, resolve(CPU, ["onednn"]).cpu_kernels) == ("standard", "onednn")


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
    assert resolve(GPU, BOTH, plain) == plain
    assert resolve(GPU, stored=plain, train={"micro_batch_size": 1}).micro_batch_size == 1
    fast = resolve(GPU, ranks=2, train=FAST)
    assert (fast.micro_batch_size, resolve(GPU, stored=fast, ranks=4, train=FAST).micro_batch_size) == (4, 2)
    assert resolve(GPU, stored=fast, ranks=4).micro_batch_size == 4
    assert resolve(GPU, stored=tuned) == plain
    assert "started with apex" in capsys.readouterr().err


def test_a_restart_on_fewer_cores_keeps_its_threads(resolve):
    train = AUTO | {"determinism": "repeatable"}
    on_more_cores = resolve(CPU, train=train).model_copy(update={"cpu_threads": 12})
    assert resolve(CPU, stored=on_more_cores, train=train).cpu_threads == 12


def test_auto_passes_over_a_kernel_that_fails_its_trial(resolve, capsys):
    options = {"model": {"settings": tiny.SIXTEENS}, "trial": lambda field, kernel, _: kernel != "flash3"}
    assert resolve(H100, ALL, **options).attention == "flash"
    assert "flash3 gave other bits when it ran twice" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"model.attention: flash3 gave other bits .* Set it to auto or flash"):
        resolve(H100, ALL, **options | {"model": options["model"] | {"attention": "flash3"}})


def test_the_micro_batch_follows_the_memory_and_under_exact_ignores_the_ranks(tokenizer):
    def size(memory, ranks, **train):
        train = FAST | {"global_batch_size": 256} | train
        spec = tiny.make_spec(tokenizer, "gpt2", model={"settings": {}}, sequence_length=1024, train=train)
        return choose_micro_batch_size(spec, "bf16-mixed", "cuda", memory, ranks)

    small = MEMORY // 10
    assert 1 < size(small, 8) < size(MEMORY, 8) == size(small, 8, activation_checkpointing=True)
    assert size(MEMORY, 64) == 4
    exact = size(MEMORY, 1, determinism="auto")
    assert exact > 4 and {size(MEMORY, ranks, determinism="auto") for ranks in (2, 3, 8, 256 // exact)} == {exact}
    assert size(MEMORY, 64, determinism="auto") == 4  # or some ranks would have no work
    assert size(small, 1, determinism="auto") == size(small, 1, determinism="auto", activation_checkpointing=True)


@pytest.mark.parametrize(
    ("capability", "libraries", "options", "expected"),
    [
        (H100, ALL, {}, "flash3"),
        (H100, BOTH, {}, "flash"),
        (H100, BOTH, {"train": FAST}, "cudnn"),
        (H100, BOTH, {"train": FAST, "isolate_documents": True}, "flash"),
        (H100, (), {}, "sdpa"),
        (B200, ALL, {"train": FAST}, "cudnn"),
        (GPU, ALL, {"train": FAST}, "flash"),
        (V100, ALL, {}, "sdpa"),
    ],
)
def test_attention_is_the_fastest_that_device_and_level_allow(resolve, capability, libraries, options, expected):
    assert resolve(capability, libraries, model={"settings": tiny.SIXTEENS}, **options).attention == expected


def test_the_log_says_what_the_level_costs(resolve):
    assert "flash instead of cudnn" in resolve(H100, BOTH, cost=True)
    assert resolve(H100, train=FAST, cost=True) is resolve(CPU, cost=True) is None


def test_fp8_is_refused_on_a_gpu_without_it(resolve):
    assert resolve((8, 9), train={"fp8": True}).precision == "bf16-mixed"
    with pytest.raises(UserError, match=r"train.fp8: the made-up GPU has no fp8"):
        resolve(GPU, train={"fp8": True})
