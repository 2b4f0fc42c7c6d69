"""A person's side of this game: what their words are taken for, what they get to see, and what may be said to them."""

import re
from dataclasses import replace

from ...errors import InputError
from ...storage.formats import Record
from .. import phrases
from ..offers.discretion import is_only_talk
from ..offers.outcomes import Outcome
from ..offers.person import NO_DEAL, as_talk, check_length, clauses_of, move_without_terms, so_far
from ..rules import OTHER
from .metrics import names_points
from .moves import Action, Move, Statement, proposal, read_or_explain
from .prompts import DESCRIPTION_CHARS, describe_issues
from .referee import Bargain
from .scenarios.agenda import Agenda, terms_of
from .scenarios.frontier import improvements
from .terms import mentions_terms, read_terms

_PREAMBLE = re.compile(r"^\W*(?:(?:no|nope|nah|hi|hello|well|hm+|sorry|fine)\W*[,!] )+", re.I)
_EVERYTHING = re.compile(r"i(?:'ll)? (?:get|take|want) (?:everything|it all)[.!]?", re.I)


def read_person(text: str, episode: Bargain) -> Statement:
    check_length(text)
    try:
        statement = read_or_explain(text, episode.scenario.issues, episode.to_move)
        statement = statement or Statement(text, _read_everyday(text, episode))
    except InputError as error:
        raise InputError(f"{error} {_help(episode.scenario)}") from None
    if statement.action.move is Move.DEAL and episode.standing_for(episode.to_move) is None:
        raise InputError(f"There is no proposal to accept yet. {_help(episode.scenario)}")
    if episode.slip_in(statement):
        raise InputError('That accepts what the other side has not proposed. Make a proposal, or say only "deal".')
    return replace(statement, talk=as_talk(statement.talk))


def _read_everyday(text: str, episode: Bargain) -> Action:
    issues, role = episode.scenario.issues, episode.to_move
    if _EVERYTHING.fullmatch(text.strip()) and all(issue.units for issue in issues):
        return proposal(issues, role, tuple(issue.as_seen_by(role, issue.units) for issue in issues))
    sentences = re.split(r"(?<=[.!?])\s+(?=[^\W\d])|\n", text.strip())
    if not (with_terms := [each for each in sentences if mentions_terms(each, issues)]):
        move = move_without_terms(list(clauses_of(text)), set())
        if move is None and not text.rstrip().endswith("?"):
            raise InputError("That is no plain move.")
        return Action(move or Move.REJECT)
    if text.rstrip().endswith("?") and not re.search(r"\d|\b(all|no|none|one|two|three|half)\b", text, re.I):
        return Action(Move.REJECT)  # it asks about an issue, and proposes nothing
    for clause in clauses_of(
        " ".join(each for each in sentences[sentences.index(with_terms[0]) :] if each not in with_terms)
    ):
        if phrases.QUALIFIES.search(clause.text) or phrases.TAKES_BACK.search(clause.text):
            raise InputError(f"{clause.text[:60]!r} may change that proposal.")
    terms = "; ".join(_PREAMBLE.sub("", each) for each in with_terms)
    return proposal(issues, role, read_terms(terms, issues, role))


def fit_to_say(written: str, episode: Bargain) -> Statement | None:
    """None if the reply breaks a rule, or would leave its side worse off than no deal. Indiscreet talk is left out."""
    role = episode.to_move
    statement = episode.read(written, role)
    if not statement or episode.slip_in(statement):
        return None
    deal = episode.standing_for(role) if statement.action.move is Move.DEAL else statement.action.deal
    if deal and episode.scenario.of(role).reward(deal) < 0:
        return None
    discreet = is_only_talk(statement.talk, written) and not names_points(statement.talk)
    return statement if discreet else replace(statement, talk="")


def person_sees(episode: Bargain) -> Record:
    agenda, role = episode.scenario, episode.rules.role
    own, state = agenda.of(role), so_far(episode)
    for shown, (who, statement) in zip(state["turns"], episode.public, strict=True):
        if deal := statement.action.move is Move.PROPOSE and statement.action.deal:
            left = "" if who == role else f"for you: {terms_of(agenda.issues, role, deal)}; "
            shown["action"] += f" ({left}worth {own.points(deal)} to you)"
    brief = [f"You are the {role}. Your points are secret:", *(f"- {each}" for each in describe_issues(agenda, role))]
    return state | {
        "title": agenda.title,
        "description": agenda.description[:DESCRIPTION_CHARS],
        "brief": "\n".join([*brief, f"No deal is worth {own.points(None)}."]),
        "help": _help(agenda),
        "ending": _ending(episode) if episode.outcome else None,
    }


def _help(agenda: Agenda) -> str:
    example = terms_of(agenda.issues, "buyer", tuple((issue.units + 1) // 2 for issue in agenda.issues))
    return f'Say what you get, as in "{example}", or say "deal", "no" or "quit".'


def _ending(episode: Bargain) -> Record:
    agenda, deal, role = episode.scenario, episode.deal, episode.rules.role
    secrets = f"To the {OTHER[role]}: {'; '.join(describe_issues(agenda, OTHER[role]))}."
    points = "The buyer got {} points, and the seller {}.".format(*agenda.points(deal))
    if deal is None:
        return {"lines": [NO_DEAL[episode.outcome or Outcome.TIMEOUT], secrets, points], "gains": None}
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
