"""One run at a time in a folder. The lock is the operating system's, so it goes with a process that dies."""

import atexit
import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accelerate.utils import gather_object
from filelock import BaseFileLock, FileLock, Timeout
from transformers import TrainingArguments

from ..errors import InputError, on_full_disk
from ..terminal import say_once
from ..ui.report.page import NAME as REPORT
from . import ownership
from .formats import RUN, STATUS, USAGE

NAME = ".negotiation-trl.lock"
_DRAFTS = rf"({RUN.name}|{STATUS.name}|{USAGE.name}|{REPORT}|README\.md)\.\d+\.partial"  # which a kill leaves
_held: dict[Path, BaseFileLock] = {}


def take(args: TrainingArguments) -> None:
    """All ranks call this together, and the first holds the lock. Taking it again does nothing."""
    refusal = None
    try:
        if args.should_save:
            with on_full_disk():
                _acquire(Path(args.output_dir))
    except InputError as error:
        refusal = str(error)
    if refusal := next(filter(None, gather_object([refusal])), None):
        raise InputError(refusal)


def check(args: TrainingArguments) -> None:
    """Refuses a folder that another process is using, and leaves it as it is."""
    was_held = Path(args.output_dir).resolve() in _held
    if any(gather_object([Path(args.output_dir, NAME).exists()])):
        take(args)
        if not was_held:
            release(args)


def release(args: TrainingArguments) -> None:
    _let_go(Path(args.output_dir).resolve())


@contextmanager
def released_on_error(args: TrainingArguments) -> Iterator[None]:
    try:
        yield
    except BaseException:
        release(args)
        raise


def _let_go(folder: Path) -> None:
    if lock := _held.pop(folder, None):
        with suppress(OSError):  # while it is held: filelock accepts no lock on a file that has been removed
            (folder / NAME).unlink()
        lock.release()


def _acquire(folder: Path) -> None:
    if folder.resolve() in _held:
        return
    folder.mkdir(parents=True, exist_ok=True)
    # A soft lock is a file's mere presence, which would outlast a machine that was taken away.
    lock = FileLock(folder / NAME, timeout=0, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{folder} is in use by another run{_holder(folder)}. Wait for it, end it, or choose another `output_dir`."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        say_once(f"The file system of {folder} has no locks, so a second run there would not be noticed.")
    else:
        _held[folder.resolve()] = lock
        atexit.register(_let_go, folder.resolve())
        ownership.remove(ownership.named(folder, _DRAFTS), folder)


def _holder(folder: Path) -> str:
    with suppress(InputError, KeyError):
        if (status := STATUS.read(folder))["state"] in ("running", "waiting"):
            return f" (process {status['pid']} on {status['host']})"
    return ""
