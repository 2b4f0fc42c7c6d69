"""What the loss learns from: an episode with its advantages, and the teacher's view of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...protocols import Tokens, completion_ids
from ...storage.formats import Record


@dataclass(frozen=True)
class Hindsight:
    """The same turns as the teacher sees them."""

    turns: list[Tokens]  # those whose weight is not 0
    weights: list[float]  # of the feedback, for each turn of the episode
    # For the teacher's diagnostics.
    group: int
    reward: float | None
    parts: list[str]  # of the reply, for each trained token
    sample: Record | None = None  # if its gaps are to be logged: all but the gaps


@dataclass(frozen=True)
class TeacherScores:
    """Of one episode or of several. Each has a row for each token, in order."""

    # For the tokens that have feedback.
    logprobs: Tensor
    on_support: Tensor | None
    # For all trained tokens.
    support: Tensor | None  # for top-k: the student's likeliest ids
    undropped: Tensor | None  # the student's log-probs without dropout, to set against the teacher's

    def split(self, taught: list[int], trained: list[int]) -> list["TeacherScores"]:
        """By each episode's counts of the two kinds of token."""
        sized = zip(vars(self).values(), (taught, taught, trained, trained), strict=True)
        columns: list[Any] = [[None] * len(sizes) if each is None else each.split(sizes) for each, sizes in sized]
        return [TeacherScores(*row) for row in zip(*columns, strict=True)]

    @staticmethod
    def join(parts: Sequence["TeacherScores"], kept: Sequence[bool]) -> "TeacherScores":
        def joined(column: Sequence[Any]) -> Any:
            if column[0] is None:
                return None
            return torch.cat([each if keep else each[:0] for each, keep in zip(column, kept, strict=True)])

        return TeacherScores(*map(joined, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Experience:
    """One episode, ready to be learned from. Each turn's context begins with all of the turn before."""

    turns: list[Tokens]
    advantages: list[float]  # for each turn
    trained: bool = True
    sdpo_lambda: float = 1.0
    hindsight: Hindsight | None = None  # none at λ = 1
    teacher: TeacherScores | None = None  # if they could not wait for the forward pass

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.turns[0].context if self.turns else ()

    @property
    def completion(self) -> tuple[int, ...]:
        return completion_ids(self.turns)

    @property
    def trained_turns(self) -> list[Tokens]:
        return self.turns if self.trained else []

    @property
    def teacher_turns(self) -> list[Tokens]:
        return self.hindsight.turns if self.hindsight and self.trained else []

    @property
    def columns(self) -> list[int]:
        """Where in the completion the trained tokens stand."""
        start = len(self.prompt)
        return [len(turn.context) - start + at for turn in self.trained_turns for at in turn.trained]

    def by_token(self, values: Sequence[float]) -> list[float]:
        """A value for each turn, repeated for its trained tokens."""
        return [value for turn, value in zip(self.trained_turns, values, strict=False) for _ in turn.trained]
