"""95% intervals over products, since episodes on one product are not independent, and over the seeds of a recipe."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import isclose
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from .metrics import Measured, Range

RESAMPLES = 2000
FEWEST, FEWEST_WITHOUT_A_RANGE = 5, 20  # products
TOO_FEW = (
    f"A mean with no interval has too few products or seeds for one. A game's reward or a share takes {FEWEST} "
    f"products, and any other metric {FEWEST_WITHOUT_A_RANGE} whose values differ."
)
_FEW, _MANY = 64, 128  # products. So many seldom miss a kind of product that is as common as 1 in 20, and 1 in 40
_NORMAL_QUANTILE = 1.96
_OUTWARD = np.array([-1, 1])  # pairs of values are the low end and the high end
_EVENLY = (np.arange(RESAMPLES) + 0.5) / RESAMPLES
Array = NDArray[np.float64]


class Interval(TypedDict):
    """No mean where no episode counts, and no bounds where there are too few products or seeds."""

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
    ranges: Mapping[str, Range | None] = field(default_factory=dict)  # of other metrics, where one is known

    @classmethod
    def of(cls, groups: Sequence[Sequence[Measured]]) -> "Tally":
        first = groups[0][0]
        return cls.of_measures(([each.measures() for each in group] for group in groups), first.totals, first.range)

    @classmethod
    def of_measures(
        cls,
        groups: Iterable[Sequence[Mapping[str, float | None]]],
        totals: Sequence[str] = (),
        within: Range | None = None,
    ) -> "Tally":
        """`within` is the range of the rewards. No group is kept, so they may come from a log of any size."""
        names, sums, counts, shares = list[str](), [], [], set[str]()
        for group in groups:
            names, values = list(group[0]), np.array([list(measures.values()) for measures in group], dtype=float)
            sums.append(values.sum(0, where=(counted := ~np.isnan(values))))
            counts.append(counted.sum(0))
            shares.update(name for measures in group for name, value in measures.items() if type(value) is bool)
        ranges = {name: within for name in names if name.startswith("reward")}
        return cls(names, np.array(sums), np.array(counts, dtype=float), totals, sorted(shares), ranges)

    @classmethod
    def of_rewards(cls, groups: Iterable[Sequence[float | None]], within: Range | None = None) -> "Tally":
        return cls.of_measures(([{"reward": reward} for reward in group] for group in groups), within=within)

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
        names, ranges = [self.names[0], name, *self.names[1:]], {**self.ranges, name: source.ranges.get(of)}
        return replace(self, names=names, sums=sums, counts=counts, ranges=ranges)

    def means(self) -> dict[str, float | None]:
        values = self.estimate(np.ones(len(self.sums))).tolist()
        return {name: None if np.isnan(value) else value for name, value in zip(self.names, values, strict=True)}

    def estimate(self, weights: Array | None) -> Array:
        """With the products weighed by each row of `weights`, or else each by itself; NaN where nothing counts."""
        scale = [len(self.sums) if name in self.totals else 1 for name in self.names]
        sums, counts = (self.sums, self.counts) if weights is None else (weights @ self.sums, weights @ self.counts)
        with np.errstate(invalid="ignore"):
            return sums / counts * scale


@dataclass(frozen=True)
class _Estimate:
    """One metric of an arm, or its difference between two arms."""

    mean: float
    draws: Array  # with the products resampled
    by_product: Array
    ends: Array  # of the metric's range if that is known, and else of what was seen
    are_firm: NDArray[np.bool_]  # whether each is known, or was reached in every seed
    farthest: Array  # the values that a product which is not in the sample is taken to reach
    spreads: list[tuple[float, int]]  # for an arm of several seeds, the variance of their mean, and their number
    counted_twice: float  # the variance that shows both among the seeds and among the products

    @classmethod
    def of(cls, means: Array, draws: Array, by_product: Array, known: Range | None) -> "_Estimate":
        """Each array has a row for each seed."""
        seeds, seen = len(means), np.array([np.nanmin(by_product, 1), np.nanmax(by_product, 1)])
        ends = np.array([seen[0].min(), seen[1].max()])
        ends = _outer(ends, np.array(known)) if known else ends
        are_firm = (ends == seen.T).all(0) | (known is not None)
        mean = float(means.mean())
        farthest = ends if known else 2 * ends - mean
        spreads = [(means.var(ddof=1) / seeds, seeds)] if seeds > 1 else []
        noise = (draws - means[:, None]).var(0, ddof=1).mean() / seeds if seeds > 1 else 0.0
        with np.errstate(invalid="ignore"):
            over_seeds = np.nansum(by_product, 0) / (~np.isnan(by_product)).sum(0)
        return cls(mean, draws.mean(0), over_seeds, ends, are_firm, farthest, spreads, noise)

    def __sub__(self, other: "_Estimate") -> "_Estimate":
        return _Estimate(
            self.mean - other.mean,
            self.draws - other.draws,
            self.by_product - other.by_product,
            self.ends - other.ends[::-1],
            self.are_firm & other.are_firm[::-1],
            _outer(self.farthest - other.mean, self.mean - other.farthest[::-1]),
            self.spreads + other.spreads,
            self.counted_twice + other.counted_twice,
        )


def intervals(tally: Tally, baseline: Tally | None = None) -> dict[str, Interval]:
    """Each metric or, with a `baseline` on the same products, its paired difference from that."""
    return intervals_over_seeds([tally], [baseline] if baseline else [])


def intervals_over_seeds(seeds: Sequence[Tally], baseline: Sequence[Tally] = ()) -> dict[str, Interval]:
    """Each metric's mean over the seeds, or its difference from the `baseline`'s, paired by product."""
    shares = {name for tally in [*seeds, *baseline] for name in tally.shares}
    ranges = {**seeds[0].ranges, **dict.fromkeys(shares, (0.0, 1.0))}
    found = _estimates(seeds, ranges)
    if baseline:
        found = {name: found[name] - each for name, each in _estimates(baseline, ranges).items() if name in found}
    result: dict[str, Interval] = {}
    for name in seeds[0].names:
        estimate = found.get(name)
        bounds = _bounds(estimate, bool(ranges.get(name)), name in shares) if estimate else None
        low, high = bounds or (None, None)
        result[name] = {"mean": estimate.mean if estimate else None, "low": low, "high": high}
    return result


def _estimates(seeds: Sequence[Tally], ranges: Mapping[str, Range | None]) -> dict[str, _Estimate]:
    """Of each metric, over the seeds in which it counts."""
    products = len(seeds[0].sums)
    means = np.array([each.estimate(np.ones(products)) for each in seeds])
    draws = np.concatenate([[each.estimate(weights) for each in seeds] for weights in _resamples(products)], axis=1)
    by_product = np.array([each.estimate(None) for each in seeds])
    return {
        name: _Estimate.of(means[counts, at], draws[counts, :, at], by_product[counts, :, at], ranges.get(name))
        for at, name in enumerate(seeds[0].names)
        if (counts := ~np.isnan(means[:, at])).any()
    }


def _resamples(products: int) -> Iterator[Array]:
    """The Bayesian bootstrap's weights. Every arm gets the same, which pairs them."""
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLES // 100):  # in blocks, to bound memory on a large catalogue
        yield rng.standard_exponential((100, products))


