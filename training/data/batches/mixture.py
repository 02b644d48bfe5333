"""Which source each sample of the run comes from."""

import heapq
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

HALF = Fraction(1, 2)


class Mixture:
    """With `{a: 7, b: 3}`, every ten samples hold seven of `a` and three of `b`, evenly spread.

    Sample k of a source is due at time (k + 1/2) / share, and all are taken in that order. So a resume needs no replay.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        exact = {name: Fraction(str(weight)) for name, weight in weights.items()}  # So that 0.7:0.3 is 7:3.
        total = sum(exact.values())
        self.shares = {name: weight / total for name, weight in exact.items()}

    def taken(self, samples: int) -> dict[str, int]:
        """How many of the first `samples` come from each source."""
        # Each source is within half a sample of its share, so no more than `samples` are due by this time.
        time = max(samples - len(self.shares), 0)
        taken = {name: int(time * share + HALF) for name, share in self.shares.items()}
        rest = Counter(name for name, _ in self._after(taken, samples - sum(taken.values())))
        return {name: count + rest[name] for name, count in taken.items()}

    def draws(self, start: int, count: int) -> list[tuple[str, int]]:
        """For each of these samples: its source, and how many that source gave before it."""
        return self._after(self.taken(start), count)

    def _after(self, taken: dict[str, int], count: int) -> list[tuple[str, int]]:
        queue = sorted(self._due(name, number) for name, number in taken.items())
        draws = []
        for _ in range(count):
            _, name, number = queue[0]
            draws.append((name, number))
            heapq.heapreplace(queue, self._due(name, number + 1))
        return draws

    def _due(self, name: str, number: int) -> tuple[Fraction, str, int]:
        return (number + HALF) / self.shares[name], name, number
