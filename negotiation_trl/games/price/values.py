"""What each of a buyer's moves is worth, estimated from the moves that it has made. Prices are shares of its budget.

An offer is taken, ends the talks, or leads to another turn. Four small regressions give the chances and worth of each,
which takes far fewer episodes than one regression for the value itself. A fit depends on its rows alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...storage.formats import Record
from ..regression import Array, least_squares, logistic, sigmoid


class Situation(NamedTuple):
    """All that the values may depend on. The seller's cost is no part of it."""

    left: float  # the share of the turns that come after this one
    asked: float  # 1 once the seller has named a price
    ask: float  # until then, the list price


class Transition(NamedTuple):
    situation: Situation
    price: float
    accepts: bool  # else it offers
    reward: float | None  # of the deal, if this move made one
    after: Situation | None  # None if the episode ended


@dataclass(frozen=True)
class Values:
    """The coefficients of the four regressions."""

    offers: Array  # the prices that are weighed: those that the buyer has tried, and one step beyond
    taken: Array  # the chance that the seller takes an offer
    stays: Array  # if not, the chance that it answers
    worth: Array  # the reward of a deal
    later: Array  # the value of the next turn, played as well as possible

    def to_record(self) -> Record:
        return {name: each.tolist() for name, each in vars(self).items()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Values":
        values = cls(**{name: np.array(each, dtype=float) for name, each in dict(record).items()})
        values.of(np.ones((1, 3)), np.ones(1), np.array([False]))  # fails now if a shape is wrong
        return values

    def of(self, situations: Array, prices: Array, accepts: NDArray[np.bool_]) -> Array:
        """The value of each move. `situations` is (n, 3), and the others are (n,)."""
        now, goes_on = self._prospects(situations, prices)
        offering = now + goes_on * (_later_features(situations, prices) @ self.later).clip(0, 1)
        return np.where(accepts, self._worth(situations, prices), offering)

    def _worth(self, situations: Array, prices: Array) -> Array:
        return (_worth_features(situations, prices) @ self.worth).clip(0, 1)

    def _prospects(self, situations: Array, prices: Array) -> tuple[Array, Array]:
        """What an offer is expected to earn at once, and the chance of another turn."""
        taken = sigmoid(_taken_features(situations, prices) @ self.taken)
        stays = sigmoid(_stays_features(situations, prices) @ self.stays) * (situations[:, 0] > 0)
        return taken * self._worth(situations, prices), (1 - taken) * stays


def fit(transitions: Sequence[Transition], prices: Sequence[float]) -> Values:
    """Fitted Q-iteration. `prices` are the offers to choose from, evenly spaced."""
    situations = np.array([each.situation for each in transitions])
    price, accepts = np.array([(each.price, each.accepts) for each in transitions]).T
    reward = np.array([each.reward for each in transitions], dtype=float)
    went_on = np.array([each.after is not None for each in transitions])
    after = np.array([each.after for each in transitions if each.after]).reshape(-1, 3)
    offered, dealt = accepts == 0, ~np.isnan(reward)
    refused = offered & ~dealt & (situations[:, 0] > 0)

    features = _later_features(situations[went_on], price[went_on])
    values = Values(
        _near_those_tried(np.array(prices), price[offered]),
        logistic(_taken_features(situations, price)[offered], dealt[offered]),
        logistic(_stays_features(situations, price)[refused], went_on[refused]),
        least_squares(_worth_features(situations, price)[dealt]) @ reward[dealt],
        np.zeros(features.shape[1]),
    )

    # Only `later` changes from one round to the next, and each round looks one turn further ahead.
    pairs = after.repeat(len(values.offers), 0), np.tile(values.offers, len(after))
    (now, goes_on), later_features, solve = values._prospects(*pairs), _later_features(*pairs), least_squares(features)
    below_ask = (pairs[1] < pairs[0][:, 2]) | (pairs[0][:, 1] == 0)
    accepting = values._worth(after, after[:, 2]) * after[:, 1]  # 0 above the budget
    for _ in np.unique(after[:, 0]):
        offering = (now + goes_on * (later_features @ values.later).clip(0, 1)) * below_ask
        values.later[:] = solve @ np.maximum(offering.reshape(-1, len(values.offers)).max(1), accepting)
    return values


def _near_those_tried(prices: Array, tried: Array) -> Array:
    if not len(tried):
        return prices
    step, (low, high) = prices[1] - prices[0], np.quantile(tried, [0.02, 0.98]).clip(prices[0], prices[-1])
    return prices[(prices >= low - step) & (prices <= high + step)]


def _parts(situations: Array, prices: Array) -> tuple[Array, Array, Array, Array, Array]:
    left, asked, ask = situations.T
    return left, (left == 0).astype(float), 1 - asked, ask - 1, ask - prices


def _taken_features(situations: Array, prices: Array) -> Array:
    left, last, first, ask, gap = _parts(situations, prices)
    return _crossed([np.ones_like(gap), 10 * gap, 4 * ask], [1, left, last, first])


def _stays_features(situations: Array, prices: Array) -> Array:
    left, _, _, ask, _ = _parts(situations, prices)
    hinges = [4 * (bend - prices).clip(0) for bend in (0.4, 0.55, 0.7)]
    return np.stack([np.ones_like(left), left / 4, ask / 4, *hinges], 1)


def _worth_features(situations: Array, prices: Array) -> Array:
    """Each is 0 at the budget, as the reward is."""
    left, last, _, _, gap = _parts(situations, prices)
    saved = (1 - prices).clip(0)
    return _crossed([4 * saved, 2 * np.sqrt(saved), 8 * gap * np.sqrt(saved)], [1, left, last])


def _later_features(situations: Array, prices: Array) -> Array:
    left, _, first, ask, _ = _parts(situations, prices)
    bends = [np.ones_like(ask), 2 * ask, 2 * ask.clip(0), 2 * (ask + 0.15).clip(max=0)]
    return np.column_stack([_crossed(bends, [1, left, left**2]), first, (prices - 0.6) / 10])


def _crossed(terms: Sequence[Array], factors: Sequence[Array | float]) -> Array:
    return np.stack([term * factor for term in terms for factor in factors], 1)
