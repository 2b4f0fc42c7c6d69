"""Finds a catalogue's files, and reads each format as sheets."""

import csv
import io
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ....errors import InputError, located
from ....storage.reading import check_size, json_values, opened, read_text
from ....terminal import say_once
from .columns import Columns, listing
from .product import MOST_DESCRIPTION_CHARS
from .sheets import Cells, Sheet, best_header, check_rows, from_arrow, from_grid, from_records

MEGABYTES = 500
_DELIMITERS = ",;\t|"
_NO_DATA = ("", ".md", ".rst")


def catalog_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f'There is no catalogue at {path}. Pass "amazon", "demo", or the path of a file or folder.')
    if not path.is_dir():
        if path.suffix.lower() not in [*_READERS, ".txt"]:
            raise InputError(f"{path} is of no known kind. Save it as one of {', '.join(_READERS)}.")
        return [path]
    found = [each for each in sorted(path.glob("[!.~]*")) if each.is_dir() or each.suffix.lower() not in _NO_DATA]
    if not (files := [each for each in found if each.suffix.lower() in _READERS]):
        raise InputError(f"{path} holds no catalogue. The names of its files must end in {', '.join(_READERS)}.")
    if others := sorted({*found} - {*files}):
        say_once(f"In {path}, these are not read: {listing(each.name for each in others)}.")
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


def _xlsx(path: Path, columns: Columns) -> list[Sheet]:
    from .workbooks import read_workbook

    return read_workbook(path, columns, MEGABYTES)


_READERS: dict[str, Callable[[Path, Columns], list[Sheet]]] = {
    **dict.fromkeys([".csv", ".tsv"], _delimited),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], _json),
    ".parquet": _parquet,
    ".xlsx": _xlsx,
}
