"""Reads the text, JSON and YAML files that users bring or keep, up to a size for each kind."""

import json
import os
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from bs4 import UnicodeDammit

from ..errors import InputError, located
from ..terminal import say_once

MEGABYTE = 1_000_000
YAML_MEGABYTES, JSON_MEGABYTES, LOG_MEGABYTES = 1, 1000, 4000
_LONGEST_LINE = 100 * MEGABYTE  # that is read by itself
MOST_YAML_VALUES = 100_000  # with its aliases spelled out
_TEXT, _NULL, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))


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


def read_text(path: Path, megabytes: int) -> str:
    """From UTF-8, Windows-1252, or UTF-16 with its byte-order mark. Every line ends in a line feed."""
    with opened(path, megabytes) as file:
        return _rest_of(file, path, megabytes)


def _rest_of(file: BinaryIO, path: Path, megabytes: int, begun: bytes = b"") -> str:
    data = begun + file.read(os.fstat(file.fileno()).st_size or megabytes * MEGABYTE + 1)  # a pipe has no size
    check_size(path, len(data), megabytes)
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup, str(decoded.original_encoding)
    if not text:
        return ""
    if "\0" in text or decoded.contains_replacement_characters or not encoding.startswith(("utf", "windows-1252")):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if encoding == "windows-1252":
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
    """A line at a time, for as long as each is a value in UTF-8. Whatever follows is read whole."""
    with opened(path, LOG_MEGABYTES) as file:
        number, is_ours = 0, False
        while line := file.readline(_LONGEST_LINE):
            number += 1
            if line.isspace():
                continue
            try:
                value = _JSON.decode(line.removeprefix(BOM_UTF8).decode())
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


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    labels: Container[str] = ()  # keys whose values are text, whatever they look like

    def construct_scalar(self, node: Any) -> str:
        """Joins the two halves of an escaped emoji, which PyYAML leaves apart."""
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"line {key.start_mark.line + 1}: put quotes around text that starts with a brace.")
            if key.value in seen:
                raise InputError(f"line {key.start_mark.line + 1}: `{key.value}` is given twice. Keep one.")
            seen.add(key.value)
            if key.value in self.labels and isinstance(value, yaml.ScalarNode) and value.tag != _NULL:
                value.tag = _TEXT
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases let a few lines stand for billions of values."""
        waiting = [node]
        for each in waiting:
            if isinstance(each, yaml.MappingNode):
                waiting += [value for _, value in each.value]
            elif isinstance(each, yaml.SequenceNode):
                waiting += each.value
            if len(waiting) > MOST_YAML_VALUES:
                raise InputError(f"it holds more than {MOST_YAML_VALUES:,} values. Check its aliases.")
        return super().construct_document(node)


def _number(loader: _Loader, node: yaml.ScalarNode) -> float | str:
    if re.search(r"\d:", text := loader.construct_scalar(node)):
        return text
    if node.tag.endswith("float"):
        return loader.construct_yaml_float(node)
    return int(text) if text.lstrip("+-").isdecimal() else loader.construct_yaml_int(node)


# YAML 1.1 takes 3e-6 for a string, 010 for eight, 8:30 for 510, and a run's name such as 2026-01-31 for a date.
_FLOAT = re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, "-+.0123456789")
_Loader.add_constructor("tag:yaml.org,2002:int", _number)
_Loader.add_constructor("tag:yaml.org,2002:float", _number)
_Loader.yaml_constructors["tag:yaml.org,2002:timestamp"] = _Loader.construct_yaml_str


class _AsTyped(_Loader):
    """Every scalar is text, but for a mapping's value that is empty or null."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        node = super().compose_node(parent, index)
        is_value = isinstance(index, yaml.Node) or parent is None
        if isinstance(node, yaml.ScalarNode) and node.tag != _MERGE and not (is_value and node.tag == _NULL):
            node.tag = _TEXT
        return node


def read_as_typed(path: Path) -> Iterator[tuple[str, Any]]:
    """The documents of a YAML or JSON file, each with its place. What may be a label, such as 9.50, stays text."""
    if path.suffix.lower() in (".yaml", ".yml"):
        yield str(path), _read_yaml(path, _AsTyped)
    else:
        yield from json_values(read_text(path, JSON_MEGABYTES), path, _JSON_AS_TYPED)


def _read_yaml(path: Path, loader: type[_Loader]) -> Any:
    text = read_text(path, YAML_MEGABYTES)
    with located(path):
        try:
            return yaml.load(text, loader)
        except InputError:
            raise
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else "?"
            raise InputError(
                f"not valid YAML at line {line}: {error.problem}. Indent with spaces, and quote text that has a colon."
            ) from None
        except (yaml.YAMLError, ValueError, LookupError, RecursionError) as error:  # as for `!!int x`
            raise InputError(f"not valid YAML: {' '.join(str(error).split())}") from None


def read_yaml_mapping(path: Path, labels: Container[str] = ()) -> dict[str, Any]:
    """The value of a key in `labels` stays as it was typed, at any depth: a run may be called 1.10."""
    if not isinstance(value := _read_yaml(path, type("Loader", (_Loader,), {"labels": labels})), dict):
        raise InputError(f"{path}: it must hold `key: value` pairs.")
    return value
