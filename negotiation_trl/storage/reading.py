"""Reads the text, JSON, YAML and datasets that users bring or keep, up to a size for each kind."""

import json
import os
import re
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from charset_normalizer import from_bytes
from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ..errors import InputError, located
from ..terminal import listing, say_once

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

MEGABYTE = 1_000_000
YAML_MEGABYTES, JSON_MEGABYTES, LOG_MEGABYTES = 1, 1000, 4000
_LONGEST_LINE = 100 * MEGABYTE  # that is read by itself
MOST_YAML_VALUES = 100_000  # with its aliases spelled out
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NO_DATA = ("", ".md", ".rst")
# What YAML 1.2 takes for text, though people, and the YAML 1.1 that TRL reads, do not mean it so.
_NOT_TEXT = {"bool": re.compile("yes|no|on|off", re.I), "float": re.compile(r"[-+]?\.\d+[eE]\d+")}


@contextmanager
def opened(path: Path, megabytes: int) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            check_size(path, os.fstat(file.fileno()).st_size, megabytes)
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None


def check_size(path: Path, size: int, megabytes: int) -> None:
    if size > megabytes * MEGABYTE:
        raise InputError(f"{path} is over the limit of {megabytes} MB for its kind. Check the path, or cut it down.")


def files_in(folder: Path, suffixes: Container[str]) -> list[Path]:
    """Those of these kinds, by name. A notice names the others, unless they are hidden or documentation."""
    found = [each for each in sorted(folder.glob("[!.~]*")) if each.is_dir() or each.suffix.lower() not in _NO_DATA]
    files = [each for each in found if each.is_file() and each.suffix.lower() in suffixes]
    if files and (others := {*found} - {*files}):
        say_once(f"In {folder}, these are not read: {listing(each.name for each in sorted(others))}.")
    return files


def read_text(path: Path, megabytes: int) -> str:
    """From UTF-8, Windows-1252, or UTF-16 with its byte-order mark. Every line ends in a line feed."""
    with opened(path, megabytes) as file:
        return _rest_of(file, path, megabytes)


def _rest_of(file: BinaryIO, path: Path, megabytes: int, begun: bytes = b"") -> str:
    data = begun + file.read(os.fstat(file.fileno()).st_size or megabytes * MEGABYTE + 1)  # a pipe has no size
    check_size(path, len(data), megabytes)
    # The first encoding that fits wins. Judged by its looks, UTF-8 with many symbols may lose to its own mojibake.
    match = from_bytes(
        data, steps=1, chunk_size=1, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if match.encoding == "cp1252":
        say_once(f"{path} is not UTF-8, so it is read as Windows-1252.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0][:40]!r} is given twice")
    return mapping


_JSON = json.JSONDecoder(object_pairs_hook=_unique)
_JSON_AS_TYPED = json.JSONDecoder(object_pairs_hook=_unique, parse_float=str)
_NOT_SPACE = re.compile(r"\S")


@contextmanager
def _as_json() -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error}).") from None


def parse_json(text: str) -> Any:
    with _as_json():
        return _JSON.decode(text)


