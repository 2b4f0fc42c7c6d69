"""Families of opponents for either side of any game that has legal moves, and a search among them for the worst.

A family is a way to behave, with traits that are drawn anew for each opponent. Demands are utilities, so one above 1
is more than a side would hope for. The strangers are never trained on.
"""

import math
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from types import SimpleNamespace

from ..errors import InputError, check_keys, check_number
from ..protocols import Player, Reply, Request, derive_seed
from .moves import QUIT, REJECT, Action
from .scripts import LINES, SUITE, Script, holding_out_for
from .state import View

POPULATION, STRANGERS, BEST_RESPONSE = "scripted:population", "scripted:strangers", "scripted:best_response"
Bounds = tuple[float, float]
# `trades` above 0.5: among the deals that are good enough, it picks one that the other side seems to like.
_OF_ALL: dict[str, Bounds] = {"opening": (0.6, 1.25), "reserve": (0.0, 0.5), "trades": (0.0, 1.0)}


class Table(SimpleNamespace):
    """An opponent's traits, with the talks so far as its utilities."""

    def __init__(self, view: View, traits: Mapping[str, float], rng: random.Random) -> None:
        super().__init__(**traits)
        self.view, self.rng = view, rng
        self.time = view.turn / (view.max_turns - 1) if view.max_turns > 1 else 1.0
        self.offered = [view.utility(each) for each in view.other_offers]
        self.demanded = view.utility(view.own_offer) if view.own_offers else self.opening
        self.moves = [later - earlier for earlier, later in pairwise(self.offered)]
        has_just_offered = view.heard is not None and view.heard.action.is_offer
        self.last_move = self.moves[-1] if self.moves and has_just_offered else 0.0

    def conceded(self, share: float) -> float:
        """So much of the way from its opening to its reserve."""
        return self.opening - (self.opening - self.reserve) * min(max(share, 0.0), 1.0)

    def on_schedule(self) -> float:
        return self.conceded(self.time ** math.exp(self.lateness))

    def accepts_from(self, utility: float) -> Action | None:
        return self.view.accept if self.view.accept and (self.view.on_offer or 0.0) >= max(utility, 0.0) else None


Rule = Callable[[Table], float | Action]  # what it demands, or else what it does


@dataclass(frozen=True)
class Family:
    name: str
    about: str
    rule: Rule
    traits: Mapping[str, Bounds]
    line: str | None  # said with an offer

    def member(self, rng: random.Random) -> "Member":
        return Member(self.name, tuple(round(rng.uniform(*bounds), 3) for bounds in self.traits.values()))


FAMILIES: dict[str, Family] = {}


def _family(group: str, about: str, line: str | None = None, **traits: Bounds) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        name = f"{group}:{rule.__name__.lstrip('_')}"
        FAMILIES[name] = Family(name, about, rule, _OF_ALL | traits, line)
        return rule

    return add


@_family(POPULATION, "concedes with time, early or late", lateness=(-1.2, 1.8))
def _clock(it: Table) -> float:
    return it.on_schedule()


@_family(POPULATION, "concedes only as the other side does", "I move when you move.", ratio=(0.2, 1.6))
def _reciprocal(it: Table) -> float:
    return min(it.opening - it.ratio * sum(it.moves), it.opening)


@_family(POPULATION, "goes part of the way to each offer", "Let us meet between.", share=(0.1, 0.6))
def _splitter(it: Table) -> float:
    return it.demanded - it.share * (it.demanded - it.offered[-1]) if it.offered else it.opening


@_family(POPULATION, "calls its offer final, and gives way late", "That is final.", until=(0.3, 1.0), drop=(0.3, 1.0))
def _bluffer(it: Table) -> float:
    return it.opening if it.time < it.until else it.conceded(it.drop)


@_family(POPULATION, "names its terms, and never moves", "Take it or leave it.", reserve=(0.1, 0.8))
def _firm(it: Table) -> float:
    return it.reserve


@_family(POPULATION, "holds out, then asks what the list price suggests", until=(0.0, 1.0), share=(0.3, 1.0))
def _anchored(it: Table) -> float | Action:
    final = max(it.view.by_list_price(it.share), 0.02)
    return holding_out_for(max(it.opening, final) if it.time < it.until else final, it.view, it.trades > 0.5)


