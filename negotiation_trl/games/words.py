"""A game in other words than its canonical ones: a person's, a program's, and percentages."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol

from ..errors import InputError
from ..protocols import Message, Pattern, Row
from ..storage.formats import Record
from .moves import Action, Move, spread_over
from .phrases import clauses_of, move_in
from .rules import OTHER, Outcome, Role
from .state import State
from .thinking import as_plain_text

if TYPE_CHECKING:
    from .game import Game

MOST_SEARCHED = 20_000  # offers of a form, for the one that has certain terms
MOST_CHOICES = 1000  # in a control. More are typed
_NO_DEAL = {
    Outcome.BUYER_QUIT: "No deal: the buyer left.",
    Outcome.SELLER_QUIT: "No deal: the seller left.",
    Outcome.TIMEOUT: "No deal: the turns ran out.",
}
_LEAD_IN = re.compile(r"^(?:(?:no|well|ok|okay),? )?(?:(?:how|what) about|i (?:propose|offer|suggest)):? ", re.I)


class Percentages(Protocol):
    """The game as one side has it at one turn under `offers_in: percent`."""

    def reads(self, text: str) -> str: ...

    def legal(self) -> Pattern: ...

    def in_money(self, written: str) -> str: ...


def in_percentages(messages: Iterable[Message], percent: Percentages) -> list[Message]:
    return [each if each.tokens else replace(each, content=percent.reads(each.content)) for each in messages]


class Words:
    """A game replaces these where it knows better. The guest, a person or a program, is `state.rules.role`."""

    # From the guest

    def hear(self, state: State, text: str) -> Action | None:
        """The move in everyday words, if that is plain. An `InputError` may say what they lack."""
        if move := move_in(clauses_of(text)):
            return without_terms(state, move)
        if (terms := _LEAD_IN.sub("", text.strip())) != text.strip():
            terms = terms.removesuffix("?")
        return None if "?" in terms else state.action_in(offer_line(state, terms)) or state.action_in(terms)

    def from_data(self, state: State, offer: Any) -> str:
        """An offer as the line of an action. It is its terms, their text, or a value for each blank of a form."""
        if (standing := state.standing) and offer == standing.terms:
            return str(standing)
        if not isinstance(offer, str | Mapping):  # terms need not print as they are written
            forms = (form for form in state.view().forms if form.count <= MOST_SEARCHED)
            lines = chain(
                [offer_line(state, offer)], (line for form in forms for line in spread_over(form, form.count))
            )
            for line in lines:
                if (action := state.action_in(line)) and action.terms == offer:
                    return line
        if not isinstance(offer, Mapping):
            return offer_line(state, offer)
        if form := next((each for each in state.view().forms if each.blanks.keys() == offer.keys()), None):
            return form.filled(offer)
        return offer_line(state, ", ".join(f"{name}={value}" for name, value in offer.items()))

    def one_sided(self, row: Row, role: Role, limit: Any) -> Row:
        """A whole scenario's row, from what the side that meets the guest knows."""
        if limit is not None:
            raise InputError("`limit` has no meaning here: the game's `slip` and `no_deal` set it. Leave it out.")
        return row

    # To the guest

    def to_data(self, state: State, terms: Any) -> Any:
        """As `from_data` takes them."""
        return terms

    def spoken(self, state: State, action: Action) -> str:
        """The terms that it offers or accepts, as the other side puts them. This must use nothing that is secret."""
        offers = [action, *(each.action for _, each in reversed(state.public))]
        return str(next(each for each in offers if each.is_offer and each.terms == action.terms)).partition("] ")[2]

    def outlook(self, state: State, action: Action) -> str:
        """Who would get what, and what that is worth to the guest."""
        role, then, game = state.rules.role, state.copy(), state.game
        if action.is_offer and action != state.standing and state.to_move != state.rules.first_mover:
            then.turn += 1  # when it would be accepted, since worth may fall with time
        worth = f"{game.worth(then, action.terms, role):.2f} to you, and no deal {game.no_deal(then, role):.2f}"
        return f"The terms: {self.spoken(state, action)}. That is worth {worth}."

    def control(self, state: State, name: str, values: Sequence[Any]) -> Record:
        """For one blank of a form."""
        if isinstance(values, range):
            low, high = sorted([values[0], values[-1]])
            return {"label": name, "range": [low, high, abs(values.step)]}
        return {"label": name} | ({"choices": list(map(str, values))} if len(values) <= MOST_CHOICES else {})

    def help(self, state: State) -> str:
        forms = " or ".join(form.template.partition("] ")[2] for form in state.view(state.rules.role).forms[:3])
        return f'Write your terms{f", as {forms}" if forms else ""}, or say "deal", "no" or "quit".'

    def brief(self, state: State) -> str:
        return f"You are the {state.rules.role}.\n{state.game.opening(state.scenario, state.rules.role)}"

    def ending(self, state: State) -> Record:
        other = OTHER[state.rules.role]
        terms = None if state.deal is None else self.spoken(state, Action(Move.DEAL, state.deal))
        result = f"A deal on {terms}." if terms else no_deal_in_words(state)
        told = f"The {other} was told: {'; '.join(state.game.display.told(state, other))}"
        earned = "The buyer earned {:.2f}, and the seller {:.2f}.".format(*map(state.earned_by, OTHER))
        return {"lines": [result, told, earned], "gains": None}

    # For a model

    def spelling(self, game: "Game") -> str:
        """What it must be able to write to make an offer."""
        return f"[{game.tags[game.rules.role].value}]"

    def in_percent(self, view: Any) -> Percentages:
        raise InputError("`offers_in: percent` is for the price game. Remove it.")


def offer_line(state: State, terms: object) -> str:
    return f"[{state.game.tags[state.to_move].value}] {terms}"


def without_terms(state: State, move: Move) -> Action:
    """Accepting what is on the table, refusing or leaving."""
    return standing.accepted() if move is Move.DEAL and (standing := state.standing) else Action(move)


def no_deal_in_words(state: State) -> str:
    return _NO_DEAL.get(state.outcome or Outcome.TIMEOUT, "No deal.")


def as_talk(text: str) -> str:
    """On one line and with no thinking tag, so that it reads back as it stands."""
    return as_plain_text(" ".join(text.split())).lstrip("*_` ")
