"""A trained model at work, within a limit that it cannot break."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..errors import InputError, check_choice, located
from ..game.environment import hear
from ..game.everyday import MOST_CHARS, as_talk, read_message
from ..game.money import to_dollars
from ..game.prices import PriceReader
from ..game.product import Product
from ..game.referee import Negotiation, Rules
from ..game.replies import Action, Move, Statement, read_reply
from ..game.reward import OTHER, Role
from ..players.opponent import prepare_opponent
from ..protocols import ContextFull, Conversation, Message, Reply
from ..rollout.play import run
from .discretion import fit_to_say

_NO_LIMIT = 10**15  # cents


@dataclass(frozen=True)
class Answer:
    talk: str  # for the other side
    action: str  # BUY, SELL, DEAL, REJECT or QUIT
    price: float | None  # in dollars
    done: bool  # after a DEAL, at `price`
    heard: str | None  # how the other side's message was read, such as "[SELL] $90"


class Negotiator:
    """One side of one negotiation.

    Args:
        player: A player spec, such as a trained model's folder.
        product: A mapping with `title` and `list_price`, and perhaps a `description`.
        limit: In dollars: the most that it pays as the buyer, or the least that it takes as the seller.
    """

    def __init__(
        self,
        player: Any,
        product: Mapping[str, Any],
        limit: float,
        *,
        role: Role = "buyer",
        max_turns: int = 6,
        seed: int = 0,
    ) -> None:
        check_choice("role", role, OTHER)
        self._role = role
        priced = self._priced(product, limit)
        self._game, load = prepare_opponent(player, Rules(max_turns, role=OTHER[role]))
        self._player = load()
        self._begin(priced, seed)

    def another(self, product: Mapping[str, Any], limit: float, *, seed: int = 0) -> "Negotiator":
        """A new negotiation that shares the loaded model."""
        fresh = copy.copy(self)
        fresh._begin(self._priced(product, limit), seed)
        return fresh

    def reply(self, message: str | None = None) -> Answer:
        """The buyer opens, with no message. One that cannot be read counts as talk with no offer."""
        table = self._table
        if table.outcome is not None:
            raise InputError("This negotiation is over. Begin the next with `another`.")
        if (message is None) != (table.to_move == self._role):
            raise InputError("The buyer opens, so only its first `reply` takes no message.")
        table, messages = copy.deepcopy(table), list(self._messages)  # so that a server's failure changes nothing
        heard = None
        if message is not None:
            heard = self._read(message, table)
            table.submit(str(heard))
            hear(messages, heard)
        if table.outcome is None:
            statement = self._speak(table, messages)
            table.submit(str(statement))
        else:  # the other side has accepted or left, or its last word leaves no turn
            statement = Statement("", Action(Move.DEAL, table.price) if table.price else Action(Move.QUIT))
        self._table, self._messages, action = table, messages, statement.action
        done = table.outcome is not None
        return Answer(
            statement.talk,
            action.move.value,
            to_dollars(action.price or None),
            done,
            str(heard.action) if heard else None,
        )

    def _priced(self, product: Mapping[str, Any], limit: float) -> Product:
        """The other side's limit is unknown, so it has none here."""
        cents = PriceReader().required("limit", limit)
        with located("`product`"):
            known = Product.from_row({**product, "cost": 1, "budget": 1} if isinstance(product, Mapping) else product)
        return (
            replace(known, budget=cents, cost=1)
            if self._role == "buyer"
            else replace(known, budget=_NO_LIMIT, cost=cents)
        )

    def _begin(self, product: Product, seed: int) -> None:
        game = self._game
        self._table, self._seed, self._draws = Negotiation(product, game.rules), seed, 0
        self._messages = game.prompts.opening(self._role, product, game.rules, game.persona)

    def _read(self, message: str, table: Negotiation) -> Statement:
        try:
            statement = read_message(message, table.to_move, table.view().other_offer, table.product.codename)
        except InputError:
            return Statement(as_talk(message[:MOST_CHARS]), Action(Move.REJECT))
        return replace(statement, action=Action(Move.REJECT)) if table.slip_in(statement) else statement

    def _speak(self, table: Negotiation, messages: list[Message]) -> Statement:
        """Its first reply that keeps the rules. Failing that, it declines."""
        side, view = Conversation(self._player, self._seed, messages, self._draws), table.view()
        try:
            for _ in range(table.rules.seller_attempts):
                reply = run(side.ask(view))
                statement = None if reply.truncated else read_reply(reply.text, table.product.codename)
                if statement and not table.slip_in(statement):
                    break
            else:
                statement = Statement("", Action(Move.REJECT))
        except ContextFull:
            statement = Statement("", Action(Move.QUIT))
        if statement.talk and not fit_to_say(statement, reply.text, self._role, view.limit):
            statement = replace(statement, talk="")
        as_written = statement.talk and statement == read_reply(reply.text, table.product.codename)
        side.keep(reply if as_written else Reply(str(statement)))
        self._draws = side.draws
        return statement
