"""The report as a page: one file that holds its data and its scripts, or served, and sent what has changed."""

import os
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from secrets import token_hex
from threading import Lock

from ...errors import InputError
from ...evaluation.results import Folder
from ...storage.files import write_text
from ...storage.formats import REPORT as NAME
from ...storage.formats import Record, is_report
from ...terminal import printable, say_once, short_names
from ..server import Routes, chart_library, embedded, render, script
from .rewards import describe_arms
from .run import Run

MOST_BYTES = 10_000_000
KEPT_VERSIONS = 100  # which share nearly all of their data. A page with an older one is sent everything
_FOR_THE_PAGE = 200_000  # bytes, beside the chart library and the data
_SCRIPTS = ("dom", "charts", "deals", "episodes", "tree", "gaps", "results", "live", "report")


class Report:
    def __init__(self, folders: Sequence[Path], waits: bool = False) -> None:
        """With `waits`, a folder may be one in which nothing has begun yet."""
        self._runs = list(map(Run, folders, short_names(folders)))
        for run in self._runs:
            if not (waits or run.has_begun()):
                raise InputError(
                    f"{run.path} holds no run or evaluation. Pass the output folder of one that has begun, or wait for "
                    "it with --serve."
                )
        self._charts = chart_library()
        self._room = MOST_BYTES - _FOR_THE_PAGE - len(self._charts.encode())
        self._compared: Record | None = None
        self._folders: dict[Run, Folder | None] = {}
        self._times_read: dict[Run, int] = {}  # when each was last taken into the comparison

    def data(self) -> Record:
        runs = [run.describe(self._room // len(self._runs)) for run in self._runs]
        return {"runs": runs, "comparison": self._comparison() if len(runs) > 1 else None}

    def _comparison(self) -> Record | None:
        """Worked out again only when a folder has changed."""
        if changed := [run for run in self._runs if self._times_read.get(run) != run.times_read]:
            self._folders |= {run: run.to_compare() for run in changed}
            self._compared = describe_arms([folder for folder in self._folders.values() if folder])
            self._times_read |= {run: run.times_read for run in changed}
        return self._compared

    def html(self, live: Record | None = None) -> str:
        """`live` is what a page that is served begins with."""
        scripts = [self._charts, script(*_SCRIPTS)]
        return render("report.html", scripts, data=embedded(live or self.data()))


def write_report(folders: Sequence[Path], output: Path) -> None:
    """Only a report is ever replaced."""
    report = Report(folders)
    try:
        if os.path.lexists(output) and not is_report(output):
            raise InputError(f"{output} is your own and no report, so it stays. Name another file with --output.")
        if output.suffix.lower() in (".json", ".jsonl"):  # which a run may yet need
            raise InputError(f"A report is a web page, and {output} is named as data. End --output with .html.")
        write_text(output.resolve(), report.html())
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None


def leave_report(folder: Path, announce: bool = True) -> None:
    """At the end of a run, whose results are safe whatever happens here."""
    try:
        write_report([folder], folder / NAME)
    except Exception as error:  # noqa: BLE001 (the report can be made again, and the run cannot)
        cause = error if isinstance(error, InputError) else repr(error)
        say_once(f"No report was written: {cause} `negotiation-trl report` tries again.")
    else:
        if announce:
            announce_report(folder / NAME)


def announce_report(path: Path) -> None:
    print(f"The report is {printable(str(path))}")


class _Versions:
    """What open pages have been sent of a run that is still going."""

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

    def changes(self, body: Record) -> str:
        with self._lock:
            known = self._sent.get(str(body.get("version")))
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
