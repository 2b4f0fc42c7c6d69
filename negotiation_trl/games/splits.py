"""A game's catalogue: how its scenarios are read, told apart, and divided into train, validation and test."""

import csv
import hashlib
import io
import json
import math
import os
import random
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from ..errors import InputError, check_choice, check_count, located
from ..protocols import Row
from ..storage.files import whole
from ..storage.formats import Record
from ..storage.reading import JSON_MEGABYTES, read_json_lines, read_text, read_yaml
from ..terminal import format_table, say_once

if TYPE_CHECKING:
    import pyarrow

    from .game import Game

SPLITS = ["train", "validation", "test"]
TEST_SHARE = 0.2
LONE_COPIES = {"train": 256, "validation": 32, "test": 32}
_MADE_UP_NAME = re.compile(r"scenario_[0-9a-f]{10}(_[a-z]+_\d+)?")
_SPELLED = {"true": True, "false": False, "nan": None, "inf": math.inf, "infinity": math.inf}
T = TypeVar("T")


class Scenario(Protocol):
    """What an episode is about: one row of a dataset, such as a product."""

    @property
    def codename(self) -> str: ...

    @property
    def category(self) -> str: ...

    def to_row(self) -> Record: ...


@dataclass(frozen=True)
class OwnScenario:
    """What a user's game has made of a row, with that row, which is what logs keep."""

    text: str  # the row, as JSON
    codename: str
    category: str
    value: Any = field(compare=False)

    def to_row(self) -> Record:
        return json.loads(self.text) | {"codename": self.codename}


@dataclass(frozen=True)
class Reading:
    """The arguments of `load_catalog`."""

    validation_size: int = 0
    columns: Any = None
    decimal: str | None = None
    list_price: str = "highest"
    test_split: str = "first"
    skip_incomplete: bool = False
    split_by: str = "identity"

    def __post_init__(self) -> None:
        check_choice("test_split", self.test_split, ["first", "last"])
        check_count("validation_size", self.validation_size, least=0)
        check_choice("split_by", self.split_by, ["identity", "position"])

    @property
    def divides(self) -> bool:
        """Whether it says how to split."""
        return (self.validation_size, self.test_split, self.split_by) != (0, "first", "identity")

    def by_draws(self, scenarios: Sequence[T], draws: Sequence[float], test_share: float) -> dict[str, list[T]]:
        """Each has a number from 0 to 1 that follows from its identity, and so a side whatever else is listed."""
        by_draw: dict[float, list[T]] = {}
        for scenario, draw in zip(scenarios, draws, strict=True):
            by_draw.setdefault(draw if self.test_split == "first" else 1 - draw, []).append(scenario)
        alike = [by_draw[draw] for draw in sorted(by_draw)]
        tested = min(max(sum(draw < test_share for draw in by_draw), 1), len(alike) - 1)
        rest, validation = alike[tested:], list[T]()
        while rest and len(validation) < self.validation_size:
            validation += rest.pop()
        train, test = ([each for some in part for each in some] for part in (rest, alike[:tested]))
        return self.named(train, validation, test)

    def named(self, train: list[T], validation: list[T], test: list[T]) -> dict[str, list[T]]:
        if not train:
            raise InputError(
                f"`validation_size` is {self.validation_size}, but the train split has {len(validation)}. Lower it."
            )
        return {"train": train, **({"validation": validation} if validation else {}), "test": test}


