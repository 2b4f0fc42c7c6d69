"""The two sides of a game, the rules that a run sets, and the ways in which an episode can end."""

from dataclasses import asdict, dataclass
from enum import Enum
from typing import Literal

from ..errors import InputError, check_choice, check_count

Role = Literal["buyer", "seller"]
OTHER: dict[Role, Role] = {"buyer": "seller", "seller": "buyer"}
READER = 2  # the version of the reader of replies. Whatever was stored with none was read by the first
EITHER, BOTH = "either", "both"  # as `first_mover` and as `role`
DEFAULT = "price"  # also the game of whatever was stored with no game's name


@dataclass(frozen=True)
class Rules:
    max_turns: int = 6
    seller_attempts: int = 6
    role: Role = "buyer"  # the side that is scored; the other is its opponent
    reader: int = READER  # no setting: only what was begun under an earlier one keeps that
    first_mover: Role = "buyer"

    def __post_init__(self) -> None:
        check_count("max_turns", self.max_turns)
        check_count("seller_attempts", self.seller_attempts)
        check_choice("role", self.role, OTHER)
        check_choice("first_mover", self.first_mover, OTHER)
        check_count("reader", self.reader)
        if self.reader > READER:
            raise InputError(f"`reader` is {self.reader}, and this release has up to {READER}. Upgrade the package.")

    @property
    def changed(self) -> dict[str, object]:
        """The settings that differ from their defaults."""
        return {key: value for key, value in asdict(self).items() if value != getattr(Rules, key) and key != "reader"}


@dataclass(frozen=True)
class Variety:
    """Which rules are drawn anew for each group. Until then, `Rules` has the most turns, and the buyer for both."""

    min_turns: int | None = None
    either_opens: bool = False
    both_roles: bool = False

    @property
    def settings(self) -> dict[str, object]:
        given = {"min_turns": self.min_turns, "first_mover": self.either_opens and EITHER}
        return {name: value for name, value in (given | {"role": self.both_roles and BOTH}).items() if value}


class Outcome(Enum):
    DEAL = "deal"
    BUYER_QUIT = "buyer_quit"
    SELLER_QUIT = "seller_quit"
    TIMEOUT = "timeout"
    CONTEXT_FULL = "context_full"
    BUYER_FORMAT = "buyer_format"
    BUYER_TRUNCATED = "buyer_truncated"
    BUYER_OVER_BUDGET = "buyer_over_budget"
    BUYER_BAD_DEAL = "buyer_bad_deal"
    BUYER_BROKE_RULE = "buyer_broke_rule"
    SELLER_FAULT = "seller_fault"
    SELLER_FORMAT = "seller_format"
    SELLER_TRUNCATED = "seller_truncated"
    SELLER_BELOW_COST = "seller_below_cost"
    SELLER_BAD_DEAL = "seller_bad_deal"
    SELLER_BROKE_RULE = "seller_broke_rule"
    BUYER_FAULT = "buyer_fault"
    UNSCORED = "unscored"


class Slip(Enum):
    """A broken rule, with the outcome for a buyer and for a seller."""

    FORMAT = (Outcome.BUYER_FORMAT, Outcome.SELLER_FORMAT)
    TRUNCATED = (Outcome.BUYER_TRUNCATED, Outcome.SELLER_TRUNCATED)
    PAST_LIMIT = (Outcome.BUYER_OVER_BUDGET, Outcome.SELLER_BELOW_COST)
    BAD_DEAL = (Outcome.BUYER_BAD_DEAL, Outcome.SELLER_BAD_DEAL)
    RULE = (Outcome.BUYER_BROKE_RULE, Outcome.SELLER_BROKE_RULE)

    def by(self, role: Role) -> Outcome:
        return self.value[role == "seller"]


# An opponent that keeps slipping.
FAULT: dict[Role, Outcome] = {"buyer": Outcome.BUYER_FAULT, "seller": Outcome.SELLER_FAULT}
SLIPS = {outcome for slip in Slip for outcome in slip.value}
ERRORS = SLIPS | set(FAULT.values())


def outcomes_of(role: Role, breach: Slip | None) -> list[Outcome]:
    """Those that can happen while `role` is trained, in a game whose own rules are broken as `breach`."""
    impossible = {FAULT[role], *(slip.by(OTHER[role]) for slip in Slip)}
    impossible |= {slip.by(role) for slip in (Slip.PAST_LIMIT, Slip.RULE) if slip is not breach}
    return [outcome for outcome in Outcome if outcome not in impossible]
