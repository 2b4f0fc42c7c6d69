"""What every export shares: a folder that appears whole or not at all, and that a kill does not block."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ...errors import InputError, on_full_disk
from ...storage.files import check_folder, write_json
from ...storage.reading import read_json

_DRAFT = re.compile(r"\.\d+\.partial")
_LOCK, _MOVED = ".lock", ".moved.json"  # in a draft


def check_new(folder: Path) -> None:
    """What an export that was killed has left does not count."""
    check_folder(folder)
    if folder.exists() and {*folder.iterdir()} - {*_left_behind(folder)}:
        raise InputError(f"{folder} is not empty. Name a new --output-dir.")


def _left_behind(folder: Path) -> list[Path]:
    """Drafts, after the files that had already moved out of them."""
    drafts = [path for path in folder.glob(".*.partial") if _DRAFT.fullmatch(path.name) and path.is_dir()]
    moved = [(draft, name) for draft in drafts if (draft / _MOVED).exists() for name in read_json(draft / _MOVED)]
    gone = {name for draft, name in moved if not (draft / name).exists()}
    return [*(path for path in folder.glob("*") if path.name in gone and path.is_file()), *drafts]


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives a folder to write in, whose files move into `folder` if all goes well."""
    check_new(folder)
    for path in _left_behind(folder):
        if path.is_dir():
            _lock(path).release()
            shutil.rmtree(path)
        else:
            path.unlink()
    draft = folder / f".{os.getpid()}.partial"
    with on_full_disk():
        draft.mkdir(parents=True)
        lock = _lock(draft)
        try:
            yield draft
            check_new(folder)  # an export takes minutes
            names = [path.name for path in draft.iterdir() if path.name != _LOCK]
            write_json(draft / _MOVED, names)
            for name in names:
                (draft / name).rename(folder / name)
        finally:
            lock.release()
            shutil.rmtree(draft)


def _lock(draft: Path) -> BaseFileLock:
    """The operating system's, so it goes with a process that dies. Some file systems have none."""
    lock = FileLock(draft / _LOCK, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another export is writing in {draft.parent}. Wait for it, or name a new --output-dir."
        ) from None
    except OSError:
        pass
    return lock
