"""A game's scenarios as the datasets that the trainer takes."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..storage.formats import Record
from .registry import make_game
from .rules import DEFAULT
from .splits import Reading

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

_LOADED = "negotiation_trl.load_catalog: "


def load_catalog(
    source: "str | os.PathLike[str] | Dataset | list[dict[str, Any]]",
    *,
    validation_size: int = 0,
    columns: Mapping[str, str] | str | None = None,
    decimal: str | None = None,
    list_price: str = "highest",
    test_split: str = "first",
    skip_incomplete: bool = False,
    game: str | type = DEFAULT,
    game_options: Mapping[str, Any] | str | None = None,
    split_by: str = "identity",
) -> "DatasetDict":
    """Load products as the splits `train`, `test` and, if asked for, `validation`.

    Args:
        source: "amazon" (downloaded once), "demo" (generated), a `Dataset`, a list of rows, or a CSV, TSV, JSON,
            JSON Lines, Parquet or xlsx file or a folder of them.
        validation_size: How many products to take from the train split, for tuning.
        columns: What your columns are called, such as `{"title": "Name", "cost": "Wholesale price"}`.
        decimal: "point" or "comma". Needed only where a price such as `1.299` is in doubt.
        list_price: For Amazon records, "highest" (the larger of the listed and the highest price) or "listed".
        test_split: Whether the "first" or the "last" products of the shuffled catalogue are the test set.
        skip_incomplete: Leave out and name the rows that lack a title, a list price or a cost.
        game: With "multi_issue", the rows are that game's scenarios, and `source` is "demo", "casino", "item_pools",
            a list of scenarios, or a file or folder of them. With a `Game` of your own, they are what it loads.
        game_options: For that game's `Options`.
        split_by: A product's "identity" decides its split, or its "position", as for runs of releases up to 0.1.

    Example:
    ```python
    from negotiation_trl import load_catalog

    catalog = load_catalog("demo", validation_size=16)
    assert len(catalog["validation"]) == 16
    print(catalog["train"][0]["title"], catalog["train"][0]["list_price"])
    ```
    """
    reading = Reading(validation_size, columns, decimal, list_price, test_split, skip_incomplete, split_by)
    chosen = make_game(game, {"game_options": game_options}).catalog
    splits = chosen.split(source, reading)

    import pyarrow as pa
    from datasets import Dataset, DatasetDict, DatasetInfo, NamedSplit

    rows = {name: [scenario.to_row() for scenario in part] for name, part in splits.items()}
    try:
        schema = chosen.schema() or pa.schema(pa.infer_type([row for part in rows.values() for row in part]))
        tables = {name: pa.Table.from_pylist(each, schema) for name, each in rows.items()}
    except pa.ArrowException as error:
        raise InputError(f"A column of the catalogue has values of two kinds ({error}). Make them alike.") from None
    named = {"catalog": os.fspath(source)} if isinstance(source, str | os.PathLike) else {}
    about = _LOADED + json.dumps(named | asdict(reading), default=dict)
    return DatasetDict({name: Dataset(each, DatasetInfo(about), NamedSplit(name)) for name, each in tables.items()})


def loaded_with(dataset: object) -> Record:
    """The `catalog` and its reading, if `load_catalog` made this dataset or one that it was derived from."""
    about = getattr(dataset, "description", None)
    with suppress(ValueError):  # datasets of several catalogues were joined
        if isinstance(about, str) and about.startswith(_LOADED):
            return json.loads(about.removeprefix(_LOADED))
    return {}
