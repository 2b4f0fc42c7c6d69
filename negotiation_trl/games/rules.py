"""The two sides of a game, and the rules that a run sets."""

import unicodedata
from dataclasses import asdict, dataclass
from typing import Literal

from ..errors import InputError, check_choice, check_count, check_number

Role = Literal["buyer", "seller"]
OTHER: dict[Role, Role] = {"buyer": "seller", "seller": "buyer"}
READER = 2  # the version of the reader of replies. Whatever was stored with none was read by the first
_LATER = ["first_mover", "budget_ratio", "currency"]  # than the first release


@dataclass(frozen=True)
class Rules:
    max_turns: int = 6
    seller_attempts: int = 6
    below_cost: str = "resample"
    show_price_history: bool = False
    role: Role = "buyer"  # the side that is scored; the other is its opponent
    reader: int = READER  # no setting: only what was begun under an earlier one keeps that
    first_mover: Role = "buyer"
    budget_ratio: float | None = None  # of the list price, in place of the catalogue's budgets
    currency: str = "$"

    def __post_init__(self) -> None:
        check_count("max_turns", self.max_turns)
        check_count("seller_attempts", self.seller_attempts)
        check_choice("below_cost", self.below_cost, ["resample", "lift"])
        check_choice("role", self.role, OTHER)
        check_choice("first_mover", self.first_mover, OTHER)
        if self.budget_ratio is not None:
            check_number("budget_ratio", self.budget_ratio, 0.01, 10)
        if not isinstance(self.currency, str) or not _is_currency(self.currency):
            raise InputError(f"`currency` is {self.currency!r}; it must be a sign or one word, such as € or CHF.")
        check_count("reader", self.reader)
        if self.reader > READER:
            raise InputError(f"`reader` is {self.reader}, and this release has up to {READER}. Upgrade the package.")
        if self.role == "seller" and self.below_cost == "lift":
            raise InputError("`below_cost: lift` mends an opponent's ask, and the opponent is the buyer. Remove it.")

    @property
    def settings(self) -> dict[str, object]:
        """Those that a user sets. Later ones count only where they are set, so that older records still match."""
        unset = [name for name in _LATER if getattr(self, name) == getattr(Rules, name)]
        return {name: value for name, value in asdict(self).items() if name not in ["reader", *unset]}

    @property
    def changed(self) -> dict[str, object]:
        """The settings that differ from their defaults."""
        return {name: value for name, value in self.settings.items() if value != getattr(Rules, name)}


def _is_currency(text: str) -> bool:
    return 0 < len(text) <= 20 and all(char.isalpha() or unicodedata.category(char) == "Sc" for char in text)
