import random

import pytest

from training.trainer.pace.slow_nodes import Timing, slow_nodes

NODES = ["n1", "n1", "n2", "n2", "n3", "n3"]


def steps(slowness, seconds_per_token=1e-3):
    """Batches differ in length by up to ten times, and timings by a tenth."""
    pick = random.Random(0)

    def timing(step, rank):
        tokens = pick.randint(100, 1000)
        return Timing(tokens * seconds_per_token * pick.uniform(1, 1.1) * slowness(step, rank), 0, tokens)

    return [[timing(step, rank) for rank in range(len(NODES))] for step in range(20)]


def test_one_slow_gpu_makes_its_node_slow():
    assert slow_nodes(NODES, steps(lambda step, rank: 2 if rank == 3 else 1)) == {"n2": pytest.approx(2, rel=0.1)}


@pytest.mark.parametrize(
    "timings",
    [
        steps(lambda step, rank: 1),
        steps(lambda step, rank: 1.3 if rank == 3 else 1),
        steps(lambda step, rank: 9 if rank == 3 and step < 10 else 1),
        steps(lambda step, rank: 2 if rank == 3 else 1, seconds_per_token=1e-6),
    ],
    ids=["even", "a little slower", "for a while", "too short to time"],
)
def test_no_other_is_named(timings):
    assert slow_nodes(NODES, timings) == {}
