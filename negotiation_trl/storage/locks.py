"""One writer at a time in a folder. A lock is the operating system's, so it goes with a process that dies."""

import atexit
import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ..errors import InputError, on_full_disk
from ..terminal import say_once
from . import ownership
from .files import check_folder, write_json
from .formats import REPORT, RUN, STATUS, USAGE
from .reading import read_json

NAME = ".negotiation-trl.lock"
_CUT_SHORT = rf"({RUN.name}|{STATUS.name}|{USAGE.name}|{REPORT}|README\.md)\.\d+\.partial"  # which a kill leaves
_DRAFT = re.compile(r"\.\d+\.partial")  # an export's folder, until it is whole
_LOCK, _MOVED = ".lock", ".moved.json"  # in a draft
_held: dict[Path, BaseFileLock] = {}


# A run's folder


def acquire(folder: Path) -> bool:
    """Whether this call took the lock. The process may hold it already."""
    if folder.resolve() in _held:
        return False
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = _lock(folder / NAME)
    except Timeout:
        raise InputError(
            f"{folder} is in use by another run{_holder(folder)}. Wait for it, end it, or choose another `output_dir`."
        ) from None
    if lock.is_locked:
        _held[folder.resolve()] = lock
        atexit.register(release, folder.resolve())
        ownership.remove(ownership.named(folder, _CUT_SHORT), folder)
    return lock.is_locked


def release(folder: Path) -> None:
    if lock := _held.pop(folder.resolve(), None):
        with suppress(OSError):  # while it is held: filelock accepts no lock on a file that has been removed
            (folder / NAME).unlink()
        lock.release()


def _lock(path: Path) -> BaseFileLock:
    # A soft lock is a file's mere presence, which would outlast a machine that was taken away.
    lock = FileLock(path, timeout=0, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        say_once(f"The file system of {path.parent} has no locks, so a second writer there would not be noticed.")
    return lock


def _holder(folder: Path) -> str:
    with suppress(InputError, KeyError):
        if (status := STATUS.read(folder))["state"] in ("running", "waiting"):
            return f" (process {status['pid']} on {status['host']})"
    return ""


# An export's folder, which appears whole or not at all, and which a kill does not block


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
            _lock_draft(path).release()
            shutil.rmtree(path)
        else:
            path.unlink()
    draft = folder / f".{os.getpid()}.partial"
    with on_full_disk():
        draft.mkdir(parents=True)
        lock = _lock_draft(draft)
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


def _lock_draft(draft: Path) -> BaseFileLock:
    try:
        return _lock(draft / _LOCK)
    except Timeout:
        raise InputError(
            f"Another export is writing in {draft.parent}. Wait for it, or name a new --output-dir."
        ) from None
