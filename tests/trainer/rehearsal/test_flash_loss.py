"""flash-attn's own cross-entropy kernels behind our wrapper, run by Triton's interpreter, which has no bf16."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from tests.trainer.rehearsal.kernel_packages import with_kernel_packages
from training.model import fused_loss
from training.model.loss_kernels import LogitTransform, flash_kernel

pytestmark = pytest.mark.slow

ROWS, WIDTH, VOCABULARY = 140, 16, 333  # two chunks, the second one short
CASES = {
    "fp32": (torch.float32, LogitTransform(), 0.01, 1e-5),
    "scaled and capped": (torch.float32, LogitTransform(0.5, 3.0), 0.01, 1e-5),
    "fp16 with a loss scale": (torch.float16, LogitTransform(), 64.0, 3e-3),
}


def inputs(dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(shape).to(dtype) for shape in ((ROWS, WIDTH), (VOCABULARY, WIDTH), VOCABULARY)]
    return tensors, torch.randint(VOCABULARY, (ROWS,))


def through_flash_attn():
    found = {}
    with (
        mock.patch.dict(fused_loss.LOGITS_PER_CHUNK, cpu=1),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.cuda, "device", nullcontext),
    ):
        for name, (dtype, transform, factor, _) in CASES.items():
            tensors, targets = inputs(dtype)
            tensors = [tensor.requires_grad_() for tensor in tensors]
            scaled, loss = fused_loss.linear_cross_entropy(*tensors, targets, transform, factor, flash_kernel)
            found[name] = loss, *torch.autograd.grad(scaled, tensors)
    return found


@pytest.fixture(scope="module")
def found():
    return with_kernel_packages(through_flash_attn, TRITON_INTERPRET="1")


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_are_those_of_torch_in_fp64(found, case):
    dtype, transform, factor, tolerance = CASES[case]
    tensors, targets = inputs(dtype)
    tensors = [tensor.double().requires_grad_() for tensor in tensors]
    loss = torch.nn.functional.cross_entropy(transform(torch.nn.functional.linear(*tensors)), targets, reduction="sum")
    for ours, expected in zip(found[case], (loss, *torch.autograd.grad(factor * loss, tensors)), strict=True):
        assert (ours.double() - expected).norm() < tolerance * expected.norm()
