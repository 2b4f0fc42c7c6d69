"""The multi-issue game for people and programs: what their words and data are taken for, and what they get to see."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import InputError
from ...protocols import Row
from ...storage.formats import Record
from ..moves import Action
from ..phrases import QUALIFIES, TAKES_BACK, clauses_of, move_in
from ..rules import OTHER, Role
from ..state import State
from ..words import Words, no_deal_in_words, without_terms
from .agenda import Deal, describe_issues, terms_of
from .frontier import improvements
from .moves import proposal
from .terms import mentions_terms, read_terms

_PREAMBLE = re.compile(r"^\W*(?:(?:no|nope|nah|hi|hello|well|hm+|sorry|fine)\W*[,!] )+", re.I)
_ASKS_FOR = re.compile(r"^(?:(?:can|could|may|what if) i (?:have|get|take|keep)|let me (?:have|take|keep))\b", re.I)
_EVERYTHING = re.compile(r"i(?:'ll)? (?:get|take|want) (?:everything|it all)[.!]?", re.I)


class IssueWords(Words):
    def hear(self, state: State, text: str) -> Action | None:
        issues, role = state.scenario.issues, state.to_move
        if _EVERYTHING.fullmatch(text.strip()) and all(issue.units for issue in issues):
            return proposal(issues, role, tuple(issue.as_seen_by(role, issue.units) for issue in issues))
        sentences = re.split(r"(?<=[.!?])\s+(?=[^\W\d])|\n", text.strip())
        if not (with_terms := [each for each in sentences if mentions_terms(each, issues)]):
            move = move_in(clauses_of(text))
            return without_terms(state, move) if move else None
        later = (each for each in sentences[sentences.index(with_terms[0]) :] if each not in with_terms)
        for clause in clauses_of(" ".join(later)):
            if QUALIFIES.search(clause.text) or TAKES_BACK.search(clause.text):
                raise InputError(f"{clause.text[:60]!r} may change that proposal.")
        terms = "; ".join(_ASKS_FOR.sub("I get", _PREAMBLE.sub("", each)) for each in with_terms)
        return proposal(issues, role, read_terms(terms, issues, role))

    def one_sided(self, row: Row, role: Role, limit: Any) -> Row:
        """The other side's points are unknown, so here every deal suits it."""
        issues, no_deal = row.get("issues"), row.get("no_deal") if limit is None else limit
        if isinstance(issues, Mapping):
            issues = {name: _with_points(each, OTHER[role]) for name, each in issues.items()}
        elif isinstance(issues, list):
            issues = [_with_points(each, OTHER[role]) for each in issues]
        own = no_deal.get(role) if isinstance(no_deal, Mapping) else no_deal
        return {**row, "issues": issues, "no_deal": None if own is None else {role: own, OTHER[role]: 0}}

    def to_data(self, state: State, terms: Deal) -> Record:
        chosen = zip(state.scenario.issues, terms, strict=True)
        return {issue.name: issue.logged[issue.as_seen_by(state.rules.role, choice)] for issue, choice in chosen}

    def spoken(self, state: State, action: Action) -> str:
        return _who_gets_what(state, action.terms, "I get")

    def outlook(self, state: State, action: Action) -> str:
        own, role = state.scenario.of(state.rules.role), state.rules.role
        shares = _who_gets_what(state, action.terms, f"the {OTHER[role]} gets")
        worth = f"{own.points(action.terms)} points to you, and no deal {own.points(None)}"
        return f"The terms: {shares}. That is worth {worth}."

    def control(self, state: State, name: str, values: Sequence[Any]) -> Record:
        issue = state.scenario.issues[int(name.removeprefix("_"))]
        unit = f"for you, of {issue.units}" if issue.units else issue.span and issue.span.unit
        return super().control(state, f"{issue.name} ({unit})" if unit else issue.name, values)

    def help(self, state: State) -> str:
        issues = state.scenario.issues
        example = terms_of(issues, "buyer", tuple((issue.units + 1) // 2 for issue in issues))
        return f'Say what you get, as in "{example}", or say "deal", "no" or "quit".'

    def brief(self, state: State) -> str:
        agenda, role = state.scenario, state.rules.role
        lines = [
            f"You are the {role}. Your points are secret:",
            *(f"- {each}" for each in describe_issues(agenda, role)),
        ]
        return "\n".join([*lines, f"No deal is worth {agenda.of(role).points(None)}."])

    def ending(self, state: State) -> Record:
        agenda, deal, role = state.scenario, state.deal, state.rules.role
        secrets = f"To the {OTHER[role]}: {'; '.join(describe_issues(agenda, OTHER[role]))}."
        points = "The buyer got {} points, and the seller {}.".format(*agenda.points(deal))
        if deal is None:
            return {"lines": [no_deal_in_words(state), secrets, points], "gains": None}
        judgement = "It is Pareto-optimal: no other deal is better for one side and as good for the other."
        if better := improvements(agenda, deal):
            best = better[len(better) // 2].deal
            would_get = "they would have got {} and {}.".format(*agenda.points(best))
            judgement = f"With {terms_of(agenda.issues, role, best)} for you, {would_get}"
        return {
            "lines": [f"A deal, with {terms_of(agenda.issues, role, deal)} for you.", secrets, points, judgement],
            "gains": {each: agenda.of(each).points(deal) - agenda.of(each).points(None) for each in OTHER},
        }


def _with_points(issue: object, role: Role) -> object:
    """What is no issue is left for the game to refuse."""
    if not isinstance(issue, Mapping):
        return issue
    return {
        **issue,
        role: [1] * len(ways) if isinstance(ways := issue.get("options") or issue.get("range"), list) else 1,
    }


def _who_gets_what(state: State, deal: Deal, other_gets: str) -> str:
    chosen, guest = list(zip(state.scenario.issues, deal, strict=True)), state.rules.role

    def share(role: Role) -> str:
        return ", ".join(f"{issue.spelled(role, choice)} {issue.name}" for issue, choice in chosen if issue.units)

    options = [f"{issue.name}: {issue.options[choice]}" for issue, choice in chosen if not issue.units]
    return "; ".join([f"you get {share(guest)}", f"{other_gets} {share(OTHER[guest])}"] * bool(share(guest)) + options)
