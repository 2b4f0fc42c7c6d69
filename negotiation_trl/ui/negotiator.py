"""A trained model at work, within a limit that it cannot break."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..errors import InputError, check_choice, located
from ..games.moves import Move, Statement
from ..games.price.catalog.prices import PriceReader
from ..games.price.catalog.product import Product
from ..games.price.game import PriceGame
from ..games.price.money import to_dollars
from ..games.price.moves import Action
from ..games.price.words import check_is_meant, read_message
from ..games.registry import make_game
from ..games.rules import OTHER, Role
from ..games.state import State
from ..games.words import MOST_CHARS, as_talk
from ..players.opponent import prepare_opponent, runs_of
from ..players.spec import Spec
from ..protocols import Player
from .play.house import House

_NO_LIMIT = 10**15  # cents


@dataclass(frozen=True)
class Answer:
    """One move of a `Negotiator`.

    Args:
        talk: What it says to the other side.
        action: "BUY", "SELL", "DEAL", "REJECT" or "QUIT".
        price: The action's price in dollars, if it has one.
        done: Whether the negotiation is over. After a "DEAL", it closed at `price`.
        heard: How the other side's message was read, such as "[SELL] $90".
    """

    talk: str
    action: str
    price: float | None
    done: bool
    heard: str | None


class Negotiator:
    """Plays one side of one price negotiation against messages that you pass in. Its action never breaks its limit.

    Args:
        player: A player spec, such as a trained model's folder.
        product: A mapping with `title` and `list_price`, and perhaps a `description`.
        limit: In dollars: the most that it pays as the buyer, or the least that it takes as the seller.
        role: The side that it plays, "buyer" or "seller". This and the rules are by default those that the model was
            trained with, and else those of `NegotiationConfig`.
        max_turns: How many turns each side has.
        seed: The seed of its replies.
        first_mover: The side that speaks first.
        currency: The sign or code in which prices are written and read. All amounts are then in that currency.
        show_price_history: Show it the product's `current_price` and `average_price`.

    Example:
    ```python
    from negotiation_trl import Negotiator

    seller = Negotiator("scripted", {"title": "Desk lamp", "list_price": 100}, limit=40, role="seller")
    answer = seller.reply("How about 55?")
    assert answer.heard == "[BUY] $55"
    print(answer.talk, answer.action, answer.price)
    ```
    """

    def __init__(
        self,
        player: Spec | Player,
        product: Mapping[str, Any],
        limit: float,
        *,
        role: Role | None = None,
        max_turns: int | None = None,
        seed: int = 0,
        first_mover: Role | None = None,
        currency: str | None = None,
        show_price_history: bool | None = None,
    ) -> None:
        _, run = runs_of(player)
        if (trained_for := run.settings.get("game", PriceGame.name)) != PriceGame.name:
            raise InputError(
                f"{run.model} was trained for `game: {trained_for}`, and a Negotiator bargains over a price."
            )
        self._role: Role = role or run.role or "buyer"
        check_choice("role", self._role, OTHER)
        priced = self._priced(product, limit)
        given = {"max_turns": max_turns, "first_mover": first_mover, "currency": currency}
        rules = run.complete(given | {"show_price_history": show_price_history, "role": OTHER[self._role]})
        self._game, load = prepare_opponent(player, make_game(settings=rules))
        self._player = load()
        self._begin(priced, seed)

    def another(self, product: Mapping[str, Any], limit: float, *, seed: int = 0) -> "Negotiator":
        """Begin a new negotiation that shares the loaded model.

        Args:
            product: The new product, as the constructor takes it.
            limit: The limit for it, in dollars.
            seed: The seed of the new negotiation's replies.
        """
        fresh = copy.copy(self)
        fresh._begin(self._priced(product, limit), seed)
        return fresh

    def reply(self, message: str | None = None) -> Answer:
        """Answer the other side.

        Args:
            message: What the other side said, in everyday English or as an action such as "[SELL] $90". A message
                that cannot be read counts as talk with no offer. The first mover's first call takes none.
        """
        before = self._house.episode
        if before.outcome is not None:
            raise InputError("This negotiation is over. Begin the next with `another`.")
        if (message is None) != (before.to_move == self._role):
            raise InputError(f"The {before.rules.first_mover} opens, so only its first `reply` takes no message.")
        heard = None if message is None else self._read(message, before)
        self._house.answer(str(heard) if heard else None)
        episode = self._house.episode
        speaker, statement = episode.public[-1]
        if speaker != self._role:  # the other side has accepted or left, or its last word leaves no turn
            statement = Statement("", Action(Move.DEAL, episode.deal) if episode.deal else Action(Move.QUIT))
        return Answer(
            statement.talk,
            statement.action.move.value,
            to_dollars(statement.action.terms),
            episode.outcome is not None,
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
        self._house = House(self._game, self._player, product, seed)

    def _read(self, message: str, episode: State) -> Statement:
        role, standing, product = episode.to_move, episode.view().other_offer, episode.scenario
        try:
            check_is_meant(message, role, standing, episode.game.options.currency)
            statement = read_message(
                message, role, standing, product.codename, product.title, episode.game.options.currency
            )
        except InputError:
            return Statement(as_talk(message[:MOST_CHARS]), Action(Move.REJECT))
        return replace(statement, action=Action(Move.REJECT)) if episode.breach_in(statement.action) else statement
