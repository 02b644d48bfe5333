"""The step's gradient is one fixed sum of its micro-batches' gradients, whoever computes and adds them."""

import random
from functools import reduce
from itertools import product

import pytest
import torch

from tests.engine.tiny import digest, global_batch, make_spec, rows_of, start, step_with_gradients, take_step
from tests.ranks import on_ranks
from training.engine.loop.tensors import tensor_checksums
from training.engine.reduction.order import Deal, SumTree, most_sums_held

ROWS = 13  # no number of ranks divides it, and the tree is cut at 8


def test_every_share_is_computed_once_and_a_team_gets_neighbours():
    pick = random.Random(0)
    for _ in range(300):
        team, teams = pick.randint(1, 8), pick.randint(1, 6)
        deal = Deal(pick.randint(team * teams, 200), team * teams, team)
        dealt = []
        for ranks in (range(first, first + team) for first in range(0, deal.ranks, team)):
            rounds = [[deal.share(rank, turn) for rank in ranks] for turn in range(deal.rounds)]
            rounds = [[share for share in shares if share is not None] for shares in rounds]
            assert rounds == [list(deal.of_round(ranks, turn)) for turn in range(deal.rounds)]
            own = [share for shares in rounds for share in shares]
            assert own == list(deal.of_step(ranks))
            dealt += own
        assert dealt == list(range(deal.shares))


def test_any_stretch_of_shares_is_a_few_branches():
    pick = random.Random(0)
    for _ in range(300):
        tree = SumTree(pick.randint(1, 600), 1 << 16)
        first, last = sorted(pick.choices(range(tree.shares), k=2))
        cover = tree.cover(range(first, last + 1))
        assert [share for branch in cover for share in branch] == list(range(first, last + 1))
        assert set(cover) <= tree.branches and len(cover) <= 2 * tree.shares.bit_length()


def test_a_rank_holds_a_sum_for_each_doubling_of_its_rounds():
    held = [most_sums_held(SumTree(shares, 1 << 16), Deal(shares, 8, 8)) for shares in (8, 16, 32, 64, 512)]
    assert held == [0, 1, 2, 3, 6]
    assert most_sums_held(SumTree(512, 1), Deal(512, 8, 8)) == 1


def written_out(g):
    first = ((g[0] + g[1]) + (g[2] + g[3])) + ((g[4] + g[5]) + (g[6] + g[7]))
    return first + (((g[8] + g[9]) + (g[10] + g[11])) + g[12])


def in_groups_of_four(g):
    return reduce(torch.add, [(g[at] + g[at + 1]) + (g[at + 2] + g[at + 3]) for at in (0, 4, 8)]) + g[12]


SUMS = {"auto": written_out, 4: in_groups_of_four, 1: lambda g: reduce(torch.add, g)}


def engine_of(tokenizer, per_node=1, **train):
    rows = {"global_batch_size": ROWS, "micro_batch_size": 1, "clip_norm": None}
    return start(make_spec(tokenizer, train=rows | train, devices_per_node=per_node))


def sums_by_hand(tokenizer):
    """Each row's gradient comes from an engine of its own, which has nothing to add."""
    alone, batch, rows = engine_of(tokenizer, global_batch_size=1), global_batch(1, ROWS), []
    for row in range(ROWS):

        def keep():
            rows.append({name: p.grad.full_tensor().clone() for name, p in alone.module.named_parameters()})

        alone.step(1, [rows_of(batch, row, 1)], batch.terms, 0.0, before_update=keep)
    return {
        group: digest({name: add([row[name] for row in rows]) + 0.0 for name in rows[0]}) for group, add in SUMS.items()
    }


def in_each_layout(tokenizer, node_sizes, shardings=("full", "grad_op", "hybrid", "none")):
    found = {}
    for sharding, per_node in product(shardings, node_sizes):
        for group in SUMS if per_node == node_sizes[0] and sharding != "grad_op" else ():
            gradients = step_with_gradients(engine_of(tokenizer, per_node, sharding=sharding, sum_group=group), 1)[1]
            found[group, sharding, per_node] = digest({name: each + 0.0 for name, each in gradients.items()})
        engine = engine_of(tokenizer, per_node, sharding=sharding, precision="bf16-mixed", clip_norm=0.05)
        results = [take_step(engine, step) for step in (1, 2)]
        state = engine.weights() | engine.optimizer_state()
        found["bf16", sharding, per_node] = results, digest(state), tensor_checksums(state)
    return found


@pytest.fixture(scope="module")
def expected(tokenizer):
    [by_hand], [alone] = on_ranks(1, sums_by_hand, tokenizer), on_ranks(1, in_each_layout, tokenizer, [1], ["full"])
    assert len(set(by_hand.values())) == len(SUMS)  # the order matters for these numbers
    assert all(alone[group, "full", 1] == by_hand[group] for group in SUMS)
    return by_hand | {"bf16": alone["bf16", "full", 1]}


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "node_sizes"), [(3, [1]), (6, [3, 2])])
def test_each_sharding_and_size_of_node_gives_the_sum_that_is_written_out(tokenizer, expected, ranks, node_sizes):
    for found in on_ranks(ranks, in_each_layout, tokenizer, node_sizes):
        assert found == {layout: expected[layout[0]] for layout in found}
