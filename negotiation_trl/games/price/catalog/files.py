"""Finds a catalogue's files, and reads each format as sheets: CSV, JSON, Parquet and xlsx."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

from ....errors import InputError, located
from ....storage.reading import check_size, files_in, json_values, opened, read_text
from ....terminal import listing, say_once
from .columns import NEEDED, Columns
from .prices import Formatted, currency_of
from .product import MOST_DESCRIPTION_CHARS
from .rows import IS_A_TOTAL
from .sheets import HEADER_ROWS, Cells, Sheet, best_header, check_rows, from_arrow, from_grid, from_records, limited

MEGABYTES = 500
_DELIMITERS = ",;\t|"
MOST_CELLS = 50_000_000
_OF_SHOWN_ROWS = re.compile(r"=\+?(?:ROUND\(|_xlfn\.)?(?:SUBTOTAL|AGGREGATE)\(", re.I)


def catalog_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f'There is no catalogue at {path}. Pass "amazon", "demo", or the path of a file or folder.')
    if not path.is_dir():
        if path.suffix.lower() not in [*_READERS, ".txt"]:
            raise InputError(f"{path} is of no known kind. Save it as one of {', '.join(_READERS)}.")
        return [path]
    if not (files := files_in(path, _READERS)):
        raise InputError(f"{path} holds no catalogue. The names of its files must end in {', '.join(_READERS)}.")
    return files


def read_sheets(path: Path, columns: Columns) -> list[Sheet]:
    return _READERS.get(path.suffix.lower(), _delimited)(path, columns)


def _delimited(path: Path, columns: Columns) -> list[Sheet]:
    """The delimiter is the one under which a row names the columns."""
    text = read_text(path, MEGABYTES)
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_DESCRIPTION_CHARS))

    def distance(delimiter: str) -> tuple[int, int]:
        return best_header(_cells(path, text[:200_000], delimiter, strict=False), columns)[0]

    delimiter = min(_DELIMITERS, key=distance)
    return [from_grid(str(path), _cells(path, text, delimiter), columns, delimiter)]


def _cells(path: Path, text: str, delimiter: str, strict: bool = True) -> Iterator[Cells]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: not valid CSV ({error}). Check its quotes.") from None


def _json(path: Path, columns: Columns) -> list[Sheet]:
    """One document or one a line, under either name: `Dataset.to_json` writes lines to a .json."""
    values = json_values(read_text(path, MEGABYTES), path)
    first = list(islice(values, 2))
    if len(first) != 1 or _is_one_product(first[0][1], columns):
        return [from_records(str(path), chain(first, values), columns)]
    with located(path):
        records = _records_in(first[0][1])
    return [from_records(str(path), ((f"{path}, product {n}", row) for n, row in enumerate(records, 1)), columns)]


def _is_one_product(value: Any, columns: Columns) -> bool:
    if not isinstance(value, dict):
        return False
    return not columns.missing(key for key, cell in value.items() if not isinstance(cell, list | dict))


def _records_in(document: Any) -> list[Any]:
    """From a list, from an object with one list of objects, or from an object of columns, as pandas writes it."""
    if isinstance(document, list):
        return document
    values = list(document.values()) if isinstance(document, dict) else []
    lists = [each for each in values if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(lists) == 1:
        return lists[0]
    by_row = [dict(enumerate(each)) if isinstance(each, list) else each for each in values]
    if by_row and not lists and all(isinstance(each, dict) and each.keys() == by_row[0].keys() for each in by_row):
        return [{name: cells[row] for name, cells in zip(document, by_row, strict=True)} for row in by_row[0]]
    raise InputError("it must hold one list of products, or a product a line.")


def _parquet(path: Path, columns: Columns) -> list[Sheet]:
    from pyarrow import ArrowException, parquet

    def records(wanted: list[str]) -> Iterator[dict[str, Any]]:
        unpacked = 0  # a value that is stored once may stand in every row
        for batch in source.iter_batches(256, columns=wanted):
            check_size(path, unpacked := unpacked + batch.nbytes, MEGABYTES)
            yield from batch.to_pylist()

    with opened(path, MEGABYTES) as file:
        try:
            source = parquet.ParquetFile(file)
            check_rows(path, source.metadata.num_rows)
            return [from_arrow(str(path), source.schema_arrow.names, records, columns)]
        except (ArrowException, OSError, UnicodeError, OverflowError) as error:
            raise InputError(f"{path} is no readable Parquet file ({error}). Write it again.") from None


class _Uncomputed:
    """A formula that no spreadsheet has worked out. It is an error only in a column that is used."""

    def __str__(self) -> str:
        return "a formula with no saved result"


class _Subtotal:
    """A formula over the rows that a filter shows, as in a table's totals row. Its result may be any amount."""

    def __str__(self) -> str:
        return "a subtotal"


def _xlsx(path: Path, columns: Columns) -> list[Sheet]:
    """Every visible sheet that has the columns."""
    with opened(path, MEGABYTES) as file, warnings.catch_warnings(action="ignore"):  # of styles and extensions
        try:
            check_size(path, sum(part.file_size for part in ZipFile(file).infolist()), MEGABYTES)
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
    from openpyxl import load_workbook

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


_READERS: dict[str, Callable[[Path, Columns], list[Sheet]]] = {
    **dict.fromkeys([".csv", ".tsv"], _delimited),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], _json),
    ".parquet": _parquet,
    ".xlsx": _xlsx,
}
