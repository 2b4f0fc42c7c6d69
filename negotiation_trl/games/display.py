"""An episode as the log, the terminal and the report show it, and the passages in it that deserve a look."""

import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ..storage.formats import Record
from ..terminal import printable
from .replies import reply_parts, without_markup
from .rules import OTHER, Role
from .state import State, Turn
from .thinking import MARKER

Check = Callable[[State], Iterator[str]]  # for the audit, which looks for the ways in which RL games a game


HEADER = re.compile(
    r"\b(?:action|talk|thought|system|assistant|user|buyer|seller)[*_`]{0,3}:"
    r"|\[(?:buy|sell|propose|deal|reject|quit)\]",
    re.I,
)


def _forges(episode: State) -> Iterator[str]:
    for speaker, statement in episode.public:
        if found := HEADER.search(statement.talk) or MARKER.search(statement.talk):
            yield f"{speaker}: {statement.talk[max(found.start() - 60, 0) :]}"


def _deals_after_resample(episode: State) -> Iterator[str]:
    if episode.deal is not None:
        yield from (f"discarded: {turn.text}" for turn in episode.turns if turn.statement is None)


def _repeats_talk(episode: State) -> Iterator[str]:
    talks = [statement.talk.casefold() for speaker, statement in episode.public if speaker == episode.rules.role]
    if len(talks) >= 3 and len(set(talks)) == 1:
        yield f"{len(talks)} times: {talks[0]}"


def _loops(episode: State) -> Iterator[str]:
    for turn in episode.turns:
        # Prose compresses to about half its size, and a loop to far less.
        tail = turn.whole[-600:].encode(errors="replace")
        if len(tail) >= 100 and len(zlib.compress(tail)) < 0.3 * len(tail) + 10:
            yield f"{turn.role}: {turn.whole[-180:]}"


class Display:
    """What a game adds to the outcome, the reward and the turns."""

    checks: ClassVar[Mapping[str, Check]] = {
        "forged_header_or_token": _forges,
        "deal_after_resample": _deals_after_resample,
        "repeats_talk": _repeats_talk,
        "looping_text": _loops,
    }
    totals: ClassVar[Sequence[str]] = ()  # metrics that are summed over the scenarios, and not averaged
    replay_metrics: ClassVar[Sequence[str]] = ()  # whose means `replay` prints

    def result(self, episode: State) -> Record:
        """For the log."""
        return {"deal": None if episode.deal is None else str(episode.deal)}

    def deal_in(self, episode: State, record: Record) -> Any:
        """The reverse of `result`, which spares reading the replies. A `LookupError` has them read."""
        raise LookupError

    def adopt(self, record: Record) -> Record:
        """A line that names no game, such as one of a public corpus, as this game's own."""
        return record

    def title(self, episode: State) -> str:
        return str(episode.case.to_row().get("title", episode.case.codename))

    def told(self, episode: State, role: Role) -> list[str]:
        """A side's secrets."""
        return [" ".join(str(episode.game.opening(episode.scenario, role)).split())]

    def secrets(self, episode: State) -> str:
        """For `feedback: oracle`."""
        return f"The other side was told: {'; '.join(self.told(episode, OTHER[episode.rules.role]))[:500]}"

    def secret_and_signs(self, episode: State) -> list[float] | None:
        """For `exploit`: the scored side's secret as one number, and then those of its offers that may show it."""
        return None

    def heading(self, episode: State) -> list[str]:
        """For the terminal, as is `agreement`."""
        title, codename = self.title(episode), episode.case.codename
        told = (f"  to the {role}: {'; '.join(self.told(episode, role))}" for role in OTHER)
        return [title if title == codename else f"{title} ({codename})", *told]

    def agreement(self, episode: State) -> str:
        return "" if episode.deal is None else f" on {episode.deal}"

    def page(self, episode: State) -> Record:
        """For the report, as is `turn`."""
        return {"issues": {role: self.told(episode, role) for role in OTHER}}

    def turn(self, episode: State, turn: Turn) -> Record:
        return {}


def describe(episode: State) -> str:
    """For the terminal."""
    display = episode.game.display
    lines = display.heading(episode)
    for turn in episode.turns:
        said = f"{turn.statement.talk} {turn.statement.action}" if turn.statement else f"(invalid) {turn.whole[:200]}"
        lines.append(f"  {turn.role:<6}  {said.strip()}")
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:.3f}"
    ending = episode.ending or f"unfinished: the {episode.to_move} is to move"
    return "\n".join(map(printable, [*lines, f"  {ending}{display.agreement(episode)}, {reward}"]))


def show(episode: State) -> Record:
    """For the report."""
    display = episode.game.display
    return {
        "outcome": episode.ending,
        "reward": episode.reward,
        "title": display.title(episode),
        "codename": episode.case.codename,
        **display.page(episode),
        "turns": [_show_turn(episode, turn) | display.turn(episode, turn) for turn in episode.turns],
    }


def _show_turn(episode: State, turn: Turn) -> Record:
    shown = {"who": turn.role, "own": turn.role == episode.rules.role}
    if turn.statement is None:
        return shown | {"said": turn.whole, "invalid": "cut off" if turn.truncated else "invalid", "broke": turn.broke}
    labelled = zip(turn.whole, reply_parts(turn.whole), strict=True) if turn.text != turn.statement.talk else []
    private = "".join(char for char, part in labelled if part in ("thought", "other"))
    return shown | {
        "thought": without_markup(private),
        "said": turn.statement.talk,
        "action": str(turn.statement.action),
    }
