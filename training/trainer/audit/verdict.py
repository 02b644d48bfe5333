"""Who is wrong, when workers have computed the same micro-batches with different bits.

A worker is a rank or, with context parallelism, the ranks that share a micro-batch. It goes by its first rank.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from training.errors import listed


class Verdict(NamedTuple):
    finding: str
    blamed: tuple[int, ...] = ()
    """Empty if that cannot be told, or if the code is at fault."""
    blames_code: bool = False


def judge(results: dict[int, list[Hashable]], nodes: dict[int, tuple[str, ...]]) -> Verdict:
    """By worker: the bits of each time that it computed them, and the nodes that it runs on."""
    unsteady = [worker for worker, bits in results.items() if len(set(bits)) > 1]
    places = {nodes[worker] if len(set(nodes.values())) > 1 else worker for worker in unsteady}
    if len(places) > 1:
        finding = f"{_named(unsteady, nodes)} each gave other bits when they computed the same micro-batches again"
        return Verdict(f"the code is not deterministic, and no node is blamed: {finding}", blames_code=True)
    votes = Counter(bits[0] for worker, bits in results.items() if worker not in unsteady)
    right = next((bits for bits, count in votes.items() if 2 * count > votes.total()), None)
    wrong = [worker for worker, bits in results.items() if set(bits) != {right}]
    if right is None or any(len(nodes[worker]) > 1 for worker in wrong):
        camps = ([worker for worker in results if set(results[worker]) == {bits}] for bits in votes)
        sides = [*(_named(camp, nodes) for camp in camps), *(f"{_named([each], nodes)} itself" for each in unsteady)]
        return Verdict(
            f"the same micro-batches gave other bits ({' against '.join(sides)}), and no majority tells who is wrong"
        )
    others = len(results) - len(wrong)
    return Verdict(
        f"{_named(wrong, nodes)} gave other bits than {others} other(s) did for the same micro-batches", tuple(wrong)
    )


def _named(workers: list[int], nodes: dict[int, tuple[str, ...]]) -> str:
    return listed((f"rank {worker} on {' and '.join(nodes[worker])}" for worker in workers), 8)