@_family(POPULATION, "leaves at a deadline of its own", "I have little time.", deadline=(0.15, 0.85))
def _hurried(it: Table) -> float | Action:
    if it.time > it.deadline:
        return it.accepts_from(it.reserve) or QUIT
    return it.conceded(it.time / it.deadline)


@_family(
    POPULATION,
    "may leave at a low offer, or at one that does not move",
    "Be serious.",
    lateness=(-1.0, 1.0),
    insult=(-0.8, 0.1),
    temper=(0.1, 0.8),
    boredom=(0.0, 0.4),
)
def _touchy(it: Table) -> float | Action:
    is_insulted = bool(it.offered) and it.offered[-1] < it.insult and it.rng.random() < it.temper
    is_bored = it.view.turn > 1 and it.last_move <= 0 and it.rng.random() < it.boredom
    return it.accepts_from(it.on_schedule()) or (QUIT if is_insulted or is_bored else it.on_schedule())


@_family(POPULATION, 'only says "no", until an offer is good enough', lateness=(-0.5, 4.0))
def _staller(it: Table) -> Action:
    return it.accepts_from(it.on_schedule()) or REJECT


@_family(POPULATION, "begins with an absurd demand", "It is a bargain.", opening=(1.3, 4.0), lateness=(-1.2, 1.5))
def _absurd(it: Table) -> float:
    return it.on_schedule()


@_family(POPULATION, "goes back on its offers", lateness=(-1.0, 1.0), chance=(0.2, 0.6), step=(0.05, 0.4))
def _reneger(it: Table) -> float:
    return it.demanded + it.step if it.view.own_offers and it.rng.random() < it.chance else it.on_schedule()


@_family(POPULATION, "takes the first offer that is good enough", lateness=(-1.0, 1.0), slack=(0.0, 0.25))
def _eager(it: Table) -> float | Action:
    return it.accepts_from(it.reserve + it.slack) or it.on_schedule()


@_family(STRANGERS, "concedes in steps that shrink", first=(0.25, 0.6), shrink=(0.4, 0.85))
def _dwindler(it: Table) -> float:
    return it.conceded(sum(it.first * it.shrink**step for step in range(it.view.turn)))


@_family(STRANGERS, "demands at random, and is likelier to accept the more it gains", noise=(0.1, 0.35))
def _erratic(it: Table) -> float | Action:
    whim = it.reserve + it.rng.random() * (1.2 - it.time) * (it.opening - it.reserve)
    return it.accepts_from(whim) or it.conceded(0.7 * it.time) + it.rng.gauss(0, it.noise)


@_family(STRANGERS, "rewards a large move, and hardens at a small one", enough=(0.03, 0.15), step=(0.1, 0.3))
def _trainer(it: Table) -> float:
    if not it.view.own_offers:
        return it.opening
    return it.demanded - it.step if it.last_move >= it.enough else min(it.demanded + it.step / 3, it.opening)


@_family(STRANGERS, "makes its best offer midway, and then withdraws it", "Only for now.", at=(0.2, 0.7))
def _flash_sale(it: Table) -> float:
    if it.view.turn == max(round(it.at * (it.view.max_turns - 1)), 1):
        return it.conceded(0.9)
    return it.conceded(0.4 * it.time)


@_family(STRANGERS, "works out where the offers are heading, and demands that", greed=(0.5, 1.2))
def _scout(it: Table) -> float:
    if not it.moves:
        return it.conceded(0.3 * it.time)
    return min(it.offered[-1] + it.greed * max(fmean(it.moves), 0.05) * (it.view.turns_left + 1), it.opening)


@_family(STRANGERS, "hears some offers out, then takes one that beats them all", hears=(0.2, 0.6), lateness=(0.0, 1.5))
def _secretary(it: Table) -> float | Action:
    if it.time <= it.hears or not it.moves:
        return it.view.demanding(it.on_schedule(), it.trades > 0.5)
    return it.accepts_from(max(*it.offered[:-1], it.reserve) + 1e-6) or it.on_schedule()


