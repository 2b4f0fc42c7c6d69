"""A game's scenarios as the datasets that the trainer takes."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..catalog.loading import Reading
from .game import DEFAULT, Game
from .registry import make_game

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict


class _Unnamed(str):
    """Tells the released default from the same name, given on purpose."""


USUAL_CATALOG = _Unnamed("amazon")


def or_usual(catalog: object, game: Game) -> object:
    """Where the user named no catalogue, the game's own."""
    return game.default_catalog if isinstance(catalog, _Unnamed) else catalog


def load_catalog(
    source: "str | os.PathLike[str] | Dataset | list[dict[str, Any]]",
    *,
    validation_size: int = 0,
    columns: Mapping[str, str] | str | None = None,
    decimal: str | None = None,
    list_price: str = "highest",
    test_split: str = "first",
    skip_incomplete: bool = False,
    game: str = DEFAULT,
) -> "DatasetDict":
    """Load products as the splits `train`, `test` and, if asked for, `validation`.

    Args:
        source: "amazon" (downloaded once), "demo" (generated), a `Dataset`, a list of rows, or a CSV, TSV, JSON,
            JSON Lines, Parquet or xlsx file or a folder of them.
        validation_size: How many products to take from the end of the train split, for tuning.
        columns: What your columns are called, such as `{"title": "Name", "cost": "Wholesale price"}`.
        decimal: "point" or "comma". Needed only where a price such as `1.299` is in doubt.
        list_price: For Amazon records, "highest" (the larger of the listed and the highest price) or "listed".
        test_split: Whether the "first" or the "last" products of the shuffled catalogue are the test set.
        skip_incomplete: Leave out and name the rows that lack a title, a list price or a cost.
        game: With "multi_issue", the rows are that game's scenarios, and `source` is "demo", "casino", "item_pools",
            a list of scenarios, or a file or folder of them.

    Example:
    ```python
    from negotiation_trl import load_catalog

    catalog = load_catalog("demo", validation_size=16)
    assert len(catalog["validation"]) == 16
    print(catalog["train"][0]["title"], catalog["train"][0]["list_price"])
    ```
    """
    reading = Reading(validation_size, columns, decimal, list_price, test_split, skip_incomplete)
    chosen = make_game(game)
    splits = chosen.split(source, reading)

    import pyarrow as pa
    from datasets import Dataset, DatasetDict

    rows = {name: [scenario.to_row() for scenario in part] for name, part in splits.items()}
    return DatasetDict({name: Dataset(pa.Table.from_pylist(each, chosen.schema())) for name, each in rows.items()})
