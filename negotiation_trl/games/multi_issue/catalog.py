"""Loads scenarios, and tells them apart so that none of the test set is trained on, under whatever name."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import InputError, check_keys, located
from ...protocols import derive_seed
from ...storage.reading import JSON_MEGABYTES, files_in, read_as_typed, read_text
from ...terminal import format_table, printable
from ..rules import OTHER
from ..splits import Catalog, Reading, short_hash
from . import corpora
from .agenda import Agenda
from .frontier import room
from .rows import KEYS, from_row

if TYPE_CHECKING:
    import pyarrow

CAMPSITE_COPIES = 10  # in the demo's train split, where the few campsites would be lost among the pools
_SUFFIXES = [".yaml", ".yml", ".json", ".jsonl", ".txt"]
_SOURCES = f'"demo", "casino", "item_pools", or a file or folder of scenarios ({", ".join(_SUFFIXES)})'
Placed = tuple[str, object]  # where a row stands, and the row


class Agendas(Catalog):
    feature_count = 3

    def case(self, row: Any) -> Agenda:
        return self.game.scenario(row)

    def read(self, source: Any, reading: Reading) -> list[Agenda]:
        self.refuse_settings_of_products(reading)
        return read_scenarios(source)

    def split(self, source: Any, reading: Reading) -> dict[str, list[Agenda]]:
        splits = super().split(source, reading)
        if isinstance(source, str) and source == "demo":
            campsites = [each for each in splits["train"] if each.category == "casino"]
            splits["train"] += [copy for each in campsites for copy in self.copies(each, "copy", CAMPSITE_COPIES)]
        return splits

    def draw_of(self, scenario: Agenda) -> float:
        return derive_seed(scenario.issues, scenario.buyer, scenario.seller) / 2**64

    def identity(self, scenario: Agenda) -> str:
        """By its issues and points, in whatever order the issues and their options are listed."""
        issues = [
            (issue.name, sorted(zip(issue.options or range(issue.units + 1), buyers, sellers, strict=True)))
            for issue, buyers, sellers in zip(scenario.issues, scenario.buyer.worth, scenario.seller.worth, strict=True)
        ]
        return short_hash(repr((sorted(issues), scenario.points(None))))

    def schema(self) -> "pyarrow.Schema":
        import pyarrow as pa

        kinds = {"units": pa.int64(), "options": pa.list_(pa.string()), "step": pa.float64(), "unit": pa.string()}
        issue = pa.struct({"name": pa.string(), **kinds, **dict.fromkeys(["range", *OTHER], pa.list_(pa.float64()))})
        texts = dict.fromkeys(["codename", "title", "description", "category"], pa.string())
        return pa.schema({**texts, "issues": pa.list_(issue), "no_deal": pa.struct(dict.fromkeys(OTHER, pa.float64()))})

    def describe(self, splits: Mapping[str, Sequence[Agenda]]) -> str:
        rows = [["split", "scenarios", "distinct", "with no deal that suits both"]]
        for name, agendas in splits.items():
            distinct = {(each.issues, each.buyer, each.seller) for each in agendas}
            rows.append([name, *map(str, [len(agendas), len(distinct), sum(room(each) < 0 for each in agendas)])])
        counts = Counter(each.category for agendas in splits.values() for each in agendas).most_common()
        listing = ", ".join(f"{name} {count}" for name, count in counts)
        return f"{format_table(rows)}\n\nCategories: {printable(listing)}"

    def features(self, scenario: Agenda) -> list[float]:
        """A constant, the most reward that both can have at once, and whether any deal suits both."""
        most = room(scenario)
        return [1.0, max(most, -1.0), float(most < 0)]


def read_scenarios(source: object) -> list[Agenda]:
    scenarios: list[Agenda] = []
    places: dict[str, str] = {}
    for place, row in _rows(source):
        with located(place):
            scenario = from_row(corpora.campsite_of(row) if corpora.is_dialogue(row) else row, len(scenarios) + 1)
            if places.setdefault(scenario.codename, place) is not place:
                raise InputError(
                    f"the codename {scenario.codename!r} is taken by {places[scenario.codename]}. Give each its own."
                )
        scenarios.append(scenario)
    if not scenarios:
        raise InputError(
            f"{source if isinstance(source, str | os.PathLike) else 'The catalogue'} holds no scenario. Add one."
        )
    return scenarios


def _rows(source: object) -> Iterator[Placed]:
    if isinstance(source, str) and source in ("demo", "casino", "item_pools"):
        pools = corpora.generated_pools() if source != "casino" else []
        yield from _numbered(source, [*pools, *(corpora.all_campsites() if source != "item_pools" else [])])
    elif isinstance(source, str | os.PathLike):
        for path in _files(Path(source).expanduser()):
            yield from _rows_in(path)
    elif isinstance(source, Mapping) and "issues" in source:
        yield "the scenario", source
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        yield from _numbered("the catalogue", source)
    else:
        raise InputError(
            f"The catalogue is a {type(source).__name__}. Pass a list of scenarios, a Dataset, {_SOURCES}."
        )


def _numbered(name: object, rows: Iterable[object]) -> Iterator[Placed]:
    return ((f"{name}, scenario {number}", row) for number, row in enumerate(rows, 1))


def _files(path: Path) -> list[Path]:
    is_one = path.is_file() and path.suffix.lower() in _SUFFIXES
    if not (files := [path] if is_one else files_in(path, _SUFFIXES)):
        raise InputError(f"There are no scenarios at {path}. For `game: multi_issue`, pass {_SOURCES}.")
    return files


def _rows_in(path: Path) -> Iterator[Placed]:
    if path.suffix.lower() == ".txt":
        for number, line in enumerate(read_text(path, JSON_MEGABYTES).splitlines(), 1):
            if line.strip(" \t,;"):
                with located(place := f"{path}, line {number}"):
                    pool = corpora.pool_of(line)
                yield place, pool
        return
    for place, value in read_as_typed(path):
        rows = value["scenarios"] if isinstance(value, dict) and value.keys() == {"scenarios"} else value
        for where, row in _numbered(place, rows) if isinstance(rows, list) else [(place, rows)]:
            if isinstance(row, dict) and not corpora.is_dialogue(row) and "list_price" not in row:
                with located(where):
                    check_keys("key", row, KEYS)
            yield where, row
