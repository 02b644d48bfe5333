"""The default, `determinism: exact`, gives the same bits on any number of ranks, and across a change of ranks."""

from unittest import mock

import pytest
import torch

from tests.engine.tiny import SIXTEENS, digest, make_spec, resume, save, start, take_step, write_pretrained
from tests.model import own_code
from tests.ranks import on_ranks
from training.engine import engine as engine_module
from training.engine import sharding
from training.engine.reduction.methods import Reduction

STEPS, CLIP = 3, 0.05
# Five micro-batches make the last round uneven on 2, 3 and 4 ranks.
EXACT = {"global_batch_size": 10, "clip_norm": CLIP}
CASES = {
    "llama-fp32": {},
    "llama-bf16-mixed": {"train": {"precision": "bf16-mixed"}},
    "llama-bf16-true": {"train": {"precision": "bf16-true"}},
    "llama-anyprecision": {"train": {"precision": "bf16-true"}, "optimizer": {"name": "anyprecision"}},
    "llama-isolated": {"isolate_documents": True},
    "gpt2-fp32": {"architecture": "gpt2"},
    "gpt2-bf16-mixed": {"architecture": "gpt2", "train": {"precision": "bf16-mixed"}},
    "gpt2-fp16-mixed": {"architecture": "gpt2", "train": {"precision": "fp16-mixed"}},
    "gpt2-recomputed": {"architecture": "gpt2", "train": {"activation_checkpointing": True}},
    "gpt2-selective": {"architecture": "gpt2", "train": {"activation_checkpointing": "selective"}},
    "mixtral": {"architecture": "mixtral"},
    "llama-muon": {"optimizer": {"name": "muon", "groups": [{"match": "*embed*", "lr_scale": 0.1}]}},
    "gpt2-mup": {"architecture": "gpt2", "model": {"mup": {"base_width": 6}}},
    "mixtral-muon": {"architecture": "mixtral", "optimizer": {"name": "muon"}},
    "gpt2-onednn": {"architecture": "gpt2", "train": {"cpu_kernels": "onednn"}},
    "llama-fp8": {"model": {"settings": SIXTEENS}, "train": {"fp8": True, "precision": "bf16-mixed"}},
    "z-loss": {"objective": {"z_loss": 0.01}, "train": {"precision": "fp16-mixed"}},
    "dpo": {"architecture": "gpt2", "objective": {"name": "dpo"}, "has_pairs": True},
    "distill": {"objective": {"name": "distill", "teacher": "it"}, "train": {"precision": "bf16-mixed"}},
    "own objective": {"objective": {"name": f"{own_code.__file__}:Focal", "settings": {"gamma": 2}}},
    "average and ramp": {"train": {"ema": 0.9, "batch_ramp": {0: 8, 1: 10}, "precision": "bf16-true"}},
}
RESUMED = [
    "distill",
    "average and ramp",
    "gpt2-fp32",
    "gpt2-fp16-mixed",
    "llama-anyprecision",
    "llama-fp8",
    "llama-muon",
]


def spec_of(tokenizer, case):
    teacher = {"teacher": f"{tokenizer}/teacher"} if case == "distill" else {}
    return make_spec(tokenizer, **teacher | CASES[case] | {"train": EXACT | CASES[case].get("train", {})})


def outcome(engine, steps):
    results = [take_step(engine, step) for step in steps]
    return {"results": results, "state": digest(engine.weights() | engine.optimizer_state())}


def run_cases(tokenizer):
    outcomes = {case: outcome(start(spec_of(tokenizer, case)), range(STEPS)) for case in CASES}
    with mock.patch.object(engine_module, "build_reduction", lambda sharding, *_: Reduction(sharding)):
        engine = start(spec_of(tokenizer, "llama-fp32"))
    return outcomes | {"stock": outcome(engine, range(STEPS))}


def run_cases_as_small_models(tokenizer):
    with mock.patch.object(sharding, "SMALL_ON_CPU", 10**6):
        assert start(spec_of(tokenizer, "llama-fp32"))._sharding.keeps_weights
        return {case: outcome(start(spec_of(tokenizer, case)), range(STEPS)) for case in CASES}


