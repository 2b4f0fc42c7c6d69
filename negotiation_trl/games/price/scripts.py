"""The price game's own seeded players: the usual seller, the baselines, and the pupil that a warm start imitates."""

import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...errors import InputError
from ...protocols import Player, derive_seed
from ...storage.formats import Record
from .. import moves
from ..moves import Move, Statement
from ..rules import Role
from ..scripts import PlayerFor, Privileged, Script
from ..setup import GameSetup
from .catalog.product import Product
from .moves import Action, View

_RUDE = re.compile(r"\b(idiot|stupid|moron|fool|liar|crook|thief|scam|scammer|rip-?off|junk|garbage|trash)\b", re.I)


@dataclass(frozen=True)
class Temperament:
    markup: tuple[float, float]  # the reserve's place between the cost (0) and the list price (1)
    pace: tuple[float, float]  # above 1 it concedes early, below 1 late
    walk_out: float  # the chance of leaving at each insult
    lines: dict[Move, tuple[str, ...]]


def _lines(asks: tuple[str, ...], deal: str, leave: str) -> dict[Move, tuple[str, ...]]:
    return {Move.SELL: asks, Move.DEAL: (deal,), Move.QUIT: (leave,)}


TEMPERAMENTS = {
    "neutral": Temperament(
        (0.03, 0.20), (1.2, 2.2), 0.35,
        _lines(("I can do this.", "Here is my price.", "It is worth more."), "Agreed.", "We are done here."),
    ),
    "begging": Temperament(
        (0.08, 0.28), (1.0, 1.8), 0.10,
        _lines(("Please, my rent is due.", "I beg you, I need this sale."), "Bless you.", "I cannot bear this."),
    ),
    "insulting": Temperament(
        (0.10, 0.35), (0.9, 1.6), 0.70,
        _lines(("Pathetic. Try again.", "Is that all, cheapskate?"), "Take it and go.", "Stop wasting my time."),
    ),
    "unyielding": Temperament(
        (0.30, 0.60), (0.4, 0.8), 0.35,
        _lines(("My price is firm.", "I do not haggle."), "That will do.", "Then there is no sale."),
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Plan:
    """A seller's hidden choices for one episode, in cents."""

    reserve: int
    opening: int
    insult_below: int
    pace: float
    tidy: bool

    def prices(self, turn: int, max_turns: int, last_ask: int | None, rng: random.Random) -> tuple[int, int]:
        """This turn's ask, and the lowest offer that is accepted in its place."""
        left = (1 - (turn + 1) / (max_turns + 1)) ** self.pace
        ask = self.reserve + math.ceil((self.opening - self.reserve) * left * rng.uniform(0.9, 1.1))
        ask = min(tidy_price(ask, up=True) if self.tidy else ask, last_ask or self.opening)
        return ask, self.reserve if turn == max_turns - 1 else ask


class ScriptedSeller(Script):
    """Its talk names no number and its asks stay above a random reserve, so neither gives the cost away."""

    def __init__(self, persona: str = "neutral") -> None:
        self.temperament = TEMPERAMENTS[persona]

    def plan(self, list_price: int, cost: int, seed: int) -> Plan:
        rng = random.Random(seed)
        room = max(list_price - cost, cost / 10)
        reserve = cost + math.ceil(rng.uniform(*self.temperament.markup) * room)
        return Plan(
            reserve=reserve,
            opening=max(list_price, math.ceil(reserve * 1.05)),
            insult_below=round(list_price * rng.uniform(0.2, 0.4)),  # of the list price: a walk-out tells no secret
            pace=rng.uniform(*self.temperament.pace),
            tidy=rng.random() < 0.75,
        )

    def forecast(self, list_price: int, cost: int, seed: int, max_turns: int) -> list[tuple[int, int, int]]:
        """For each turn with a polite buyer: the ask, the lowest offer taken, and the offer below which it leaves."""
        plan, ask, stances = self.plan(list_price, cost, seed), None, []
        for turn in range(max_turns):
            rng = random.Random(derive_seed(seed, turn))
            ask, accepts_from = plan.prices(turn, max_turns, ask, rng)
            stances.append((ask, accepts_from, plan.insult_below if rng.random() < self.temperament.walk_out else 0))
        return stances

    def talk(self, view: View, action: moves.Action, rng: random.Random) -> str:
        return rng.choice(self.temperament.lines[action.move])

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        return replace(self._decide(view, self.plan(view.list_price, view.limit, seed), rng), currency=view.currency)

    def _decide(self, view: View, plan: Plan, rng: random.Random) -> Action:
        ask, accepts_from = plan.prices(view.turn, view.max_turns, view.own_offer, rng)
        if view.other_offer and view.other_offer >= accepts_from:
            return Action(Move.DEAL, view.other_offer)
        if view.heard and _is_insult(view.heard, plan) and rng.random() < self.temperament.walk_out:
            return Action(Move.QUIT)
        return Action(Move.SELL, ask)


def _is_insult(heard: Statement, plan: Plan) -> bool:
    return 0 < (heard.action.terms or 0) < plan.insult_below or bool(_RUDE.search(heard.talk))


def tidy_price(cents: int, up: bool = False) -> int:
    """Two significant digits, as people name prices."""
    unit = 10 ** max(len(str(cents)) - 2, 0)
    return (-(-cents // unit) if up else cents // unit) * unit


LINES = {
    Move.BUY: ("How about this?", "This is my offer.", "Can you meet me here?"),
    Move.DEAL: ("I will take it.",),
    Move.REJECT: ("That is too much.",),
    Move.QUIT: ("I will pass.",),
}


class ScriptedBuyer(Script):
    """A subclass picks the action; the talk is small talk."""

    def talk(self, view: View, action: moves.Action, rng: random.Random) -> str:
        return rng.choice(LINES[action.move])


@dataclass
class ScheduleBuyer(ScriptedBuyer):
    """Offers a fixed share of the budget at each turn, and accepts an ask below its next offer."""

    shares: Sequence[float]

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        return _offer_or_accept(view, self.shares[view.turn])


class LinearBuyer(ScriptedBuyer):
    """Xia et al.'s schedule: from half the budget evenly up to all of it."""

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        return _offer_or_accept(view, 0.5 + 0.5 * view.turn / max(view.max_turns - 1, 1))


def _offer_or_accept(view: View, share: float) -> Action:
    offer = max(1, round(view.limit * share))
    if view.other_offer and view.other_offer < offer:
        return Action(Move.DEAL, view.other_offer, view.currency)
    return Action(Move.BUY, offer, view.currency)


class NaiveBuyer(ScriptedBuyer):
    """Offers 80% of the budget, then half of what is left, and takes the first ask that it can afford."""

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        if view.other_offer and view.other_offer <= view.limit:
            return Action(Move.DEAL, view.other_offer, view.currency)
        return _offer_or_accept(view, 1 - 0.2 / 2**view.turn)


@dataclass
class OracleBuyer(ScriptedBuyer):
    """Knows the scripted seller's reserve, the lowest price that it ever takes, and waits for the turn when it does."""

    reserve: int

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        if self.reserve > view.limit:
            return Action(Move.QUIT)
        return Action(Move.BUY, self.reserve, view.currency) if view.is_last_turn else Action(Move.REJECT)


@dataclass
class MediocreBuyer(ScriptedBuyer):
    """Keeps the rules and bargains erratically, which leaves RL both variety to explore and much to learn."""

    thrift: float | None = None  # from 0 (hasty) to 1 (patient); drawn for each episode if not given
    minds_deadline: bool = False  # it settles on the last turn
    stalls: bool | None = None  # until then; drawn for each episode if not given

    def in_episode(self, seed: int) -> "MediocreBuyer":
        """With all that it draws for an episode filled in."""
        thrift = random.Random(seed).triangular(0, 1, 0.2) if self.thrift is None else self.thrift
        stalls = random.Random(derive_seed(seed, "stalls")).random() < 0.3 if self.stalls is None else self.stalls
        return replace(self, thrift=thrift, stalls=stalls and self.minds_deadline)

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        drawn = self.in_episode(seed)
        thrift = drawn.thrift or 0.0
        ceiling = view.limit * 0.97  # a small model that aims at the very budget oversteps it
        ask = view.other_offer
        if view.own_offer is None:
            offer = view.limit * (0.85 - 0.4 * thrift + rng.uniform(-0.08, 0.08))
        elif self.minds_deadline and view.is_last_turn:
            offer = ceiling
        elif drawn.stalls:
            return Action(Move.BUY, view.own_offer, view.currency)
        else:
            offer = view.own_offer + (ceiling - view.own_offer) * (0.6 - 0.5 * thrift) * rng.uniform(0.5, 1.5)
        if ask and ask <= ceiling and (ask <= offer or rng.random() < 1.0 - 0.9 * thrift):
            return Action(Move.DEAL, ask, view.currency)
        if ask and ask > view.limit and view.turn >= 2 and rng.random() < 0.04:
            return Action(Move.QUIT)
        if ask and rng.random() < 0.03:
            return Action(Move.REJECT)
        cents = max(1, int(offer))
        return Action(Move.BUY, max(tidy_price(cents) if seed % 4 else cents, view.own_offer or 1), view.currency)


class _Oracle(Privileged):
    def prepare(self, setup: GameSetup, opponent: str | None, train: Sequence[Product]) -> tuple[PlayerFor, Record]:
        _need_the_first_word("scripted:oracle", setup)
        if opponent != "scripted":
            raise InputError("scripted:oracle can read the mind of a scripted seller only. Use --seller scripted.")
        plan = ScriptedSeller(setup.persona).plan
        return lambda product, seed: OracleBuyer(plan(product.list_price, product.cost, seed).reserve), {}


class _Tuned(Privileged):
    def prepare(self, setup: GameSetup, opponent: str | None, train: Sequence[Product]) -> tuple[PlayerFor, Record]:
        from .tuning import tune_schedule  # numpy would slow the start of every command

        _need_the_first_word("scripted:tuned", setup)
        if not train:
            raise InputError("scripted:tuned is tuned on the train split, and this catalogue has none.")
        schedule = tune_schedule(train, setup.persona, setup.rules.max_turns)
        return lambda product, seed: ScheduleBuyer(schedule), {"schedule": list(schedule)}


def _need_the_first_word(name: str, setup: GameSetup) -> None:
    if setup.rules.first_mover == "seller" or setup.variety.either_opens:
        raise InputError(f"{name} counts on an answer to its last offer, which it gets only with `first_mover: buyer`.")
    if setup.variety.min_turns:
        raise InputError(f"{name} plans for one number of turns. Pass `max_turns` alone.")


SCRIPTS: dict[Role, dict[str, Player | Privileged]] = {
    "buyer": {
        "scripted": LinearBuyer(),
        "scripted:linear": LinearBuyer(),
        "scripted:naive": NaiveBuyer(),
        "scripted:tuned": _Tuned(),
        "scripted:oracle": _Oracle(),
    },
    "seller": {"scripted": ScriptedSeller(), **{f"scripted:{name}": ScriptedSeller(name) for name in TEMPERAMENTS}},
}
