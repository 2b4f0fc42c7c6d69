"""What each of a side's moves is worth, estimated from the moves that it has made. Terms count by their utility.

An offer is taken, ends the talks, or leads to another turn. Four small regressions give the chances and worth of each,
which takes far fewer episodes than one regression for the value itself. A fit depends on its rows alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage.formats import Record
from .coach import OFFERS, Situation, Transition

Array = NDArray[np.float64]
RIDGE = 0.02
NEWTON_STEPS = 10
STEP = OFFERS[1] - OFFERS[0]
FIRMNESS = 0.02  # for each unit of utility: of two ways to wait that are worth about the same, the firmer wins


@dataclass(frozen=True)
class Values:
    """The coefficients of the four regressions. A value is counted from the reward for no deal."""

    offers: Array  # those that are weighed: the ones that were tried, and one step beyond
    taken: Array  # the chance that the other side takes an offer
    stays: Array  # if not, the chance that it answers
    worth: Array  # of a deal
    later: Array  # the value of the next turn
    no_deal: Array
    bounds: Array  # of all values

    def to_record(self) -> Record:
        return {name: each.tolist() for name, each in vars(self).items()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Values":
        values = cls(**{name: np.array(each, dtype=float) for name, each in dict(record).items()})
        values.best_offers([Situation(1, 1, 1, 1)])  # fails now if a shape is wrong
        return values

    @property
    def unit(self) -> float:
        """The span of the rewards, by which a regret is large or small."""
        return float(self.bounds[1] - self.bounds[0]) or 1.0

    def of(self, situations: Sequence[Situation], utilities: Sequence[float], accepts: Sequence[bool]) -> list[float]:
        """The value of each move."""
        moves = np.array(situations).reshape(-1, 4), np.array(utilities)
        return np.where(accepts, self._worth(*moves), self._offering(*moves)).tolist()

    def best_offers(self, situations: Sequence[Situation]) -> list[tuple[float, float]]:
        """For each, the utility to offer, and what accepting must be worth to beat that."""
        each, offers = _with_each_offer(np.array(situations).reshape(-1, 4), self.offers)
        # A model names its terms only roughly, so the best offer is one that is still good a step to either side.
        appeal = sum(self._offering(each, offers + off) for off in (-STEP, 0, STEP)) / 3
        appeal += FIRMNESS * self.unit * (offers - each[:, 2]) * (each[:, 0] > 0)
        appeal = np.where(_is_open(each, offers), appeal, self.bounds[0] - 1).reshape(-1, len(self.offers))
        return list(zip(self.offers[appeal.argmax(1)].tolist(), appeal.max(1).tolist(), strict=True))

    def _offering(self, situations: Array, utilities: Array) -> Array:
        now, goes_on = self._prospects(situations, utilities)
        return now + goes_on * (_later_features(situations, utilities) @ self.later).clip(0, self.bounds[1])

    def _worth(self, situations: Array, utilities: Array) -> Array:
        return (_worth_features(situations, utilities) @ self.worth).clip(*self.bounds)

    def _prospects(self, situations: Array, utilities: Array) -> tuple[Array, Array]:
        """What an offer is expected to earn at once, and the chance of another turn."""
        taken = _sigmoid(_taken_features(situations, utilities) @ self.taken) * situations[:, 3]
        stays = _sigmoid(_stays_features(situations, utilities) @ self.stays) * (situations[:, 0] > 0)
        return taken * self._worth(situations, utilities), (1 - taken) * stays


def fit(transitions: Sequence[Transition], as_played: bool) -> Values:
    """Later turns are worth what they earned `as_played`, or else what the best play would earn."""
    situations = np.array([each.situation for each in transitions])
    utility, reward = np.array([(each.utility, each.reward) for each in transitions]).T
    offered, dealt, went_on = np.array([(not each.accepts, each.dealt, bool(each.after)) for each in transitions]).T
    after = np.array([each.after for each in transitions if each.after]).reshape(-1, 4)
    answered, refused = offered & (situations[:, 3] > 0), offered & ~dealt & (situations[:, 0] > 0)
    endings = reward[~dealt & ~went_on]
    no_deal = endings.mean() if len(endings) else 0.0
    gains = reward[dealt] - no_deal

    solve = _least_squares(_later_features(situations[went_on], utility[went_on]))
    values = Values(
        _near_those_tried(utility[offered]),
        _logistic(_taken_features(situations, utility)[answered], dealt[answered]),
        _logistic(_stays_features(situations, utility)[refused], went_on[refused]),
        _least_squares(_worth_features(situations, utility)[dealt]) @ gains,
        solve @ (reward[went_on] - no_deal) if as_played else np.zeros(len(solve)),
        np.array(no_deal),
        np.array([gains.min(initial=0), gains.max(initial=0)]),
    )
    if as_played:
        return values

    # Fitted Q-iteration. Only `later` changes from one round to the next, and each round looks one turn further ahead.
    pairs = _with_each_offer(after, values.offers)
    (now, goes_on), later_features = values._prospects(*pairs), _later_features(*pairs)
    ending = (values._worth(after, after[:, 2]) * after[:, 1]).clip(0)  # by accepting or quitting
    for _ in np.unique(after[:, 0]):
        offering = (now + goes_on * (later_features @ values.later).clip(0, values.bounds[1])) * _is_open(*pairs)
        values.later[:] = solve @ np.maximum(offering.reshape(-1, len(values.offers)).max(1), ending)
    return values


def _with_each_offer(situations: Array, offers: Array) -> tuple[Array, Array]:
    return situations.repeat(len(offers), 0), np.tile(offers, len(situations))


def _is_open(situations: Array, utilities: Array) -> NDArray[np.bool_]:
    """There is no point in asking for less than is on offer."""
    return (utilities > situations[:, 2] + 1e-9) | (situations[:, 1] == 0)


def _near_those_tried(tried: Array) -> Array:
    offers = np.array(OFFERS)
    low, high = np.quantile(tried, [0.02, 0.98]).clip(offers[0], offers[-1]) if len(tried) else offers[[0, -1]]
    return offers[(offers >= low - STEP - 1e-9) & (offers <= high + STEP + 1e-9)]


def _parts(situations: Array, utilities: Array) -> tuple[Array, Array, Array, Array, Array]:
    """`short` is how far their offer falls short of no deal, and `gap` how far it does of this one."""
    left, has_offer, theirs, _ = situations.T
    return left, (left == 0).astype(float), 1 - has_offer, -theirs, utilities - theirs


def _taken_features(situations: Array, utilities: Array) -> Array:
    left, last, first, short, gap = _parts(situations, utilities)
    return _crossed([np.ones_like(gap), 5 * gap, 2 * short], [1, left, last, first])


def _stays_features(situations: Array, utilities: Array) -> Array:
    left, _, _, short, _ = _parts(situations, utilities)
    hinges = [2 * (utilities - bend).clip(0) for bend in (1.2, 0.9, 0.6)]
    return np.stack([np.ones_like(left), left / 4, short / 8, *hinges], 1)


def _worth_features(situations: Array, utilities: Array) -> Array:
    """The last two are for a reward of the user's, which may pay for any deal, or most for a middling one."""
    left, last, _, _, gap = _parts(situations, utilities)
    root = np.sqrt(2 * utilities.clip(0))
    crossed = _crossed([2 * utilities, root, 2 * gap * root], [1, left, last])
    return np.column_stack([crossed, np.ones_like(gap), utilities**2])


def _later_features(situations: Array, utilities: Array) -> Array:
    left, _, first, short, _ = _parts(situations, utilities)
    bends = [np.ones_like(short), short, short.clip(0), (short + 0.3).clip(max=0)]
    return np.column_stack([_crossed(bends, [1, left, left**2]), first, (0.8 - utilities) / 20])


def _crossed(terms: Sequence[Array], factors: Sequence[Array | float]) -> Array:
    return np.stack([term * factor for term in terms for factor in factors], 1)


def _least_squares(features: Array) -> Array:
    """The matrix that turns targets into the coefficients of a ridge regression."""
    return np.linalg.solve(features.T @ features + RIDGE * np.eye(features.shape[1]), features.T).astype(float)


def _logistic(features: Array, happened: NDArray[np.bool_]) -> Array:
    coefficients, ridge = np.zeros(features.shape[1]), RIDGE * np.eye(features.shape[1])
    for _ in range(NEWTON_STEPS):
        chance = _sigmoid(features @ coefficients)
        curvature = (features.T * chance * (1 - chance)) @ features + ridge
        coefficients -= np.linalg.solve(curvature, features.T @ (chance - happened) + ridge @ coefficients)
    return coefficients


def _sigmoid(logits: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(logits / 2)
