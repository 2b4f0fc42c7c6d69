"""Turns episodes into conversations: as one side saw them, for a warm start to imitate or for an export."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..protocols import Conversation, Message, Player, derive_seed, strip_thinking
from ..rollout.episodes import Episode, play
from .environment import GameEnvironment, hear
from .logs import Chat
from .moves import REJECT, Action
from .rules import OTHER, Role
from .scripts import Script
from .splits import Scenario
from .state import State, View
from .words import in_percentages

if TYPE_CHECKING:
    from .setup import GameSetup


@dataclass(frozen=True)
class Lesson:
    """A conversation for the warm start to imitate."""

    messages: tuple[Message, ...]  # ends with a reply
    last_reply_only: bool = False
    role: Role | None = None  # whose replies these are, if that is known
    view: object = None  # of that side


def lesson_from(episode: State, role: Role, game: "GameSetup") -> Lesson | None:
    """One side's valid replies as that side saw the episode; None if it made none."""
    episode = episode.in_turns() if isinstance(episode, Chat) else episode
    messages = seen_by(role, episode, game)
    while messages and messages[-1].role != "assistant":
        messages.pop()
    return Lesson(tuple(messages), role=role, view=episode.view(role)) if messages else None


def seen_by(role: Role, episode: State, game: "GameSetup") -> list[Message]:
    """With its valid replies only."""
    as_read_now = replace(game, game=episode.game).under(reader=game.rules.reader)
    messages, earlier = as_read_now.opening(role, episode.case), iter(episode.before_each(role))
    for turn in episode.turns:
        if turn.role != role and turn.statement:
            hear(messages, turn.statement)
        elif turn.role == role:
            then, _ = next(earlier)
            then.game = as_read_now.game
            if turn.statement:  # a mended action is taught as the referee corrected it
                as_written = then.judge(turn.text)[0] == turn.statement
                text = strip_thinking(turn.text).strip() if as_written else str(turn.statement)
                messages.append(Message("assistant", text))
    return messages


def dialogue(episode: State, game: "GameSetup") -> list[Message]:
    """The scored side's replies as it wrote them, and what it heard."""
    role = episode.rules.role
    messages = replace(game, game=episode.game).opening(role, episode.case)
    for turn in episode.turns:
        if turn.role == role:
            messages.append(Message("assistant", turn.whole))
        elif turn.statement:
            hear(messages, turn.statement)
    if any(turn.written for turn in episode.turns if turn.role == role):
        return in_percentages(messages, episode.game.words.in_percent(episode.view(role)))
    return messages


def up_to_a_turn(episode: State, rng: random.Random) -> State:
    """The episode as it stood before one of the scored side's turns."""
    return rng.choice(episode.before_each(episode.rules.role))[0]


def play_scripts(
    game: "GameSetup", scenarios: Sequence[Scenario], scored: Player, opponent: Player, seed: int
) -> list[State]:
    """One episode for each scenario."""
    other = OTHER[game.rules.role]
    environments = [
        GameEnvironment(game, scenario, opponent, derive_seed(seed, index, other))
        for index, scenario in enumerate(scenarios)
    ]
    play([Episode(each, Conversation(scored, derive_seed(seed, index))) for index, each in enumerate(environments)])
    return [environment.result for environment in environments]


def heeding(so_far: State, game: "GameSetup", hindsight: str, reply: object) -> Lesson:
    """A lesson of one reply, before which the pupil reads what the teacher would."""
    messages = seen_by(so_far.rules.role, so_far, game)
    hear(messages, hindsight)
    return Lesson((*messages, Message("assistant", str(reply))), True, so_far.rules.role, so_far.view())


def heeding_from_the_start(retry: State, game: "GameSetup", hindsight: str) -> Lesson:
    """A lesson of a whole episode, with the hindsight after its opening."""
    lesson = lesson_from(retry, retry.rules.role, game)
    assert lesson is not None  # a script's first reply is valid
    first = [message.role for message in lesson.messages].index("assistant")
    opening = list(lesson.messages[:first])
    hear(opening, hindsight)
    return replace(lesson, messages=(*opening, *lesson.messages[first:]))


@dataclass(frozen=True)
class _Erratic(Script):
    """Asks for any share above no deal, which leaves RL both variety to explore and much to learn."""

    minds_deadline: bool

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        gains = view.accept and (view.on_offer or 0.0) >= 0
        if view.accept and gains and (rng.random() < 0.3 or (self.minds_deadline and view.is_last_turn)):
            return view.accept
        return REJECT if rng.random() < 0.03 else view.demanding(rng.random())


def lessons_of_chance(game: "GameSetup", scenarios: Sequence[Scenario], seed: int, deadline: bool) -> Iterator[Lesson]:
    rng, pupil, role = random.Random(seed), _Erratic(deadline), game.rules.role
    while True:
        for opponent, sides in [(game.script("scripted", OTHER[role]), [role]), (pupil, list(OTHER))]:
            (episode,) = play_scripts(game, [rng.choice(scenarios)], pupil, opponent, rng.getrandbits(64))
            yield from filter(None, (lesson_from(episode, side, game) for side in sides))
