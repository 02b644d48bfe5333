"""muP, folded into the weights, against the paper's form with its multipliers written out."""

import pytest
import torch

from tests.engine.tiny import LR, global_batch, make_spec, plain_loss_sum, start, take_step, whole
from tests.ranks import on_ranks
from training.errors import UserError
from training.model.build import build_model

GROWTH, WIDTH = 4, 32
LLAMA = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA |= {"num_key_value_heads": 2, "initializer_range": 0.3}
FAMILIES = {
    "llama": LLAMA | {"tie_word_embeddings": True},
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"head_dim": 16},
    "phi3": LLAMA,
    "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
}


def spec_of(tokenizer, family, base_width, **optimizer):
    model = {"settings": FAMILIES[family], "mup": base_width and {"base_width": base_width}}
    return make_spec(tokenizer, family, model=model, train={"clip_norm": None}, optimizer={"eps": 1e-12} | optimizer)


def by_the_paper(tokenizer, family):
    """Table 8: hidden matrices start at 1/sqrt(m) and learn at 1/m, logits are over m, and attention is over d."""
    model, groups = build_model(spec_of(tokenizer, family, None), "fp32"), []
    for name, weight in model.named_parameters():
        is_hidden = weight.ndim == 2 and (".layers." in name or ".h." in name)
        weight.data /= GROWTH**0.5 if is_hidden else 1
        decay = 0.1 * GROWTH if is_hidden else 0.1 * (name == "lm_head.weight")
        groups.append({"params": [weight], "lr": LR / (GROWTH if is_hidden else 1), "weight_decay": decay})
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits / GROWTH)
    for module in model.modules():
        if hasattr(module, "scaling") and family != "qwen3":  # whose heads have one size at any width
            module.scaling = (16 / GROWTH) ** 0.5 / 16
    return model, torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-12)


def losses_of_both(tokenizer):
    found = {}
    for family in FAMILIES:
        engine, (model, optimizer) = start(spec_of(tokenizer, family, WIDTH // GROWTH)), by_the_paper(tokenizer, family)
        for step in range(1, 7):
            take_step(engine, step)
            (plain_loss_sum(model, global_batch(step)) / global_batch(step).terms).backward()
            optimizer.step()
            optimizer.zero_grad()
        plain = build_model(spec_of(tokenizer, family, None), "fp32")
        plain.load_state_dict(whole(engine.weights()), strict=False)
        tokens = torch.tensor(global_batch(9).input_ids)
        found[family] = (plain(tokens).logits - model(tokens).logits).abs().max().item()
    return found


@pytest.mark.slow
def test_a_plain_model_with_its_weights_computes_what_the_papers_form_has_learned(tokenizer):
    errors = on_ranks(2, losses_of_both, tokenizer)[0]
    assert errors == pytest.approx(dict.fromkeys(FAMILIES, 0), abs=1e-4)


def weights_after_steps(tokenizer):
    found = []
    for base_width, name in [(WIDTH, "adamw"), (None, "adamw"), (WIDTH, "muon"), (None, "muon")]:
        engine = start(spec_of(tokenizer, "llama", base_width, name=name))
        for step in range(3):
            take_step(engine, step)
        found.append(whole(engine.weights()))
    return found


def test_at_the_base_width_it_changes_no_bit(tokenizer):
    weights = on_ranks(1, weights_after_steps, tokenizer)[0]
    torch.testing.assert_close(weights[0::2], weights[1::2], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.architecture": "gemma2"}, "families llama, .* and not for gemma2"),
        ({"model.architecture": None, "model.pretrained": "base"}, "not for a pretrained one"),
        ({"optimizer.name": "opt.py:Opt"}, "not for your own class"),
    ],
)
def test_what_it_does_not_know_is_refused_by_name(new_lab, changes, message):
    with pytest.raises(UserError, match=message):
        new_lab({"model.mup": {"base_width": 8}} | changes).planner()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_check_shows_activations_that_grow_only_without_it(new_lab, capsys, optimizer):
    heads = {"$formula": "model.settings.hidden_size / 8"}
    lab = new_lab({"model.mup": {"base_width": 32}, "model.settings.num_attention_heads": heads})
    lab.set({"optimizer.name": optimizer})
    assert lab.planner().experiment.runs["main"].model.mup.base_heads == 4
    assert lab.samerun("check", "--mup") == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.endswith("x")]
    growth = {" ".join(line.split()[:-5]): float(line.split()[-1][:-1]) for line in lines}
    assert max(growth["last block, muP"], growth["logits, muP"]) < 1.5
    assert growth["last block, plain"] > 4 and growth["logits, plain"] > 2
    assert (lab.results / "mup.png").read_bytes().startswith(b"\x89PNG")
