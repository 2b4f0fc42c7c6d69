"""Tells a whole checkpoint from one that a kill or a full disk cut short."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..evaluation.eval_folder import differences
from ..files import read_stored, write_json

FORMAT_VERSION = 1
SEAL = "checkpoint.json"
UNNEEDED = "training_args.bin"  # a run can carry on without it


def seal(folder: Path, record: Mapping[str, Any]) -> None:
    """Call last, once every rank has written its part."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != UNNEEDED]
    for path in files:
        flush(path)
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    write_json(folder / SEAL, {"format_version": FORMAT_VERSION, **record, "files": sizes})
    flush(folder / SEAL)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def read_seal(folder: Path) -> dict[str, Any]:
    return read_stored(folder / SEAL, FORMAT_VERSION)


def damage(folder: Path) -> str | None:
    """Why a run cannot carry on from this checkpoint, if it cannot."""
    if not (folder / SEAL).is_file() or not (folder / SEAL).stat().st_size:
        return "it was never finished"
    for name, size in read_seal(folder)["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{name} is missing or has changed"
    return None


def by_step(run: Path) -> dict[int, Path]:
    """A run's checkpoint folders, whole or not, the newest first."""
    found = {
        int(m[1]): path for path in run.glob("checkpoint-*") if (m := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    return dict(sorted(found.items(), reverse=True))


def check_resumable(folder: Path, identity: Mapping[str, Any]) -> None:
    """Refuse another game, catalogue or start. What `identity` does not know yet is not compared."""
    record = read_seal(folder)
    if not record["has_optimizer"]:
        raise InputError(f"{folder} was saved with `save_only_model`, so no run can carry on from it. Start a new one.")
    then = record["identity"]
    shared = [key for key in identity if key in then]
    found = differences({key: then[key] for key in shared}, {key: identity[key] for key in shared})
    if listing := "; ".join(found):
        raise InputError(
            f"{folder} and this run differ: {listing}. Resume with the checkpoint's settings, which are in run.json, "
            "or start a new run with it as the model."
        )
