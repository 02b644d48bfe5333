"""AnyPrecision AdamW, the decay groups, the loss scaler and the gradient norm, each against torch or a formula."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import GPT2Config, GPT2LMHeadModel

from tests.ranks import on_ranks
from training.engine.optim.choices import build_optimizer
from training.engine.optim.gradient_norm import order_free_norm, plain_norm
from training.engine.optim.groups import undecayed_names
from training.engine.optim.loss_scaler import LossScaler
from training.settings.optimizer import Optimizer


def anyprecision(weight, decay, **settings):
    groups = [{"params": [weight], "weight_decay": decay}]
    return build_optimizer(groups, Optimizer(name="anyprecision", **settings), "torch", False)


@pytest.mark.parametrize("kahan", [False, True])
def test_anyprecision_with_fp32_state_follows_adamw(kahan):
    torch.manual_seed(0)
    ours = torch.randn(300)
    theirs = ours.clone()
    dtypes = dict.fromkeys(["momentum_dtype", "variance_dtype", "compensation_dtype"], "float32")
    optimizers = [
        anyprecision(ours, 0.1, lr=0.01, eps=1e-3, kahan=kahan, **dtypes),
        torch.optim.AdamW([theirs], lr=0.01, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1),
    ]
    for _ in range(50):
        ours.grad = theirs.grad = torch.randn(300)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("kahan", "expected"), [(True, 0.1 - 1000 * 2e-5), (False, 0.1)])
def test_small_updates_to_bf16_weights_add_up_only_with_kahan(kahan, expected):
    weight = torch.full((4,), 0.1, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    optimizer = anyprecision(weight, 0.0, lr=2e-5, kahan=kahan)
    for _ in range(1000):
        optimizer.step()
    assert weight.tolist() == pytest.approx([expected] * 4, abs=1e-3)
    assert {value.dtype for value in optimizer.state[weight].values() if value.ndim} == {torch.bfloat16}


def test_each_kind_of_parameter_can_be_spared_from_decay():
    model = GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1))
    names = dict(model.named_parameters())
    assert undecayed_names(model, []) == set()
    assert undecayed_names(model, ["bias"]) == {name for name in names if name.endswith(".bias")}
    assert undecayed_names(model, ["norm"]) == {name for name in names if ".ln_" in name}
    assert undecayed_names(model, ["embedding"]) == {"transformer.wte.weight", "transformer.wpe.weight"}


def test_the_loss_scale_follows_torch():
    weight = torch.zeros(1)
    ours, theirs, optimizer = LossScaler(), torch.amp.GradScaler("cpu"), torch.optim.SGD([weight])
    theirs.scale(weight)
    for step in range(2020):
        weight.grad = torch.full((1,), math.inf if step in (3, 4, 2010) else 1.0)
        theirs.step(optimizer)
        theirs.update()
        ours.update(overflowed=step in (3, 4, 2010))
        assert ours.scale == theirs.get_scale()


def gradient_sets():
    torch.manual_seed(0)
    spiked = torch.randn(70_001, 3) * 1e-3
    spiked[5, 1] = -2
    usual = [torch.randn(7, 5), torch.zeros(4), torch.randn(1, 9), torch.randn(33).bfloat16()]
    return [usual, [spiked], [torch.ones(2**17 - 1) * 0.999], [torch.randn(9) * 1e-15], [torch.randn(9) * 1e15]]


def sharded_norms():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    sets = [[distribute_tensor(tensor, mesh, [Shard(0)]) for tensor in tensors] for tensors in gradient_sets()]
    return [[norm(gradients, mesh.get_group()).item() for gradients in sets] for norm in (order_free_norm, plain_norm)]


@pytest.mark.slow
def test_the_gradient_norm_is_accurate_and_can_ignore_the_sharding():
    expected = [math.sqrt(sum(tensor.double().square().sum() for tensor in tensors)) for tensors in gradient_sets()]
    (alone, _), (order_free, plain) = on_ranks(1, sharded_norms)[0], on_ranks(3, sharded_norms)[0]
    assert order_free == alone == pytest.approx(expected, rel=1e-6, abs=0)
    assert plain == pytest.approx(expected, rel=1e-4, abs=0)
