"""Brings every form of catalogue into one: rows under this package's column names, each with its place."""

import html
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import mode
from typing import Any, TypeVar

from ....errors import InputError, located
from ....storage.formats import Record
from ....terminal import listing, say_once
from .columns import Columns, Header

MOST_ROWS = 2_000_000  # empty ones too
HEADER_ROWS = 100  # among which the header must be
_PRICE_LIKE = re.compile(r"(?:[A-Z]{3})?\W{0,4}\d[\d.,' ]{0,30}\W{0,4}(?:[A-Z]{3})?")
_HEAD = re.compile(r"[^\d.,]{0,4}[1-9]\d{0,2}")
_TAIL = re.compile(r"(?:\d{3}(?:\.\d\d?)?|(\d\d))[^\d.,]{0,4}")  # of thousands, or of a decimal comma
_AMOUNT = re.compile(r"[^\d.,]{0,4}(\d{1,13}(?:\.\d+)?)[^\d.,]{0,4}")
SUSPECT_SPREAD = 10  # a product's highest price over its lowest
T = TypeVar("T")
Cells = tuple[str, Sequence[Any]]  # a row's place, and its cells


@dataclass(frozen=True)
class Sheet:
    name: str
    rows: list[tuple[str, dict[str, Any]]]
    currencies: dict[str, str]  # by the name of a column that has one
    unused: list[str]
    decimal: str | None = None  # the mark that the format suggests


def check_rows(name: object, count: int) -> None:
    if count > MOST_ROWS:
        raise InputError(f"{name} is over the limit of {MOST_ROWS:,} rows. Take a sample of it.")


def limited(name: object, rows: Iterable[T]) -> Iterator[T]:
    for count, row in enumerate(rows, 1):
        check_rows(name, count)
        yield row


def best_header(rows: Iterable[Cells], columns: Columns) -> tuple[tuple[int, int], Cells]:
    """Returns the row that is most like a header, with its distance: the columns it lacks, then its emptiness."""

    def distance(cells: Sequence[Any]) -> tuple[int, int]:
        missing = len(columns.missing(cells[:20_000]))
        return missing, -sum(map(_is_filled, cells)) if missing else 0

    ranked = ((distance(row[1]), row) for row in islice(rows, HEADER_ROWS))
    return min(ranked, key=lambda pair: pair[0], default=((len(columns.missing([])), 0), ("", [])))


def from_grid(name: str, grid: Iterator[Cells], columns: Columns, delimiter: str | None = None) -> Sheet:
    """From the cells of a sheet or a delimited file, where a title may stand above the header."""
    top = list(islice(grid, HEADER_ROWS))
    _, (place, names) = best_header(top, columns)
    if not any(map(_is_filled, names)):
        raise InputError(f"{name} is empty. A catalogue needs a header and a row for each product.")
    with located(place):
        header = columns.header(names)
    start = [each for each, _ in top].index(place)
    _check_above_header(top[:start], header, place)
    if header.shop:
        used = ", ".join(f"`{column}` from {header.names[at]!r}" for column, at in header.indices.items())
        say_once(f"{name} is read as an export of {header.shop}: {used}.")

    body = [row for row in limited(name, chain(top[start + 1 :], grid)) if any(map(_is_filled, row[1]))]
    # Even an empty cell too many betrays an unquoted 1,299, unless most rows end so.
    usual_width = mode(len(cells) for _, cells in body) if body else 0
    width = max(len(names), usual_width)
    rows = []
    for place, cells in body:
        if len(cells) > width or any(map(_is_filled, cells[len(names) :])):
            raise InputError(f"{place}: there are more cells than columns. Name each, and quote text with a separator.")
        if cells == names:
            say_once(f"{place} repeats the header, and is skipped.")
            continue
        with located(place):  # a row may parse, but not as its writer meant it
            if delimiter and any("\n" in cell for cell in cells):
                _check_quotes(cells, header, delimiter)
            if delimiter == ",":
                _check_commas(cells, header)
        rows.append((place, _pick(header, cells)))
    return Sheet(name, rows, header.currencies, header.unused, "." if delimiter == "," else None)


