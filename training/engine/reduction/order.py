"""The order in which a step's shares are added, and which rank computes which. No tensor is involved yet.

A share is one rank's forward and backward pass: on a micro-batch or, with context parallelism, on a slice of one.
Eight shares are added as ((0+1)+(2+3))+((4+5)+(6+7)). Whoever holds shares 4 to 7 can add them up and send one sum.
The tree follows from the shares' numbers alone, so it does not matter who does which of its additions.
"""

from dataclasses import dataclass
from functools import cached_property

# The tree is cut at multiples of this, so that the shares that a node computes in one round make one branch.
GPUS_OF_A_NODE = 8


@dataclass(frozen=True)
class SumTree:
    """Within each group of shares a binary tree, and then the groups' sums one by one."""

    shares: int
    group: int

    @cached_property
    def branches(self) -> frozenset[range]:
        found = [range(self.shares)]
        for branch in found:
            found += self._halves(branch) if len(branch) > 1 else ()
        return frozenset(found)

    def cover(self, shares: range) -> list[range]:
        """The fewest branches that make up these shares, in order."""
        found, left = [], [range(self.shares)] if shares else []
        while left:
            branch = left.pop()
            if shares.start <= branch.start and branch.stop <= shares.stop:
                found.append(branch)
            elif branch.start < shares.stop and shares.start < branch.stop:
                left += reversed(self._halves(branch))
        return found

    def _halves(self, branch: range) -> tuple[range, range]:
        size = len(branch)
        if size > self.group:
            cut = (size - 1) // self.group * self.group
        elif size > GPUS_OF_A_NODE:
            cut = -(-size // (2 * GPUS_OF_A_NODE)) * GPUS_OF_A_NODE
        else:
            cut = 1 << (size - 1).bit_length() - 1
        return branch[:cut], branch[cut:]


@dataclass(frozen=True)
class Deal:
    """Which rank computes which share. A team is a run of neighbouring ranks that gets consecutive shares.

    Of 8 shares on 4 ranks, rank 0 gets 0 and 4 in one team of four, 0 and 2 in teams of two, and 0 and 1 alone.
    """

    shares: int
    ranks: int
    team: int
    """The number of ranks in each team. They can add up their shares before they send anything to the others."""

    @property
    def rounds(self) -> int:
        """Of gradient accumulation. In each, every rank computes one share; a `turn` is a round's number."""
        return -(-self.shares // self.ranks)

    def share(self, rank: int, turn: int) -> int | None:
        """None if the rank idles in this round, which only the last ranks do, in the last round."""
        if turn * self.ranks + rank >= self.shares:
            return None
        return self._before(rank - rank % self.team) + turn * self.team + rank % self.team

    def of_round(self, ranks: range, turn: int) -> range:
        """For ranks of one team."""
        first = self.share(ranks.start, turn)
        working = min(len(ranks), self.shares - turn * self.ranks - ranks.start)
        return range(0) if first is None else range(first, first + working)

    def of_step(self, ranks: range) -> range:
        """For whole teams."""
        return range(self._before(ranks.start), self._before(ranks.stop))

    def _before(self, rank: int) -> int:
        """How many shares the ranks before this one get."""
        each, left_over = divmod(self.shares, self.ranks)
        return rank * each + min(rank, left_over)


def most_sums_held(tree: SumTree, deal: Deal) -> int:
    """How many unfinished sums a team holds between two rounds. Its ranks each have a part of them."""
    owned = [deal.of_step(range(first, first + deal.team)) for first in range(0, deal.ranks, deal.team)]
    done = (shares[: turn * deal.team] for shares in owned for turn in range(1, deal.rounds))
    return max((len(tree.cover(shares)) for shares in done), default=0)
