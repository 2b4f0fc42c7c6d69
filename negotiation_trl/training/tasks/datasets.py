"""Reads the kinds of dataset that TRL takes (a table, a transformed one, a stream), and their `privileged_context`."""

import hashlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

import torch.utils.data
from datasets import Dataset, IterableDataset

from ...errors import InputError, located
from ...protocols import Advice, AsyncEnvironment, Feedback, Row
from ...storage.formats import Record

Rows: TypeAlias = Dataset | IterableDataset
PRIVILEGED = "privileged_context"  # a column: what the teacher knows of a row, and the policy does not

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


def each_row(dataset: Dataset) -> Iterator[Row]:
    """Much faster than the table's own iteration, which formats one row at a time."""
    if dataset.format["type"]:  # a transform may be written for one row, and a format may give no dict
        yield from dataset
        return
    for batch in dataset.iter(1000):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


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


def check_privileged_context(name: str, dataset: Rows) -> bool:
    """Whether it has any."""
    found = False
    for number, value in enumerate(column(dataset, PRIVILEGED), 1):
        with located(f"`{name}`, row {number}"):
            found |= bool(_as_text(value))
    return found


def with_privileged_context(environment: AsyncEnvironment, row: Row) -> AsyncEnvironment:
    text = _as_text(row.get(PRIVILEGED))
    return _Privileged(environment, text) if text else environment


def after_privileged_context(feedback: Feedback, row: Row) -> Feedback:
    """For feedback that does not come from the environment."""
    text = _as_text(row.get(PRIVILEGED))
    return _beginning_with(text, feedback) if text else feedback


def _as_text(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # an empty cell
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"`{PRIVILEGED}` is a {type(value).__name__}. It must be a text, or empty.")
    return str(value).strip()


@dataclass(frozen=True)
class _Privileged:
    """The same environment, whose feedback begins with the text."""

    environment: AsyncEnvironment
    text: str

    def __getattr__(self, name: str) -> Any:
        return getattr(self.environment, name)

    def feedback(self, group: Sequence[Any], max_chars: int | None = None) -> Feedback:
        own = self.environment.feedback(group, max_chars and max(max_chars - len(self.text), 1))
        return _beginning_with(self.text, own)


def _beginning_with(text: str, own: Feedback) -> Feedback:
    def after_it(feedback: str) -> str:
        return f"{text}\n\n{feedback}".strip()

    by_turn = own.by_turn and tuple(
        Advice(after_it(each.text), each.weight) if each else Advice(text) for each in own.by_turn
    )
    return Feedback(after_it(own.text), own.has_demonstration, by_turn)
