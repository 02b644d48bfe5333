"""What `exact` sends between nodes, on 64 GPUs and three of Llama 8B's blocks. benchmarks/traffic.py has more sizes."""

import pytest

from benchmarks.traffic import bytes_to_other_nodes

BLOCK, REST, ROUNDS = 218_112_000, 1_050_677_248, 8


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["full", "grad_op", "hybrid", "none"])
def test_exact_sends_at_most_a_tenth_more_than_fast(sharding):
    exact, fast = (bytes_to_other_nodes(64, 3, sharding=sharding, determinism=level) for level in ("exact", "fast"))
    assert 0.5 * fast < exact <= 1.1 * fast
    if sharding == "hybrid":  # a rank's eighth of the fp32 gradients goes twice round a ring of eight nodes
        assert fast == pytest.approx((3 * BLOCK + REST) * 4 / 8 * 2 * 7 / 8, rel=1e-3)


def test_adding_one_by_one_sends_every_micro_batch():
    sent = bytes_to_other_nodes(64, 3, sharding="hybrid", sum_group=1)
    assert sent >= (ROUNDS - 1) * (3 * BLOCK + REST) * 2 * 7 / 8  # only the very first can be added in advance
