"""What cannot work is refused with the key to change, before a weight is allocated."""

import pytest

from tests.engine import tiny
from tests.model import own_code
from training.errors import UserError
from training.settings.train import check_combination
from training.trainer.preflight.model import describe_model

OWN = own_code.__file__
ISOLATED = {"isolate_documents": True}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "lama"}, "model.architecture: .* Did you mean llama"),
        ({"model": {"settings": {"hiden_size": 8}}}, "model.settings.hiden_size: .* Did you mean hidden_size"),
        ({"model": {"settings": {"hidden_size": "wide"}}}, "model.settings: .*hidden_size"),
        ({"model": {"settings": tiny.SMALL | {"num_key_value_heads": 3}}}, "model.settings.num_key_value_heads"),
        ({"architecture": "gpt2", "model": {"settings": {"n_embd": 25}}}, "model.settings: gpt2"),
        ({"architecture": "gpt2", "sequence_length": 17}, "data.sequence_length: .* model.settings.n_positions"),
        ({"model": {"freeze_layers": 3}}, "model.freeze_layers: is 3"),
        ({"model": {"sliding_window": 4}}, "model.sliding_window: llama"),
        ({"architecture": "gemma2", "model": {"attention": "sdpa"}}, "model.attention: gemma2"),
        ({"architecture": "bloom", **ISOLATED}, "data.isolate_documents: bloom"),
        ({"architecture": "mamba", **ISOLATED}, "data.isolate_documents: mamba"),
        ({"architecture": f"{OWN}:Net", **ISOLATED}, "data.isolate_documents: your model"),
        ({"architecture": f"{OWN}:Missing"}, "model.architecture: .* does not define Missing"),
        ({"architecture": "nowhere.py:Net"}, "model.architecture: there is no file"),
        ({"architecture": f"{OWN}:Net", "model": {"settings": {"depth": 2}}}, "model.settings: .*depth"),
        ({"optimizer": {"name": f"{OWN}:Net"}}, "optimizer.name: .* not a subclass"),
        ({"optimizer": {"name": f"{OWN}:Momentum", "settings": {"gamma": 1}}}, "optimizer.settings: .*gamma"),
        ({"peft": {"targets": ["q_proj", "v_prj"]}}, "peft.targets: .* Did you mean v_proj"),
        ({"peft": {"method": "llama_adapter"}}, "peft.layers: is 30"),
        ({"architecture": "phi", "peft": {"method": "llama_adapter", "layers": 1}}, "peft.method: .*phi"),
    ],
)
def test_refused_by_the_description(tokenizer, options, message):
    if "peft" in options:
        pytest.importorskip("peft")
    with pytest.raises(UserError, match=message):
        describe_model(tiny.make_spec(tokenizer, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": {"precision": "bf16"}}, "ambiguous"),
        ({"train": {"steps": None}}, "`steps`, `epochs` or `tokens`"),
        ({"train": {"micro_batch_size": 3}}, "must be a multiple"),
        ({"train": {"determinism": "exact"}, "model": {"attention": "cudnn"}}, "no deterministic backward"),
        ({"model": {"pretrained": "org/model"}}, "not both"),
        ({"pretrained": "folder", "model": {"quantization": "4bit"}}, "needs `peft`"),
        ({"model": {"freeze_layers": 1}, "peft": {}}, "freezes the whole model"),
        ({"model": {"attention": "flash"}, "train": {"precision": "fp32"}}, "needs 16-bit"),
        ({"optimizer": {"kahan": False}}, "needs `name: anyprecision`"),
        ({"optimizer": {"backend": "apex"}, "train": {"precision": "bf16-true"}}, "fp32 moments"),
    ],
)
def test_refused_by_the_settings(tokenizer, options, message):
    with pytest.raises(ValueError, match=message):
        spec = tiny.make_spec(tokenizer, **options)
        check_combination(spec.model, spec.peft, spec.train, spec.optimizer)


@pytest.mark.parametrize("architecture", tiny.SETTINGS)
def test_common_models_can_isolate_documents(tokenizer, architecture):
    assert describe_model(tiny.make_spec(tokenizer, architecture, **ISOLATED))["embedding_rows"] == tiny.VOCABULARY


def test_a_large_model_with_rotary_positions_is_described_at_any_length(tokenizer):
    settings = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8, "rope_theta": 5e5}
    model = {"settings": settings, "sliding_window": 131072}
    spec = tiny.make_spec(tokenizer, model=model, sequence_length=8192, **ISOLATED)
    assert describe_model(spec)["parameters"] == 8_030_261_248  # Llama 3 8B
