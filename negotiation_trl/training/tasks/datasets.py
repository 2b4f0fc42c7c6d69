"""The kinds of dataset that TRL takes: a table, a table with a transform, and a stream."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

import torch.utils.data
from datasets import Dataset, IterableDataset

from ...errors import InputError
from ...protocols import Row
from ...storage.formats import Record

Rows: TypeAlias = Dataset | IterableDataset
CHECKED_ROWS = 32  # of those that take work to make. Later ones are checked as they are played
DIGESTED_ROWS = 1000
STREAMED_ROWS, STREAMED_SECONDS = 10_000, 20  # a stream may have no end


def first_row(name: str, dataset: object) -> Row:
    if isinstance(dataset, Rows):
        for row in dataset:
            return row
    given = "an empty one" if isinstance(dataset, Rows) else f"a {type(dataset).__name__}"
    raise InputError(
        f"`{name}` must be a Dataset or an IterableDataset with at least one row, such as "
        f'load_catalog("demo")["train"], and is {given}.'
    )


def column(dataset: Rows, name: str) -> Sequence[Any]:
    """The values to check before a run, with None where a row has none."""
    if isinstance(dataset, Dataset) and not _is_transformed(dataset):
        return dataset[name] if name in dataset.column_names else [None]
    return [row.get(name) for row in islice(dataset, CHECKED_ROWS)]


def count_up_to(dataset: Rows, enough: int) -> int:
    return len(dataset) if isinstance(dataset, Dataset) else sum(1 for _ in islice(dataset, enough))


def digest_rows(dataset: Rows, in_order: bool = True) -> str | None:
    """Of every row of a table, before any transform, or of a stream's first. None if those come too slowly."""
    hashes, deadline = [], time.monotonic() + STREAMED_SECONDS
    if is_table := isinstance(dataset, Dataset):
        rows = (row for batch in dataset.with_format("arrow").iter(1000) for row in batch.to_pylist())
    for row in rows if is_table else islice(dataset, STREAMED_ROWS):
        hashes.append(hashlib.sha256(json.dumps(row, sort_keys=True, default=_in_full).encode()).digest())
        if not is_table and time.monotonic() > deadline:
            return None
    return hashlib.sha256(b"".join(hashes if in_order else sorted(hashes))).hexdigest()


def _in_full(value: Any) -> object:
    """An array's text leaves out its middle, and an image's has its address."""
    return value.tolist() if hasattr(value, "tolist") else value.tobytes() if hasattr(value, "tobytes") else str(value)


def fingerprint(dataset: Rows) -> Record:
    """Tells one set of rows from another. `digest` is of a sample as it is played, and None if that is drawn anew at
    each reading."""

    def digest() -> str:
        if isinstance(dataset, Dataset):
            sample = dataset[:: max(len(dataset) // DIGESTED_ROWS, 1)]
        else:
            sample = list(islice(dataset, CHECKED_ROWS))
        return hashlib.sha256(json.dumps(sample, default=lambda value: type(value).__name__).encode()).hexdigest()

    first = digest()
    is_steady = (isinstance(dataset, Dataset) and not _is_transformed(dataset)) or digest() == first
    is_table = isinstance(dataset, Dataset)
    return {
        "count": len(dataset) if is_table else None,
        "digest": first if is_steady else None,
        "whole_digest": digest_rows(dataset) if is_steady or is_table else None,
    }


def _is_transformed(dataset: Dataset) -> bool:
    return dataset.format["type"] == "custom"


class WholeStream(torch.utils.data.IterableDataset[Row]):
    """All ranks read it alike. Accelerate would give each other files of a stream, and so tear groups apart."""

    def __init__(self, stream: IterableDataset) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[Row]:
        return iter(self._stream)

    def set_epoch(self, epoch: int) -> None:
        self._stream.set_epoch(epoch)
