"""Serves the report of a run that is still going."""

from collections.abc import Sequence
from pathlib import Path
from threading import Lock

from ..web.server import Routes
from .episodes import embedded
from .page import Report


def report_routes(folders: Sequence[Path]) -> Routes:
    report, lock = Report(folders), Lock()

    def page(_: object) -> str:
        with lock:
            return report.html(live=True)

    def data(_: object) -> str:
        with lock:
            return embedded(report.data())

    return {("GET", "/"): page, ("GET", "/report.json"): data}
