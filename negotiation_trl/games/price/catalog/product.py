"""A product, its form as a row of a dataset or a log, where prices are dollars, and a summary of many."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....errors import InputError
from ....terminal import format_table, printable
from ..money import format_price, percent_of, to_dollars
from .prices import PriceReader

BUDGET_PERCENT = 80
MOST_NAME_CHARS, MOST_DESCRIPTION_CHARS = 10_000, 1_000_000


@dataclass(frozen=True)
class Product:
    """Prices are cents. The budget is the buyer's secret and the cost is the seller's."""

    codename: str
    title: str
    list_price: int
    budget: int
    cost: int
    description: str = ""
    category: str = "other"
    current_price: int | None = None
    average_price: int | None = None

    @property
    def mutual_interest(self) -> bool:
        return self.budget >= self.cost

    @classmethod
    def from_row(cls, row: object, number: int = 1, prices: PriceReader | None = None) -> "Product":
        """`number` completes the codename of a row that has none."""
        if not isinstance(row, Mapping):
            raise InputError("a product must be an object with `title`, `list_price` and `cost`.")
        prices = prices or PriceReader()
        if not (title := text_in(row, "title")):
            raise InputError("`title` is missing. A product needs `title`, `list_price` and `cost`.")
        list_price = prices.required("list_price", row.get("list_price"))
        category = text_in(row, "category") or "other"
        return cls(
            codename=text_in(row, "codename") or f"{category[:200]}_{number}",
            title=title,
            list_price=list_price,
            budget=prices.optional("budget", row.get("budget")) or percent_of(list_price, BUDGET_PERCENT),
            cost=prices.required("cost", row.get("cost")),
            description=text_in(row, "description", MOST_DESCRIPTION_CHARS),
            category=category,
            current_price=prices.optional("current_price", row.get("current_price")),
            average_price=prices.optional("average_price", row.get("average_price")),
        )

    def to_row(self) -> dict[str, Any]:
        return {
            "codename": self.codename,
            "title": self.title,
            "list_price": to_dollars(self.list_price),
            "budget": to_dollars(self.budget),
            "cost": to_dollars(self.cost),
            "description": self.description,
            "category": self.category,
            "current_price": to_dollars(self.current_price),
            "average_price": to_dollars(self.average_price),
        }


def text_in(row: Mapping[str, Any], column: str, most_chars: int = MOST_NAME_CHARS) -> str:
    value = row.get(column)
    if value is None:
        return ""
    if isinstance(value, float):  # a column of numbers with gaps, as pandas writes it
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = " ".join(value)
    if isinstance(value, list | dict | bytes):
        raise InputError(f"`{column}` is a {type(value).__name__}. Give it as text.")
    if len(text := str(value).strip()) > most_chars:
        raise InputError(f"`{column}` has {len(text):,} characters, and the limit is {most_chars:,}. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"`{column}` holds half a character, {text[error.start]!a}. Remove it.") from None
    return text


def describe_catalog(splits: Mapping[str, Sequence[Product]]) -> str:
    rows = [["split", "products", "mutual", "conflict", "list prices", "budgets", "costs"]]
    for name, products in splits.items():
        mutual = sum(product.mutual_interest for product in products)
        prices = [product.list_price for product in products]
        rows.append(
            [
                name,
                *map(str, [len(products), mutual, len(products) - mutual]),
                f"{format_price(min(prices))} to {format_price(max(prices))}",
                format_price(sum(product.budget for product in products)),
                format_price(sum(product.cost for product in products)),
            ]
        )
    categories = Counter(product.category for products in splits.values() for product in products)
    listing = ", ".join(f"{name} {count}" for name, count in categories.most_common())
    return f"{format_table(rows)}\n\nCategories: {printable(listing)}"
