"""What one side can tell of the other's points, from the proposals that it has heard."""

from itertools import pairwise
from statistics import fmean

from ...rules import OTHER
from ..referee import View
from ..scenarios.agenda import Deal, Worth
from ..scenarios.frontier import frontier

LEARNING = 0.2  # what an issue's weight gains each time that the other side leaves it unchanged


def guess(view: View) -> Worth:
    """A frequency model: what they keep asking for matters to them. Their best deal is worth 1."""
    heard, values = view.other_offers, []
    for at, issue in enumerate(view.issues):
        weight = 1 / len(view.issues) + LEARNING * sum(one[at] == next_[at] for one, next_ in pairwise(heard))
        if issue.units:
            shares = [issue.as_seen_by(OTHER[view.role], choice) / issue.units for choice in range(issue.units + 1)]
            claimed = fmean(shares[deal[at]] for deal in heard) if heard else 0.5
            values.append([weight * (0.1 + claimed) * share for share in shares])
        else:
            counts = [1 + sum(deal[at] == choice for deal in heard) for choice in range(len(issue.options))]
            values.append([weight * count / max(counts) for count in counts])
    best = sum(map(max, values))
    return tuple(tuple(value / best for value in each) for each in values)


def deal_worth(view: View, reward: float, models_opponent: bool) -> Deal:
    """Of the deals that earn at least this reward: the one that the other side may like best, or else the nearest."""
    own = view.interests
    theirs = guess(view) if models_opponent else tuple(tuple(-points for points in each) for each in own.worth)
    points = frontier(own.worth, theirs)
    return next((each for each in points if own.reward(each.deal) >= reward - 1e-9), points[-1]).deal
