"""Trained weights give the same loss in the engine, in `load_model`, and exported to stock transformers and peft."""

import importlib.util
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engine import tiny
from tests.ranks import on_ranks
from training.evaluation.export.folder import export_model
from training.evaluation.unsharded.model import load_model
from training.evaluation.unsharded.scorer import Scorer
from training.model.build import build_skeleton
from training.trainer.preflight.model import describe_model
from training.trainer.rehearsal.make_believe import fake_tensors, first_rank_of

BATCH = tiny.global_batch(0)
LORA = {"targets": ["q_proj", "v_proj"], "rank": 3}
CASES = {
    "scratch": {"pretrained": None, "model": {"pad_vocabulary_to": 64}},
    "gpt2": {"pretrained": None, "architecture": "gpt2"},
    "mixtral": {"pretrained": None, "architecture": "mixtral"},
    "bf16-true": {"train": {"precision": "bf16-true"}},
    "bf16-mixed": {"train": {"precision": "bf16-mixed"}},
    "frozen": {"model": {"freeze_layers": 1}},
    "grown": {},
}
if importlib.util.find_spec("peft"):
    CASES["lora"] = {"peft": LORA, "train": {"activation_checkpointing": True}}
    CASES["lora-bf16"] = {"peft": LORA, "train": {"precision": "bf16-mixed"}}
    CASES["lora-head"] = {"peft": {"targets": ["lm_head"]}}
    CASES["llama_adapter"] = {"peft": {"method": "llama_adapter", "layers": 2}}
if importlib.util.find_spec("bitsandbytes"):
    CASES |= {bits: {"peft": LORA, "model": {"quantization": bits}} for bits in ("8bit", "4bit")}


def train(spec, folder):
    engine = tiny.start(spec)
    initial, first_loss = tiny.whole(dict(engine.module.named_parameters())), engine.sums(BATCH)["loss"]
    for step in range(4):
        tiny.take_step(engine, step, BATCH)
    tiny.save(engine, folder)
    outcome = {
        "initial": initial,
        "final": tiny.whole(dict(engine.module.named_parameters())),
        "weights": tiny.whole(engine.weights()),
        "state": tiny.whole(engine.optimizer_state()),
        "losses": (first_loss, engine.sums(BATCH)["loss"]),
        "counts": (engine.parameter_count, engine.trainable_count),
    }
    both = (engine, tiny.resume(spec, folder))
    return outcome | {"next": [(tiny.take_step(each, 4), tiny.digest(each.weights())) for each in both]}


def train_all(specs, folder):
    return {case: train(spec, folder / case) for case, spec in specs.items()}


@pytest.fixture(scope="module")
def specs(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    wide = {"hidden_size": 64, "intermediate_size": 64, "tie_word_embeddings": False}
    base = tiny.write_pretrained(folder / "model", "llama", **wide)
    larger = tiny.write_tokenizer(folder / "tokenizer", tiny.VOCABULARY + 6)
    return {
        case: tiny.make_spec(larger if case == "grown" else tokenizer, **{"pretrained": base} | options)
        for case, options in CASES.items()
    }


@pytest.fixture(scope="module")
def outcomes(specs, tmp_path_factory):
    return on_ranks(2, train_all, specs, tmp_path_factory.mktemp("checkpoints"))[0]


def needs(case):
    if case not in CASES:
        pytest.skip("needs bitsandbytes" if case.endswith("bit") else "needs peft")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_learns_resumes_and_evaluates_alike_outside_the_engine(specs, outcomes, case):
    spec, outcome = specs[case], outcomes[case]
    first, last = outcome["losses"]
    assert last < first - 0.01
    assert outcome["next"][0] == outcome["next"][1]
    precision = "fp32" if spec.train.precision == "auto" else spec.train.precision
    model = load_model(spec, outcome["weights"], [tiny.CPU], precision)
    assert Scorer(spec, [tiny.CPU], precision).sums_of(model)(BATCH)["loss"] == pytest.approx(last, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_description_matches_what_is_trained_and_saved(specs, outcomes, case):
    description, outcome = describe_model(specs[case]), outcomes[case]
    assert (description["parameters"], description["trainable"]) == outcome["counts"]
    assert description["weights_bytes"] == sum(tensor.nbytes for tensor in outcome["weights"].values())
    moments = sum(tensor.nbytes for tensor in outcome["state"].values() if tensor.ndim)
    assert description["checkpoint_bytes"] == description["weights_bytes"] + moments
    assert description["embedding_rows"] == {"scratch": 128, "grown": 107}.get(case, tiny.VOCABULARY)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["scratch", "gpt2", "mixtral", "grown", "bf16-true", "lora"])
def test_transformers_loads_the_export(specs, outcomes, case, tmp_path):
    needs(case)
    export_model(specs[case], outcomes[case]["weights"], tmp_path, merge_adapter=True)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert model.config.architectures == [type(model).__name__]
    assert model.dtype == (torch.bfloat16 if case == "bf16-true" else torch.float32)
    assert AutoTokenizer.from_pretrained(tmp_path).eos_token_id == model.config.eos_token_id == 0
    tolerance = 1e-3 if case == "bf16-true" else 1e-5
    assert tiny.plain_loss_sum(model, BATCH).item() == pytest.approx(outcomes[case]["losses"][1], rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["lora", "lora-head", "llama_adapter"])
def test_peft_loads_the_adapter(specs, outcomes, case, tmp_path):
    peft = pytest.importorskip("peft")
    export_model(specs[case], outcomes[case]["weights"], tmp_path, merge_adapter=False)
    base = json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"]
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path).eval()
    assert tiny.plain_loss_sum(model, BATCH).item() == pytest.approx(outcomes[case]["losses"][1], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["frozen", "lora", "llama_adapter", "8bit", "4bit"])
