"""The moves of this game: how one is read from a reply, and what a side knows as it chooses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from .. import moves, state
from ..moves import Form, Move
from ..rules import OTHER, Role
from .agenda import Deal, Interests, Issue, Worth, terms_of
from .frontier import frontier
from .terms import mentions_terms, read_terms

LEARNING = 0.2  # what an issue's weight gains each time that the other side leaves it unchanged


@dataclass(frozen=True)
class Action(moves.Action):
    """Its terms are a `Deal`."""

    text: str = ""  # of a proposal, with the speaker's own shares

    def __str__(self) -> str:
        return f"[{self.move.value}] {self.text}".rstrip()

    def accepted(self) -> "Action":
        return Action(Move.DEAL, self.terms)


@dataclass(frozen=True, kw_only=True)
class View(state.View):
    """What a side of the multi-issue game knows besides. Terms are a tuple with a choice for each issue.

    Args:
        issues: Each has a `name`, and `units` or `options`. A choice is the buyer's count, or the place of an option.
        interests: This side's own: `worth[issue][choice]` in points, and `no_deal`.
    """

    issues: tuple[Issue, ...]
    interests: Interests

    def propose(self, terms: Deal) -> Action:
        """The action that offers them.

        Args:
            terms: A choice for each issue.
        """
        return proposal(self.issues, self.role, terms)

    def utility(self, terms: Any) -> float:
        return self.interests.reward(terms)

    def demanding(self, utility: float, models_opponent: bool = False) -> Action:
        own = self.interests
        theirs = guess(self) if models_opponent else tuple(tuple(-points for points in each) for each in own.worth)
        points = frontier(own.worth, theirs)
        return self.propose(next((each for each in points if own.reward(each.deal) >= utility - 1e-9), points[-1]).deal)


def guess(view: View) -> Worth:
    """A frequency model: what they keep asking for matters to them. Their best deal is worth 1."""
    heard, values = view.other_offers, []
    for at, issue in enumerate(view.issues):
        weight = 1 / len(view.issues) + LEARNING * sum(one[at] == next_[at] for one, next_ in pairwise(heard))
        if issue.units:
            shares = [issue.as_seen_by(OTHER[view.role], choice) / issue.units for choice in range(issue.units + 1)]
            claimed = fmean(shares[deal[at]] for deal in heard) if heard else 0.5
            values.append([weight * (0.1 + claimed) * share for share in shares])
        elif issue.span:  # they want the end that they first leaned to, or else the one that this side does not
            own, last = view.interests.worth[at], len(issue.options) - 1
            wants_more = heard[0][at] > last / 2 if heard else own[0] > own[-1]
            values.append([weight * (choice if wants_more else last - choice) / last for choice in range(last + 1)])
        else:
            counts = [1 + sum(deal[at] == choice for deal in heard) for choice in range(len(issue.options))]
            values.append([weight * count / max(counts) for count in counts])
    best = sum(map(max, values))
    return tuple(tuple(value / best for value in each) for each in values)


def proposal(issues: Sequence[Issue], role: Role, deal: Deal) -> Action:
    return Action(Move.PROPOSE, deal, terms_of(issues, role, deal))


def legal_offers(issues: Sequence[Issue]) -> Form:
    """Its blanks are called `_0`, `_1` and so on, since an issue's name may be any text."""
    names = [issue.name.replace("{", "{{").replace("}", "}}") for issue in issues]
    blanks = {f"_{at}": issue.options or range(issue.units + 1) for at, issue in enumerate(issues)}
    return Form("[PROPOSE] " + ", ".join(f"{name}={{_{at}}}" for at, name in enumerate(names)), **blanks)


def read_action(line: str, issues: Sequence[Issue], role: Role) -> Action | None:
    """None if there is no action at all. Terms that cannot be read raise an `InputError` that says why."""
    if not (tag := moves.find_tag(line, "propose|deal|reject|quit")):
        return None
    if tag.move is Move.PROPOSE:
        return proposal(issues, role, read_terms(_without_remark(tag.rest, issues), issues, role))
    if tag.move is Move.DEAL and mentions_terms(tag.rest, issues):
        return Action(Move.DEAL, read_terms(_without_remark(tag.rest, issues), issues, role))
    return Action(tag.move) if tag.is_bare else None


def _without_remark(text: str, issues: Sequence[Issue]) -> str:
    """A sentence may follow the terms, if it is about none of them and takes nothing back."""
    found = re.search(r"(?:[.!] | -+ | # )(?=[A-Z][a-z]* [a-z])([a-zA-Z ,.!?']{1,300})$", text[-310:])
    harmless = found and not (moves.HEDGE.search(found[1]) or mentions_terms(found[1], issues))
    return text.removesuffix(found[0]) if found and harmless else text