def _check_above_header(above: Sequence[Cells], header: Header, header_place: str) -> None:
    for place, cells in above:
        row = _pick(header, cells)
        if all(_PRICE_LIKE.fullmatch(str(row.get(column))) for column in ("list_price", "cost")):
            raise InputError(f"{place} looks like a product, but stands above the header. Move the header up.")
    if titles := [str(next(filter(_is_filled, cells))) for _, cells in above if any(map(_is_filled, cells))]:
        say_once(f"{header_place} is the header. What stands above it is not used: {listing(titles)}.")


def from_records(name: str, records: Iterable[tuple[str, object]], columns: Columns) -> Sheet:
    """From objects, whose keys may differ from one to the next."""
    headers: dict[tuple[Any, ...], Header] = {}
    rows = []
    for place, record in limited(name, records):
        if not isinstance(record, Mapping | None):
            raise InputError(f"{place}: a product must be an object with `title`, `list_price` and `cost`.")
        if record and any(map(_is_filled, record.values())):
            if (keys := tuple(record)) not in headers:
                with located(place):
                    headers[keys] = columns.header(keys, whole=False)
            rows.append((place, _pick(headers[keys], list(record.values()))))
    if headers and all(map(columns.missing, headers)):  # else a missing key is an empty cell
        with located(rows[0][0]):
            columns.header(next(iter(headers)))
    currencies = {key: currency for each in headers.values() for key, currency in each.currencies.items()}
    return Sheet(name, rows, currencies, list({key: None for each in headers.values() for key in each.unused}))


def from_arrow(
    name: str, names: Sequence[str], read: Callable[[list[str]], Iterable[Record]], columns: Columns
) -> Sheet:
    """`read` gives the records with only the columns that it is asked for, since others may hold images."""
    with located(name):
        header = columns.header(names)
    records = list(read(list(dict.fromkeys(names[at] for at in header.indices.values()))))
    sheet = from_records(name, ((f"{name}, row {number}", row) for number, row in enumerate(records, 1)), columns)
    if header.unused and len(sheet.rows) < len(records):  # those rows may not be empty
        blank = (str(number) for number, row in enumerate(records, 1) if not any(map(_is_filled, row.values())))
        say_once(f"In {name}, these rows are empty in every column that is used: {listing(blank)}.")
    return Sheet(name, sheet.rows, header.currencies, header.unused)


def _pick(header: Header, cells: Sequence[Any]) -> dict[str, Any]:
    row = {column: cells[at] if at < len(cells) else None for column, at in header.indices.items()}
    if header.shop == "WooCommerce" and not header.keeps_escapes:
        row = {column: _unescaped(column, cell) if isinstance(cell, str) else cell for column, cell in row.items()}
    if header.shop and isinstance(text := row.get("description"), str):
        if "<" in text:
            from bs4 import BeautifulSoup

            row["description"] = " ".join(BeautifulSoup(text, "html.parser").get_text(" ").split())
        elif not header.keeps_escapes:
            row["description"] = html.unescape(text)
    return row


def _unescaped(column: str, cell: str) -> str:
    """WooCommerce puts a ' before what a spreadsheet would compute, and a backslash before some other characters."""
    cell = re.sub(r"^'(?=[-=+@\s])", "", cell)
    if column == "description":  # it leaves the first half of a CRLF as it is
        return "\\n".join(re.sub(r"[\r\n]?\\n", "\n", part) for part in cell.split("\\\\n"))
    return cell.replace("\\,", ",") if column == "category" else cell


def _is_filled(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None and cell == cell  # NaN is not


def _check_quotes(cells: Sequence[str], header: Header, delimiter: str) -> None:
    """A title or a description may have several lines, but not several that are products."""
    joined = delimiter.join(cell if "\n" in cell else cell.replace(delimiter, " ") for cell in cells)
    priced = [header.indices[column] for column in ("list_price", "cost") if column in header.indices]
    rows = [line.split(delimiter) for line in joined.split("\n")]
    products = [
        row
        for row in rows
        if max(priced) < len(row) <= len(header.names) and all(_PRICE_LIKE.fullmatch(row[at]) for at in priced)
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
