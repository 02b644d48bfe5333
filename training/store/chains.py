"""A chain is a checkpoint, its parent, and so on back to the first. Their metrics, in order, hold each step once."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from training.store.checkpoints import COLUMNS, DIGEST, METRICS, Checkpoint, Row, parse_rows


class Stretch(NamedTuple):
    """The steps from one checkpoint to the next."""

    after: int
    checkpoint: Checkpoint

    def table(self, name: str) -> bytes | None:
        return self.checkpoint.table(name, self.after)


class Chain:
    def __init__(
        self, head: Checkpoint | None, find_parent: Callable[[Checkpoint], Checkpoint | None] = lambda _: None
    ) -> None:
        """`find_parent` is asked about a checkpoint whose record is lost."""
        self.head, self._find_parent = head, find_parent

    @cached_property
    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first. Those of a run that was taken over with `load: all` are among them."""
        return list(self.backwards())[::-1]

    def backwards(self) -> Iterator[Checkpoint]:
        checkpoint = self.head
        while checkpoint:
            yield checkpoint
            checkpoint = link.parent if (link := checkpoint.link) else self._find_parent(checkpoint)

    @cached_property
    def own(self) -> dict[int, Checkpoint]:
        """By step, those in the head's lineage."""
        return {each.step: each for each in self.checkpoints if self.head and each.lineage == self.head.lineage}

    def holding(self, step: int) -> Checkpoint:
        """The checkpoint whose metrics have this step."""
        return self.checkpoints[bisect_left(self.checkpoints, step, key=lambda checkpoint: checkpoint.step)]

    def stretches(self, after: int = -1) -> list[Stretch]:
        """Those that end after a step."""
        starts = [0, *(checkpoint.step for checkpoint in self.checkpoints)]
        return [Stretch(*pair) for pair in zip(starts, self.checkpoints, strict=False) if pair[1].step > after]

    def lost_stretches(self, after: int = -1) -> list[Stretch]:
        """Those whose record or one of whose tables is missing or damaged."""
        return [
            stretch
            for stretch in self.stretches(after)
            if stretch.checkpoint.link is None or any(stretch.table(name) is None for name in COLUMNS)
        ]

    def rows(self, table: str, after: int = 0) -> Iterator[Row]:
        """Lost tables are passed over. `run.inventory` names them."""
        contents = (stretch.table(table) or b"" for stretch in self.stretches(after))
        return (row for content in contents for row in parse_rows(table, content) if int(row["step"]) > after)

    def parting_step(self, other: "Chain") -> int | None:
        """The first step at which the two are seen to have other bits."""
        common = set(self.checkpoints) & set(other.checkpoints)
        if self.head is None or other.head is None or common & {self.head, other.head}:
            return None
        after = max((checkpoint.step for checkpoint in common), default=0)
        mine = {row["step"]: row for row in self.rows(METRICS, after)}
        steps = [int(row["step"]) for row in other.rows(METRICS, after) if differing(mine.get(row["step"], {}), row)]
        steps += [step for step, each in self.own.items() if step > after and other.own.get(step, each) != each]
        return min(steps, default=None)


def outcome_of(row: Row) -> tuple[str, str]:
    """What a step computed, as opposed to how long it took."""
    return row["loss"], row["grad_norm"]


def differing(one: Row, other: Row) -> list[str]:
    """The columns which show that two computations of a step had other bits. What either lacks shows nothing."""
    columns = ("loss", "grad_norm", DIGEST)
    return [name for name in columns if one.get(name) and other.get(name) and one[name] != other[name]]
