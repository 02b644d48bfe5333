"""Python objects between ranks. All ranks of the group must call."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

# Collects a value from every rank. None means that the work is to be given up, because a signal has come.
Gather = Callable[[Any], list[Any] | None]


def from_all_ranks(value: Any, group: Any = None) -> list[Any]:
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, value, group=group)
    return everyone


def from_first_rank(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]
