"""A trained model at work in real conversations, within a limit that it can neither break nor tell."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import Lock
from typing import Any, Self

from ..errors import InputError, check_choice, check_count, located
from ..games.game import Game
from ..games.logs import changed_settings
from ..games.moves import Action, Move, Statement
from ..games.phrases import withdraws
from ..games.registry import make_game
from ..games.rules import DEFAULT, OTHER, Outcome, Role
from ..games.setup import GameSetup
from ..games.splits import Scenario
from ..games.state import State
from ..games.words import without_terms
from ..hosting import run
from ..players.opponent import runs_of
from ..players.spec import Spec
from ..protocols import Player
from ..storage.formats import Format, Record
from ..storage.reading import parse_json
from .house import House, allowed, check_length, read_line, read_words, seat

STATE = Format("a Negotiator's state")
WITHDRAW = "[WITHDRAW]"
_MOVES = {"accept": Move.DEAL, "reject": Move.REJECT, "leave": Move.QUIT}


@dataclass(frozen=True)
class Answer:
    """What a `Negotiator` says. After words that hold no move, it repeats its offer.

    Args:
        talk: Its words for the other side, from a template.
        action: "BUY", "SELL", "PROPOSE", "DEAL", "REJECT" or "QUIT". None if it has no move and no offer to repeat.
        price: In the price game, the action's price, if it has one.
        done: Whether the negotiation is over. After a "DEAL", it closed at `price` or on `terms`.
        heard: The other side's move, such as "[SELL] $90" or "[WITHDRAW]". None if there was none.
        terms: In any game, what the action offers or accepts, as the other side would pass it as `offer`.
    """

    talk: str
    action: str | None
    price: float | None
    done: bool
    heard: str | None
    terms: Any = None


@dataclass
class _Talks(State):
    """Outside a game the guest may withdraw an offer, and may answer the last one however many turns have passed."""

    withdrawals: tuple[int, ...] = ()  # how many turns had been taken at each

    def _offers_by(self, role: Role) -> list[Action]:
        void = [at for at in self.withdrawals if at <= len(self.turns) and role == self.rules.role]
        return [
            each.action for who, each in self.public[max(void, default=0) :] if who == role and each.action.is_offer
        ]

    def offers_of(self, role: Role) -> list[Any]:
        return [each.terms for each in self._offers_by(role)]

    @property
    def standing(self) -> Action | None:
        return next(reversed(self._offers_by(OTHER[self.to_move])), None)

    def _pass_the_turn(self) -> None:
        super()._pass_the_turn()
        if self.outcome is Outcome.TIMEOUT:
            self.outcome = None


class Negotiator:
    """Plays one side of one negotiation against the messages that you pass in. docs/negotiator.md has its guarantees.

    Args:
        player: A player spec, such as a trained model's folder.
        product: A mapping with `title` and `list_price`, and perhaps a `description`. In another game, a scenario.
        limit: The most that it pays as the buyer, or the least that it takes as the seller. In the multi-issue game,
            the fewest points that it takes, in place of the row's `no_deal`. A game of your own takes none.
        role: The side that it plays, "buyer" or "seller". This, the game and its rules are by default those that the
            model was trained with, and else those of `NegotiationConfig`.
        max_turns: How many moves it makes before it leaves.
        seed: The seed of its replies.
        first_mover: The side that speaks first.
        currency: The sign or code in which prices are written and read. All amounts are then in that currency.
        show_price_history: Show it the product's `current_price` and `average_price`.
        game: "price", "multi_issue", or your own `Game` or its dotted path.
        game_options: For the `Options` of your own game.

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
        limit: float | None = None,
        *,
        role: Role | None = None,
        max_turns: int | None = None,
        seed: int = 0,
        first_mover: Role | None = None,
        currency: str | None = None,
        show_price_history: bool | None = None,
        game: str | type[Game] | None = None,
        game_options: Mapping[str, Any] | None = None,
    ) -> None:
        _, trained = runs_of(player)
        role = role or trained.role or "buyer"
        check_choice("role", role, OTHER)
        given = {"game": game, "game_options": game_options, "max_turns": max_turns, "first_mover": first_mover}
        given |= {"currency": currency, "show_price_history": show_price_history, "role": OTHER[role]}
        settings = trained.complete(given)
        setup = make_game(settings.get("game"), settings)
        scenario = _scenario(setup, product, limit)
        self._begin(player, *seat(player, setup), scenario, seed)

    def _begin(self, spec: Spec | Player, game: GameSetup, player: Player, scenario: Scenario, seed: int) -> Self:
        self._spec, self._busy = spec, Lock()
        self._house = House(game, player, _Talks(game.game, scenario, persona=game.persona), int(seed))
        return self

    def another(self, product: Mapping[str, Any], limit: float | None = None, *, seed: int | None = None) -> Self:
        """Begin a new negotiation that shares the loaded model.

        Args:
            product: The new product or scenario, as the constructor takes it.
            limit: The limit for it.
            seed: The seed of its replies. By default a new one is drawn.
        """
        game, seed = self._house.game, secrets.randbits(48) if seed is None else seed
        scenario = _scenario(game, product, limit)
        return object.__new__(type(self))._begin(self._spec, game, self._house.player, scenario, seed)

    def state(self) -> Record:
        """All that `restore` needs, as plain JSON values. It holds the limit, so keep it from the other side."""
        house, episode = self._house, self._talks
        turns = [{"text": each.text} | ({"written": each.written} if each.written else {}) for each in episode.turns]
        played = {"turns": turns, "withdrawals": list(episode.withdrawals), "seed": house.seed, "draws": house.draws}
        return STATE.stamped({"rules": _rules_of(house.game), "scenario": episode.case.to_row(), **played})

    @classmethod
    def restore(cls, model: "Spec | Player | Negotiator", state: Mapping[str, Any] | str) -> Self:
        """Go on with a negotiation exactly where it stopped.

        Args:
            model: A player spec, which is loaded, or any `Negotiator`, whose loaded model is shared.
            state: What `state` returned, or that as JSON text.
        """
        with located("`state`"):
            stored = STATE.checked(parse_json(state) if isinstance(state, str) else state)
            try:
                setup = make_game(stored["rules"]["game"], stored["rules"])
                scenario, seed, draws = setup.scenario(stored["scenario"]), stored["seed"], stored["draws"]
                check_count("draws", draws, least=0)
                episode = _Talks(setup.game, scenario, withdrawals=tuple(stored["withdrawals"]))
                is_whole = all(episode.submit(each["text"], written=each.get("written")) for each in stored["turns"])
            except (LookupError, TypeError, RuntimeError):
                is_whole = False
            if not is_whole:
                raise InputError("it is not as `state()` gave it, or its game has changed. Begin anew with `another`.")
        spec = model._spec if isinstance(model, Negotiator) else model
        if isinstance(model, Negotiator) and _rules_of(model._house.game) == _rules_of(setup):
            game, player = model._house.game, model._house.player
        else:
            game, player = seat(spec, setup)
        restored = object.__new__(cls)._begin(spec, game, player, scenario, seed)
        restored._house.episode, restored._house.draws = episode, draws
        return restored

    def reply(self, message: str | None = None, *, offer: Any = None, move: str | None = None) -> Answer:
        """Answer the other side. An error leaves the negotiation as it was, so the call can be made again.

        Args:
            message: What the other side said. With no `offer` and no `move`, its move is read from these words, if
                that is plain. The first mover's first call needs none.
            offer: Its offer as data: a price, or in another game a mapping or a text of the terms. With
                `move="accept"`, the terms that it means to accept.
            move: "accept", "reject", "withdraw" (its own offer), "leave", or "talk" for words that are not to be read.
        """
        return run(self.areply(message, offer=offer, move=move))

    async def areply(self, message: str | None = None, *, offer: Any = None, move: str | None = None) -> Answer:
        """`reply` for asynchronous code. A local model answers all the negotiations that wait for it in one batch.

        Args:
            message: As for `reply`.
            offer: As for `reply`.
            move: As for `reply`.
        """
        check_length("" if message is None else message)
        if not self._busy.acquire(blocking=False):
            raise InputError("This negotiation is still answering a message. Wait for that, and send this again.")
        try:
            return await self._answer(message, offer, move)
        finally:
            self._busy.release()

    @property
    def _talks(self) -> _Talks:
        assert isinstance(self._house.episode, _Talks)
        return self._house.episode

    async def _answer(self, message: str | None, offer: Any, move: str | None) -> Answer:
        episode, guest = self._talks, self._talks.rules.role
        if episode.outcome:
            raise InputError("This negotiation is over. Begin the next with `another`.")
        heard = _heard(episode.copy(guest), message or "", offer, move)
        if episode.to_move != guest:
            if heard:
                raise InputError(f"The {episode.to_move} opens. Call `reply()` first, and then pass this move on.")
        elif message is None and offer is None and move is None:
            raise InputError(f"It is the {guest}'s move. Pass its message, its `offer` or its `move`.")
        elif not heard:
            withdrew = move == "withdraw" or (move is None and withdraws(message or ""))
            episode.withdrawals += (len(episode.turns),) * (withdrew and len(episode.turns) not in episode.withdrawals)
            return _standing_by(episode, withdrew)
        elif len(episode.turns) in episode.withdrawals and not heard.action.is_offer:
            heard = replace(heard, talk=f"I withdraw my offer. {heard.talk}")
        await self._house.answer(heard)
        return _moved(self._talks, heard)


