"""How a product fills the prompts of the price game."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from ...errors import InputError
from ...protocols import Message
from ..prompts import DESCRIPTION_CHARS as DESCRIPTION_CHARS
from ..prompts import Prompts, shortened
from ..rules import OTHER, Role, Rules
from .catalog.product import Product
from .currency import from_dollars
from .money import format_price

_PUBLIC_FIELDS = ["title", "description", "codename", "list_price", "max_turns", "currency"]
_SECRET = {"buyer": "budget", "seller": "cost"}
_IF_THE_SELLER_OPENS = {
    "turns, and you speak first.": "turns, and the last word. The seller begins:",
    "The buyer has {max_turns} turns, and you answer each. The buyer begins:": (
        "You have {max_turns} turns, and you speak first."
    ),
}


class PricePrompts(Prompts):
    shipped = Path(__file__).parent / "prompt_sets"
    placeholders: ClassVar = {role: [*_PUBLIC_FIELDS, _SECRET[role]] for role in OTHER}

    def opening(self, role: Role, product: Product, rules: Rules, persona: str = "neutral") -> list[Message]:
        values = {
            "title": product.title,
            "description": shortened(product.description),
            "codename": product.codename,
            "list_price": format_price(product.list_price, rules.currency),
            "currency": rules.currency,
            "max_turns": rules.max_turns,
            _SECRET[role]: format_price(product.budget if role == "buyer" else product.cost, rules.currency),
        }
        adapted = replace(self, **{name: _under(rules, text) for name, text in self.of(role).items()})
        history = price_history(product, rules.currency) if rules.show_price_history else ""
        return adapted.filled(role, values, persona, history)


def _under(rules: Rules, template: str) -> str:
    """Models and checkpoints have the shipped wording stored with them, so it is adapted here, and not in its file."""
    for old, new in _IF_THE_SELLER_OPENS.items() if rules.first_mover == "seller" else ():
        template = template.replace(old, new)
    return from_dollars(template, rules.currency)


def price_history(product: Product, currency: str) -> str:
    if product.current_price is None or product.average_price is None:
        raise InputError(
            f"`show_price_history` is on, but {product.codename} has no `current_price` and `average_price`. "
            "Add those columns or turn it off."
        )
    current, average = format_price(product.current_price, currency), format_price(product.average_price, currency)
    return f"Price history: it now sells for {current}, and its average is {average}."
