"""The moves of this game: how one is read from a reply, and how the other side gets to see it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError
from ...protocols import Pattern
from ..grammar import joined, literal, one_of, whole_numbers
from ..offers import moves
from ..offers.moves import Move as Move
from ..replies import talk_and_action
from ..rules import Role
from .scenarios.agenda import Deal, Issue, terms_of
from .terms import mentions_terms, read_terms

MOVES = "propose|deal|reject|quit"


@dataclass(frozen=True)
class Action:
    move: Move
    deal: Deal | None = None  # what is proposed; or, if an acceptance spells it out, what is accepted
    terms: str = ""  # of a proposal, with the speaker's own shares

    def __str__(self) -> str:
        return f"[{self.move.value}] {self.terms}".rstrip()


Statement = moves.Statement[Action]


def proposal(issues: Sequence[Issue], role: Role, deal: Deal) -> Action:
    return Action(Move.PROPOSE, deal, terms_of(issues, role, deal))


def legal_actions(issues: Sequence[Issue], may_accept: bool) -> Pattern:
    terms: list[Pattern | str] = []
    for issue in issues:
        choices = whole_numbers(0, issue.units) if issue.units else one_of(list(map(literal, issue.options)))
        terms += [f"{',' if terms else '[PROPOSE]'} {issue.name}=", choices]
    return one_of([joined(*terms), *map(literal, ["[DEAL]"] * may_accept + ["[REJECT]", "[QUIT]"])])


def read_reply(text: str, issues: Sequence[Issue], role: Role) -> Statement | None:
    """What `role` says and does in a reply, or None if that has no one plain meaning."""
    try:
        return read_or_explain(text, issues, role)
    except InputError:
        return None


def read_or_explain(text: str, issues: Sequence[Issue], role: Role) -> Statement | None:
    """None if there is no action at all. Terms that cannot be read raise an `InputError` that says why."""
    talk, line = talk_and_action(text, role)
    if not (tag := moves.find_tag(line, MOVES)):
        return None
    if tag.move is Move.PROPOSE:
        return Statement(talk, proposal(issues, role, read_terms(_without_remark(tag.rest, issues), issues, role)))
    if tag.move is Move.DEAL and mentions_terms(tag.rest, issues):
        return Statement(talk, Action(Move.DEAL, read_terms(_without_remark(tag.rest, issues), issues, role)))
    is_plain = tag.is_explained or not tag.rest.strip('_ .,;!"')
    return Statement(talk, Action(tag.move)) if is_plain else None


def _without_remark(text: str, issues: Sequence[Issue]) -> str:
    """A sentence may follow the terms, if it is about none of them and takes nothing back."""
    found = re.search(r"(?:[.!] | -+ | # )(?=[A-Z][a-z]* [a-z])([a-zA-Z ,.!?']{1,300})$", text[-310:])
    harmless = found and not (moves.HEDGE.search(found[1]) or mentions_terms(found[1], issues))
    return text.removesuffix(found[0]) if found and harmless else text
