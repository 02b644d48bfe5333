"""Loss, gradients and updates agree with plain, unsharded transformers and torch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from tests.engine import tiny
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

NO_DROPOUT = {"gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}}
ISOLATED = [("llama", "auto"), ("llama", "eager"), ("gpt2", "auto"), ("mistral", "auto"), ("gpt_neox", "auto")]
STRATEGIES = ["full", "grad_op", "hybrid", "none"]
STEPS, CLIP, EPS = 3, 0.5, 1e-4  # a large eps keeps Adam from blowing up the rounding of tiny gradients


def first_step(spec):
    engine = tiny.start(spec)
    batch = tiny.global_batch(1, isolated=spec.isolate_documents)
    evaluated = engine.sums(batch if dist.get_rank() == 0 else None)["loss"]
    result, gradients = tiny.step_with_gradients(engine, 1)
    return {"evaluated": evaluated, "result": result, "gradients": gradients, "fused": engine._root.transform}


def first_steps(specs):
    return {name: first_step(spec) for name, spec in specs.items()}


def train_with_each_strategy(tokenizer, folder):
    outcomes = {}
    for sharding in STRATEGIES:
        train = {"sharding": sharding, "clip_norm": CLIP, "global_batch_size": 10}
        spec = tiny.make_spec(tokenizer, pretrained=folder, train=train, optimizer={"eps": EPS}, devices_per_node=2)
        engine, results = tiny.start(spec), []
        for step in range(STEPS):
            results.append(tiny.take_step(engine, step, flag=partial(int, 3 * (dist.get_rank() == step))))
            engine.sums(None)["loss"]
        shard = engine.weights()["model.norm.weight"].to_local()
        outcomes[sharding] = results, tiny.whole(engine.weights()), len(shard), engine.norms()
    return outcomes


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pretrained")
    return {name: tiny.write_pretrained(root / name, name, **NO_DROPOUT.get(name, {})) for name in tiny.SETTINGS}


@pytest.fixture(scope="module")
def outcomes(tokenizer, folders):
    specs = {name: tiny.make_spec(tokenizer, pretrained=folder) for name, folder in folders.items()}
    for name, attention in ISOLATED:
        options = {"model": {"attention": attention}, "isolate_documents": True}
        specs[name, attention] = tiny.make_spec(tokenizer, pretrained=folders[name], **options)
    return {ranks: on_ranks(ranks, first_steps, specs) for ranks in (1, 2)}


def check_first_step(outcomes, key, folder, batch):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    loss_sum, tokens = tiny.plain_loss_sum(model, batch), tiny.supervised(batch)
    objective = loss_sum
    if getattr(model.config, "output_router_logits", False):
        for part in (tiny.rows_of(batch, first, 2) for first in range(0, 8, 2)):
            auxiliary = model(torch.tensor(part.input_ids)).aux_loss
            objective = objective + model.config.router_aux_loss_coef * auxiliary * tiny.supervised(part)
    (objective / tokens).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    for ranks in (1, 2):
        outcome = outcomes[ranks][0][key]
        assert outcome["fused"] is not None
        assert outcome["evaluated"] == pytest.approx(loss_sum.item(), rel=1e-6)
        assert outcome["result"].loss == pytest.approx(loss_sum.item() / tokens, rel=1e-6)
        assert outcome["result"].grad_norm == pytest.approx(norm, rel=1e-5)
        torch.testing.assert_close(outcome["gradients"], gradients, rtol=1e-4, atol=5e-7)
    assert outcomes[2][1][key]["evaluated"] == 0


@pytest.mark.parametrize("name", tiny.SETTINGS)
def test_loss_and_gradients(outcomes, folders, name):
    check_first_step(outcomes, name, folders[name], tiny.global_batch(1))


@pytest.mark.parametrize("key", ISOLATED, ids="-".join)
def test_isolated_documents_are_as_if_alone(outcomes, folders, key):
    check_first_step(outcomes, key, folders[key[0]], tiny.global_batch(1, isolated=True))


def test_every_sharding_strategy_trains_like_plain_torch(tokenizer, folders):
    model = AutoModelForCausalLM.from_pretrained(folders["qwen2"])
    weights = dict(model.named_parameters())
    decayed = {name for name in weights if name.endswith(("proj.weight", "lm_head.weight"))}
    groups = [{"params": [weight], "weight_decay": 0.1 * (name in decayed)} for name, weight in weights.items()]
    optimizer, losses, norms = torch.optim.AdamW(groups, lr=tiny.LR, betas=(0.9, 0.95), eps=EPS), [], []
    for step in range(STEPS):
        batch = tiny.global_batch(step, rows=10)
        optimizer.zero_grad()
        loss = tiny.plain_loss_sum(model, batch) / tiny.supervised(batch)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), CLIP).item())
        optimizer.step()
    assert min(norms) > CLIP

    for outcomes in on_ranks(4, train_with_each_strategy, tokenizer, folders["qwen2"]):
        assert [outcomes[sharding][2] for sharding in STRATEGIES] == [6, 6, 12, 24]
        for results, trained, _, monitored in outcomes.values():
            assert [result.loss for result in results] == pytest.approx(losses, rel=1e-5)
            assert [result.grad_norm for result in results] == pytest.approx(norms, rel=1e-5)
            assert [result.flag for result in results] == [3] * STEPS
            torch.testing.assert_close(trained, weights, rtol=0, atol=3e-6)
            for row, (name, weight) in zip(monitored, trained.items(), strict=True):
                values = weight.abs()
                expected = {"max": values.max(), "mean": values.mean(), "l1": values.sum(), "l2": values.norm()}
                expected = {key: pytest.approx(value.item(), rel=1e-5) for key, value in expected.items()}
                assert row == {"parameter": name, "tensor": "weight", **expected}
