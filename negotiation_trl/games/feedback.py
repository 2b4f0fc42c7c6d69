"""The hindsight that the self-teacher reads once a group has ended: a game's verdict, and a better attempt."""

from collections.abc import Sequence

from ..protocols import Feedback, is_better
from .rules import SLIPS, Outcome
from .state import State

MAX_CHARS = 1800
MAX_DEMONSTRATION_CHARS = 1400
CUT_OFF = "A reply of yours was cut off at the length limit. Be brief, and get to the action."
# What any game has to say of these.
LESSONS = {
    Outcome.CONTEXT_FULL: "The conversation grew too long to go on. Write shorter replies.",
    Outcome.BUYER_TRUNCATED: CUT_OFF,
    Outcome.SELLER_TRUNCATED: CUT_OFF,
    Outcome.UNSCORED: "The attempt broke off, which is not your fault.",
}
_INTRODUCTION = "Hindsight on one attempt at this negotiation:"
_INSTRUCTION = "With this in mind, write the {role}'s next reply."


def write_feedback(
    episode: State, group: Sequence[State], oracle: bool = False, max_chars: int | None = None
) -> Feedback:
    """Unless `oracle` is set, the other side's secret shows only in the verdict and the demonstration."""
    verdict = _standing_in(group, episode) if episode.own_score else episode.game.feedback(episode)
    parts = [_INTRODUCTION, verdict, *([episode.game.display.secrets(episode)] if oracle else [])]
    instruction = _INSTRUCTION.format(role=episode.rules.role)
    shown = choose_demonstration(episode, group)
    transcript = ""
    if shown is not None:
        heading = "That attempt went like this:" if shown is episode else "A better attempt went like this:"
        room = min(max_chars or MAX_CHARS, MAX_CHARS) - len("\n".join([*parts, heading, "", instruction]))
        if transcript := _transcript(shown, min(room, MAX_DEMONSTRATION_CHARS)):
            parts += [heading, transcript]
    return Feedback("\n".join([*parts, instruction]), has_demonstration=bool(transcript))


def choose_demonstration(episode: State, group: Sequence[State]) -> State | None:
    # `max` keeps the first of equals: the episode itself.
    scored = [each for each in [episode, *group] if each.reward is not None]
    best = max(scored, key=lambda each: each.reward or 0.0, default=episode)
    # Only a deal earns more than 0. On a scale of the user's own, what counts is to have beaten another attempt.
    to_beat = min((each.reward or 0.0 for each in scored), default=0.0) if episode.own_score else 0.0
    return best if (best.reward or 0.0) > to_beat else None


def label_of(reward: float) -> str:
    return "strong" if reward >= 0.75 else "moderate" if reward >= 0.35 else "weak" if reward > 0 else "none"


def plain_verdict(episode: State) -> str:
    if episode.outcome in LESSONS:
        return LESSONS[episode.outcome]
    if episode.outcome in SLIPS:
        return f"A reply of yours broke a rule: {episode.turns[-1].broke}."
    ending = f"It ended as {episode.ending}" if episode.deal is None else f"You agreed on {episode.deal}"
    return f"{ending}. Gain: {label_of(episode.reward or 0.0)}."


def _standing_in(group: Sequence[State], episode: State) -> str:
    """Takes the place of advice under a `game_reward`, of whose aim nothing is known."""
    better = sum(is_better(each.reward, episode.reward or 0.0) for each in group if each.reward is not None)
    return f"It ended as {episode.ending}, and {better} of {max(len(group), 1)} attempts earned more."


def _transcript(episode: State, room: int) -> str:
    """The public messages in `room` characters. Talk is shortened first, as the offers teach the most."""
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
