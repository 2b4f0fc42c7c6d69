"""Loads the rows of a task that is no game, as they are."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset


def load_splits(
    name: str, config: str | None = None, streaming: bool = False
) -> "dict[str, Dataset | IterableDataset]":
    """From the Hub, a folder or a file, whose rows are the split `train`."""
    from datasets import load_dataset
    from datasets.exceptions import DatasetsError

    path = Path(name).expanduser()
    where = {"path": str(path.absolute().parent), "data_files": path.name} if path.is_file() else {"path": name}
    try:
        return load_dataset(**where, name=config, streaming=streaming)
    except (DatasetsError, OSError, ValueError) as error:
        raise InputError(f"cannot load {name}. {error.__cause__ or error}") from None
    except StopIteration:
        raise InputError(f"{name} is empty.") from None
