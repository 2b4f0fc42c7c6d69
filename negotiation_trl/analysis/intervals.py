"""95% intervals over products, since episodes on one product are not independent, and over the seeds of a recipe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import hypot
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from .metrics import Measured

RESAMPLES = 2000
Array = NDArray[np.float64]


class Interval(TypedDict):
    """No mean where no episode counts, and no bounds where fewer than two products do."""

    mean: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Tally:
    """Each metric's sum and count of episodes for each product, as (products, metrics) arrays."""

    names: list[str]
    sums: Array
    counts: Array
    totals: Sequence[str] = ()  # the metrics that are summed over the products
    shares: Sequence[str] = ()  # the metrics that are true or false of an episode

    @classmethod
    def of(cls, groups: Sequence[Sequence[Measured]]) -> "Tally":
        return cls.of_measures([[episode.measures() for episode in group] for group in groups], groups[0][0].totals)

    @classmethod
    def of_measures(cls, groups: Sequence[Sequence[Mapping[str, float | None]]], totals: Sequence[str] = ()) -> "Tally":
        values = [np.array([list(measures.values()) for measures in group], dtype=float) for group in groups]
        sums = np.array([np.nansum(each, 0) for each in values])
        counts = np.array([(~np.isnan(each)).sum(0) for each in values], dtype=float)
        episodes = [measures for group in groups for measures in group]
        shares = [name for name in episodes[0] if any(isinstance(each[name], bool) for each in episodes)]
        return cls(list(episodes[0]), sums, counts, totals, shares)

    @classmethod
    def of_rewards(cls, groups: Sequence[Sequence[float | None]]) -> "Tally":
        return cls.of_measures([[{"reward": reward} for reward in group] for group in groups])

    def __add__(self, other: "Tally") -> "Tally":
        """More episodes on the same products."""
        return replace(self, sums=self.sums + other.sums, counts=self.counts + other.counts)

    def subset(self, products: Sequence[int]) -> "Tally":
        return replace(self, sums=self.sums[list(products)], counts=self.counts[list(products)])

    def with_metric(self, name: str, source: "Tally", of: str = "reward") -> "Tally":
        """With one of `source`'s metrics under this name, in second place, next to the reward."""
        column = source.names.index(of)
        sums = np.insert(self.sums, 1, source.sums[:, column], axis=1)
        counts = np.insert(self.counts, 1, source.counts[:, column], axis=1)
        return replace(self, names=[self.names[0], name, *self.names[1:]], sums=sums, counts=counts)

    def means(self) -> dict[str, float | None]:
        values = self.estimate(np.ones(len(self.sums))).tolist()
        return {name: None if np.isnan(value) else value for name, value in zip(self.names, values, strict=True)}

    def estimate(self, weights: Array) -> Array:
        """The metrics when each product counts as often as a row of `weights` says; NaN where nothing counts."""
        scale = [len(self.sums) if name in self.totals else 1 for name in self.names]
        with np.errstate(invalid="ignore"):
            return (weights @ self.sums) / (weights @ self.counts) * scale


def intervals(tally: Tally, baseline: Tally | None = None) -> dict[str, Interval]:
    """Each metric or, with a `baseline` on the same products, its paired difference from that."""
    return intervals_over_seeds([tally], [baseline] if baseline else [])


def intervals_over_seeds(seeds: Sequence[Tally], baseline: Sequence[Tally] = ()) -> dict[str, Interval]:
    """Each metric's mean over the seeds, or its difference from the `baseline`'s, paired by product.

    The products are bootstrapped. A handful of seeds is too few for that, and would give too narrow an interval, so
    they get Welch's t interval. The two margins add in quadrature.
    """

    def statistic(weights: Array) -> Array:
        return _mean(seeds, weights) - (_mean(baseline, weights) if baseline else 0)

    arms, products = [arm for arm in (seeds, baseline) if arm], len(seeds[0].sums)
    means = statistic(np.ones(products))
    draws = np.concatenate([statistic(weights) for weights in _resamples(products)])
    counts = [np.sum([each.counts for each in arm], axis=0) for arm in arms]  # (products, metrics)
    support = np.min([np.count_nonzero(each, axis=0) for each in counts], axis=0)  # products that count
    by_seed = [np.array([each.estimate(np.ones(products)) for each in arm]) for arm in arms]  # (seeds, metrics)
    result: dict[str, Interval] = {}
    for index, (name, mean) in enumerate(zip(seeds[0].names, means.tolist(), strict=True)):
        result[name] = {"mean": None if np.isnan(mean) else mean, "low": None, "high": None}
        if support[index] > 1:
            low, high = np.nanquantile(draws[:, index], [0.025, 0.975]).tolist()
            if margin := _seed_margin([arm[:, index] for arm in by_seed]):
                low, high = mean - hypot(mean - low, margin), mean + hypot(high - mean, margin)
            if name in seeds[0].shares:
                low, high = max(low, -1.0 if baseline else 0.0), min(high, 1.0)
            result[name] = {"mean": mean, "low": low, "high": high}
    return result


def _mean(seeds: Sequence[Tally], weights: Array) -> Array:
    """Over the seeds in which a metric counts."""
    estimates = np.array([each.estimate(weights) for each in seeds])
    with np.errstate(invalid="ignore"):
        return np.nansum(estimates, 0) / (~np.isnan(estimates)).sum(0)


def _seed_margin(arms: Sequence[Array]) -> float:
    """Half of Welch's interval, from each arm's value in each seed. An arm of one seed adds nothing."""
    counted = [values for arm in arms if len(values := arm[~np.isnan(arm)]) > 1]
    variances = np.array([values.var(ddof=1) / len(values) for values in counted])
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / [len(values) - 1 for values in counted]).sum()
    return _t_quantile(freedom) * float(np.sqrt(variances.sum()))


def _t_quantile(freedom: float) -> float:
    """The 97.5% point of Student's t. With t = √freedom · tan(angle), the angle's density is cos^(freedom − 1)."""
    edges = np.linspace(0, np.pi / 2, 4001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def _resamples(products: int) -> Iterator[Array]:
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLES // 100):  # in blocks, to bound memory on a large catalogue
        yield rng.multinomial(products, np.full(products, 1 / products), size=100).astype(float)