def read_json(path: Path) -> Any:
    text = read_text(path, JSON_MEGABYTES)
    with located(path):
        return parse_json(text)


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place, for error messages, and its value. Other tools may have indented them, or made them a list."""
    for place, value in _streamed(path):
        if isinstance(value, list):
            yield from ((f"{place}, entry {number}", each) for number, each in enumerate(value, 1))
        else:
            yield place, value


def _streamed(path: Path) -> Iterator[tuple[str, Any]]:
    """A line at a time, for as long as each is one value, as this package writes them. The rest is read whole."""
    with opened(path, LOG_MEGABYTES) as file:
        number, is_ours = 0, False
        while line := file.readline(_LONGEST_LINE):
            number += 1
            if line.isspace():
                continue
            try:
                value = _JSON.decode(line.decode())
            except (ValueError, RecursionError):
                break
            is_ours = is_ours or b'{"format_version"' in line[:20]
            yield f"{path}, line {number}", value
        rest = _rest_of(file, path, LOG_MEGABYTES, begun=line) if line else ""
    try:
        yield from json_values(rest, path, line=number)
    except InputError:
        if not (is_ours and rest.startswith("{") and "\n" not in rest):
            raise
        say_once(f"The last line of {path} was cut short, and is left out.")  # as a kill leaves it


def json_values(text: str, path: Path, decoder: json.JSONDecoder = _JSON, line: int = 1) -> Iterator[tuple[str, Any]]:
    """Those that follow one another in the text, each with the line on which it begins."""
    counted, end = 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        with located(place := f"{path}, line {line}"), _as_json():
            value, end = decoder.raw_decode(text, found.start())
        yield place, value


def read_as_typed(path: Path) -> Iterator[tuple[str, Any]]:
    """The documents of a YAML or JSON file, each with its place. What may be a label, such as 9.50, stays text."""
    if path.suffix.lower() in (".yaml", ".yml"):
        yield str(path), read_yaml(path, labels=None)
    else:
        yield from json_values(read_text(path, JSON_MEGABYTES), path, _JSON_AS_TYPED)


def read_yaml_mapping(path: Path, labels: Container[str] = ()) -> dict[str, Any]:
    """The value of a key in `labels` stays as it was typed, at any depth: a run may be called 1.10."""
    if not isinstance(value := read_yaml(path, labels), dict):
        raise InputError(f"{path}: it must hold `key: value` pairs.")
    return value


def read_yaml(path: Path, labels: Container[str] | None = ()) -> Any:
    """With no `labels`, everything is one."""
    text, yaml = read_text(path, YAML_MEGABYTES), YAML(typ="safe", pure=True)
    with located(path):
        try:
            root = yaml.compose(text)
            for node, key in _scalars(root):
                _retag(node, key, is_label=labels is None or key in labels)
            return root and yaml.constructor.construct_document(root)
        except InputError:
            raise
        except MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else "?"
            raise InputError(
                f"not valid YAML at line {line}: {error.problem}. Indent with spaces, and quote text that has a colon."
            ) from None
        except (YAMLError, ValueError, LookupError, AssertionError, RecursionError) as error:  # as for `!!int x`
            raise InputError(f"not valid YAML: {' '.join(str(error).split())}") from None


def _scalars(root: object) -> Iterator[tuple[ScalarNode, str | None]]:
    """Each with the key whose value it is."""
    waiting: list[tuple[object, str | None]] = [(root, None)]
    for node, key in waiting:
        if isinstance(node, ScalarNode):
            yield node, key
        elif isinstance(node, SequenceNode):
            waiting += [(each, None) for each in node.value]
        elif isinstance(node, MappingNode):
            seen = set()  # ruamel.yaml's own check passes over a mapping that has a `<<`
            for name, value in node.value:
                line = name.start_mark.line + 1
                if not isinstance(name, ScalarNode):
                    raise InputError(f"line {line}: put quotes around text that starts with a brace.")
                if name.value in seen:
                    raise InputError(f"line {line}: `{name.value}` is given twice. Keep one.")
                seen.add(name.value)
                waiting += [(name, None), (value, name.value)]
        if len(waiting) > 2 * MOST_YAML_VALUES:  # aliases let a few lines stand for billions
            raise InputError(f"it holds more than {MOST_YAML_VALUES:,} values. Check its aliases.")


def _retag(node: ScalarNode, key: str | None, is_label: bool) -> None:
    """A label and a date are text, unless a key was given no value."""
    kind = str(node.tag).rpartition(":")[2]
    if kind == "timestamp" or (is_label and kind != "merge" and (kind != "null" or key is None)):
        kind = "str"
    elif kind == "str" and not node.style:
        kind = next((name for name, pattern in _NOT_TEXT.items() if pattern.fullmatch(node.value)), kind)
    node.tag = re.sub(r"\w+$", kind, str(node.tag))
    # The two halves of an escaped emoji become one character.
    node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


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
