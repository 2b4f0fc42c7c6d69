"""`legal_moves` and the other settings that belong to a model wherever it plays."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..errors import InputError, check_choice
from ..games.price.game import PriceGame
from ..games.setup import GameSetup
from ..games.state import legal_pattern
from ..games.words import in_percentages
from ..protocols import Message, Pattern, Player, Reply, Request
from ..storage.formats import Record

UNITS = ["money", "percent"]
# Of a run and of a player spec, None unless given.
SETTINGS = ["legal_moves", "stands_by_offers", "offers_in", "announce_last_turn"]
LAST_TURN = "Last turn."


@dataclass(frozen=True)
class Manner:
    legal_moves: bool = False
    offers_in: str = "money"
    announce_last_turn: bool = False
    stands_by_offers: bool = False  # under `legal_moves`, it cannot go back on an offer
    regex: str | None = None  # that every reply matches

    def __post_init__(self) -> None:
        for name in ("legal_moves", "stands_by_offers", "announce_last_turn"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"`{name}` is {value!r}; it must be true or false.")
        check_choice("offers_in", self.offers_in, UNITS)
        if self.legal_moves and self.regex:
            raise InputError("`legal_moves` and `vllm_structured_outputs_regex` would each set the grammar. Keep one.")

    @classmethod
    def of(cls, stored: Record) -> "Manner":
        return cls(**{name: stored[name] for name in asdict(cls()) if stored.get(name) is not None})

    def unless(self, settings: object) -> "Manner":
        """With those of the `SETTINGS` that a config or a spec has set."""
        given = {name: value for name in SETTINGS if (value := getattr(settings, name)) is not None}
        if given.get("stands_by_offers") and given.get("legal_moves") is False:
            raise InputError("`stands_by_offers` narrows `legal_moves`, which is off. Change one of them.")
        if given.get("stands_by_offers") is True:
            given["legal_moves"] = True
        if given.get("legal_moves") is False:
            given["stands_by_offers"] = False
        return replace(self, **given)

    @property
    def changed(self) -> Record:
        """Only these are stored, so that records from before these settings still match."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Manner, name)}

    @property
    def has_grammar(self) -> bool:
        return self.legal_moves or bool(self.regex)

    @property
    def needs_a_game(self) -> bool:
        return bool(self.changed.keys() & {*SETTINGS})

    def check(self, game: GameSetup) -> None:
        if self.legal_moves:
            game.need_legal("`legal_moves`")
        if self.stands_by_offers and not isinstance(game.game, PriceGame):
            raise InputError("`stands_by_offers` is for the price game. Turn it off.")
        if self.offers_in == "percent":
            game.words.in_percent(None)

    def legal(self, game: GameSetup, view: Any) -> Pattern:
        view = view.without_going_back() if self.stands_by_offers else view
        return legal_pattern(view) if self.offers_in == "money" else game.words.in_percent(view).legal()

    def as_read(self, messages: Sequence[Message], game: GameSetup, view: Any) -> list[Message]:
        """A side's conversation as the model is shown it."""
        shown = in_percentages(messages, game.words.in_percent(view)) if self.offers_in == "percent" else list(messages)
        replies = [at for at, message in enumerate(shown) if message.role == "assistant"]
        before = view.max_turns - 1
        at = replies[before] - 1 if len(replies) > before else len(shown) - 1
        if self.announce_last_turn and len(replies) >= before and shown[at].role == "user":
            shown[at] = replace(shown[at], content=f"{shown[at].content}\n{LAST_TURN}")
        return shown

    def seat(self, player: Player, game: GameSetup) -> Player:
        """The player as the game meets it."""
        return _Seated(player, self, game) if self.needs_a_game else player


@dataclass(frozen=True)
class _Seated:
    player: Player
    manner: Manner
    game: GameSetup

    def __getattr__(self, name: str) -> Any:
        return getattr(self.player, name)

    async def reply(self, request: Request) -> Reply:
        if self.manner.legal_moves:
            request = replace(request, legal=self.manner.legal(self.game, request.view))
        messages = self.manner.as_read(request.messages, self.game, request.view)
        reply = await self.player.reply(replace(request, messages=tuple(messages)))
        if self.manner.offers_in == "money":
            return reply
        return replace(reply, text=self.game.words.in_percent(request.view).in_money(reply.text), written=reply.text)