def test_only_what_is_trained_moves_and_has_state(outcomes, case):
    needs(case)
    outcome = outcomes[case]
    moved = {name for name, tensor in outcome["final"].items() if not torch.equal(tensor, outcome["initial"][name])}
    if case == "frozen":
        assert moved == {name for name in outcome["final"] if ".layers.0." not in name}
    else:
        assert moved == {name for name in outcome["final"] if "lora_" in name or "adaption_" in name}
        assert moved == set(outcome["weights"])
    assert {key.partition("/")[0] for key in outcome["state"]} == moved
    if case.endswith("bit"):
        assert any(not tensor.is_floating_point() for tensor in outcome["final"].values())


@pytest.mark.slow
def test_growing_keeps_the_old_rows_and_puts_new_ones_near_their_mean(outcomes):
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, grown = outcomes["frozen"]["initial"][name], outcomes["grown"]["initial"][name]
        assert torch.equal(grown[: len(old)], old)
        assert 0 < (grown[len(old) :] - old.mean(dim=0)).std() < 0.2 * old.std()


def test_another_tokenizer_brings_its_special_ids_and_a_window_reaches_the_export(tokenizer, tmp_path):
    base = tiny.write_pretrained(tmp_path / "base", "qwen2", eos_token_id=9)
    spec = tiny.make_spec(tokenizer, pretrained=base, model={"sliding_window": 3})
    export_model(spec, AutoModelForCausalLM.from_pretrained(base).state_dict(), tmp_path / "out", merge_adapter=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.config.eos_token_id == model.generation_config.eos_token_id == 0
    # Two blocks with a window of three reach four tokens back.
    first, second = model(torch.tensor([[1, 5, 5, 5, 5, 5], [2, 5, 5, 5, 5, 5]])).logits
    assert (first - second).abs().amax(dim=1).gt(1e-6).tolist() == [True] * 5 + [False]


def test_a_model_that_is_dealt_to_several_devices(tokenizer):
    """The devices are make-believe, and refuse an operation on tensors from two of them."""
    settings = tiny.GROUPED | {"num_hidden_layers": 6}
    spec = tiny.make_spec(tokenizer, model={"settings": settings})
    shapes = {name: tensor.shape for name, tensor in build_skeleton(spec, "fp32").named_parameters()}
    gpus = [torch.device("cuda", index) for index in range(3)]
    with first_rank_of(1, "cuda"), fake_tensors(torch.nn.Module(), gpus[0]):
        model = load_model(spec, {name: torch.empty(shape) for name, shape in shapes.items()}, gpus, "bf16-mixed")
        assert model(torch.zeros(1, 4, dtype=torch.int64, device=gpus[0])).logits.device == gpus[0]
    assert [next(block.parameters()).device.index for block in model.model.layers] == [
        0,
        1,
        1,
        1,
        2,
        2,
    ]  # and the rest on 0
