"""The files that the package stores: each one's name and version, and the one way in which it is read and written."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, check_count, located
from .files import append_json_lines, whole, write_json
from .reading import MEGABYTE, parse_json, read_json

Record = dict[str, Any]  # JSON


@dataclass(frozen=True)
class Format:
    name: str
    version: int = 1

    def exists(self, folder: Path) -> bool:
        return (folder / self.name).exists()

    def is_in(self, folder: Path) -> bool:
        """Whether this package wrote it, and not a user who chose the same name."""
        try:
            with (folder / self.name).open("rb") as file:
                first = file.readline(MEGABYTE)
        except OSError:
            return False
        return not first or b'"format_version"' in first

    def foreign(self, folder: Path) -> list[Path]:
        """The user's file of this name, if there is one."""
        return [folder / self.name] if self.exists(folder) and not self.is_in(folder) else []

    def stamped(self, record: Mapping[str, object]) -> Record:
        return {"format_version": self.version, **record}

    def checked(self, stored: object) -> Record:
        """Refuses what is no JSON object, or was written by a later release."""
        if not isinstance(stored, dict):
            raise InputError("expected a JSON object.")
        found = 1 if stored.get("format_version") is None else whole(stored["format_version"])
        check_count("format_version", found)
        if found > self.version:
            raise InputError(
                f"`format_version` is {found!r}, and this release reads up to {self.version}. Upgrade the package."
            )
        return stored


@dataclass(frozen=True)
class Document(Format):
    """A JSON file."""

    marks: tuple[str, ...] = ()  # keys that a user's own file of this name would not have

    def is_in(self, folder: Path) -> bool:
        try:
            stored = read_json(folder / self.name)
        except InputError:
            return False
        return isinstance(stored, dict) and {"format_version", *self.marks} <= stored.keys()

    def read(self, folder: Path) -> Record:
        """Empty if there is no such file."""
        if not self.exists(folder):
            return {}
        stored = read_json(folder / self.name)
        with located(folder / self.name):
            return self.checked(stored)

    def write(self, folder: Path, record: Mapping[str, object]) -> None:
        write_json(folder / self.name, self.stamped(record))


class Log(Format):
    """A JSON Lines file, which may be large, and may still be growing."""

    def read(self, folder: Path) -> Iterator[Record]:
        return (record for record, _, _ in self.scan(folder / self.name))

    def scan(self, path: Path, start: int = 0) -> Iterator[tuple[Record, int, int]]:
        """Each record, with the bytes at which its line starts and ends. An unfinished last line is left for later."""
        if not path.exists():
            return
        with path.open(encoding="latin-1", newline="") as file:  # a character for each byte, and any line ending
            file.seek(start)
            for line in file:
                begin, start = start, start + len(line)
                if line.startswith(("\xff\xfe", "\xfe\xff")):
                    raise InputError(f"{path} is UTF-16, in which a reader cannot seek. Save it as UTF-8.")
                if line.strip():
                    try:
                        with located(f"{path}, byte {begin}"):
                            text = line.encode("latin-1").decode("utf-8-sig", errors="replace")
                            record = self.checked(parse_json(text))
                    except InputError:
                        if line.endswith(("\n", "\r")):
                            raise
                        return
                    yield record, begin, start

    def append(self, folder: Path, records: Iterable[Mapping[str, object]]) -> None:
        append_json_lines(folder / self.name, map(self.stamped, records))


MODEL_RECORD = Document("negotiation.json", marks=("prompts",))
FINGERPRINT = Document("fingerprint.json", marks=("ids",))
OWN_BASE = "base_as_trained"  # in an adapter's folder: what lies under it, if no name loads that
RUN = Document("run.json", marks=("versions", "config"))
STATUS = Document("status.json")
USAGE = Document("server_usage.json", marks=("servers",))
CHECKPOINT_SEAL = Document("checkpoint.json", marks=("identity", "files"))
EVALUATION = Document("eval.json", marks=("settings",))
EXPLOIT = Document("exploit.json", marks=("opponent", "takes"))
PENDING_EVALUATION = Document("eval.pending.json", marks=("settings",))  # the settings, until eval.json holds them

METRICS, EVAL_METRICS = Log("metrics.jsonl"), Log("eval_metrics.jsonl")
EPISODES, EVAL_EPISODES = Log("episodes.jsonl"), Log("eval_episodes.jsonl")
ALERTS = Log("health.jsonl")
GAP_SAMPLES = Log("credit.jsonl")
BASELINE_REWARDS = Log("baselines.jsonl")
RUN_LOGS = [METRICS, EPISODES, EVAL_METRICS, EVAL_EPISODES, ALERTS, GAP_SAMPLES, BASELINE_REWARDS]


REPORT = "report.html"


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(4096)
    return head.startswith(b"<!doctype html>") and b"<title>negotiation-trl report</title>" in head
