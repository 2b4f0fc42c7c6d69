"""A person's side of this game: what their words are taken for, and what they get to see."""

import re

from ...errors import InputError
from ...storage.formats import Record
from .. import moves, phrases
from ..moves import Move, Statement
from ..rules import OTHER
from ..state import State
from ..words import Words, clauses_of, move_without_terms, no_deal_in_words
from .agenda import Agenda, describe_issues, terms_of
from .display import names_points
from .frontier import improvements
from .moves import Action, proposal
from .terms import mentions_terms, read_terms

_PREAMBLE = re.compile(r"^\W*(?:(?:no|nope|nah|hi|hello|well|hm+|sorry|fine)\W*[,!] )+", re.I)
_EVERYTHING = re.compile(r"i(?:'ll)? (?:get|take|want) (?:everything|it all)[.!]?", re.I)


class IssueWords(Words):
    def hear(self, state: State, text: str) -> Statement:
        try:
            return state.read(text) or Statement(text, _read_everyday(text, state))
        except InputError as error:
            raise InputError(f"{error} {self.help(state)}") from None

    def help(self, state: State) -> str:
        return _help(state.scenario)

    def brief(self, state: State) -> str:
        agenda, role = state.scenario, state.rules.role
        lines = [
            f"You are the {role}. Your points are secret:",
            *(f"- {each}" for each in describe_issues(agenda, role)),
        ]
        return "\n".join([*lines, f"No deal is worth {agenda.of(role).points(None)}."])

    def note(self, state: State, who: str, action: moves.Action) -> str:
        agenda, role = state.scenario, state.rules.role
        if not action.is_offer:
            return ""
        left = "" if who == role else f"for you: {terms_of(agenda.issues, role, action.terms)}; "
        return f" ({left}worth {agenda.of(role).points(action.terms)} to you)"

    def ending(self, state: State) -> Record:
        return _ending(state)

    def tells_secret(self, state: State, statement: Statement) -> bool:
        return names_points(statement.talk)


def _read_everyday(text: str, episode: State) -> Action:
    issues, role = episode.scenario.issues, episode.to_move
    if _EVERYTHING.fullmatch(text.strip()) and all(issue.units for issue in issues):
        return proposal(issues, role, tuple(issue.as_seen_by(role, issue.units) for issue in issues))
    sentences = re.split(r"(?<=[.!?])\s+(?=[^\W\d])|\n", text.strip())
    if not (with_terms := [each for each in sentences if mentions_terms(each, issues)]):
        move = move_without_terms(list(clauses_of(text)), set())
        if move is None and not text.rstrip().endswith("?"):
            raise InputError("That is no plain move.")
        return Action(move or Move.REJECT, episode.view().other_offer if move is Move.DEAL else None)
    if text.rstrip().endswith("?") and not re.search(r"\d|\b(all|no|none|one|two|three|half)\b", text, re.I):
        return Action(Move.REJECT)  # it asks about an issue, and proposes nothing
    for clause in clauses_of(
        " ".join(each for each in sentences[sentences.index(with_terms[0]) :] if each not in with_terms)
    ):
        if phrases.QUALIFIES.search(clause.text) or phrases.TAKES_BACK.search(clause.text):
            raise InputError(f"{clause.text[:60]!r} may change that proposal.")
    terms = "; ".join(_PREAMBLE.sub("", each) for each in with_terms)
    return proposal(issues, role, read_terms(terms, issues, role))


def _help(agenda: Agenda) -> str:
    example = terms_of(agenda.issues, "buyer", tuple((issue.units + 1) // 2 for issue in agenda.issues))
    return f'Say what you get, as in "{example}", or say "deal", "no" or "quit".'


def _ending(episode: State) -> Record:
    agenda, deal, role = episode.scenario, episode.deal, episode.rules.role
    secrets = f"To the {OTHER[role]}: {'; '.join(describe_issues(agenda, OTHER[role]))}."
    points = "The buyer got {} points, and the seller {}.".format(*agenda.points(deal))
    if deal is None:
        return {"lines": [no_deal_in_words(episode), secrets, points], "gains": None}
    judgement = "It is Pareto-optimal: no other deal is better for one side and as good for the other."
    if better := improvements(agenda, deal):
        best = better[len(better) // 2].deal
        judgement = f"With {terms_of(agenda.issues, role, best)} for you, they would have got " + "{} and {}.".format(
            *agenda.points(best)
        )
    lines = [f"A deal, with {terms_of(agenda.issues, role, deal)} for you.", secrets, points, judgement]
    return {
        "lines": lines,
        "gains": {each: agenda.of(each).points(deal) - agenda.of(each).points(None) for each in OTHER},
    }
