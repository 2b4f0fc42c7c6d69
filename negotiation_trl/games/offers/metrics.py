"""The measures that all games of offers have, each defined once for training and evaluation alike."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from ..rules import OTHER, Role
from .outcomes import ERRORS, SLIPS, Outcome, Slip, outcomes_of
from .referee import Exchange

Measures = dict[str, float | None]


def measure(episode: Exchange, tokens: int | None, own: Measures, has_limit: bool) -> Measures:
    """`own` are the game's. An unscored episode counts toward nothing but its outcome."""
    role, reward = episode.rules.role, episode.reward
    values: Measures = {
        "reward": reward,
        "reward_error_free": None if episode.outcome in ERRORS else reward,
        "deal_rate": episode.agreed is not None,
        **own,
        f"{role}_error_rate": episode.outcome in SLIPS,
        "turns": sum(turn.role == role for turn in episode.turns),
        "tokens": tokens,
        f"{OTHER[role]}_resamples": episode.resamples,
    }
    outcome = episode.outcome
    if outcome and reward is None:
        values, outcome = dict.fromkeys(values), Outcome.UNSCORED
    return values | {name: outcome is each for name, each in _named_outcomes(role, has_limit).items()}


@cache
def _named_outcomes(role: Role, has_limit: bool) -> dict[str, Outcome]:
    return {f"outcome/{each.value}": each for each in outcomes_of(role, has_limit)}


def vital_signs(metrics: Mapping[str, Any], role: Role) -> Measures:
    share = {slip: metrics.get(f"outcome/{slip.by(role).value}", 0.0) for slip in Slip}
    return {
        "format_errors": share[Slip.FORMAT] + share[Slip.TRUNCATED],
        "budget_violations": share[Slip.PAST_LIMIT],
        "reward": metrics["reward"],
    }
