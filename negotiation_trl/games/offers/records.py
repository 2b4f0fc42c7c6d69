"""The part of a line of `episodes.jsonl` that all games of offers share, and the way back through the referee."""

from dataclasses import fields

from ...errors import InputError, check_choice, check_number, located
from ...files import whole
from ...formats import Record
from ...protocols import LARGEST_REWARD
from ..own_reward import OwnScore
from ..rules import OTHER, Rules
from .outcomes import Outcome
from .referee import Exchange

_NOT_IN_THE_TEXT = [Outcome.CONTEXT_FULL.value, Outcome.UNSCORED.value]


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
        "turns": [
            {"role": turn.role, "text": turn.text, **({"truncated": True} if turn.truncated else {})}
            for turn in episode.turns
        ],
    }


def stored_rules(record: Record, reader: int) -> Rules:
    """`reader` is for a record that names none."""
    given = {field.name: whole(record.get(field.name)) for field in fields(Rules)}
    stored: Record = {"reader": reader} | {name: value for name, value in given.items() if value is not None}
    return Rules(**stored)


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
            episode.submit(turn["text"], bool(turn.get("truncated")))
    if episode.outcome is None and record.get("outcome") in _NOT_IN_THE_TEXT:
        episode.outcome = Outcome(record["outcome"])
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
    if episode.outcome is not None:
        settings = "`max_turns`, `reader`" if episode.rules.reader == 1 else "`max_turns`"
        raise InputError(f"the episode had already ended as {episode.outcome.value}. Check {settings} and the turns.")