def _rules_of(game: GameSetup) -> Record:
    return {"game": game.name, "reader": game.rules.reader} | changed_settings(game.game)


def _scenario(game: GameSetup, product: Mapping[str, Any], limit: float | None) -> Scenario:
    if not isinstance(product, Mapping):
        raise InputError(f"`product` must be a mapping, such as a row of the catalogue, and is {product!r:.80}.")
    with located(f"For `game: {game.name}`"):
        return game.scenario(game.words.one_sided(product, OTHER[game.rules.role], limit))


def _heard(episode: State, message: str, offer: Any, move: str | None) -> Statement | None:
    """The guest's move, if it makes one. Data that is no legal move is an error, and such words are only talk."""
    if move is not None:
        check_choice("move", move, [*_MOVES, "withdraw", "talk"])
    if offer is not None:
        if move not in (None, "accept"):
            raise InputError(f'`move="{move}"` takes no `offer`. Leave one of them out.')
        with located("`offer`"):
            action = read_line(episode, episode.game.words.from_data(episode, offer))
            if move and action.move is not Move.DEAL:
                raise InputError("those are not the terms on the table, so nothing was accepted.")
        return Statement(message, action)
    if move:
        return Statement(message, allowed(episode, without_terms(episode, _MOVES[move]))) if move in _MOVES else None
    with suppress(InputError):
        return read_words(episode, message)
    return None


