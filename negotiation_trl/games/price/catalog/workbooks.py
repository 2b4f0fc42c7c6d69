"""Reads a catalogue from the sheets of an xlsx workbook."""

import re
import warnings
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

from openpyxl import load_workbook

from ....errors import InputError
from ....storage.reading import check_size, opened
from ....terminal import say_once
from .columns import NEEDED, Columns, listing
from .prices import Formatted, currency_of
from .sheets import HEADER_ROWS, Cells, Sheet, best_header, from_grid, limited
from .totals import IS_A_TOTAL

MOST_CELLS = 50_000_000
_OF_SHOWN_ROWS = re.compile(r"=\+?(?:ROUND\(|_xlfn\.)?(?:SUBTOTAL|AGGREGATE)\(", re.I)


class _Uncomputed:
    """A formula that no spreadsheet has worked out. It is an error only in a column that is used."""

    def __str__(self) -> str:
        return "a formula with no saved result"


class _Subtotal:
    """A formula over the rows that a filter shows, as in a table's totals row. Its result may be any amount."""

    def __str__(self) -> str:
        return "a subtotal"


def read_workbook(path: Path, columns: Columns, megabytes: int) -> list[Sheet]:
    """Every visible sheet that has the columns."""
    with opened(path, megabytes) as file, warnings.catch_warnings(action="ignore"):  # of styles and extensions
        try:
            check_size(path, sum(part.file_size for part in ZipFile(file).infolist()), megabytes)
            grids, hidden = _grids(path, file)
        except InputError:
            raise
        except Exception as error:  # noqa: BLE001 (openpyxl passes on whatever its ZIP and XML parsers raise)
            raise InputError(f"{path} is no readable workbook ({error}). Save it as .xlsx, with no password.") from None
    if not grids:
        raise InputError(f"{path} has no visible sheet. Unhide the one with the products.")
    distances = {name: best_header(islice(grid, HEADER_ROWS), columns)[0] for name, grid in grids.items()}
    complete = [name for name, (missing, _) in distances.items() if not missing]
    chosen = complete or [min(grids, key=distances.__getitem__)]  # the nearest, so that the error names its columns
    sheets = [from_grid(f"{path}, sheet {name!r}", iter(grids[name]), columns) for name in chosen]
    for place, row in (row for sheet in sheets for row in sheet.rows):
        if column := next((name for name, cell in row.items() if isinstance(cell, _Uncomputed)), None):
            raise InputError(f"{place}: `{column}` is {row[column]}. Open the workbook in a spreadsheet, and save it.")
        needed = [row.get(column) for column in NEEDED]
        if None not in needed and any(isinstance(cell, _Subtotal) for cell in needed):  # else it is incomplete
            raise InputError(f"{place}: {IS_A_TOTAL}")
    if len(grids) + len(hidden) > 1:
        say_once(f"Of the sheets {listing([*grids, *hidden])} in {path}, products are read from {listing(chosen)}.")
    return sheets


def _grids(path: Path, file: BinaryIO) -> tuple[dict[str, list[Cells]], list[str]]:
    """The visible sheets' cells, and the names of the others."""
    book = load_workbook(file, read_only=True, keep_links=False)

    @cache
    def results(title: str) -> list[Any]:
        """Read only if there is a formula, since openpyxl gives either formulas or their results."""
        return list(_rows(path, load_workbook(file, read_only=True, keep_links=False, data_only=True)[title]))

    def grid(sheet: Any) -> Iterator[Cells]:
        for row, cells in enumerate(_rows(path, sheet)):
            values = [
                _result(cell, results(sheet.title)[row][at]) if cell.data_type == "f" else _value(cell)
                for at, cell in enumerate(cells)
            ]
            while values and values[-1] is None:
                values.pop()
            yield f"{path}, sheet {sheet.title!r}, row {row + 1}", values

    visible = {sheet.title: list(grid(sheet)) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    return visible, [name for name in book.sheetnames if name not in visible]


def _rows(path: Path, sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs declare too small a sheet, and rows past it would be lost
    cells = 0
    for row in limited(path, sheet.iter_rows()):
        if (cells := cells + len(row)) > MOST_CELLS:
            raise InputError(f"{path} is over the limit of {MOST_CELLS:,} cells in a sheet. Remove what is not needed.")
        yield row


def _result(formula: Any, cell: Any) -> Any:
    if _OF_SHOWN_ROWS.match(str(formula.value)):
        return _Subtotal()
    return _Uncomputed() if cell.value is None and cell.data_type == "n" else _value(cell)


def _value(cell: Any) -> Any:
    if cell.data_type != "n" or cell.value is None:
        return cell.value
    unit = _unit_of(cell.number_format)
    return f"{cell.value:.2%}" if unit == "%" else Formatted(cell.value, unit) if unit else cell.value


@lru_cache
def _unit_of(number_format: str) -> str | None:
    """The currency or the per cent sign that a cell shows, but does not hold."""
    shown = re.sub(r"\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].", r" \1 ", number_format.partition(";")[0])
    words = re.split(r'[\s"\\#0,.?()-]+', shown)
    return "%" if "%" in words else next(filter(None, map(currency_of, words)), None)
