"""Writes report.html: one file that holds its data, its script and its chart library."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from ..errors import InputError
from ..files import write_text
from ..formats import Record
from ..terminal import printable, say_once, short_names
from ..web.pages import asset, render
from .comparison import describe_arms
from .episodes import embedded
from .run import Run

MOST_BYTES = 10_000_000
_FOR_THE_PAGE = 200_000  # bytes, beside the chart library and the data
NAME = "report.html"
_SCRIPTS = [f"{name}.js" for name in ("dom", "charts", "deals", "episodes", "credit", "results", "live", "report")]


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
        self._charts = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
        self._room = MOST_BYTES - _FOR_THE_PAGE - len(self._charts.encode())
        self._compared: tuple[list[int], Record | None] = [], None

    def data(self) -> Record:
        runs = [run.describe(self._room // len(self._runs)) for run in self._runs]
        return {"runs": runs, "comparison": self._comparison() if len(runs) > 1 else None}

    def _comparison(self) -> Record | None:
        if (readings := [run.readings for run in self._runs]) != self._compared[0]:
            self._compared = readings, describe_arms([each for run in self._runs if (each := run.to_compare())])
        return self._compared[1]

    def html(self, live: Record | None = None) -> str:
        """`live` is what a page that is served begins with."""
        scripts = [self._charts, "".join(map(asset, _SCRIPTS))]
        return render("report.html", scripts, data=embedded(live or self.data()))


def write_report(folders: Sequence[Path], output: Path) -> None:
    html = Report(folders).html()
    try:
        write_text(output, html)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>negotiation-trl report</title>" in file.read(4096)


def default_output(folder: Path) -> Path:
    if (path := folder / NAME).is_file() and not is_report(path):
        raise InputError(f"{path} is your own, so it stays. Move it, or name another file with --output.")
    return path


def leave_report(folder: Path, announce: bool = True) -> None:
    """At the end of a run, whose results are safe whatever happens here."""
    try:
        write_report([folder], default_output(folder))
    except Exception as error:  # noqa: BLE001 (the report can be made again, and the run cannot)
        cause = error if isinstance(error, InputError) else repr(error)
        say_once(f"No report was written: {cause} `negotiation-trl report` tries again.")
    else:
        if announce:
            announce_report(folder / NAME)


def announce_report(path: Path) -> None:
    print(f"The report is {printable(str(path))}")
