"""Serves the report of a run that is still going. An open page is sent only what has changed since it last asked."""

from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from secrets import token_hex
from threading import Lock

from ...storage.formats import Record
from ..pages import embedded
from ..server import Routes
from .page import Report

KEPT_VERSIONS = 100  # which share nearly all of their data. A page with an older one is sent everything


class _Versions:
    def __init__(self, report: Report) -> None:
        self._report, self._lock = report, Lock()
        self._sent: dict[str, Record] = {}  # the latest is last

    def _latest(self) -> tuple[str, Record]:
        data = self._report.data()
        if not self._sent or data != next(reversed(self._sent.values())):
            self._sent[token_hex(8)] = data  # and not a count, which a server that is started again would repeat
        if len(self._sent) > KEPT_VERSIONS:
            del self._sent[next(iter(self._sent))]
        return next(reversed(self._sent.items()))

    def page(self, _: object) -> str:
        with self._lock:
            version, data = self._latest()
            return self._report.html(live=data | {"version": version})

    def whole(self, _: object) -> str:
        with self._lock:
            return embedded(self._report.data())

    def changes(self, body: object) -> str:
        with self._lock:
            known = self._sent.get(str(body.get("version"))) if isinstance(body, dict) else None
            version, data = self._latest()
            return embedded({"version": version, "changes": list(changes(known, data))})


def report_routes(folders: Sequence[Path]) -> Routes:
    versions = _Versions(Report(folders, waits=True))
    return {
        ("GET", "/"): versions.page,
        ("GET", "/report.json"): versions.whole,
        ("POST", "/changes"): versions.changes,
    }


def changes(old: object, new: object, path: tuple[str | int, ...] = ()) -> Iterator[Record]:
    """The edits that turn one JSON value into another, in order. Each sets a `value`, or splices a list."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() <= new.keys():
        for key, value in new.items():
            if key in old:
                yield from changes(old[key], value, (*path, key))
            else:
                yield {"path": (*path, key), "value": value}
    elif isinstance(old, list) and isinstance(new, list):
        matcher = SequenceMatcher(None, list(map(_identity, old)), list(map(_identity, new)), autojunk=False)
        for kind, old_start, old_end, start, end in matcher.get_opcodes():
            if kind == "equal":
                for at, before in enumerate(old[old_start:old_end], start):
                    yield from changes(before, new[at], (*path, at))
            else:
                yield {"path": path, "at": start, "remove": old_end - old_start, "insert": new[start:end]}
    else:
        yield {"path": path, "value": new}


def _identity(item: object) -> Hashable:
    """Items with the same one are edited in place. Those with none are taken in order."""
    if isinstance(item, dict):
        return str(item.get("id", item.get("name")))
    return item if isinstance(item, Hashable) else None
