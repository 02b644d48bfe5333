"""A model trains as its kind needs, and its work is counted as it runs."""

import pytest

from tests.engine import tiny
from tests.ranks import on_ranks
from tests.support.lab import TINY
from training.errors import UserError
from training.model.experts import measure_balance, watching_routers
from training.settings.run import Settings
from training.trainer.preflight.model import describe_model

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": tiny.GROUPED | EXPERTS | {"intermediate_size": 40},
    "jetmoe": {
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_hidden_layers": 1,
        "num_key_value_heads": 1,
        "kv_channels": 12,
    }
    | EXPERTS,
}
ROUTED = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, vocab_size, experts):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 16), nn.Linear(16, vocab_size)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(experts))

    def forward(self, input_ids):
        hidden = self.embedding(input_ids)
        if len(self.experts) == 1:
            return self.head(self.experts[0](hidden))
        mixed = torch.zeros_like(hidden)
        for number, expert in enumerate(self.experts):
            chosen = input_ids % len(self.experts) == number
            mixed[chosen] = expert(hidden[chosen])
        return self.head(mixed)
"""


def router_gradients(specs):
    found = []
    for spec in specs:
        engine = tiny.start(spec)
        with watching_routers(engine.module) as choices:
            gradients = tiny.step_with_gradients(engine, 0)[1]
        assert 0 < measure_balance(choices)["min_load"] <= 1 or measure_balance(choices)["max_load"] > 1
        found.append(
            tiny.digest({name: each for name, each in gradients.items() if "gate." in name or "router" in name})
        )
    return found


@pytest.mark.slow
@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_of_experts_trains_with_its_balancing_loss(tokenizer, family):
    settings = MIXTURES[family]
    models = [
        {"settings": settings},
        {"settings": settings | {"output_router_logits": True}},
        {"settings": settings, "balance_experts": False},
    ]
    default, asked, without = on_ranks(
        1, router_gradients, [tiny.make_spec(tokenizer, family, model=each) for each in models]
    )[0]
    assert default == asked != without


def test_one_for_which_transformers_has_none_is_refused(tokenizer):
    settings = tiny.SMALL | {"num_key_value_heads": 2, "first_k_dense_replace": 0, "n_routed_experts": 8}
    with pytest.raises(UserError, match=r"model.balance_experts: transformers has no balancing loss for deepseek_v3"):
        describe_model(tiny.make_spec(tokenizer, "deepseek_v3", model={"settings": settings}))


def test_flops_are_those_of_the_experts_that_run_and_of_a_teacher_and_a_reference(tokenizer, tmp_path):
    def flops(*arguments, **options):
        return describe_model(tiny.make_spec(tokenizer, *arguments, **options))["flops_per_token"]

    (tmp_path / "net.py").write_text(ROUTED)
    own = [flops(f"{tmp_path}/net.py:Net", model={"settings": {"experts": count}}) for count in (1, 8)]
    assert own == [6 * 16 * (16 + tiny.VOCABULARY)] * 2
    teacher = tiny.write_pretrained(tmp_path / "teacher", "llama")
    assert flops(objective={"name": "distill", "teacher": "it"}, teacher=teacher) == flops() * 4 // 3
    assert flops(objective={"name": "dpo"}, has_pairs=True) == flops() * 4 // 3


PAIRS = {"objective": {"name": "dpo"}, "data": {"sources": {"a": {"path": "a", "chosen": "{a}", "rejected": "{b}"}}}}


@pytest.mark.parametrize(
    ("more", "rate", "warm_up"),
    [
        ({"model": TINY["model"]}, 6e-4, None),
        ({}, 5e-5, 0.05),
        ({"peft": {}}, 2e-4, 0.05),
        (PAIRS, 1e-6, 0.05),
        (PAIRS | {"peft": {}}, 1e-5, 0.05),
        ({"optimizer": {"lr": 1e-3}}, 1e-3, None),
    ],
)
def test_the_default_rate_suits_the_job(more, rate, warm_up):
    settings = Settings.model_validate(TINY | {"model": {"pretrained": "a/b"}, "optimizer": {}, "schedule": {}} | more)
    assert (settings.optimizer.lr, settings.schedule.warmup_ratio) == (rate, warm_up)
