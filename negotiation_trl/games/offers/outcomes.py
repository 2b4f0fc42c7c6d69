"""How an episode can end."""

from enum import Enum

from ..rules import OTHER, Role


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
    SELLER_FAULT = "seller_fault"
    SELLER_FORMAT = "seller_format"
    SELLER_TRUNCATED = "seller_truncated"
    SELLER_BELOW_COST = "seller_below_cost"
    SELLER_BAD_DEAL = "seller_bad_deal"
    BUYER_FAULT = "buyer_fault"
    UNSCORED = "unscored"


class Slip(Enum):
    """A broken rule, with the outcome for a buyer and for a seller."""

    FORMAT = (Outcome.BUYER_FORMAT, Outcome.SELLER_FORMAT)
    TRUNCATED = (Outcome.BUYER_TRUNCATED, Outcome.SELLER_TRUNCATED)
    PAST_LIMIT = (Outcome.BUYER_OVER_BUDGET, Outcome.SELLER_BELOW_COST)
    BAD_DEAL = (Outcome.BUYER_BAD_DEAL, Outcome.SELLER_BAD_DEAL)

    def by(self, role: Role) -> Outcome:
        return self.value[role == "seller"]


# An opponent that keeps slipping.
FAULT: dict[Role, Outcome] = {"buyer": Outcome.BUYER_FAULT, "seller": Outcome.SELLER_FAULT}
SLIPS = {outcome for slip in Slip for outcome in slip.value}
ERRORS = SLIPS | set(FAULT.values())


def outcomes_of(role: Role, has_limit: bool = True) -> list[Outcome]:
    """Those that can happen while `role` is trained, in a game that does or does not give it a limit to pass."""
    impossible = {FAULT[role], *(slip.by(OTHER[role]) for slip in Slip)}
    impossible |= set() if has_limit else {Slip.PAST_LIMIT.by(role)}
    return [outcome for outcome in Outcome if outcome not in impossible]
