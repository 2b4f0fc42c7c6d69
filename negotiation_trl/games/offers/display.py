"""The turns of any game of offers, as the terminal and the report show them."""

from ...storage.formats import Record
from ..replies import reply_parts, without_markup
from .referee import Exchange, Turn


def describe_turns(episode: Exchange) -> list[str]:
    lines = []
    for turn in episode.turns:
        said = f"{turn.statement.talk} {turn.statement.action}" if turn.statement else f"(invalid) {turn.whole[:200]}"
        lines.append(f"  {turn.role:<6}  {said.strip()}")
    return lines


def describe_ending(episode: Exchange, result: str) -> str:
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:.3f}"
    return f"  {episode.ending or f'unfinished: the {episode.to_move} is to move'}{result}, {reward}"


def show_turn(episode: Exchange, turn: Turn) -> Record:
    """A game replaces `broke` where it can say more."""
    shown = {"who": turn.role, "own": turn.role == episode.rules.role}
    if turn.truncated:
        return shown | {"said": turn.whole, "invalid": "cut off", "broke": "cut off at the token limit"}
    if turn.statement is None:
        return shown | {"said": turn.whole, "invalid": "invalid", "broke": "no action could be read"}
    labelled = zip(turn.whole, reply_parts(turn.whole), strict=True) if turn.text != turn.statement.talk else []
    private = "".join(char for char, part in labelled if part in ("thought", "other"))
    return shown | {
        "thought": without_markup(private),
        "said": turn.statement.talk,
        "action": str(turn.statement.action),
    }
