"""The best deals of a scenario. Points add up over issues, so they are found an issue at a time, and not by listing."""

import math
from bisect import bisect_left, bisect_right
from functools import lru_cache
from operator import sub
from typing import NamedTuple

from .agenda import PLACES, Agenda, Deal, Worth

_STEPS = 10**PLACES  # in a point


class Point(NamedTuple):
    first: float
    second: float
    deal: Deal


@lru_cache(maxsize=4096)
def frontier(first: Worth, second: Worth) -> tuple[Point, ...]:
    """The Pareto frontier of two sides, by the first's rising points, with one deal for each point."""
    import numpy as np  # which would slow the start of every command

    own, other, steps = np.zeros(1, int), np.zeros(1, int), []
    for firsts, seconds in zip(_in_steps(first), _in_steps(second), strict=True):
        own, other = np.add.outer(own, firsts).ravel(), np.add.outer(other, seconds).ravel()
        kept = np.argsort(-own, kind="stable")
        kept = kept[np.append(True, np.diff(np.maximum.accumulate(other[kept])) > 0)]  # each a new best for the second
        kept = kept[np.append(np.diff(own[kept]) < 0, True)]  # and of those that are alike to the first, the best
        own, other = own[kept], other[kept]
        steps.append(np.divmod(kept, len(firsts)))
    at, choices = np.arange(len(own)), []
    for earlier, chosen in reversed(steps):
        choices.append(chosen[at].tolist())
        at = earlier[at]
    points = zip(own.tolist(), other.tolist(), zip(*reversed(choices), strict=True), strict=True)
    return tuple(Point(one / _STEPS, two / _STEPS, deal) for one, two, deal in points)[::-1]


def has_more_totals(worth: Worth, most: int) -> bool:
    """Whether a side's points add up in more ways than that."""
    if math.prod(map(len, worth)) <= most:
        return False
    import numpy as np

    totals = np.zeros(1, int)
    for points in _in_steps(worth):
        sums = np.sort(np.add.outer(totals, points), axis=None)
        if len(totals := sums[np.append(True, np.diff(sums) > 0)]) > most:
            return True
    return False


def _in_steps(worth: Worth) -> list[list[int]]:
    """Whole numbers, whose sums need no rounding."""
    return [[round(points * _STEPS) for points in each] for each in worth]


def frontier_of(agenda: Agenda) -> tuple[Point, ...]:
    return frontier(agenda.buyer.worth, agenda.seller.worth)


def room(agenda: Agenda) -> float:
    """The most reward that both sides can have at once. Along the frontier, it is where their rewards cross."""

    def rewards(point: Point) -> tuple[float, float]:
        return agenda.buyer.reward(point.deal), agenda.seller.reward(point.deal)

    crossing = bisect_left(points := frontier_of(agenda), 0, key=lambda point: sub(*rewards(point)))
    return max(min(rewards(point)) for point in points[max(crossing - 1, 0) : crossing + 1])


def improvements(agenda: Agenda, deal: Deal) -> list[Point]:
    """The Pareto-optimal deals that are as good for both and better for one. A deal with none is Pareto-optimal."""
    buyer, seller = agenda.points(deal)
    points = frontier_of(agenda)  # along which the seller's points fall
    start = bisect_left(points, buyer, key=lambda each: each.first)
    end = bisect_right(points, -seller, key=lambda each: -each.second)
    return [each for each in points[start:end] if each[:2] != (buyer, seller)]


@lru_cache(maxsize=256)
def nash_points(agenda: Agenda) -> list[Point]:
    """Where the product of the two gains over no deal is greatest. Empty if every deal leaves a side worse off."""
    gains = {
        each: (each.first - agenda.buyer.no_deal, each.second - agenda.seller.no_deal) for each in frontier_of(agenda)
    }
    products = {each: round(math.prod(gain), PLACES) for each, gain in gains.items() if min(gain) >= 0}
    greatest = max(products.values(), default=None)
    return [each for each, product in products.items() if product == greatest]


def nash_distance(agenda: Agenda, deal: Deal) -> float | None:
    """In points, to the nearest of them."""
    return min((math.dist(agenda.points(deal), each[:2]) for each in nash_points(agenda)), default=None)
