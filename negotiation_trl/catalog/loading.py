"""Loads a catalogue and splits it into train, validation and test products."""

import os
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, check_choice, check_count, located
from ..terminal import say_once
from . import amazon
from .columns import PRICES, Columns, listing
from .demo import demo_products
from .files import catalog_files, read_sheets
from .prices import PriceReader, decimal_marks
from .product import Product
from .rows import ProductReader
from .sheets import Sheet, check_rows, from_arrow, from_records

TEST_SHARE = 128 / 930
SPLIT_SEED = 42
DECIMAL_MARKS = {"point": ".", "comma": ","}


def read_products(
    source: Any,
    list_price: str = "highest",
    columns: Any = None,
    decimal: str | None = None,
    skip_incomplete: bool = False,
) -> list[Product]:
    check_choice("list_price", list_price, ["highest", "listed"])
    if decimal is not None:
        check_choice("decimal", decimal, DECIMAL_MARKS)
    shipped = isinstance(source, str) and source in ("demo", "amazon")
    if shipped and (columns or decimal):
        raise InputError(f"`columns` and `decimal` have no effect on the {source} catalogue. Name your own `catalog`.")
    if shipped and source == "demo":
        return demo_products()
    prices = PriceReader(DECIMAL_MARKS.get(decimal or ""), stated=bool(decimal), currency=None)
    reader = ProductReader(prices, list_price, skip_incomplete)
    for sheet in _sheets(source, Columns(columns)):
        check_rows(_name_of(source), len(reader.products) + len(sheet.rows))
        _adopt_notation(sheet, prices)
        reader.add(sheet)
        if sheet.unused and sheet.rows and not amazon.is_record(sheet.rows[0][1]):
            say_once(f"These columns of {_name_of(source)} are not used: {listing(sheet.unused)}.")
    if prices.currency not in (None, "USD"):
        say_once(
            f"The prices are in {prices.currency}. The game converts nothing, and shows them with a $ unless you set "
            "`currency`."
        )
    return reader.products


def _sheets(source: Any, columns: Columns) -> list[Sheet]:
    if isinstance(source, str | os.PathLike):
        files = amazon.download() if source == "amazon" else catalog_files(Path(source).expanduser())
        return [sheet for path in files for sheet in read_sheets(path, columns)]
    if isinstance(source, list):
        return [from_records("the list", ((f"row {number}", row) for number, row in enumerate(source, 1)), columns)]
    from datasets import Dataset

    if not isinstance(source, Dataset):
        raise InputError(
            f"The catalogue is a {type(source).__name__}. Pass a path, a list of rows or one Dataset: a split of a "
            "DatasetDict, or what Dataset.from_pandas makes."
        )
    check_rows(name := _name_of(source), len(source))
    return [from_arrow(name, source.column_names, lambda wanted: source.select_columns(wanted).to_list(), columns)]


def _name_of(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the dataset"


def _adopt_notation(sheet: Sheet, prices: PriceReader) -> None:
    if not prices.stated:
        marks = decimal_marks(row.get(column) for _, row in sheet.rows for column in PRICES)
        prices.decimal = marks.pop() if len(marks) == 1 else None if marks else sheet.decimal
    with located(sheet.name):
        for name, currency in sheet.currencies.items():
            prices.agree(currency, f"a column is called {name!r}")


def split_products(
    products: list[Product], test_split: str = "first", validation_size: int = 0, source: Any = "the catalogue"
) -> dict[str, list[Product]]:
    check_choice("test_split", test_split, ["first", "last"])
    check_count("validation_size", validation_size, least=0)
    if len(products) < 2:
        raise InputError(f"{_name_of(source)} has {len(products)} products, too few to split. Give it at least 2.")
    shuffled = list(products)
    random.Random(SPLIT_SEED).shuffle(shuffled)
    size = max(1, round(len(products) * TEST_SHARE))
    test, rest = (shuffled[:size], shuffled[size:]) if test_split == "first" else (shuffled[-size:], shuffled[:-size])
    if validation_size >= len(rest):
        raise InputError(f"`validation_size` is {validation_size}, but the train split has {len(rest)}. Lower it.")
    if not validation_size:
        return {"train": rest, "test": test}
    return {"train": rest[:-validation_size], "validation": rest[-validation_size:], "test": test}


@dataclass(frozen=True)
class Reading:
    """The arguments of `load_catalog`."""

    validation_size: int = 0
    columns: Any = None
    decimal: str | None = None
    list_price: str = "highest"
    test_split: str = "first"
    skip_incomplete: bool = False

    def read(self, source: Any) -> list[Product]:
        return read_products(source, self.list_price, self.columns, self.decimal, self.skip_incomplete)

    def split(self, source: Any) -> dict[str, list[Product]]:
        return split_products(self.read(source), self.test_split, self.validation_size, source)


def load_splits(catalog: Any, split: str, how: Reading) -> dict[str, list[Product]]:
    """From what `load_catalog` takes or returns. A lone dataset is the split to evaluate."""
    if isinstance(catalog, str | os.PathLike):
        splits = how.split(catalog)
    elif (how.list_price, how.test_split, how.validation_size) != ("highest", "first", 0):
        raise InputError("`list_price`, `test_split` and `validation_size` have no effect on a loaded catalogue.")
    else:
        splits = {}
        for name, rows in (catalog if isinstance(catalog, Mapping) else {split: catalog}).items():
            with located(f"`catalog`, {name}"):
                splits[name] = how.read(rows)
    if not splits.get(split):
        raise InputError(f"The catalogue has no {split!r} products. A validation split needs a `validation_size`.")
    return splits
