"""The part of a line of `episodes.jsonl` that all games of offers share, and the way back through the referee."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

from ...errors import InputError, check_choice, check_number, located
from ...protocols import LARGEST_REWARD
from ...storage.files import whole
from ...storage.formats import Record
from ..game import S
from ..own_reward import OwnScore
from ..rules import OTHER, Rules
from .outcomes import ERRORS, Outcome
from .referee import A, Exchange, Turn

T = TypeVar("T")
_RULES = [field.name for field in fields(Rules)]
_NOT_IN_THE_TEXT = [Outcome.CONTEXT_FULL.value, Outcome.UNSCORED.value]


def remembers_the_last(parse: Callable[[Any], T]) -> Callable[[Any], T]:
    """For parts of a record that the next line of a log mostly repeats, as a group does its scenario."""
    last: tuple[str, T] | None = None

    def parse_unless_known(given: object) -> T:
        nonlocal last
        text, known = repr(given), last
        if known is None or known[0] != text:
            known = last = text, parse(given)
        return known[1]

    return parse_unless_known


def as_played(episode: Exchange) -> Record:
    """The rules that are not the default ones, who played, and every reply."""
    rules = episode.rules
    return {
        "max_turns": rules.max_turns,
        **({"reader": rules.reader} if rules.reader > 1 else {}),  # a resumed log stays as it began
        **rules.changed,
        **({"game_reward": episode.own_score.by} if episode.own_score else {}),
        **({} if episode.persona == "neutral" else {"persona": episode.persona}),
        **({"opponent": episode.opponent} if episode.opponent else {}),
        "turns": list(map(_as_logged, episode.turns)),
    }


def _as_logged(turn: Turn) -> Record:
    marks = {"truncated": turn.truncated, "written": turn.written}
    return {"role": turn.role, "text": turn.text} | {name: value for name, value in marks.items() if value}


def stored_rules(record: Record, reader: int) -> Rules:
    """`reader` is for a record that names none."""
    return _rules([reader, *map(record.get, _RULES)])


@remembers_the_last
def _rules(values: list[Any]) -> Rules:
    given = {name: whole(value) for name, value in zip(_RULES, values[1:], strict=True) if value is not None}
    return Rules(**{"reader": values[0]} | given)


def play_again(episode: Exchange, record: Record) -> None:
    """Its outcome stays None if the turns stop before the game's end."""
    for number, turn in enumerate(record["turns"], 1):
        with located(f"turn {number}"):
            check_turn(episode, turn)
            if turn["role"] != episode.to_move:
                raise InputError(
                    f"it is the {episode.to_move}'s move, not the {turn['role']}'s."
                    + (f' If that side opened, add "first_mover": "{turn["role"]}".' if number == 1 else "")
                )
            episode.submit(turn["text"], bool(turn.get("truncated")), turn.get("written"))
    if episode.outcome is None and record.get("outcome") in _NOT_IN_THE_TEXT:
        episode.outcome = Outcome(record["outcome"])
    _take_own_score(episode, record)


def take_as_logged(episode: Exchange[S, A], record: Record, agreed: Callable[[], A]) -> bool:
    """Ends the episode as the record says, with no reply read. False if only the referee can tell."""
    try:
        outcome = Outcome(record["outcome"])
        turns: list[Turn[A]] = [
            Turn(each["role"], each["text"], bool(each.get("truncated")), None) for each in record["turns"]
        ]
        offer, last = agreed() if outcome is Outcome.DEAL else None, turns[-1].role
    except (LookupError, TypeError, ValueError):
        return False
    if outcome.value in _NOT_IN_THE_TEXT or not all(each.role in OTHER and type(each.text) is str for each in turns):
        return False
    episode.turns, episode.outcome, episode.agreed = turns, outcome, offer
    episode.to_move = last if outcome in ERRORS else OTHER[last]
    _take_own_score(episode, record)
    return True


def _take_own_score(episode: Exchange, record: Record) -> None:
    if record.get("game_reward"):
        if (reward := record.get("reward")) is not None:
            check_number("reward", reward, -LARGEST_REWARD, LARGEST_REWARD)
        episode.own_score = OwnScore(str(record["game_reward"]), reward)


def check_turn(episode: Exchange, turn: object) -> None:
    if not isinstance(turn, dict) or not isinstance(turn.get("text"), str):
        raise InputError("a turn needs a `role` and a `text`.")
    check_choice("role", turn.get("role"), OTHER)
    if turn.get("truncated") not in (True, False, None):
        raise InputError("`truncated` must be true or false, without quotes.")
    if not isinstance(turn.get("written"), str | None):
        raise InputError("`written` must be text.")
    if episode.outcome is not None:
        settings = "`max_turns`, `reader`" if episode.rules.reader == 1 else "`max_turns`"
        raise InputError(f"the episode had already ended as {episode.outcome.value}. Check {settings} and the turns.")
