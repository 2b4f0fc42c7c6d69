"""An episode of any environment, and the hindsight that its group gives it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..games.replies import strip_thinking
from ..protocols import DetailedMessage, Feedback, Message, is_better
from ..storage.files import as_stored
from ..storage.formats import EPISODES, Record
from ..terminal import printable

MAX_CHARS = 4000
_INSTRUCTION = "With this in mind, write your next reply."


@dataclass
class Transcript:
    seed: int
    messages: list[Record] = field(default_factory=list)
    opening: int = 0  # how many messages came before the first reply
    step_rewards: list[float] = field(default_factory=list)
    reward: float | None = None
    outcome: str = "done"
    feedback: str | None = None

    def record(self, **extras: object) -> Record:
        return EPISODES.stamped(extras | vars(self))

    def __str__(self) -> str:
        lines = [f"{each['role']}: {each['content']}" for each in self.messages]
        return "\n".join(map(printable, [*lines, f"{self.outcome}, reward {self.reward}"]))


def as_record(message: Message) -> Record:
    """For the log: its text in one piece, and whatever else it has."""
    if not isinstance(message, DetailedMessage):
        return message.as_dict()
    details = {key: value for key, value in message.given.items() if value is not None and key != "content"}
    return as_stored(details) | {"content": message.content}


def write_feedback(episode: Transcript, group: Sequence[Transcript], max_chars: int | None = None) -> Feedback:
    """The environment's own words or else the grade, and the best attempt of the group."""
    rewards = [each.reward for each in group if each.reward is not None]
    differ = bool(rewards) and is_better(max(rewards), min(rewards))
    if episode.reward is None or not rewards or not (differ or episode.feedback):  # a grade that all share says nothing
        return Feedback("", has_demonstration=False)
    grade = f"It earned {episode.reward:.3g}, where attempts earned from {min(rewards):.3g} to {max(rewards):.3g}."
    parts = ["Hindsight on one attempt at this task:", episode.feedback or grade]
    best = next(
        each for each in [episode, *group] if each.reward is not None and not is_better(max(rewards), each.reward)
    )
    heading = (
        "That attempt was the best, and went like this:" if best is episode else "A better attempt went like this:"
    )
    room = (max_chars or MAX_CHARS) - len("\n".join([*parts, heading, "", _INSTRUCTION]))
    shown = _shortened(_said(best), room) if differ else ""
    return Feedback("\n".join([*parts, *([heading, shown] if shown else []), _INSTRUCTION]), bool(shown))


def _said(episode: Transcript) -> str:
    said = episode.messages[episode.opening :]
    if len(said) == 1:
        return strip_thinking(said[0]["content"]).strip()
    return "\n".join(
        f"You: {strip_thinking(each['content']).strip()}"
        if each["role"] == "assistant"
        else f"Answer: {each['content']}"
        for each in said
    )


def _shortened(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    kept = (room - 1) // 2
    return f"{text[:kept]}…{text[-kept:]}" if kept >= 20 else ""