class Catalog:
    """The scenarios of a game whose `load` gives rows."""

    noun: ClassVar[str] = "scenario"  # also their key in a log
    default: ClassVar[str] = "demo"  # for an evaluation and a server
    feature_count: ClassVar[int] = 1

    def __init__(self, game: "Game") -> None:
        self.game = game

    def case(self, row: Any) -> Any:
        """A row as a `Scenario`. It is the same from a file, a dataset or a log."""
        if not isinstance(row, Mapping):
            raise InputError(f"a scenario must be a mapping from names to values, and is {row!r:.80}.")
        row = _as_logged(dict(row))
        if _MADE_UP_NAME.fullmatch(codename := str(row.get("codename", ""))):  # which the game does not expect
            del row["codename"]
        try:
            text = json.dumps(row, sort_keys=True, default=str, allow_nan=False)
            value = self.game.scenario(json.loads(text))
        except KeyError as error:
            raise InputError(f"{self.game.name} needs {error}, and the row has values for {', '.join(row)}.") from None
        except Exception as error:  # noqa: BLE001 (it is raised again, and its row is named)
            cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
            raise InputError(f"{self.game.name} cannot take this row: {cause}") from None
        if value is None:
            raise InputError(f"{self.game.name}.scenario gave None. Return what the other methods need of the row.")
        codename = codename or f"scenario_{short_hash(text)[:10]}"
        return OwnScenario(text, codename, str(row.get("category") or "other"), value)

    def varied(self, scenario: Any, rng: random.Random) -> Any:
        """As one group plays it, where an option is a range to draw from."""
        return scenario

    def read(self, source: Any, reading: Reading) -> list[Any]:
        """In the catalogue's order."""
        self.refuse_settings_of_products(replace(reading, decimal=None))
        if reading.decimal:
            check_choice("decimal", reading.decimal, ["point", "comma"])
            if Path(source if isinstance(source, str | os.PathLike) else "").suffix.lower() not in (".csv", ".tsv"):
                raise InputError("`decimal` is for a CSV or TSV file. Remove it.")
        rows = self.game.load(list(rows_in(source, reading.decimal)) if reading.decimal else source)
        if not isinstance(rows, Iterable):
            raise InputError(f"{self.game.name}.load gave {rows!r:.80}. Return a list of rows.")
        scenarios = []
        for number, row in enumerate(rows, 1):
            with located(f"{source if isinstance(source, str | os.PathLike) else 'the catalogue'}, row {number}"):
                scenarios.append(self.case(row))
        if not scenarios:
            raise InputError("The catalogue holds no scenario. Add one.")
        return scenarios

    def refuse_settings_of_products(self, reading: Reading) -> None:
        plain = asdict(Reading(reading.validation_size, test_split=reading.test_split))
        if stray := [name for name, value in asdict(reading).items() if value != plain[name]]:
            raise InputError(f"`{stray[0]}` is for a catalogue of products, and `game` is {self.game.name}. Remove it.")

    def split(self, source: Any, reading: Reading) -> dict[str, list[Any]]:
        """By their identity, so that a scenario falls on the same side in every catalogue that has it."""
        scenarios = self.read(source, reading)
        if len({*map(self.identity, scenarios)}) > 1:
            return reading.by_draws(scenarios, list(map(self.draw_of, scenarios)), TEST_SHARE)
        say_once("There is only one scenario, so every split holds copies of it, and a run has nothing to hold out.")
        splits = [name for name in SPLITS if name != "validation" or reading.validation_size]
        return {name: self.copies(scenarios[0], name, LONE_COPIES[name]) for name in splits}

    def draw_of(self, scenario: Any) -> float:
        return int(self.identity(scenario), 16) / 2**64

    def copies(self, scenario: Scenario, mark: str, count: int) -> list[Any]:
        names = (f"{scenario.codename}_{mark}_{number}" for number in range(1, count + 1))
        return [self.case(scenario.to_row() | {"codename": name}) for name in names]

    def load_splits(self, catalog: Any, split: str, reading: Reading) -> dict[str, list[Any]]:
        """From what `load_catalog` takes or returns. A lone dataset is the split to evaluate."""
        if isinstance(catalog, str | os.PathLike) or (isinstance(catalog, Mapping) and not catalog.keys() & {*SPLITS}):
            splits = self.split(catalog, reading)
        elif reading.divides or reading.list_price != "highest":
            raise InputError(
                "`list_price`, `split_by`, `test_split` and `validation_size` have no effect on a loaded catalogue."
            )
        else:
            splits = {}
            for name, rows in (catalog if isinstance(catalog, Mapping) else {split: catalog}).items():
                with located(f"`catalog`, {name}"):
                    splits[name] = self.read(rows, reading)
        if not splits.get(split):
            raise InputError(
                f"The catalogue has no {split!r} {self.noun}s. A validation split needs a `validation_size`."
            )
        return splits

    def identity(self, scenario: Any) -> str:
        """A hash that is equal for two scenarios if to train on one is to have seen the other."""
        return short_hash(repr([pair for pair in scenario.to_row().items() if pair[0] != "codename"]))

    def seen_in(self, scenarios: Sequence[Scenario]) -> frozenset[str]:
        """What a model that is trained on them has seen. Variants of one product count each by itself."""
        identities = frozenset(map(self.identity, scenarios))
        variants = frozenset(variant_of(each.to_row()) for each in scenarios if len(identities) == 1)
        return variants if len(variants) > 1 else identities

    def is_among(self, seen: Container[str], scenario: Scenario) -> bool:
        return self.identity(scenario) in seen or variant_of(scenario.to_row()) in seen

    def schema(self) -> "pyarrow.Schema | None":
        """Of a dataset of scenarios, where a column's type cannot be told from every split."""
        return None

    def describe(self, splits: Mapping[str, Sequence[Any]]) -> str:
        """For the terminal."""
        return format_table([["split", f"{self.noun}s"], *([name, str(len(each))] for name, each in splits.items())])

    def listed(self, scenario: Any) -> Record:
        """A line of `catalog --json`."""
        return scenario.to_row()

    def features(self, scenario: Any) -> list[float]:
        """`feature_count` numbers near 1 in size, by which a learned selector chooses the opponent."""
        return [1.0]

    def mix(self, scenarios: Sequence[Any]) -> dict[str, float]:
        """Metrics of what a step was played on."""
        return {}

    def breakdowns(self, scenario: Any) -> dict[str, str]:
        """The parts of an evaluation that a scenario counts toward, by the kind of part."""
        return {"category": scenario.category}


