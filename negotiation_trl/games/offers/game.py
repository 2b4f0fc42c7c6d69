"""What every game of offers answers in the same way."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...protocols import Message
from ..game import Game, Lesson, S, in_percentages
from ..rules import Role
from . import lessons, metrics
from .lessons import E


@dataclass(frozen=True)
class OfferGame(Game[S, E]):
    def lesson_from(self, episode: E, role: Role) -> Lesson | None:
        return lessons.lesson_from(episode, role, self)

    def dialogue(self, episode: E) -> list[Message]:
        role = episode.rules.role
        messages = lessons.dialogue(episode, self.opening(role, episode.scenario))
        if any(turn.written for turn in episode.turns if turn.role == role):
            return in_percentages(messages, self.in_percent(role, episode.view(role)))
        return messages

    def vital_signs(self, of_step: Mapping[str, Any], /) -> metrics.Measures:
        return metrics.vital_signs(of_step, self.rules.role)
