"""`progress_RANK.pt`: what a checkpoint needs beside the Trainer's own files.

It holds plain containers and tensors, so that it loads with `weights_only` and without this package.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..errors import located
from .formats import Format, Record
from .upgrade import upgraded_progress

PROGRESS = Format("progress_{rank}.pt", version=3)
_OWN_KEYS = ("format_version", "unlogged", "averages", "buffer")


@dataclass(frozen=True)
class Progress:
    unlogged: dict[str, list[float]]  # metrics since the last log
    states: dict[str, Record]  # of the parts that have a `state_dict`, by their stored names
    averages: dict[str, dict[str, torch.Tensor]]  # this rank's share of each moving average
    buffer: Sequence[Record]  # the micro-batches of a batch that is still being used


def write_progress(folder: Path, rank: int, progress: Progress) -> None:
    own = {"unlogged": progress.unlogged, "averages": progress.averages, "buffer": progress.buffer}
    torch.save(PROGRESS.stamped(own | progress.states), folder / PROGRESS.name.format(rank=rank))


def read_progress(
    folder: Path, rank: int, to_device: Callable[[Record], Record], pack: Callable[[list[Record], int, Record], Record]
) -> list[Progress]:
    """That of each rank that saved. Only this rank's has its buffer. `pack` is for `upgraded_progress`."""
    ranks: list[Progress] = []
    while (path := folder / PROGRESS.name.format(rank=len(ranks))).exists():
        with located(path):
            stored = PROGRESS.checked(torch.load(path, "cpu", weights_only=True, mmap=True))
        buffer = [to_device(each) for each in stored["buffer"] if len(ranks) == rank]
        stored = upgraded_progress(stored | {"buffer": buffer}, pack)
        states = {name: state for name, state in stored.items() if name not in _OWN_KEYS}
        ranks.append(Progress(stored["unlogged"], states, stored["averages"], stored["buffer"]))
    return ranks