def run_one_step(tokenizer, folder, step):
    outcomes = {}
    for case in RESUMED:
        spec = spec_of(tokenizer, case)
        engine = resume(spec, folder / f"{case}-{step}") if step else start(spec)
        outcomes[case] = outcome(engine, [step])
        save(engine, folder / f"{case}-{step + 1}")
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tokenizer):
    write_pretrained(f"{tokenizer}/teacher", "qwen2")
    return {ranks: on_ranks(ranks, run_cases, tokenizer) for ranks in (1, 2, 3, 4)}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_same_bits_on_one_to_four_ranks(outcomes, case):
    expected = outcomes[1][0][case]
    assert all(result.finite and result.grad_norm > CLIP for result in expected["results"])
    for ranks in (2, 3, 4):
        assert [outcome[case] for outcome in outcomes[ranks]] == [expected] * ranks


@pytest.mark.slow
def test_weights_that_stay_gathered_give_the_same_bits(outcomes, tokenizer):
    expected = {case: outcomes[1][0][case] for case in CASES}
    assert on_ranks(3, run_cases_as_small_models, tokenizer) == [expected] * 3


@pytest.mark.slow
def test_stock_reduction_follows_the_same_curve_with_bits_that_depend_on_the_ranks(outcomes):
    expected, stock = outcomes[1][0]["llama-fp32"], [outcomes[ranks][0]["stock"] for ranks in (1, 2, 3)]
    assert len({each["state"] for each in stock}) == 3
    for each in stock:
        assert each["results"][-1].loss == pytest.approx(expected["results"][-1].loss, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt2-recomputed", "gpt2-selective"])
def test_activation_checkpointing_keeps_the_bits_under_dropout(outcomes, case):
    assert outcomes[2][0][case] == outcomes[2][0]["gpt2-fp32"]


@pytest.mark.slow
def test_a_run_that_goes_from_two_to_three_to_one_rank(outcomes, tokenizer, tmp_path):
    parts = [on_ranks(ranks, run_one_step, tokenizer, tmp_path, step)[0] for step, ranks in enumerate((2, 3, 1))]
    for case in RESUMED:
        assert [part[case]["results"][0] for part in parts] == outcomes[1][0][case]["results"]
        assert parts[-1][case]["state"] == outcomes[1][0][case]["state"]


def products_of_a_step(tokenizer):
    counts = []
    for kernels in ("onednn", "standard"):
        engine = start(make_spec(tokenizer, train={"cpu_kernels": kernels}))
        with torch.profiler.profile() as profile:
            take_step(engine, 0)
        names = [event.name for event in profile.events()]
        counts.append((names.count("mkldnn::_linear_pointwise"), names.count("aten::mm")))
    return counts


@pytest.mark.slow
def test_onednn_takes_the_products_and_follows_the_same_curve(outcomes, tokenizer):
    (taken, products), (taken_otherwise, _) = on_ranks(1, products_of_a_step, tokenizer)[0]
    assert taken > 0.95 * products > 100 and not taken_otherwise  # a product without elements is left to torch
    standard, onednn = outcomes[1][0]["gpt2-fp32"], outcomes[1][0]["gpt2-onednn"]
    for ours, expected in zip(onednn["results"], standard["results"], strict=True):
        assert (ours.loss, ours.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-5)


COMPILED = {
    "plain": {},
    "recomputed": {"train": {"activation_checkpointing": True}},
    "isolated": {"isolate_documents": True},
    "fp8": {"model": {"settings": SIXTEENS}, "train": {"fp8": True}},
}


def run_compiled(tokenizer):
    found, graphs = {}, torch._dynamo.utils.counters["stats"]
    for name, case in COMPILED.items():
        torch.compiler.reset()
        graphs.clear()
        train = EXACT | {"compile": True, "precision": "bf16-mixed"} | case.get("train", {})
        found[name] = outcome(start(make_spec(tokenizer, **case | {"train": train})), range(2)), graphs["unique_graphs"]
    return found


@pytest.fixture(scope="module")
def compiled(tokenizer):
    return {ranks: on_ranks(ranks, run_compiled, tokenizer)[0] for ranks in (1, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("case", COMPILED)
def test_compiled_blocks_give_the_same_bits_on_one_and_three_ranks(compiled, case):
    assert compiled[1][case][0] == compiled[3][case][0] and compiled[1][case][1]


@pytest.mark.slow
def test_recomputing_a_compiled_block_keeps_its_bits(compiled):
    assert compiled[1]["recomputed"][0] == compiled[1]["plain"][0]


@pytest.mark.slow
def test_isolated_documents_break_no_graph(compiled, outcomes):
    assert compiled[1]["isolated"][1] == compiled[1]["plain"][1]
    expected = outcomes[1][0]["llama-isolated"]["results"][1].loss
    assert compiled[1]["isolated"][0]["results"][1].loss == pytest.approx(expected, rel=1e-3)
