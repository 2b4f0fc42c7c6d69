"""Writes the files that users keep, so that a kill or a full disk leaves them readable."""

import inspect
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import InputError
from ..terminal import say_once


def check_folder(path: Path) -> None:
    if any(each.is_file() for each in [path, *path.parents]):
        raise InputError(f"{path} cannot be an output folder, because a file is in the way. Name another.")


def refuse_to_replace(files: Sequence[Path], writer: str, setting: str) -> None:
    if files:
        names = ", ".join(sorted(path.name for path in files))
        raise InputError(
            f"{files[0].parent} holds {names}, which {writer} would replace and did not write. Move what you want to "
            f"keep, or choose another {setting}."
        )


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    """Write whole or not at all."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            draft.write_text(text, encoding="utf-8", newline="\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A write that fails names no file, which the message for a full disk needs."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def as_stored(value: object) -> Any:
    """What `value` will be once it is written as JSON and read back. What JSON has no word for becomes text."""
    return json.loads(json.dumps(value, default=_as_text), parse_constant=str)


def _as_text(value: object) -> str:
    if inspect.isfunction(value):  # its own text holds an address
        return value.__name__
    return type(value).__name__ if hasattr(value, "reply") else str(value)  # a player's own text may hold a key


def append_json_lines(path: Path, values: Iterable[object]) -> None:
    with writing(path):
        mend_last_line(path)
        with path.open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(value, allow_nan=False) + "\n" for value in values))


def mend_last_line(path: Path) -> None:
    """End a log's last line if it is whole, and drop it if a kill or a full disk cut it short."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb+") as file:
        file.seek(-1, os.SEEK_END)
        if file.read(1) == b"\n":
            return
        file.seek(0)
        (last,) = deque(file, maxlen=1)
        try:
            json.loads(last)
        except ValueError:
            if last.startswith(b"{"):  # anything else was not written here, and stays
                say_once(f"The last line of {path} was cut short, and is dropped.")
                file.truncate(file.tell() - len(last))
                return
        file.write(b"\n")


def whole(value: Any) -> Any:
    """pandas writes 6 back as 6.0 where its column has a gap."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def library_versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"negotiation-trl": __version__}
    for name in ("torch", "transformers", "trl", "accelerate", "peft", "datasets", "deepspeed"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
