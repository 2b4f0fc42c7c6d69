"""Loads scenarios, and splits them so that none of the test set is trained on, under whatever name."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from ....errors import InputError, check_keys, located
from ....protocols import derive_seed
from ....storage.reading import JSON_MEGABYTES, files_in, read_as_typed, read_text
from ....terminal import say_once
from ...splits import Reading, short_hash
from . import corpora
from .agenda import Agenda
from .rows import KEYS, from_row

TEST_SHARE = 0.2
CAMPSITE_COPIES = 10  # in the demo's train split, where the few campsites would be lost among the pools
LONE_COPIES = {"train": 256, "validation": 32, "test": 32}
_SUFFIXES = [".yaml", ".yml", ".json", ".jsonl", ".txt"]
_SOURCES = f'"demo", "casino", "item_pools", or a file or folder of scenarios ({", ".join(_SUFFIXES)})'
Placed = tuple[str, object]  # where a row stands, and the row


def read_scenarios(source: object, reading: Reading) -> list[Agenda]:
    plain = asdict(Reading(reading.validation_size, test_split=reading.test_split))
    if stray := [name for name, value in asdict(reading).items() if value != plain[name]]:
        raise InputError(f"`{stray[0]}` is for a catalogue of products, and `game` is multi_issue. Remove it.")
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
    files = [path] if is_one else files_in(path, _SUFFIXES)
    if not files:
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


def split_scenarios(source: object, reading: Reading) -> dict[str, list[Agenda]]:
    """By a hash of the issues and points, so that a scenario falls on the same side in every catalogue that has it."""
    scenarios = read_scenarios(source, reading)
    if len({*map(identity_of, scenarios)}) == 1:
        return _copies_of(scenarios[0], reading)
    draws = [derive_seed(each.issues, each.buyer, each.seller) / 2**64 for each in scenarios]
    splits = reading.by_draws(scenarios, draws, TEST_SHARE)
    if isinstance(source, str) and source == "demo":
        campsites = [each for each in splits["train"] if each.category == "casino"]
        splits["train"] += [copy for each in campsites for copy in _copies(each, "copy", CAMPSITE_COPIES)]
    return splits


def identity_of(scenario: Agenda) -> str:
    """By its issues and points, in whatever order the issues and their options are listed."""
    issues = [
        (issue.name, sorted(zip(issue.options or range(issue.units + 1), buyers, sellers, strict=True)))
        for issue, buyers, sellers in zip(scenario.issues, scenario.buyer.worth, scenario.seller.worth, strict=True)
    ]
    return short_hash(repr((sorted(issues), scenario.points(None))))


def _copies_of(lone: Agenda, reading: Reading) -> dict[str, list[Agenda]]:
    say_once("There is only one scenario, so every split holds copies of it, and a run has nothing to hold out.")
    splits = [name for name in LONE_COPIES if name != "validation" or reading.validation_size]
    return {name: _copies(lone, name, LONE_COPIES[name]) for name in splits}


def _copies(scenario: Agenda, mark: str, count: int) -> list[Agenda]:
    return [replace(scenario, codename=f"{scenario.codename}_{mark}_{number}") for number in range(1, count + 1)]


def load_splits(catalog: object, split: str, reading: Reading) -> dict[str, list[Agenda]]:
    """From what `load_catalog` takes or returns. A lone dataset is the split to evaluate."""
    if isinstance(catalog, str | os.PathLike) or (isinstance(catalog, Mapping) and "issues" in catalog):
        splits = split_scenarios(catalog, reading)
    elif reading.divides:
        raise InputError("`test_split` and `validation_size` have no effect on a loaded catalogue.")
    else:
        parts = catalog if isinstance(catalog, Mapping) else {split: catalog}
        splits = {name: read_scenarios(rows, reading) for name, rows in parts.items()}
    if split not in splits:
        raise InputError(f"The catalogue has no {split!r} scenarios. A validation split needs a `validation_size`.")
    return splits
