"""`train.cpu_kernels: onednn`: the process's fp32 matrix products go to oneDNN.

torch gives them to Intel's MKL, which does not use the widest instructions of other makers' processors.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from training.errors import UserError

_enabled = False


def use_onednn(enabled: bool) -> None:
    global _enabled
    if enabled:
        _replace_kernels()
    _enabled = enabled


def _product(left: Tensor, right: Tensor) -> Tensor:
    # oneDNN would copy a transposed left side, as the gradient of a weight has. The smaller side is copied instead.
    if not left.is_contiguous() and left.numel() > right.numel():
        return _product(right.T, left.T).T.contiguous()
    dense = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, dense, None, "none", [], "")


_KERNELS: dict[str, Callable[..., Tensor]] = {
    "mm": _product,
    "mm.out": lambda left, right, out: out.resize_(len(left), right.shape[1]).copy_(_product(left, right)),
    "addmm": lambda bias, left, right: _product(left, right).add_(bias),
    "addmm_": lambda total, left, right: total.add_(_product(left, right)),
}


@cache
def _replace_kernels() -> torch.library.Library:
    """The replacement lasts as long as the returned object."""
    if not torch.backends.mkldnn.is_available():
        raise UserError("train.cpu_kernels: this torch is built without oneDNN. Set it to standard")
    library = torch.library.Library("aten", "IMPL")
    for name, ours in _KERNELS.items():
        standard = torch.library.get_kernel(f"aten::{name}", "CPU")

        def kernel(keys: Any, *tensors: Tensor, ours: Any = ours, standard: Any = standard, **options: Any) -> Tensor:
            is_plain = options.keys() <= {"out"} and all(t.dtype == torch.float32 and t.numel() for t in tensors)
            if _enabled and is_plain:
                return ours(*tensors, **options)
            return standard.call_boxed(keys, *tensors, **options)

        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            library.impl(name, kernel, "CPU", with_keyset=True)
    return library
