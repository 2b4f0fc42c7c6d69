"""What a side gains from a price."""

from ..offers.outcomes import ERRORS as ERRORS
from ..offers.outcomes import Outcome as Outcome
from ..offers.outcomes import Slip as Slip
from ..offers.outcomes import outcomes_of as outcomes_of
from ..rules import Role
from .catalog.product import Product


def gain_of(role: Role, product: Product, price: int) -> int:
    """In cents. It is below 0 past that side's limit."""
    return product.budget - price if role == "buyer" else price - product.cost


def share_of_surplus(role: Role, product: Product, price: int) -> float:
    surplus = product.budget - product.cost
    return gain_of(role, product, price) / surplus if surplus else 1.0
