"""Words this game's verdict on an episode, for the self-teacher."""

from collections.abc import Sequence

from ...protocols import Feedback
from ..offers.feedback import LESSONS, label_of, standing_in, with_demonstration
from ..offers.outcomes import FAULT, Outcome, Slip
from ..rules import OTHER
from .prompts import describe_issues
from .referee import Bargain
from .scenarios.agenda import terms_of
from .scenarios.frontier import improvements

ASK_FOR_MORE = "Ask for more, and concede more slowly."
TRADE = "Another deal was better for you and no worse for them: give way on what you value least, and hold the rest."
KEEP_IT_UP = "Keep bargaining like this."
GOOD_ENOUGH = 0.6  # in reward


def write_feedback(
    episode: Bargain, group: Sequence[Bargain], oracle: bool = False, max_chars: int | None = None
) -> Feedback:
    """Unless `oracle` is set, the other side's points show only in whether a better trade was there."""
    verdict = standing_in(group, episode) if episode.own_score else _verdict(episode)
    return with_demonstration(episode, group, [verdict, *([_secrets(episode)] if oracle else [])], max_chars)


def advice_on_deal(episode: Bargain) -> str:
    agenda, deal, role = episode.scenario, episode.deal or (), episode.rules.role
    own = agenda.of(role)
    if any(own.points(each.deal) > own.points(deal) for each in improvements(agenda, deal)):
        return TRADE
    return ASK_FOR_MORE if own.reward(deal) < GOOD_ENOUGH else KEEP_IT_UP


def _verdict(episode: Bargain) -> str:
    role = episode.rules.role
    if episode.deal:
        own = episode.scenario.of(role)
        got = f"You got {own.points(episode.deal)} of {own.most:g} points."
        return f"{got} Gain: {label_of(own.reward(episode.deal))}. {advice_on_deal(episode)}"
    lessons = LESSONS | {
        Outcome(f"{role}_quit"): "You quit with no deal. Quit only when no proposal will pay more than that.",
        Outcome(f"{OTHER[role]}_quit"): "The other side walked away. Make proposals that can be taken seriously.",
        Outcome.TIMEOUT: "The turns ran out with no deal. Give way on what you value least, or accept in time.",
        Slip.FORMAT.by(
            role
        ): "A reply of yours had no valid action. A proposal settles every issue, within its counts.",
        Slip.BAD_DEAL.by(role): "You accepted what the other side had not proposed. [DEAL] takes its latest proposal.",
        FAULT[OTHER[role]]: "The other side gave no valid answer, which is not your fault. Keep your proposals clear.",
    }
    return lessons[episode.outcome or Outcome.UNSCORED]


def _secrets(episode: Bargain) -> str:
    agenda, role = episode.scenario, episode.rules.role
    theirs = "; ".join(describe_issues(agenda, OTHER[role]))[:500]
    better = [each.deal for each in improvements(agenda, episode.deal)] if episode.deal else []
    best = max(better, key=agenda.of(role).points, default=None)
    trade = f" They would have been no worse off with your {terms_of(agenda.issues, role, best)[:300]}." if best else ""
    reward = "none" if episode.reward is None else f"{episode.reward:.2f}"
    return f"To the other side: {theirs}.{trade} Your reward was {reward}."
