"""A game in other words than its canonical ones: a person's, a discreet model's, and percentages."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from ..errors import InputError
from ..protocols import Message, Pattern
from ..storage.formats import Record
from . import phrases
from .display import HEADER
from .markers import MARKER
from .moves import Action, Move, Statement
from .numbers import numbers_in
from .prompts import DESCRIPTION_CHARS
from .replies import reply_parts
from .rules import OTHER, Outcome
from .splits import OwnScenario
from .state import State
from .thinking import as_plain_text, without_tags

if TYPE_CHECKING:
    from .game import Game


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


PHRASE = 5  # words in a row that count as quoting the thought
_MUSING = re.compile(r"<[/|]?[a-z]|\b(thoughts?|thinking|reasoning|analysis)\W{0,4}[:：)\]]", re.I)  # noqa: RUF001


class Percentages(Protocol):
    """The game as one side has it at one turn under `offers_in: percent`."""

    def reads(self, text: str) -> str: ...

    def legal(self) -> Pattern: ...

    def in_money(self, written: str) -> str: ...


def in_percentages(messages: Iterable[Message], percent: Percentages) -> list[Message]:
    return [each if each.tokens else replace(each, content=percent.reads(each.content)) for each in messages]


class Words:
    """A game replaces these where it knows better."""

    def hear(self, state: State, text: str) -> Statement:
        """A person's message. The `InputError` says what to write instead."""
        tag = state.game.tags[state.to_move].value
        for reply in (text, f"Action: {text}", f"Action: [{tag}] {text}"):
            if statement := state.read(reply):
                return statement
        if not (move := move_without_terms(list(clauses_of(text)), set())):
            raise InputError(f"That is no plain move. {self.help(state)}")
        return Statement(text, state.action_in(f"[{move.value}]") or Action(move))

    def help(self, state: State) -> str:
        forms = " or ".join(form.template for form in state.view().forms[:3])
        return f'Write your terms{f", as {forms}" if forms else ""}, or say "deal", "no" or "quit".'

    def brief(self, state: State) -> str:
        """What the person is told."""
        return f"You are the {state.rules.role}.\n{state.game.opening(state.scenario, state.rules.role)}"

    def note(self, state: State, who: str, action: Action) -> str:
        """What the person reads beside an action."""
        return ""

    def ending(self, state: State) -> Record:
        other = OTHER[state.rules.role]
        result = no_deal_in_words(state) if state.deal is None else f"A deal on {state.deal}."
        told = f"The {other} was told: {'; '.join(state.game.display.told(state, other))}"
        earned = "The buyer earned {:.2f}, and the seller {:.2f}.".format(*map(state.earned_by, OTHER))
        return {"lines": [result, told, earned], "gains": None}

    def tells_secret(self, state: State, statement: Statement) -> bool:
        """Nothing is known of this game's secrets, so any number that is not in the action may be one."""
        return bool({*numbers_in(statement.talk)} - {*numbers_in(str(statement.action))})

    def spelling(self, game: "Game") -> str:
        """What a model must be able to write to make an offer."""
        return f"[{game.tags[game.rules.role].value}]"

    def in_percent(self, view: Any) -> Percentages:
        raise InputError("`offers_in: percent` is for the price game. Remove it.")


def read_person(text: str, state: State) -> Statement:
    """Everyday words as a valid reply."""
    check_length(text)
    statement = state.game.words.hear(state, text)
    if statement.action.move is Move.DEAL and not state.standing:
        raise InputError(f"There is no offer to accept yet. {state.game.words.help(state)}")
    if breach := state.breach_in(statement.action):
        raise InputError(f"{breach.reason}. Try again.")
    return replace(statement, talk=as_talk(statement.talk))


def person_sees(state: State) -> Record:
    """For the terminal and the browser. The other side's secrets are in it only at the end."""
    role, words = state.rules.role, state.game.words
    taken = sum(who == role for who, _ in state.public)
    description = "" if isinstance(state.case, OwnScenario) else state.scenario.description  # a row's may be a secret
    return {
        "role": role,
        "turn": f"turn {taken + 1} of {state.rules.max_turns}",
        "turns": [
            {"who": who, "said": each.talk, "action": f"{each.action}{words.note(state, who, each.action)}"}
            for who, each in state.public
        ],
        "title": state.game.display.title(state),
        "description": description[:DESCRIPTION_CHARS],
        "brief": words.brief(state),
        "help": words.help(state.copy(role)),
        "ending": words.ending(state) if state.outcome else None,
    }


def no_deal_in_words(state: State) -> str:
    return NO_DEAL.get(state.outcome or Outcome.TIMEOUT, "No deal.")


def fit_to_say(written: str, state: State) -> Statement | None:
    """None if the reply breaks a rule, or would leave its side worse off than no deal. Indiscreet talk is left out."""
    statement, breach = state.judge(written)
    if not statement or breach:
        return None
    if statement.action.terms is not None and state.view().utility(statement.action.terms) < 0:
        return None
    discreet = is_only_talk(statement.talk, written) and not state.game.words.tells_secret(state, statement)
    return statement if discreet else replace(statement, talk="")


def is_only_talk(talk: str, written: str) -> bool:
    """Whether it is free of markup, and of the thought in the reply that was `written`."""
    return not (HEADER.search(talk) or MARKER.search(talk) or _MUSING.search(talk) or _quotes_thought(talk, written))


def _quotes_thought(talk: str, written: str) -> bool:
    thought = "".join(
        char if part == "thought" else "\n" for char, part in zip(written, reply_parts(written), strict=True)
    )
    said = f" {' '.join(_words(talk))} "
    lines = [words for line in thought.splitlines() if len(words := _words(without_tags(line))) > 1]
    return any(
        f" {' '.join(words[at : at + PHRASE])} " in said
        for words in lines
        for at in range(max(len(words) - PHRASE, 0) + 1)
    )


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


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
