"""Seeded players for any game that has legal moves. Most say only what utility they demand at each turn.

A utility is 0 for a deal that is as good as none, and 1 for the best that a side hopes for. docs/game.md has the
formulas and their sources.
"""

import inspect
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import InputError, check_choice
from ..protocols import Player, Reply, Request, derive_seed
from ..storage.formats import Record
from .moves import QUIT, REJECT, Action, Move, Statement, drawn_from
from .rules import Role
from .state import View

if TYPE_CHECKING:
    from .setup import GameSetup

LINES = {
    Move.BUY: "This is my offer.",
    Move.SELL: "Here is my price.",
    Move.PROPOSE: "How about this?",
    Move.DEAL: "Agreed.",
    Move.REJECT: "Not like that.",
    Move.QUIT: "I will pass.",
}
# Makes a player for a scenario. It is also given the opponent's seed, which only an oracle looks at.
PlayerFor = Callable[[Any, int], Player]


class Script(ABC):
    """`seed` is the same throughout an episode, and `rng` is new at each turn."""

    async def reply(self, request: Request) -> Reply:
        rng = random.Random(derive_seed(request.seed, request.draw))
        action = self.decide(request.view, request.seed, rng)
        return Reply(str(Statement(self.talk(request.view, action, rng), action)))

    @abstractmethod
    def decide(self, view: Any, seed: int, rng: random.Random) -> Action: ...

    def talk(self, view: Any, action: Action, rng: random.Random) -> str:
        return LINES[action.move]


class Privileged(ABC):
    """A script that knows more than a player is told."""

    @abstractmethod
    def prepare(self, setup: "GameSetup", opponent: str | None, train: Sequence[Any]) -> tuple[PlayerFor, Record]:
        """Also returns what it adds to its description."""


def holding_out_for(utility: float, view: View, models_opponent: bool = False) -> Action:
    """Accepts an offer that is worth as much as it would demand next."""
    if view.accept and (view.on_offer or 0.0) >= utility - 1e-9:
        return view.accept
    return view.demanding(utility, models_opponent)


@dataclass(frozen=True)
class TimeDependent(Script):
    """The polynomial tactic of Faratin, Sierra and Jennings (1998)."""

    beta: float  # below 1 it concedes late, and above 1 early
    at_once: float = 0.0  # the share of the way that it concedes from the start
    floor: float = 0.0
    models_opponent: bool = False  # among the deals that are good enough, it picks the one that the other seems to like

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        time = view.turn / (view.max_turns - 1) if view.max_turns > 1 else 1.0
        conceded = self.at_once + (1 - self.at_once) * time ** (1 / self.beta)
        return holding_out_for(self.floor + (1 - self.floor) * (1 - conceded), view, self.models_opponent)


class TitForTat(Script):
    """Their absolute tit-for-tat, with no noise: it gives up as much as the other side has given it."""

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        given = view.utility(view.other_offer) - view.utility(view.other_offers[0]) if view.other_offers else 0.0
        return holding_out_for(min(max(1 - given, 0.0), 1.0), view)


@dataclass(frozen=True)
class Trader(Script):
    """Comes down to a hidden reserve by its last turn."""

    reserve: tuple[float, float] = (0.25, 0.5)
    pace: tuple[float, float] = (1.0, 2.0)  # above 1 it concedes early, below 1 late

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        plan = random.Random(seed)
        reserve, pace = plan.uniform(*self.reserve), plan.uniform(*self.pace)
        left = (view.turns_left / view.max_turns) ** pace
        return holding_out_for(reserve + (1 - reserve) * left, view, models_opponent=True)


class RandomPlayer:
    """Mostly offers, with each blank filled in by chance. It pays no heed to what a deal is worth."""

    async def reply(self, request: Request) -> Reply:
        view, rng = request.view, random.Random(derive_seed(request.seed, request.draw))
        offer = drawn_from(rng.choice(view.forms), rng) if view.forms else REJECT
        (action,) = rng.choices([offer, view.accept or offer, REJECT, QUIT], [14, 4, 1, 1])
        return Reply(f"Action: {action}")


SUITE: dict[str, Script] = {
    "scripted:boulware": TimeDependent(beta=0.2),
    "scripted:conceder": TimeDependent(beta=2.0),
    "scripted:tit_for_tat": TitForTat(),
    "scripted:hard_headed": TimeDependent(beta=0.05, at_once=0.05, floor=0.585, models_opponent=True),
}
_OF_ANY_GAME: dict[str, Player] = {
    "scripted": Trader(),
    "scripted:linear": TimeDependent(beta=1.0),
    "scripted:random": RandomPlayer(),
    **SUITE,
}


def find_script(
    name: str, role: Role, persona: str, own: Mapping[str, Player | Privileged], has_legal: bool
) -> Player | Privileged:
    """However the words of its name are joined. `own` are the game's."""
    known = {**(_OF_ANY_GAME if has_legal else {}), **own}
    spelled = {_letters(each): each for each in known}.get(_letters(name), name)
    check_choice("name", spelled, known)
    if persona != "neutral" and (spelled := f"{spelled}:{persona}") not in known:
        raise InputError(f"as the {role}, {name} has no `persona`. Remove that.")
    script = known[spelled]
    return script if isinstance(script, Privileged) or inspect.iscoroutinefunction(script.reply) else _Awaited(script)


@dataclass(frozen=True)
class _Awaited:
    player: Any

    async def reply(self, request: Request) -> Reply:
        if not isinstance(reply := self.player.reply(request), Reply):
            raise InputError(f"A script's `reply` gave {reply!r:.80}. Return Reply(text).")
        return reply


def _letters(name: str) -> str:
    return re.sub("[-_]", "", name.lower())