# What follows writes its words. It reads the actions that both sides have seen, and nothing that the model wrote.


def _moved(episode: State, heard: Statement | None) -> Answer:
    speaker, last = episode.public[-1]
    action, offers = last.action, episode.offers_of(speaker)
    if episode.outcome:
        talk = "It is a deal: {}." if action.move is Move.DEAL else "Then we have no deal. Thank you for your time."
    elif not action.is_offer:
        talk = "I cannot agree to that."
    elif _has_no_turn_left(episode):
        talk = "My last offer: {}."
    else:
        talk = "My offer stands: {}." if offers[-2:-1] == [action.terms] else "My offer: {}."
    return _answer(episode, talk, action, str(heard.action) if heard else None)


def _standing_by(episode: State, withdrew: bool) -> Answer:
    """After talk or a withdrawal, which the model is not asked to answer."""
    answer = _answer(
        episode, "My offer stands: {}." if episode.standing else "", episode.standing, WITHDRAW if withdrew else None
    )
    sentences = ["Your offer is withdrawn." * withdrew, answer.talk, episode.game.words.help(episode)]
    return replace(answer, talk=" ".join(filter(None, sentences)))


def _has_no_turn_left(episode: State) -> bool:
    return sum(who != episode.rules.role for who, _ in episode.public) >= episode.rules.max_turns


def _answer(episode: State, template: str, action: Action | None, heard: str | None) -> Answer:
    words, move, done = episode.game.words, action.move.value if action else None, bool(episode.outcome)
    if not action or action.terms is None:
        return Answer(template, move, None, done, heard)
    terms = words.to_data(episode, action.terms)
    price = terms if episode.game.name == DEFAULT else None
    return Answer(template.format(words.spoken(episode, action)), move, price, done, heard, terms)
