"""Paired differences against the known truth of a simulation, and against SciPy's bootstrap."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import bootstrap

from analysis.paired import paired_differences

TRUTH = 0.02


def table(losses, tokens):
    items = list(map(str, range(len(losses))))
    columns = {"item": items, "value": losses, "tokens": tokens, "bytes": 4 * tokens, "text": items}
    return pd.DataFrame({"source": "held", "metric": "loss"} | columns)


def simulate(random, documents=100, seeds=1, seed_noise=0.0):
    """Documents differ by far more than the runs do, and a few are very long."""
    tokens, hardness = np.ceil(random.lognormal(5, 1, documents)), random.normal(4, 0.7, documents)
    gain = TRUTH + random.normal(0, 0.05, documents)

    def run(effect):
        noise = random.normal(0, 0.3, documents) / np.sqrt(tokens) + random.normal(0, seed_noise)
        return table(hardness + effect + noise, tokens)

    return [run(0) for _ in range(seeds)], [run(gain) for _ in range(seeds)]


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "seed_noise"), [(1, 0), (4, 0.02)])
def test_the_interval_covers_the_truth_95_times_in_100(seeds, seed_noise):
    random, trials = np.random.default_rng(0), 400 // seeds**0.5
    found = [paired_differences(*simulate(random, 100, seeds, seed_noise))[0] for _ in range(int(trials))]
    assert 0.92 <= np.mean([each.low < TRUTH < each.high for each in found]) <= 0.985
    assert {each.covers_seeds for each in found} == {seeds > 1}


def test_it_agrees_with_scipys_bootstrap():
    [a], [b] = simulate(np.random.default_rng(1), 600)
    [found] = paired_differences([a], [b])

    def difference(a, b, tokens, axis=-1):
        return ((b - a) * tokens).sum(axis) / tokens.sum(axis)

    columns = (a.value.to_numpy(), b.value.to_numpy(), a.tokens.to_numpy())
    theirs = bootstrap(columns, difference, paired=True, method="percentile", rng=0).confidence_interval
    assert found.difference == pytest.approx(difference(*columns))
    assert (found.low, found.high) == pytest.approx(theirs, abs=0.05 * (theirs.high - theirs.low))
    assert found.moved_most[0].text == str(np.argmax(abs(b.value - a.value) * a.tokens))


def test_only_common_documents_count_and_one_gives_no_interval():
    a, b = table(np.array([1.0, 9.0]), np.array([10, 10])), table(np.array([3.0]), np.array([20]))
    [found], [by_bytes] = (paired_differences([a], [b], by_bytes=each) for each in (False, True))
    assert (found.difference, found.items, found.low) == (2, 1, None)
    assert (by_bytes.metric, by_bytes.difference) == ("bits_per_byte", pytest.approx(2 / 4 / np.log(2)))
