import numpy as np
import pytest

from negotiation_trl.analysis.intervals import Tally, intervals_over_seeds

TRIALS, PRODUCTS = 400, 40


def seeds_of(rewards):
    """From (seeds, products, metrics), with one episode each."""
    return [Tally([str(each) for each in range(seed.shape[1])], seed, np.ones_like(seed)) for seed in rewards]


@pytest.mark.parametrize(("seeds", "quantile"), [(2, 12.7062), (3, 4.3027), (5, 2.7764), (31, 2.0423)])
def test_where_only_the_seeds_differ_the_interval_is_students(seeds, quantile):
    means = np.arange(seeds, dtype=float)
    (interval,) = intervals_over_seeds(seeds_of(means[:, None, None] * np.ones((1, 4, 1)))).values()
    assert interval["high"] - interval["mean"] == pytest.approx(quantile * means.std(ddof=1) / seeds**0.5, rel=1e-4)


@pytest.mark.parametrize(("by_seed", "by_product", "noise"), [(0.1, 0, 0.02), (0.01, 0.3, 0.05), (0.05, 0.15, 0.2)])
def test_a_difference_between_three_seeds_and_three_is_covered_at_least_94_times_in_100(by_seed, by_product, noise):
    """Each trial is a metric. The true difference is 0."""
    rng = np.random.default_rng(0)
    shared = rng.normal(0, 1, (1, PRODUCTS, TRIALS))  # which pairing must cancel

    def arm():
        parts = {by_seed: (3, 1, TRIALS), by_product: (1, PRODUCTS, TRIALS), noise: (3, PRODUCTS, TRIALS)}
        return seeds_of(shared + sum(rng.normal(0, deviation, shape) for deviation, shape in parts.items()))

    found = intervals_over_seeds(arm(), arm()).values()
    assert 0.94 <= np.mean([each["low"] <= 0 <= each["high"] for each in found]) <= 0.99


def test_the_interval_of_a_share_stays_between_0_and_1():
    seeds = [Tally.of_measures([[{"deal": each, "reward": float(each)}]] * 2) for each in (True, False, True)]
    found = intervals_over_seeds(seeds)
    assert (found["deal"]["low"], found["deal"]["high"]) == (0, 1)
    assert found["reward"]["low"] < 0 < 1 < found["reward"]["high"]
