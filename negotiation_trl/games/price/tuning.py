"""Finds the fixed schedule of offers that earns the most against a scripted seller."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...protocols import derive_seed
from .catalog.product import Product
from .scripts import ScriptedSeller

SHARES = np.arange(5, 101) / 100  # of the budget
TUNING_EPISODES = 3000


class Simulation:
    """Plays a schedule against many sellers at once. A scripted seller's asks do not depend on the offers."""

    def __init__(self, seller: ScriptedSeller, episodes: Sequence[tuple[Product, int]], max_turns: int) -> None:
        """`episodes` are products, each with its seller's seed."""
        self._budget = np.array([product.budget for product, _ in episodes])
        self._surplus = self._budget - np.array([product.cost for product, _ in episodes])
        stances = [seller.forecast(product.list_price, product.cost, seed, max_turns) for product, seed in episodes]
        self._stances = np.array(stances).transpose(1, 2, 0)  # (turns, a stance's fields, episodes)

    def rewards(self, schedule: Sequence[float]) -> NDArray[np.float64]:
        price = np.zeros_like(self._budget)
        live = np.ones(len(price), dtype=bool)
        standing = np.full(len(price), np.iinfo(price.dtype).max)
        for share, (ask, accepts_from, leaves_below) in zip(schedule, self._stances, strict=True):
            offer = np.maximum(1, np.round(self._budget * share)).astype(price.dtype)
            deal = live & ((standing < offer) | (offer >= accepts_from))
            price[deal] = np.minimum(standing, offer)[deal]
            live &= ~deal & (offer >= leaves_below)
            standing = ask
        return np.where(price > 0, (self._budget - price) / np.maximum(self._surplus, 1), 0.0)


def tune_schedule(products: Sequence[Product], persona: str, max_turns: int) -> tuple[float, ...]:
    """Coordinate ascent over each turn's share of the budget, from a flat and from a rising schedule."""
    episodes = [(products[index % len(products)], derive_seed("tuning", index)) for index in range(TUNING_EPISODES)]
    simulation = Simulation(ScriptedSeller(persona), episodes, max_turns)

    def earns(schedule: tuple[float, ...]) -> float:
        return float(simulation.rewards(schedule).mean())

    def climb(schedule: tuple[float, ...]) -> tuple[float, ...]:
        before = None
        while schedule != before:
            before = schedule
            for turn in reversed(range(max_turns)):
                others = ((*schedule[:turn], float(share), *schedule[turn + 1 :]) for share in SHARES)
                schedule = max([schedule, *others], key=earns)
        return schedule

    rising = tuple(round(float(share), 2) for share in np.linspace(0.5, 1, max_turns))
    return max(map(climb, [(0.5,) * max_turns, rising]), key=earns)
