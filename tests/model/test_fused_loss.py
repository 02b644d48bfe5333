"""The fused output layer and loss against autograd in float64."""

import pytest
import torch

from training.model import fused_loss
from training.model.fused_loss import linear_cross_entropy
from training.model.loss_kernels import LogitTransform, fusable_kernel, log_softmax_kernel, softmax_kernel

FACTOR = 0.01


@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.5, None), (2.0, 3.0)])
@pytest.mark.parametrize(
    ("dtype", "spread"), [(torch.float32, 1), (torch.float32, 60), (torch.bfloat16, 1), (torch.float16, 1)]
)
@pytest.mark.parametrize("kernel", [softmax_kernel, log_softmax_kernel, fusable_kernel])
def test_loss_and_gradients_over_several_chunks(monkeypatch, kernel, dtype, spread, scale, cap):
    monkeypatch.setitem(fused_loss.LOGITS_PER_CHUNK, "cpu", 1)
    torch.manual_seed(0)
    ours = [
        tensor.to(dtype).requires_grad_()
        for tensor in (torch.randn(300, 8) * spread, torch.randn(37, 8), torch.randn(37))
    ]
    theirs = [tensor.detach().double().requires_grad_() for tensor in ours]
    targets = torch.randint(37, (300,))

    logits = torch.nn.functional.linear(*theirs) * scale
    expected = torch.nn.functional.cross_entropy(
        (logits / cap).tanh() * cap if cap else logits, targets, reduction="sum"
    )
    (3 * FACTOR * expected).backward()
    arguments = (*ours, targets, LogitTransform(scale, cap), FACTOR, kernel)
    objective, loss = linear_cross_entropy(*arguments)
    (3 * objective).backward()
    with torch.no_grad():
        evaluated = linear_cross_entropy(*arguments)[1]

    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    assert [loss.item(), evaluated.item()] == pytest.approx([expected.item()] * 2, rel=tolerance / 10)
    for mine, reference in zip(ours, theirs, strict=True):
        assert (mine.grad - reference.grad).norm() < tolerance * reference.grad.norm()


@pytest.mark.parametrize("gap", [80.0, 87.0, 88.0, 100.0, 103.0, 105.0, 1e4])
def test_the_loss_of_a_token_whose_probability_underflows(gap):
    hidden, weight = torch.tensor([[gap]], requires_grad=True), torch.tensor([[1.0], [0.0]])
    objective, loss = linear_cross_entropy(hidden, weight, None, torch.tensor([1]), LogitTransform(), 1, softmax_kernel)
    objective.backward()
    assert (objective.item(), loss.item(), hidden.grad.item()) == pytest.approx((gap, gap, 1), rel=1e-6)
