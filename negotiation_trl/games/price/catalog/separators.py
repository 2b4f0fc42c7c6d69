"""Finds rows of a delimited file that parse, but not as their writer meant them."""

import re
from collections.abc import Sequence

from ....errors import InputError
from .columns import Header

PRICE_LIKE = re.compile(r"(?:[A-Z]{3})?\W{0,4}\d[\d.,' ]{0,30}\W{0,4}(?:[A-Z]{3})?")
_HEAD = re.compile(r"[^\d.,]{0,4}[1-9]\d{0,2}")
_TAIL = re.compile(r"(?:\d{3}(?:\.\d\d?)?|(\d\d))[^\d.,]{0,4}")  # of thousands, or of a decimal comma
_AMOUNT = re.compile(r"[^\d.,]{0,4}(\d{1,13}(?:\.\d+)?)[^\d.,]{0,4}")
SUSPECT_SPREAD = 10  # a product's highest price over its lowest


def check_separators(cells: Sequence[str], header: Header, delimiter: str) -> None:
    if any("\n" in cell for cell in cells):
        _check_quotes(cells, header, delimiter)
    if delimiter == ",":
        _check_commas(cells, header)


def _check_quotes(cells: Sequence[str], header: Header, delimiter: str) -> None:
    """A title or a description may have several lines, but not several that are products."""
    joined = delimiter.join(cell if "\n" in cell else cell.replace(delimiter, " ") for cell in cells)
    priced = [header.indices[column] for column in ("list_price", "cost") if column in header.indices]
    rows = [line.split(delimiter) for line in joined.split("\n")]
    products = [
        row
        for row in rows
        if max(priced) < len(row) <= len(header.names) and all(PRICE_LIKE.fullmatch(row[at]) for at in priced)
    ]
    if len(products) > 1:
        raise InputError(
            f"a quote opens here and closes {len(rows) - 1} lines further down, so {len(products)} products have "
            'become one. Remove the stray quote, or write it twice inside quotes, as in "27"" monitor".'
        )


def _check_commas(cells: Sequence[str], header: Header) -> None:
    """An unquoted 1,299 fits a row that leaves its last cell out. Then only the prices give it away."""
    priced = {column: at for column, at in header.indices.items() if column in ("list_price", "cost", "budget")}
    if _spread(as_read := _amounts(cells, priced)) <= SUSPECT_SPREAD:
        return
    for at in priced.values():
        if at + 1 < len(cells) and _HEAD.fullmatch(cells[at]) and (tail := _TAIL.fullmatch(cells[at + 1])):
            whole = cells[at] + ("." if tail[1] else "") + cells[at + 1]
            mended = _amounts([*cells[:at], whole, *cells[at + 2 :]], priced)
            is_likelier = _sells_at_a_loss(as_read) or _spread(mended) * SUSPECT_SPREAD <= _spread(as_read)
            if is_likelier and not _sells_at_a_loss(mended):
                raise InputError(
                    f"{cells[at]},{cells[at + 1]} is read as two cells, but looks like one price. Put it in quotes. "
                    f"If they are two, write the first as {cells[at]}.00."
                )


def _amounts(cells: Sequence[str], priced: dict[str, int]) -> dict[str, float]:
    found = {column: _AMOUNT.fullmatch(cells[at]) for column, at in priced.items() if at < len(cells)}
    return {column: float(each[1]) for column, each in found.items() if each}


def _sells_at_a_loss(amounts: dict[str, float]) -> bool:
    return amounts.get("cost", 0) > amounts.get("list_price", 0)


def _spread(amounts: dict[str, float]) -> float:
    return max(amounts.values()) / max(min(amounts.values()), 0.01) if amounts else 1.0
