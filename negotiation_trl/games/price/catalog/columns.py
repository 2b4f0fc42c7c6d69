"""Tells which of a catalogue's columns is which, by its own names, by a known shop's, or by the user's mapping."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ....errors import InputError, check_keys, located
from ....storage.reading import parse_json
from ....terminal import listing
from . import amazon
from .prices import currency_of

NEEDED = ["title", "list_price", "cost"]
OPTIONAL = ["budget", "description", "category", "codename", "current_price", "average_price", "currency"]
_OF_AMAZON = ["lowest_price", "highest_price", "features"]
PRICES = ["list_price", "cost", "budget", "current_price", "average_price", "lowest_price", "highest_price"]
MOST_COLUMNS = 16_384  # as in a spreadsheet
_EXAMPLE = "title=Name,cost=Wholesale price"


@dataclass(frozen=True)
class Shop:
    """What the export of a common shop calls its columns."""

    name: str
    mark: str  # a column by which its export is known, beside those for the title and the list price
    columns: dict[str, str]


_SHOPIFY = {"title": "Title", "cost": "Cost per item", "category": "Type"}
SHOPS = [
    Shop("Shopify", "Variant Price", _SHOPIFY | {"list_price": "Variant Price", "description": "Body (HTML)"}),
    Shop("Shopify", "URL handle", _SHOPIFY | {"list_price": "Price"}),
    Shop("Square", "Variation Name", {"title": "Item Name", "list_price": "Price", "cost": "Default Unit Cost"}),
    Shop(
        "WooCommerce",
        "Sale price",
        {"title": "Name", "list_price": "Regular price", "cost": "Cost of goods", "category": "Categories"},
    ),
]


@dataclass(frozen=True)
class Header:
    names: Sequence[str]
    indices: dict[str, int]  # of the columns that are used, by this package's names for them
    currencies: dict[str, str]  # by the name of a column that has one, such as `Cost (EUR)`
    shop: str | None = None  # whose export it is
    keeps_escapes: bool = False

    @property
    def unused(self) -> list[str]:
        used = set(self.indices.values())
        return [name for at, name in enumerate(self.names) if name and at not in used]


class Columns:
    def __init__(self, mapping: str | Mapping[str, str] | None = None, keeps_escapes: bool = False) -> None:
        self._keeps_escapes = keeps_escapes
        with located("`columns`"):
            self._mapping = _parse(mapping)
        own = {_key(column): column for column in [*NEEDED, *OPTIONAL, *_OF_AMAZON] if column not in self._mapping}
        self._by_key: dict[str, list[str]] = {key: [column] for key, column in own.items()}
        for name in self._mapping.values():
            self._by_key[_key(name)] = [column for column, each in self._mapping.items() if _key(each) == _key(name)]

    def missing(self, names: Iterable[object]) -> list[str]:
        names = list(names)
        return self._fitted(names)[0]._missing(names)

    def header(self, cells: Sequence[object], whole: bool = True) -> Header:
        """Unless it must be `whole`, it may lack columns that are needed."""
        if len(cells) > MOST_COLUMNS:
            raise InputError(f"there are over {MOST_COLUMNS:,} columns. Remove those that are not needed.")
        fitted, shop = self._fitted(cells)
        return replace(fitted._header(list(map(_name, cells)), whole), shop=shop, keeps_escapes=self._keeps_escapes)

    def _fitted(self, names: Sequence[object]) -> tuple["Columns", str | None]:
        """The shop whose header it is, and its names for the columns if the header cannot be read without them."""
        keys = {_key(_name(name)) for name in names}
        for shop in SHOPS:
            marks = {_key(name) for name in (shop.mark, shop.columns["title"], shop.columns["list_price"])}
            if marks <= keys:
                if not self._missing(names):
                    return self, None if self._keeps_escapes else shop.name
                named = {column for name in names for column in self._match(_name(name))[0]}
                theirs = {each: name for each, name in shop.columns.items() if _key(name) in keys and each not in named}
                return Columns(theirs | self._mapping), shop.name
        return self, None

    def _missing(self, names: Iterable[object]) -> list[str]:
        found = {column for name in names for column in self._match(_name(name))[0]}
        if amazon.is_record(found):  # whose cost is its lowest price
            found.add("cost")
        return [column for column in dict.fromkeys([*NEEDED, *self._mapping]) if column not in found]

    def _header(self, names: list[str], whole: bool) -> Header:
        if whole and (missing := self._missing(names)):
            wanted = " or ".join(f"`{self._mapping.get(column, column)}`" for column in missing)
            example = ",".join(f"{column}=NAME" for column in missing)
            raise InputError(
                f"no column is called {wanted}, among {listing(names) or 'none'}. Rename one, or map it with "
                f'`columns`, as in --columns "{example}".'
            )
        header = Header(names, {}, {})
        for at, name in enumerate(names):
            columns, currency = self._match(name)
            for column in columns:
                if (earlier := header.indices.setdefault(column, at)) != at:
                    raise InputError(f"both {names[earlier]!r} and {name!r} would be `{column}`. Rename one.")
                if currency and column in PRICES:
                    header.currencies[name] = currency
        if not amazon.is_record(header.indices):
            for column in _OF_AMAZON:
                header.indices.pop(column, None)
        return header

    def _match(self, name: str) -> tuple[list[str], str | None]:
        """The columns that a name stands for, and the currency that it ends in."""
        unit = re.fullmatch(r"(.+?)(?:[\s_]in)?[\s_(\[]+([^\s_()\[\]]+)[)\]]?", name[:200])
        currency = unit and currency_of(unit[2])
        bare = self._by_key.get(_key(unit[1]), []) if unit and currency else []
        return self._by_key.get(_key(name), bare), currency


def _name(cell: object) -> str:
    return "" if cell is None else " ".join(str(cell)[:1000].split())


def _key(name: str) -> str:
    """`List Price`, `list-price` and `ListPrice:` are one name. `Cost %` is not `Cost`."""
    return re.sub(r"[\s_\-.:*\ufeff\u200b]+", "", name.casefold())


def _parse(given: object) -> dict[str, str]:
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = parse_json(given)
    elif isinstance(given, str):
        pairs = [each.partition("=")[::2] for each in re.split(r",(?=\s*\w+\s*=)", given)]
        given = {column.strip(): name for column, name in pairs}
        if len(given) < len(pairs):
            raise InputError("a column is mapped twice. Keep one.")
    mapping = {} if given is None else given
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) and _key(name) for name in mapping.values()):
        raise InputError(f'give each column the name that it has in your file, like "{_EXAMPLE}".')
    if mapping and set(mapping.values()) <= {*NEEDED, *OPTIONAL} and not set(mapping) <= {*NEEDED, *OPTIONAL}:
        raise InputError(f'this package\'s name comes first, and yours second, like "{_EXAMPLE}".')
    check_keys("column", mapping, [*NEEDED, *OPTIONAL])
    return dict(mapping)
