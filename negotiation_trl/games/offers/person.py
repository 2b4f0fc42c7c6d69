"""A person's side of any game of offers: the words that need no terms, and the state that they get to see."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import InputError
from ...storage.formats import Record
from .. import phrases
from ..numbers import numbers_in
from ..thinking import as_plain_text
from .moves import Move
from .outcomes import Outcome
from .referee import Exchange

MOST_CHARS = 2000
NO_DEAL = {
    Outcome.BUYER_QUIT: "No deal: the buyer left.",
    Outcome.SELLER_QUIT: "No deal: the seller left.",
    Outcome.TIMEOUT: "No deal: the turns ran out.",
}
_CLAUSE = re.compile(
    r"([;!?]+|[.,…]+(?!\d)|(?<!\d),|\s[-\u2013\u2014]+\s|\u2014|[\n()]"
    r"|\b(?:but|so(?= i\b| we\b| how\b| \$?\d)|because)\b)"
)


@dataclass(frozen=True)
class Clause:
    text: str
    is_question: bool


def check_length(text: str) -> None:
    if len(text) > MOST_CHARS:
        raise InputError(f"That is over {MOST_CHARS} characters. Say it in fewer.")


def as_talk(text: str) -> str:
    """On one line and with no thinking tag, so that it reads back as it stands."""
    return as_plain_text(" ".join(text.split())).lstrip("*_` ")


def clauses_of(text: str) -> Iterator[Clause]:
    text = phrases.SMILE.sub(" ", unicodedata.normalize("NFKC", text.replace("\u2019", "'")).lower())
    pieces = [*_CLAUSE.split(phrases.spelled_out(text)), ""]
    for piece, mark in zip(pieces[::2], pieces[1::2], strict=True):
        if words := " ".join(piece.split()).strip("* "):
            yield Clause(words, "?" in mark)


def move_without_terms(clauses: list[Clause], at_standing_offer: set[int]) -> Move | None:
    """Consent, leaving or a refusal. `at_standing_offer` are the clauses that repeat what the other side offered."""
    if _consents(clauses, at_standing_offer):
        return Move.DEAL
    if _leaves(clauses):
        return Move.QUIT
    return Move.REJECT if _refuses([each.text for each in clauses if not phrases.is_harmless(each.text)]) else None


def _consents(clauses: list[Clause], at_standing_offer: set[int]) -> bool:
    asks = any(each.is_question for each in clauses)
    if asks or any(phrases.UNDECIDED.match(clauses[at].text) for at in at_standing_offer):
        return False
    rest = [each.text for at, each in enumerate(clauses) if at not in at_standing_offer]
    if {"maybe", "perhaps", "sorry"} & {word for each in rest for word in each.split()}:
        return False
    if at_standing_offer or any(map(phrases.CONSENT.fullmatch, rest)):
        return all(phrases.CONSENT.fullmatch(each) or phrases.is_harmless(each) for each in rest)
    return len(rest) in (1, 2) and all(map(phrases.YES.fullmatch, rest)) and not phrases.SARCASM.search(" ".join(rest))


def _refuses(texts: list[str]) -> bool:
    """A price that is not plainly refused may be an offer, in words that are not known."""
    rest = [each for each in texts if not phrases.REFUSAL.search(each)]
    return len(rest) < len(texts) and not any(names_money(each) or phrases.CONSENT.fullmatch(each) for each in rest)


def _leaves(clauses: list[Clause]) -> bool:
    leaving = [at for at, each in enumerate(clauses) if phrases.LEAVING.fullmatch(each.text) and not each.is_question]
    is_conditional = any(phrases.QUALIFIES.search(each.text) for each in clauses)
    has_more = any(names_money(each.text) and not phrases.REFUSAL.search(each.text) for each in clauses)
    is_last = bool(leaving) and all(phrases.is_harmless(each.text) for each in clauses[leaving[-1] + 1 :])
    return is_last and not is_conditional and not has_more


def names_money(text: str) -> bool:
    return any(number.may_be_money for number in numbers_in(text))


def so_far(episode: Exchange) -> Record:
    role = episode.rules.role
    taken = sum(who == role for who, _ in episode.public)
    return {
        "role": role,
        "turn": f"turn {taken + 1} of {episode.rules.max_turns}",
        "turns": [{"who": who, "said": each.talk, "action": str(each.action)} for who, each in episode.public],
    }
