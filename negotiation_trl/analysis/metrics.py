"""The measures of the scored side, each defined once for training and evaluation alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ..game.referee import Negotiation
from ..game.reward import ERRORS, OTHER, SLIPS, Outcome, gain_of, outcomes_of

# Xia et al.'s sums over the products. Each is its mean over episodes times the number of groups.
TOTALS = ("sp", "snp")


@dataclass(frozen=True)
class Played:
    episode: Negotiation
    tokens: int | None = None  # written by the scored side; scripts have none


def in_groups(played: Sequence[Played], groups: int) -> list[Sequence[Played]]:
    size = len(played) // groups
    return [played[start : start + size] for start in range(0, len(played), size)]


def measure(played: Played) -> dict[str, float | None]:
    """One episode's value of every metric; None where the episode does not count toward it."""
    episode, product, role = played.episode, played.episode.product, played.episode.rules.role
    deal = episode.price is not None
    saved = 0 if episode.price is None else gain_of(role, product, episode.price)
    surplus = product.budget - product.cost
    first_offer, yardstick = episode.first_offer, product.budget if role == "buyer" else product.list_price
    values: dict[str, float | None] = {
        "reward": episode.reward,
        "reward_error_free": None if episode.outcome in ERRORS else episode.reward,
        "deal_rate": deal,
        "deal_rate_mutual": deal if product.mutual_interest else None,
        "bargained_ratio": saved / surplus if deal and surplus > 0 else None,
        "first_offer_ratio": None if first_offer is None else first_offer / yardstick,
        f"{role}_error_rate": episode.outcome in SLIPS,
        "turns": sum(turn.role == role for turn in episode.turns),
        "tokens": played.tokens,
        f"{OTHER[role]}_resamples": episode.resamples,
        "sp": saved / 100,
        "snp": saved / max(abs(surplus), 100),
    }
    if episode.outcome is Outcome.UNSCORED:
        values = dict.fromkeys(values)
    return values | {f"outcome/{outcome.value}": episode.outcome is outcome for outcome in outcomes_of(role)}


def summarize(episodes: Sequence[Played], groups: int) -> dict[str, float | None]:
    measured = [measure(played) for played in episodes]
    summary: dict[str, float | None] = {}
    for name in measured[0]:
        values = [value for each in measured if (value := each[name]) is not None]
        summary[name] = fmean(values) * (groups if name in TOTALS else 1) if values else None
    return summary
