"""Makes a dynamic rotary embedding a function of its batch.

transformers' keeps the frequencies of the longest batch that it has seen, which no checkpoint holds.
"""

from typing import Any

from torch import nn

ORIGINAL = "original_inv_freq"


def forget_earlier_batches(model: nn.Module) -> None:
    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):
            module.register_forward_pre_hook(_start_afresh)


def _start_afresh(rotary: Any, _: Any) -> None:
    for name, original in list(rotary.named_buffers(recurse=False, remove_duplicate=False)):
        if name.endswith(ORIGINAL):
            kind_of_layer = name.removesuffix(ORIGINAL)
            setattr(rotary, f"{kind_of_layer}inv_freq", original)
            setattr(rotary, f"{kind_of_layer}max_seq_len_cached", rotary.original_max_seq_len)
