"""How an episode can end, and what the buyer earns for it."""

from enum import Enum

from .product import Product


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
    UNSCORED = "unscored"


BUYER_ERRORS = {Outcome.BUYER_FORMAT, Outcome.BUYER_TRUNCATED, Outcome.BUYER_OVER_BUDGET, Outcome.BUYER_BAD_DEAL}
ERRORS = BUYER_ERRORS | {Outcome.SELLER_FAULT}


def buyer_reward(outcome: Outcome, product: Product, price: int | None) -> float | None:
    """The buyer's share of the surplus for a deal, -1 for breaking a rule, 0 for no deal, None if unscored."""
    if outcome is Outcome.UNSCORED:
        return None
    if outcome in BUYER_ERRORS:
        return -1.0
    if price is None:
        return 0.0
    surplus = product.budget - product.cost
    return (product.budget - price) / surplus if surplus else 1.0
