"""A product, and its form as a row of a dataset or a log, where prices are dollars."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from .money import parse_cents, percent_of, to_dollars

BUDGET_PERCENT = 80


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
    def from_row(cls, row: object, number: int = 1) -> "Product":
        """`number` completes the codename of a row that has none."""
        if not isinstance(row, Mapping):
            raise InputError("a product must be an object with `title`, `list_price` and `cost`.")
        title = _text(row, "title")
        if not title:
            raise InputError("`title` is missing. A product needs `title`, `list_price` and `cost`.")
        list_price = required_price(row, "list_price")
        category = _text(row, "category") or "other"
        return cls(
            codename=_text(row, "codename") or f"{category}_{number}",
            title=title,
            list_price=list_price,
            budget=_price(row, "budget") or percent_of(list_price, BUDGET_PERCENT),
            cost=required_price(row, "cost"),
            description=_text(row, "description"),
            category=category,
            current_price=_price(row, "current_price"),
            average_price=_price(row, "average_price"),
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


def required_price(row: Mapping[str, Any], column: str) -> int:
    cents = _price(row, column)
    if cents is None:
        raise InputError(f"`{column}` is missing. Give every product one, in dollars.")
    return cents


def _price(row: Mapping[str, Any], column: str) -> int | None:
    text = _text(row, column)
    if not text:
        return None
    if isinstance(row[column], str) and re.fullmatch(r"\$?\s*[1-9]\d{0,2}\.\d{3}", text):
        raise InputError(f"`{column}` is {text!r}, which may mean thousands or a fraction. Write it like 1299.00.")
    cents = parse_cents(text)
    if not cents:
        raise InputError(f"`{column}` is {text[:40]!r}. Write a price above zero, like 1299.99 or $1,299.99.")
    return cents


def _text(row: Mapping[str, Any], column: str) -> str:
    value = row.get(column)
    return "" if value is None else str(value).strip()
