"""Finds a row that sums up others, which a spreadsheet often has and which is no product."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations

from ....errors import InputError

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


def check_no_totals(lines: Sequence[Line]) -> None:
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
        return is_label or any(_is_sum(line, some, with_cost=True) for some in by_category.values() if len(some) > 1)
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