def _bounds(estimate: _Estimate, has_range: bool, is_share: bool) -> list[float] | None:
    """The margins of the products and of the seeds add in quadrature. None where no interval would hold."""
    values, ends = estimate.by_product[~np.isnan(estimate.by_product)], estimate.ends
    if len(values) < (FEWEST if has_range else FEWEST_WITHOUT_A_RANGE) or isclose(*ends):
        return None
    margins = np.hypot(_product_margins(estimate, values, is_share), _seed_margin(estimate))
    bounds = estimate.mean + _OUTWARD * margins
    passes_a_guess = (_OUTWARD * (bounds - ends) > 0) & ~estimate.are_firm
    return None if passes_a_guess.any() else np.clip(bounds, *ends).tolist()


def _product_margins(estimate: _Estimate, values: Array, is_share: bool) -> Array:
    """A resample holds no product that the sample missed, so each bound adds one, as Clopper and Pearson's does.

    It lies at the end of the range, and among many products at the most extreme one seen. For a share it stays at
    the end, since there a rare event is all that is measured.
    """
    seen, doubt = np.array([values.min(), values.max()]), np.interp(len(values), [_FEW, _MANY], [1, 0])
    unseen = estimate.ends if is_share else seen + doubt * (_outer(seen, estimate.farthest) - seen)
    weights = 1 - _EVENLY ** (1 / len(values))  # the Beta(1, n) that one more product has in the bootstrap
    draws = estimate.draws + weights * (unseen[:, None] - estimate.draws)
    return np.quantile(_OUTWARD[:, None] * (draws - estimate.mean), 0.975, axis=1)


def _outer(one: Array, other: Array) -> Array:
    return np.array([min(one[0], other[0]), max(one[1], other[1])])


def _seed_margin(estimate: _Estimate) -> float:
    """Half of Welch's interval, less what the products' margin covers already. A few seeds are too few to resample."""
    if not (variance := sum(each for each, _ in estimate.spreads)):
        return 0.0
    from scipy.special import stdtrit  # the quantiles of Student's t. Most commands need none, and start sooner

    freedom = 1 / sum((each / variance) ** 2 / (seeds - 1) for each, seeds in estimate.spreads)
    squared = stdtrit(freedom, 0.975) ** 2 * variance - _NORMAL_QUANTILE**2 * estimate.counted_twice
    return float(np.sqrt(max(squared, 0)))
