"""Makes products of a catalogue's rows, and refuses or names the rows that are none."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ....errors import InputError, located
from ....terminal import say_once
from . import amazon
from .prices import NO_VALUE, PriceReader, currency_of
from .product import Product, text_in
from .sheets import Sheet
from .totals import Line, check_no_totals

MOST_NAMED = 200  # rows in one notice
_NO_AMOUNT = re.compile(r"\D*(?:0+(?:[.,]0*)?\D*)?")  # as in `variable` and `$0.00`


@dataclass
class ProductReader:
    """For one catalogue, whose sheets it is given in order."""

    prices: PriceReader
    list_price: str
    skip_incomplete: bool
    products: list[Product] = field(default_factory=list)
    _places: dict[str, str] = field(default_factory=dict)  # by codename

    def add(self, sheet: Sheet) -> None:
        lines: list[Line] = []
        skipped: dict[str, list[Line]] = {}
        first = len(self.products)
        for place, row in sheet.rows:
            with located(place):
                lacking = _lacking(row)
                if lacking and self.skip_incomplete:
                    lines.append(Line(place, text_in(row, "title"), *self._prices_if_any(row)))
                    skipped.setdefault(lacking, []).append(lines[-1])
                else:
                    product = self._keep(place, row, lacking)
                    lines.append(Line(place, product.title, product.list_price, product.cost, product.category))
        check_no_totals(lines)
        if skipped:
            causes = (f"With no `{column}`: {_named(each, sheet)}." for column, each in skipped.items())
            count = sum(map(len, skipped.values()))
            say_once(f"{sheet.name}: skipped {count} of {len(lines)} rows as incomplete. {' '.join(causes)}")
        if sheet.rows and not amazon.is_record(sheet.rows[0][1]):
            self._check_margins(sheet, self.products[first:])

    def _keep(self, place: str, row: dict[str, Any], lacking: str | None) -> Product:
        if (currency := text_in(row, "currency")).lower() not in NO_VALUE:
            self.prices.agree(currency_of(currency) or currency.upper()[:40], f"`currency` is {currency[:40]!r}")
        try:
            row = amazon.to_row(row, self.list_price, self.prices) if amazon.is_record(row) else row
            product = Product.from_row(row, len(self.products) + 1, self.prices)
        except InputError as error:
            hint = " To leave such rows out, pass --skip-incomplete, or set `skip_incomplete`." if lacking else ""
            raise InputError(f"{error}{hint}") from None
        if (earlier := self._places.setdefault(product.codename, place)) is not place:
            raise InputError(f"the codename {product.codename!r} is taken by {earlier}. Give each its own.")
        self.products.append(product)
        return product

    def _prices_if_any(self, row: Mapping[str, Any]) -> tuple[int, int]:
        """Of a skipped row, which a total below it still counts."""
        found = {}
        for column in ("list_price", "cost"):
            with suppress(InputError):
                found[column] = self.prices.optional(column, row.get(column))
        return found.get("list_price") or 0, found.get("cost") or 0

    def _check_margins(self, sheet: Sheet, products: list[Product]) -> None:
        losing = [each for each in products if each.cost > each.list_price]
        swapped = "The columns for `list_price` and `cost` may be swapped: check their names, or `columns`."
        if len(losing) == len(products) > 1 and not any(each.mutual_interest for each in products):
            raise InputError(f"{sheet.name}: every cost is above its list price, so no deal is possible. {swapped}")
        if losing:
            lines = [Line(self._places[each.codename], each.title, each.list_price, each.cost) for each in losing]
            advice = f" {swapped}" if 2 * len(losing) > len(products) else ""
            say_once(f"{sheet.name}: the cost is above the list price in {_named(lines, sheet)}.{advice}")


def _lacking(row: Mapping[str, Any]) -> str | None:
    """The first needed column in which it has nothing."""
    if not text_in(row, "title"):
        return "title"
    needed = ["lowest_price"] if amazon.is_record(row) else ["list_price", "cost"]
    return next((column for column in needed if _NO_AMOUNT.fullmatch(str(row.get(column))[:100])), None)


def _named(lines: list[Line], sheet: Sheet) -> str:
    names = [
        line.place.removeprefix(f"{sheet.name}, ") + (f" ({line.title[:40]!r})" if line.title else "")
        for line in lines[:MOST_NAMED]
    ]
    return ", ".join(names) + (f" and {len(lines) - MOST_NAMED:,} more" if len(lines) > MOST_NAMED else "")