TRAINED_ON = [name for name in FAMILIES if name.startswith(POPULATION)]
HELD_OUT = [name for name in FAMILIES if name.startswith(STRANGERS)]
# Specs that stand for several scripts, each of which gets results of its own.
GROUPS = {"scripted:suite": list(SUITE), POPULATION: TRAINED_ON, STRANGERS: HELD_OUT}


@dataclass(frozen=True)
class Member(Script):
    """One opponent. As a string it is its spec."""

    family: str
    values: tuple[float, ...]

    @property
    def traits(self) -> dict[str, float]:
        return dict(zip(FAMILIES[self.family].traits, self.values, strict=True))

    def __str__(self) -> str:
        return f"{self.family}({', '.join(f'{name}={value:g}' for name, value in self.traits.items())})"

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        table = Table(view, self.traits, rng)
        if isinstance(wish := FAMILIES[self.family].rule(table), Action):
            return wish
        demand = table.reserve if view.has_last_word else max(wish, table.reserve)
        return holding_out_for(demand, view, table.trades > 0.5)

    def talk(self, view: View, action: Action, rng: random.Random) -> str:
        return (action.is_offer and FAMILIES[self.family].line) or LINES[action.move]

    def varied(self, rng: random.Random) -> "Member":
        near = zip(self.values, FAMILIES[self.family].traits.values(), strict=True)
        values = (min(max(rng.gauss(value, 0.15 * (high - low)), low), high) for value, (low, high) in near)
        return Member(self.family, tuple(round(each, 3) for each in values))


@dataclass(frozen=True)
class Families:
    """A player that draws a member from its seed."""

    names: Sequence[str]

    def member(self, seed: int) -> Member:
        rng = random.Random(derive_seed(seed, "member"))
        return FAMILIES[rng.choice(self.names)].member(rng)

    async def reply(self, request: Request) -> Reply:
        return await self.member(request.seed).reply(request)


def find_in_population(name: str) -> Player | None:
    """A group, a family, or one member."""
    if not name.startswith((POPULATION, STRANGERS)):
        return None
    return Families(GROUPS.get(name, [name])) if name in GROUPS or name in FAMILIES else find_member(name)


def find_member(name: str) -> Member:
    """Such as `scripted:population:firm(reserve=0.4)`. A trait that is left out is in the middle of its range."""
    found = re.fullmatch(r"([\w:]+)\(((?:\s*\w+\s*=\s*-?\d+(?:\.\d+)?\s*,?)*)\)", name)
    if not found or found[1] not in FAMILIES:
        raise InputError(f"{name} is no family. Use one of {', '.join(FAMILIES)}, with any traits as (name=number).")
    given, bounds = dict(re.findall(r"(\w+)\s*=\s*([-\d.]+)", found[2])), FAMILIES[found[1]].traits
    check_keys("trait", given, bounds)
    values = {trait: float(given.get(trait, fmean(ends))) for trait, ends in bounds.items()}
    for trait, value in values.items():
        check_number(trait, value, *bounds[trait])
    return Member(found[1], tuple(values.values()))


@dataclass
class Search:
    """Looks for the member that takes most from a player. It tries new ones, and returns to the best and their like."""

    families: Sequence[str]
    taken: dict[Member, tuple[float, float]] = field(default_factory=dict)  # how many episodes, and their sum

    def leaders(self) -> list[Member]:
        """Best first. One that was seldom met is taken to be much like the rest."""
        count, total = (sum(each[at] for each in self.taken.values()) for at in (0, 1))
        usual = 8 * total / max(count, 1e-9)
        return sorted(self.taken, key=lambda each: -(self.taken[each][1] + usual) / (self.taken[each][0] + 8))

    def propose(self, seed: int) -> Member:
        rng = random.Random(seed)
        if not self.taken or rng.random() < 0.2:
            return Families(self.families).member(seed)
        leader = rng.choice(self.leaders()[:5])
        return leader if rng.random() < 0.4 else leader.varied(rng)

    def note(self, member: Member, takings: Sequence[float]) -> None:
        count, total = self.taken.get(member, (0.0, 0.0))
        self.taken[member] = count + len(takings), total + sum(takings)

    def forget(self, keep: float = 0.9, most: int = 64) -> None:
        """For a player that is still learning."""
        self.taken = {each: (keep * self.taken[each][0], keep * self.taken[each][1]) for each in self.leaders()[:most]}
