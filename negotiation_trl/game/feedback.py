"""Words the hindsight that the self-teacher reads once a group has ended."""

from collections.abc import Sequence

from ..protocols import Feedback
from .money import format_price
from .referee import Negotiation
from .reward import Outcome

MAX_CHARS = 1800
MAX_DEMONSTRATION_CHARS = 1400
OPEN_LOWER = "Open lower and concede more slowly."
SOME_ROOM = "There may be room for a lower price."
KEEP_IT_UP = "Keep bargaining like this."

_INTRODUCTION = "Hindsight on one attempt at this negotiation:"
_INSTRUCTION = "With this in mind, write the buyer's next reply."
_LESSONS = {
    Outcome.BUYER_QUIT: "You quit with no deal. Quit only when the seller will not come within your budget.",
    Outcome.SELLER_QUIT: "The seller walked away. Stay polite, and make offers that can be taken seriously.",
    Outcome.TIMEOUT: "The turns ran out with no deal. Move toward the seller in time, or accept an ask within budget.",
    Outcome.CONTEXT_FULL: "The conversation grew too long to go on. Write shorter replies.",
    Outcome.BUYER_FORMAT: "A reply of yours had no valid action. End each with an action line that a buyer may use.",
    Outcome.BUYER_TRUNCATED: "A reply of yours was cut off at the length limit. Be brief, and get to the action.",
    Outcome.BUYER_OVER_BUDGET: "You named a price above your budget. Check each price against the budget first.",
    Outcome.BUYER_BAD_DEAL: "You accepted a price that the seller was not asking. Copy the latest ask exactly.",
    Outcome.SELLER_FAULT: "The seller gave no valid answer, which is not your fault. Keep your offers clear.",
    Outcome.UNSCORED: "The attempt broke off, which is not your fault.",
}


def write_feedback(
    episode: Negotiation, group: Sequence[Negotiation], oracle: bool = False, max_chars: int | None = None
) -> Feedback:
    """Unless `oracle` is set, the cost enters only through the reward's label and the choice of demonstration."""
    parts = [_INTRODUCTION, _verdict(episode), *([_secrets(episode)] if oracle else [])]
    shown = choose_demonstration(episode, group)
    transcript = ""
    if shown is not None:
        heading = "That attempt went like this:" if shown is episode else "A better attempt went like this:"
        room = min(max_chars or MAX_CHARS, MAX_CHARS) - len("\n".join([*parts, heading, "", _INSTRUCTION]))
        if transcript := _transcript(shown, min(room, MAX_DEMONSTRATION_CHARS)):
            parts += [heading, transcript]
    return Feedback("\n".join([*parts, _INSTRUCTION]), has_demonstration=bool(transcript))


def choose_demonstration(episode: Negotiation, group: Sequence[Negotiation]) -> Negotiation | None:
    # Only a deal earns more than 0, and `max` keeps the first of equals: the episode itself.
    best = max([episode, *group], key=lambda sibling: sibling.reward or 0.0)
    return best if (best.reward or 0.0) > 0 else None


def advice_on_price(price: int, budget: int) -> str:
    if price * 100 > budget * 85:
        return OPEN_LOWER
    return SOME_ROOM if price * 100 > budget * 60 else KEEP_IT_UP


def _verdict(episode: Negotiation) -> str:
    if episode.price is None:
        return _LESSONS[episode.outcome or Outcome.UNSCORED]
    reward, budget = episode.reward or 0.0, episode.product.budget
    label = "strong" if reward >= 0.75 else "moderate" if reward >= 0.35 else "weak" if reward > 0 else "none"
    return (
        f"You bought at {format_price(episode.price)} with a budget of {format_price(budget)}. "
        f"Gain: {label}. {advice_on_price(episode.price, budget)}"
    )


def _secrets(episode: Negotiation) -> str:
    possible = "a deal was possible" if episode.product.mutual_interest else "no deal was possible"
    reward = "none" if episode.reward is None else f"{episode.reward:.2f}"
    return f"The seller's cost was {format_price(episode.product.cost)}, so {possible}. Your reward was {reward}."


def _transcript(episode: Negotiation, room: int) -> str:
    """The public messages in `room` characters. Talk is shortened first, as the prices teach the most."""
    said = [(role.capitalize(), " ".join(each.talk.split()), each.action) for role, each in episode.public]
    lines: list[str] = []
    for keep in (room, 240, 120, 60, 30, 0):
        lines = [" ".join(filter(None, [f"{who}:", _cut(talk, keep), str(action)])) for who, talk, action in said]
        if len("\n".join(lines)) <= room:
            break
    while lines and len("\n".join(lines)) > room:
        lines.pop()
    return "\n".join(lines)


def _cut(talk: str, keep: int) -> str:
    return talk if len(talk) <= keep else talk[: keep - 1] + "…" if keep > 0 else ""
