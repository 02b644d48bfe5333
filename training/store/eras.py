"""Which runs of a lineage are the same run at which step.

Runs share their first k steps if their learning-rate formulas, skipped batches and batch sizes up to k are equal.
Comparing formulas rather than values takes no time for a run of any length, and does not depend on how a machine rounds
a cosine.
"""

from functools import lru_cache
from typing import NamedTuple

from training.fingerprint import fingerprint

Pairs = tuple[tuple[int, int], ...]


class Segment(NamedTuple):
    """A formula for the learning rate, from `start` updates done until the next segment starts."""

    start: int
    shape: str
    parameters: tuple[float, ...]


class Era(NamedTuple):
    """The steps between two changes of the rate's formula, the skipped batches or the batch size."""

    first: int
    last: int
    digest: str
    """Runs with the same digest are the same run in these steps."""


@lru_cache(maxsize=10_000)
def find_eras(
    start: int, steps: int, schedule: tuple[Segment, ...], skips: Pairs, batch_changes: Pairs = ()
) -> list[Era]:
    skipped, skip_from = 0, {}
    for first, last in skips:
        skip_from[first, last] = first - skipped
        skipped += last - first + 1
    borders = {start, start + 1, *(segment.start + 1 for segment in schedule), *skip_from.values()}
    borders |= {done + 1 for done, _ in batch_changes}
    firsts: dict[str, int] = {}
    for step in sorted(step for step in borders if start <= step <= steps):
        seen = [skip for skip, begin in skip_from.items() if begin <= step]
        changes = [change for change in batch_changes if change[0] < step]
        influences = [_formulas_seen(schedule, start, step), seen, *([changes] if changes else [])]
        firsts.setdefault(fingerprint(*influences)[:12], step)
    lasts = [*(first - 1 for first in list(firsts.values())[1:]), steps]
    return [Era(first, last, digest) for (digest, first), last in zip(firsts.items(), lasts, strict=True)]


def _formulas_seen(schedule: tuple[Segment, ...], after: int, step: int) -> list[Segment]:
    """What steps `after` + 1 to `step` see of the schedule, in a form that is equal where they see the same."""
    seen: list[Segment] = []
    ends = [segment.start for segment in schedule[1:]]
    for segment, end in zip(schedule, [*ends, step], strict=True):
        start, end = max(segment.start, after), min(end, step)
        if start < end and not (seen and seen[-1][1:] == segment[1:]):
            seen.append(segment._replace(start=start))
    return seen
