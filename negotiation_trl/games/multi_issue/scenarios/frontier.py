"""The best deals of a scenario. Points add up over issues, so they are found an issue at a time, and not by listing."""

import math
from functools import lru_cache
from typing import NamedTuple

from .agenda import PLACES, Agenda, Deal, Worth


class Point(NamedTuple):
    first: float
    second: float
    deal: Deal


@lru_cache(maxsize=4096)
def frontier(first: Worth, second: Worth) -> tuple[Point, ...]:
    """The Pareto frontier of two sides, by the first's rising points, with one deal for each point."""
    points = [Point(0.0, 0.0, ())]
    for firsts, seconds in zip(first, second, strict=True):
        longer = [
            Point(round(point.first + one, PLACES), round(point.second + other, PLACES), (*point.deal, choice))
            for point in points
            for choice, (one, other) in enumerate(zip(firsts, seconds, strict=True))
        ]
        points = []
        for point in sorted(longer, key=lambda each: (-each.first, -each.second)):
            if not points or point.second > points[-1].second:
                points.append(point)
    return tuple(reversed(points))


def frontier_of(agenda: Agenda) -> tuple[Point, ...]:
    return frontier(agenda.buyer.worth, agenda.seller.worth)


def improvements(agenda: Agenda, deal: Deal) -> list[Point]:
    """The Pareto-optimal deals that are as good for both and better for one. A deal with none is Pareto-optimal."""
    buyer, seller = agenda.points(deal)
    return [
        each
        for each in frontier_of(agenda)
        if each.first >= buyer and each.second >= seller and each[:2] != (buyer, seller)
    ]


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
