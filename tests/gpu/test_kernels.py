"""The engine on a real GPU: each tuned kernel against the plain path, and the promises about bits.

Rows are 2,048 tokens long. In short ones each atomic sum has two terms, whose order makes no difference.
"""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist

from tests.engine import tiny
from tests.ranks import on_ranks
from training.engine.hardware import ADA
from training.engine.kernel_trial import repeats_its_bits

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

LENGTH = 2048
LLAMA = {"settings": tiny.GROUPED | {"hidden_size": 128, "intermediate_size": 256}}
PLAIN = {"attention": "eager", "loss": "chunked", "optimizer": "torch", "compile": False}


def on_gpus(ranks, function, *arguments):
    """In fresh processes. NCCL wants a GPU for each rank, so ranks that share one talk through gloo."""
    between_gpus = "nccl" if ranks <= torch.cuda.device_count() else "gloo"
    return on_ranks(ranks, function, *arguments, backend=f"cpu:gloo,cuda:{between_gpus}")[0]


def own_gpu():
    torch.cuda.set_device(index := dist.get_rank() % torch.cuda.device_count())
    return torch.device("cuda", index)


@pytest.fixture
def make_spec(tmp_path):
    tokenizer = tiny.write_tokenizer(tmp_path / "tokenizer")
    return lambda **options: tiny.make_spec(tokenizer, model=LLAMA, sequence_length=LENGTH, **options)


def plain_and_tuned(spec, tuned):
    outcomes = []
    for backends in (PLAIN, PLAIN | tuned):
        engine = tiny.start(spec, own_gpu(), **backends)
        gradients = tiny.step_with_gradients(engine, 0)[1]
        outcomes.append((gradients, [tiny.take_step(engine, 1).loss for _ in range(4)]))
    return outcomes


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize(
    ("tuned", "package"),
    [
        ({"attention": "sdpa"}, "torch"),
        ({"attention": "sdpa", "compile": True}, "triton"),
        ({"attention": "flash"}, "flash_attn"),
        ({"attention": "flash3"}, "flash_attn_interface"),
        ({"attention": "cudnn"}, "torch"),
        ({"loss": "flash"}, "flash_attn"),
        ({"optimizer": "apex"}, "amp_C"),
    ],
    ids=str,
)
def test_a_tuned_kernel_agrees_with_the_plain_path(make_spec, tuned, package, isolated):
    pytest.importorskip(package)
    spec = make_spec(isolate_documents=isolated, train={"determinism": "fast"} if "cudnn" in tuned.values() else {})
    (expected_gradients, expected), (gradients, losses) = on_gpus(1, plain_and_tuned, spec, tuned)
    assert losses == pytest.approx(expected, rel=5e-3)
    for name, reference in expected_gradients.items():
        assert (gradients[name] - reference).norm() < 0.05 * reference.norm(), name


def trial_of_sdpa(spec):
    return repeats_its_bits(spec, own_gpu(), "attention", "sdpa", "bf16-mixed")


@pytest.mark.parametrize("isolated", [False, True])
def test_the_attention_of_last_resort_repeats_its_bits(make_spec, isolated):
    assert on_gpus(1, trial_of_sdpa, make_spec(isolate_documents=isolated))


def train(spec, folder, first_step):
    """Up to step 2, with an empty compile cache. A run from the start saves after its first step."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    engine = tiny.resume(spec, folder, own_gpu()) if first_step else tiny.start(spec, own_gpu())
    if not first_step:
        tiny.take_step(engine, 0)
        tiny.save(engine, folder)
    # Each rank's rows, gathered on the host: DTensor's own collectives need NCCL.
    results, shards = [tiny.take_step(engine, step) for step in (1, 2)], [None] * dist.get_world_size()
    dist.all_gather_object(shards, {name: weight.to_local().cpu() for name, weight in engine.weights().items()})
    return results, tiny.digest({name: torch.cat([shard[name] for shard in shards]) for name in shards[0]})


@pytest.mark.parametrize(
    "options", [{}, {"isolate_documents": True}, {"train": {"compile": False, "clip_norm": 0.05}}], ids=str
)
def test_a_resume_on_one_or_two_ranks_keeps_the_bits(make_spec, tmp_path, options):
    spec = make_spec(**options)
    undisturbed = on_gpus(1, train, spec, tmp_path, 0)
    assert on_gpus(1, train, spec, tmp_path, 1) == undisturbed
    assert on_gpus(2, train, spec, tmp_path, 1) == undisturbed


def step_without_waiting(spec):
    engine = tiny.start(spec, own_gpu(), compile=False)
    tiny.take_step(engine, 0)
    torch.cuda.set_sync_debug_mode("error")
    return tiny.take_step(engine, 1, before_update=lambda: torch.cuda.set_sync_debug_mode("default"))


@pytest.mark.parametrize("isolated", [False, True])
def test_the_passes_of_a_step_never_wait_for_the_device(make_spec, isolated):
    assert on_gpus(1, step_without_waiting, make_spec(isolate_documents=isolated)).finite


def test_fp8_follows_bf16_and_resumes(make_spec, tmp_path):
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < ADA:
        pytest.skip("this GPU has no fp8")
    whole, resumed = (on_gpus(1, train, make_spec(train={"fp8": True}), tmp_path, step) for step in (0, 1))
    (tmp_path / "bf16").mkdir()
    plain = on_gpus(1, train, make_spec(), tmp_path / "bf16", 0)
    assert whole == resumed != plain
    assert [result.loss for result in whole[0]] == pytest.approx([result.loss for result in plain[0]], abs=0.02)
