"""Loads a catalogue and splits it into train, validation and test products."""

import os
import random
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any

from ....errors import InputError, check_choice, located
from ....terminal import listing, say_once
from ...splits import Reading, short_hash, variant_of
from . import amazon
from .columns import PRICES, Columns
from .demo import demo_products
from .files import catalog_files, read_sheets
from .prices import PriceReader, decimal_marks
from .product import Product
from .rows import ProductReader
from .sheets import Sheet, check_rows, from_arrow, from_records

TEST_SHARE = 128 / 930
SPLIT_SEED = 42
DECIMAL_MARKS = {"point": ".", "comma": ","}
# Of `amazon` and `demo`, by their titles in order. Published figures rest on their splits, from whatever source.
_PUBLISHED = ("60643787ac3fac6b", "74fb1096b34997d7")


def read_products(
    source: Any,
    list_price: str = "highest",
    columns: Any = None,
    decimal: str | None = None,
    skip_incomplete: bool = False,
    keeps_escapes: bool = False,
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
    for sheet in _sheets(source, Columns(columns, keeps_escapes)):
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


def read_as(reading: Reading, source: Any) -> list[Product]:
    as_stored = reading.split_by == "position"  # the runs that were split so also read a shop's escapes as text
    return read_products(
        source, reading.list_price, reading.columns, reading.decimal, reading.skip_incomplete, as_stored
    )


def split_products(source: Any, reading: Reading) -> dict[str, list[Product]]:
    products = read_as(reading, source)
    if len(products) < 2:
        raise InputError(f"{_name_of(source)} has {len(products)} products, too few to split. Give it at least 2.")
    identities = list(map(identity_of, products))
    if len({*identities}) == 1:
        identities = [variant_of(each.to_row()) for each in products]
    is_published = short_hash("\n".join(each.title for each in products)) in _PUBLISHED
    if reading.split_by == "position" or is_published or len({*identities}) == 1:
        return _by_position(products, reading)
    return reading.by_draws(products, [int(each, 16) / 2**64 for each in identities], TEST_SHARE)


def _by_position(products: list[Product], reading: Reading) -> dict[str, list[Product]]:
    random.Random(SPLIT_SEED).shuffle(products)
    size, first = max(1, round(len(products) * TEST_SHARE)), reading.test_split == "first"
    test, rest = (products[:size], products[size:]) if first else (products[-size:], products[:-size])
    trained = max(len(rest) - reading.validation_size, 0)
    return reading.named(rest[:trained], rest[trained:], test)


def identity_of(product: Product) -> str:
    """By its title, which outlasts a new price or place. The demo's titles recur, so there the codename counts too."""
    title = " ".join(unicodedata.normalize("NFKC", product.title).casefold().split())
    return short_hash(f"{title}\n{product.codename}" if (product.codename, product.title) in _demo_names() else title)


@cache
def _demo_names() -> set[tuple[str, str]]:
    return {(each.codename, each.title) for each in demo_products()}
