"""Tells a complete checkpoint from one that a kill or a full disk cut short.

A complete one has a seal: `checkpoint.json`, which is written last and lists the other files with their sizes.
"""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .formats import CHECKPOINT_SEAL, Record
from .ownership import ARGUMENTS, CHECKPOINT, named, remove, saved_by_trl
from .reading import read_json
from .upgrade import upgraded_seal

SEAL = CHECKPOINT_SEAL.name


def seal(folder: Path, record: Mapping[str, Any], users_files: Collection[Path]) -> None:
    """Call last, once every rank has written its part. `users_files` are those that the folder held before."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != ARGUMENTS]
    files = [path for path in files if path not in users_files]
    for path in files:
        flush(path)
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    CHECKPOINT_SEAL.write(folder, {**record, "files": sizes})
    flush(folder / SEAL)


def is_trls(folder: Path) -> bool:
    """Whether `GRPOTrainer` itself saved this checkpoint. It writes its state last, and so the rest is whole."""
    state = folder / "trainer_state.json"
    return not (folder / SEAL).exists() and state.is_file() and bool(state.stat().st_size) and saved_by_trl(folder)


def read_seal(folder: Path) -> Record:
    """A checkpoint of TRL's has none, and is taken to fit any run."""
    if not is_trls(folder):
        return upgraded_seal(CHECKPOINT_SEAL.read(folder), folder)
    return {
        "step": read_json(folder / "trainer_state.json")["global_step"],
        "has_optimizer": (folder / "optimizer.pt").exists() or any(folder.glob("global_step*")),
        "identity": {},
        "settings": {"config": {}, "recipe": {}},
        "widens": True,
        "logs": {},
    }


def files_of(folder: Path) -> list[Path]:
    """What a run wrote into a checkpoint, whole or not."""
    names = CHECKPOINT_SEAL.read(folder)["files"] if CHECKPOINT_SEAL.is_in(folder) else []
    listed = {folder / name for name in names}
    return sorted({*named(folder, CHECKPOINT), *listed.intersection(folder.rglob("*"))})


def discard(folder: Path) -> None:
    remove(files_of(folder), folder)
    with suppress(OSError):  # it holds the user's own files
        folder.rmdir()


def is_timed(folder: Path) -> bool:
    return CHECKPOINT_SEAL.is_in(folder) and bool(CHECKPOINT_SEAL.read(folder).get("timed"))


def rotate(run: Path, keep: int | None, best: str | None) -> None:
    """`save_total_limit`, which spares the latest and the best. The Trainer would take `checkpoint-5-mine` too.

    A timed checkpoint takes no other's place, and goes as soon as there is a later one.
    """
    own = [path for path in by_step(run).values() if files_of(path)]
    timed = [path for path in own if is_timed(path) and not is_same(path, best)]
    for path in {*timed} - {*own[:1]}:
        discard(path)
    if keep and keep > 0 and (own := [path for path in own if path not in timed]):
        spared = {own[0], *(path for path in own if is_same(path, best))}
        others, room = [path for path in own if path not in spared], max(keep - len(spared), 0)
        for path in others[room:]:
            discard(path)


def is_same(folder: Path, other: str | None) -> bool:
    return other is not None and folder.resolve() == Path(other).resolve()


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def damage(folder: Path) -> str | None:
    """Why a run cannot carry on from this checkpoint, if it cannot."""
    if is_trls(folder):
        return None
    if not (folder / SEAL).is_file() or not (folder / SEAL).stat().st_size:
        return "it was never finished"
    for name, size in CHECKPOINT_SEAL.read(folder)["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{name} is missing or has changed"
    return None


def by_step(run: Path) -> dict[int, Path]:
    """A run's checkpoint folders, whole or not, the newest first."""
    folders = (path for path in run.glob("checkpoint-*") if path.is_dir())
    found = {int(m[1]): path for path in folders if (m := re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", path.name))}
    return dict(sorted(found.items(), reverse=True))
