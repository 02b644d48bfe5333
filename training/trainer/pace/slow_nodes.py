"""When a node counts as slow, and what users are told of it."""

from collections.abc import Iterable
from statistics import median
from typing import Any, NamedTuple

from training.store.attempts import Attempt, findings_in

NOTE = "pace"
# A node is slow if it takes this many times as long as the usual one, in nearly every step of a stretch.
SLOWER, SHARE_OF_STEPS = 1.5, 0.9
SHORTEST_STEPS, SHORTEST_SECONDS = 20, 20
NOTICEABLE_SECONDS = 0.02  # below that, a pass is timed too roughly


class Timing(NamedTuple):
    """Of one rank's first forward pass in a step."""

    computing: float
    waiting: float
    tokens: int


def slow_nodes(nodes: list[str], steps: list[list[Timing]]) -> dict[str, float]:
    """How many times as long each takes. `nodes`, and each of `steps`, has an item for each rank."""
    ratios: dict[str, list[float]] = {node: [] for node in nodes}
    for timings in steps if len(ratios) > 1 else ():
        slowest: dict[str, Timing] = {}  # a node is as slow as its slowest rank
        for node, timing in zip(nodes, timings, strict=True):
            slowest[node] = max(timing, slowest.get(node, timing), key=_per_token)
        for node, own in slowest.items():
            usual = median(_per_token(other) for name, other in slowest.items() if name != node) * own.tokens
            if own.computing > max(SLOWER * usual, usual + NOTICEABLE_SECONDS):
                ratios[node].append(own.computing / usual)
    return {node: median(found) for node, found in ratios.items() if len(found) >= SHARE_OF_STEPS * len(steps)}


def _per_token(timing: Timing) -> float:
    return timing.computing / timing.tokens


def slow_nodes_in(attempts: Iterable[Attempt]) -> list[dict[str, Any]]:
    return findings_in(attempts, NOTE, "slow_nodes")


def news(attempts: Iterable[Attempt]) -> list[str]:
    lines = (f"Node {found['node']} was slow from step {found['first_step']} on." for found in slow_nodes_in(attempts))
    return list(dict.fromkeys(lines))
