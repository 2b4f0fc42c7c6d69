"""Makes products of a catalogue's rows, and refuses or names the rows that are none, such as a total."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, combinations
from typing import Any

from ....errors import InputError, located
from ....terminal import say_once
from . import amazon
from .prices import NO_VALUE, PriceReader, currency_of
from .product import Product, text_in
from .sheets import Sheet

MOST_NAMED = 200  # rows in one notice
_NO_AMOUNT = re.compile(r"\D*(?:0+(?:[.,]0*)?\D*)?")  # as in `variable` and `$0.00`
_SUM = (
    r"(?:\b(?:(?:sub|grand)?[ -]?totals?|sums?|overall|\w*summe|(?:ins)?gesamt\w*|ergebnis|totale|totaal|totaux|totalt"
    r"|somme|suma|summa|soma|razem|celkem|toplam|итого|всего)\b|合计|总计|小计|合計|総計|小計|합계)"
)
_NAMES_A_SUM = re.compile(_SUM)
_OF_WHAT = (
    r"(?:of|all|items?|products?|rows?|value|amount|stock|inventory|filter(?:ed)?|visible|shown|selected|selection|\d+)"
)
_ONLY_A_SUM = re.compile(rf"\W*(?:{_OF_WHAT}\W+)?{_SUM}(?:\W+{_OF_WHAT})*\W*")
_ALWAYS_A_SUM = re.compile(r"\W*(?:grand[ -]?total|sub[ -]?total|zwischensumme|gesamtsumme)\W*")
_AVERAGE = re.compile(r"\W*(?:average|avg|mean|durchschnitt|mittelwert|moyenne|promedio)\W*")
LEAST_UNLABELLED = 3  # rows. A set may well cost as much as two
MOST_SEARCHED = 16  # rows. Among more, some add up to almost any amount
IS_A_TOTAL = "this row adds up the others, or some of them. Delete it, or give it another title if it is a product."


@dataclass(frozen=True)
class Line:
    """A row, whether or not it is a whole product. A price that it lacks is 0."""

    place: str
    title: str
    list_price: int
    cost: int
    category: str = ""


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
        _check_no_totals(lines)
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


def _check_no_totals(lines: Sequence[Line]) -> None:
    """`lines` are those of one sheet."""
    sums = _RunningSums(lines)
    whole = [at for at, line in enumerate(lines) if line.title and line.list_price and line.cost]
    for at in whole:
        is_outermost = at in (whole[0], whole[-1])
        if sums.is_total(at, lines[at]) or (
            is_outermost and _sums_a_selection(lines[at], [*lines[:at], *lines[at + 1 :]])
        ):
            raise InputError(f"{lines[at].place}: {IS_A_TOTAL}")


def _sums_a_selection(line: Line, others: Sequence[Line]) -> bool:
    """A spreadsheet sums only the rows that its filter shows, and then saves them all."""
    title = line.title.casefold()[:200]
    if len(others) < 2 or not _NAMES_A_SUM.search(title):
        return len(others) >= 2 and bool(_AVERAGE.fullmatch(title))
    is_label = bool(_ONLY_A_SUM.fullmatch(title))
    if len(others) > MOST_SEARCHED:
        by_category = defaultdict(list)
        for each in others:
            by_category[each.category].append(each)
        if any(_is_sum(line, some, with_cost=True) for some in by_category.values() if len(some) > 1):
            return True
        is_filed = line.category != "other" and line.category in by_category
        if is_label and (is_filed or line.list_price <= max(each.list_price for each in others)):
            say_once(f"{line.place}: {line.title[:40]!r} is read as a product. Delete the row if it adds up others.")
            return False
        return is_label
    counts = range(1 if is_label else 2, len(others) + 1)
    return any(_is_sum(line, some, not is_label or n == 1) for n in counts for some in combinations(others, n))


def _is_sum(line: Line, parts: Sequence[Line], with_cost: bool) -> bool:
    return _fits(line, sum(each.list_price for each in parts), sum(each.cost for each in parts), len(parts), with_cost)


def _fits(line: Line, price: int, cost: int, count: int, with_cost: bool) -> bool:
    rounding = (count + 1) // 2  # each row was rounded to the cent on its own
    return abs(price - line.list_price) <= rounding and (not with_cost or abs(cost - line.cost) <= rounding)


class _RunningSums:
    """A stretch of rows is given as its start and its end, which is not included."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._count = len(lines)
        self._prices = [0, *accumulate(line.list_price for line in lines)]
        self._costs = [0, *accumulate(line.cost for line in lines)]

    def is_total(self, at: int, line: Line) -> bool:
        title, others, sum_of_all = line.title.casefold()[:200], self._count - 1, self._prices[-1]
        if _AVERAGE.fullmatch(title):
            return others > 1 and abs((sum_of_all - line.list_price) / others - line.list_price) <= 1
        all_others = (1, self._count) if at == 0 else (0, others) if at == others else None
        if not _NAMES_A_SUM.search(title):
            return all_others is not None and others >= LEAST_UNLABELLED and self._add_up_to(line, *all_others)
        is_label = bool(_ONLY_A_SUM.fullmatch(title))
        # A total that is weighted by quantities is more than the sum.
        if _ALWAYS_A_SUM.fullmatch(title) or (is_label and others > 1 and 2 * line.list_price >= sum_of_all):
            return True
        for start, end in self._stretches_beside(at, line):
            price_is_enough = end - start >= 2 and (is_label or (start, end) == all_others)
            if self._add_up_to(line, start, end, with_cost=not price_is_enough):
                return True
        return False

    def _stretches_beside(self, at: int, line: Line) -> list[tuple[int, int]]:
        """Those just above and just below the row whose list prices come to about its own."""
        prices = self._prices
        start = bisect_left(prices, prices[at] - line.list_price)
        end = bisect_left(prices, prices[at + 1] + line.list_price)
        above = [(each, at) for each in range(max(start - 3, 0), min(start + 3, at))]
        below = [(at + 1, each) for each in range(max(end - 3, at + 2), min(end + 3, len(prices)))]
        return above + below

    def _add_up_to(self, line: Line, start: int, end: int, with_cost: bool = True) -> bool:
        price, cost = self._prices[end] - self._prices[start], self._costs[end] - self._costs[start]
        return _fits(line, price, cost, end - start, with_cost)
