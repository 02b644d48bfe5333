"""The engine on real GPUs: each tuned kernel against the plain path, and the promises about bits."""

import pytest
import torch
import torch.distributed as dist
from training.engine.ordered_reduction import add_in_one_kernel, add_one_by_one

from tests.engine import tiny
from tests.ranks import on_ranks
from training.engine.hardware import ADA

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

LLAMA = {"settings": tiny.GROUPED | {"hidden_size": 128, "intermediate_size": 256}}
PLAIN = {"attention": "eager", "loss": "chunked", "optimizer": "torch", "compile": False}


def on_gpus(ranks, function, *arguments):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} CUDA devices")
    return on_ranks(ranks, function, *arguments, backend="cpu:gloo,cuda:nccl")[0]


def own_gpu():
    torch.cuda.set_device(dist.get_rank())
    return torch.device("cuda", dist.get_rank())


@pytest.fixture
def make_spec(tmp_path):
    tokenizer = tiny.write_tokenizer(tmp_path / "tokenizer")
    return lambda **options: tiny.make_spec(tokenizer, model=LLAMA, sequence_length=256, **options)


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
)
def test_a_tuned_kernel_agrees_with_the_plain_path(make_spec, tuned, package, isolated):
    pytest.importorskip(package)
    spec = make_spec(isolate_documents=isolated, train={"determinism": "fast"} if "cudnn" in tuned.values() else {})
    (expected_gradients, expected), (gradients, losses) = on_gpus(1, plain_and_tuned, spec, tuned)
    assert losses == pytest.approx(expected, rel=5e-3)
    for name, reference in expected_gradients.items():
        assert (gradients[name] - reference).norm() < 0.05 * reference.norm(), name


def whole_and_resumed(spec, folder):
    engine = tiny.start(spec, own_gpu())
    tiny.take_step(engine, 0)
    tiny.save(engine, folder)
    both = (engine, tiny.resume(spec, folder, own_gpu()))
    return [([tiny.take_step(each, step) for step in (1, 2)], tiny.digest(each.weights())) for each in both]


@pytest.mark.parametrize("train", [{}, {"determinism": "exact"}, {"determinism": "exact", "compile": True}])
def test_a_resume_keeps_the_bits(make_spec, tmp_path, train):
    whole, resumed = on_gpus(1, whole_and_resumed, make_spec(train=train), tmp_path)
    assert whole == resumed


@pytest.mark.parametrize("compiled", [False, True])
def test_exact_gives_the_same_bits_on_one_and_two_gpus(make_spec, tmp_path, compiled):
    spec = make_spec(train={"determinism": "exact", "clip_norm": 0.05, "compile": compiled})
    assert on_gpus(2, whole_and_resumed, spec, tmp_path / "2") == on_gpus(1, whole_and_resumed, spec, tmp_path / "1")


def step_without_waiting(spec):
    engine = tiny.start(spec, own_gpu(), compile=False)
    tiny.take_step(engine, 0)
    torch.cuda.set_sync_debug_mode("error")
    return tiny.take_step(engine, 1, before_update=lambda: torch.cuda.set_sync_debug_mode("default"))


@pytest.mark.parametrize("isolated", [False, True])
def test_the_passes_of_a_step_never_wait_for_the_device(make_spec, isolated):
    assert on_gpus(1, step_without_waiting, make_spec(isolate_documents=isolated)).finite


def test_one_kernel_adds_the_parts_in_order():
    parts = (torch.randn(512, 100_000, device="cuda") * 10 ** (3 * torch.randn(512, 1, device="cuda"))).bfloat16()
    total, expected, out = torch.randn(3, 100_000, device="cuda")
    add_one_by_one(total, parts, expected)
    add_in_one_kernel(total, parts.float(), out)
    assert out.equal(expected)


def test_fp8_follows_bf16_and_resumes(make_spec, tmp_path):
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < ADA:
        pytest.skip("this GPU has no fp8")
    whole, resumed = on_gpus(1, whole_and_resumed, make_spec(train={"fp8": True}), tmp_path / "fp8")
    plain, _ = on_gpus(1, whole_and_resumed, make_spec(), tmp_path / "bf16")
    assert whole == resumed != plain
    assert [result.loss for result in whole[0]] == pytest.approx([result.loss for result in plain[0]], abs=0.02)