def _as_logged(value: Any) -> Any:
    """Without what a dataset adds: None or NaN for a key that other rows have, and a decimal point."""
    if isinstance(value, Mapping):
        return {str(key): _as_logged(each) for key, each in value.items() if not _is_missing(each)}
    return list(map(_as_logged, value)) if isinstance(value, list | tuple) else whole(value)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def rows_in(source: Any, decimal: str | None = None) -> Iterable[Row]:
    if not isinstance(source, str | os.PathLike):
        return [source] if isinstance(source, Mapping) else source
    path = Path(source).expanduser()
    kind = path.suffix.lower()
    if not path.is_file() or kind not in (".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".parquet"):
        raise InputError(
            f"There are no scenarios at {str(source)!r}. Pass a CSV, TSV, JSON, JSON Lines, YAML or Parquet file as "
            "`catalog`, or give the game a `load`."
        )
    if kind in (".json", ".jsonl", ".yaml", ".yml"):
        rows = [row for _, row in read_json_lines(path)] if "json" in kind else read_yaml(path)
        return rows if isinstance(rows, list) else [rows]
    if kind != ".parquet":
        return _table_in(path, decimal)
    from pyarrow import ArrowException, parquet

    try:
        return parquet.read_table(path).to_pylist()
    except ArrowException as error:
        raise InputError(f"{path} is no readable Parquet file ({error}). Write it again.") from None


def _table_in(path: Path, decimal: str | None) -> Iterator[Row]:
    """A cell is a number, true or false if it is plainly one, and otherwise text."""
    text = read_text(path, JSON_MEGABYTES)

    def cells(delimiter: str, part: str, strict: bool = False) -> list[list[str]]:
        rows = csv.reader(io.StringIO(part), delimiter=delimiter, skipinitialspace=True, strict=strict)
        return [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]

    try:
        delimiter = max(",;\t|", key=lambda each: min(map(len, cells(each, text[:20_000])[:20]), default=0))
        names, *rows = cells(delimiter, text, strict=True) or [[]]
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}). Check its quotes.") from None
    if len({*filter(None, names)}) < len([*filter(None, names)]):
        raise InputError(f"{path} has two columns of one name. Give each its own.")
    for number, row in enumerate(rows, 1):
        with located(f"{path}, row {number}"):
            pairs = [(name, cell) for name, cell in zip_longest(names, row) if cell]
            if len(row) > len(names) or not all(name for name, _ in pairs[1:]):
                raise InputError("it has more cells than the first line has names. Begin the file with its header.")
            values = {
                name: _value_of(cell, delimiter, decimal) for name, cell in pairs if name
            }  # pandas' index has none
            if number == len(rows) and any(re.fullmatch(r"(grand |sub)?totals?:?", cell, re.I) for cell in row):
                raise InputError("it looks like a row of totals. Remove it, or call it something else.")
        if row == names:
            say_once(f"{path}, row {number} repeats the header, and is skipped.")
        else:
            yield values


def _value_of(cell: str, delimiter: str, decimal: str | None) -> object:
    if decimal:
        mark, group = ".," if decimal == "point" else ",."
        if re.fullmatch(rf"-?(0|[1-9]\d{{0,17}}|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d+)?", cell, re.ASCII):
            plain = cell.replace(group, "").replace(mark, ".")
            return float(plain) if "." in plain else int(plain)
        if re.fullmatch(r"-?\d+([.,]\d+)+", cell):
            raise InputError(f"{cell} is no number with a decimal {decimal}. Mend it, or change `decimal`.")
    if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", cell) and ("," in cell or delimiter == ";"):
        raise InputError(f"{cell} may mean thousands or a fraction. Say which, with `decimal`: point or comma.")
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", cell, re.ASCII):
        return int(cell)
    if re.fullmatch(r"-?(0|[1-9]\d*)?([.,]\d+|(?<=\d)(\.\d+)?[eE][-+]\d\d)", cell, re.ASCII):
        return cell if "," in cell and delimiter == "," else float(cell.replace(",", "."))
    return _SPELLED.get(cell.lower(), cell)


def variant_of(row: Mapping[str, Any]) -> str:
    """Tells rows apart where all have one title. A codename may be a mere place, and a budget a run's setting."""
    return short_hash(repr([pair for pair in row.items() if pair[0] not in ("codename", "budget")]))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
