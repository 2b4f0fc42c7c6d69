"""Turns episodes into conversations: as one side saw them, for a warm start to imitate or for an export."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from ...protocols import Conversation, Message, Player, derive_seed
from ...rollout.episodes import Episode, play
from ..environment import GameEnvironment, hear
from ..game import Game, Lesson, S
from ..replies import strip_thinking
from ..rules import OTHER, Role
from .referee import Exchange

E = TypeVar("E", bound=Exchange)


def play_scripts(game: Game[S, E], scenarios: Sequence[S], scored: Player, opponent: Player, seed: int) -> list[E]:
    """One episode for each scenario."""
    other = OTHER[game.rules.role]
    environments = [
        GameEnvironment(game, scenario, opponent, derive_seed(seed, index, other))
        for index, scenario in enumerate(scenarios)
    ]
    play([Episode(each, Conversation(scored, derive_seed(seed, index))) for index, each in enumerate(environments)])
    return [environment.result for environment in environments]


def lesson_from(episode: E, role: Role, game: Game[S, E]) -> Lesson | None:
    messages = seen_by(role, episode, game)
    while messages and messages[-1].role != "assistant":
        messages.pop()
    return Lesson(tuple(messages), role=role, view=episode.view(role)) if messages else None


def seen_by(role: Role, episode: E, game: Game[S, E]) -> list[Message]:
    """With its valid replies only."""
    messages = replace(game, rules=episode.rules).opening(role, episode.scenario)
    as_read_now = replace(episode, rules=replace(episode.rules, reader=game.rules.reader))
    for turn in episode.turns:
        if turn.statement and turn.role == role:
            # A lifted ask is taught as the referee corrected it.
            as_written = as_read_now.read(turn.text, role) == turn.statement
            text = strip_thinking(turn.text).strip() if as_written else str(turn.statement)
            messages.append(Message("assistant", text))
        elif turn.statement:
            hear(messages, turn.statement)
    return messages


def dialogue(episode: Exchange, opening: list[Message]) -> list[Message]:
    """The scored side's replies as it wrote them, and what it heard."""
    messages = list(opening)
    for turn in episode.turns:
        if turn.role == episode.rules.role:
            messages.append(Message("assistant", turn.whole))
        elif turn.statement:
            hear(messages, turn.statement)
    return messages


def up_to_a_turn(episode: E, rng: random.Random) -> E:
    """The episode as it stood before one of the scored side's turns."""
    so_far = type(episode)(episode.scenario, episode.rules)
    own = [at for at, turn in enumerate(episode.turns) if turn.role == episode.rules.role]
    for turn in episode.turns[: rng.choice(own)]:
        so_far.submit(turn.text)
    return so_far


def heeding(so_far: E, game: Game[S, E], hindsight: str, reply: object) -> Lesson:
    """A lesson of one reply, before which the pupil reads what the teacher would."""
    messages = seen_by(so_far.rules.role, so_far, game)
    hear(messages, hindsight)
    return Lesson((*messages, Message("assistant", str(reply))), True, so_far.rules.role, so_far.view())


def heeding_from_the_start(retry: E, game: Game[S, E], hindsight: str) -> Lesson:
    """A lesson of a whole episode, with the hindsight after its opening."""
    lesson = lesson_from(retry, retry.rules.role, game)
    assert lesson is not None  # a script's first reply is valid
    first = [message.role for message in lesson.messages].index("assistant")
    opening = list(lesson.messages[:first])
    hear(opening, hindsight)
    return replace(lesson, messages=(*opening, *lesson.messages[first:]))
