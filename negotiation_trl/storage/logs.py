"""An index of episode logs that may be large, and may still be growing."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..errors import InputError, located
from ..terminal import progress
from .formats import EPISODES, Record

T = TypeVar("T")
Range = tuple[float, float]
Place = tuple[str | None, int | None, int]  # a group's dataset, step and number


@dataclass(slots=True, eq=False)
class Group:
    """Where a group's episodes lie, and what is needed to choose among groups."""

    dataset: str | None  # None in training
    step: int | None
    number: int
    game: str
    role: str  # the one that is scored
    range: Range | None  # of its rewards
    lines: list[tuple[Path, int]] = field(default_factory=list)
    rewards: list[float | None] = field(default_factory=list)
    kinds: list[Hashable] = field(default_factory=list)  # one for each episode, for whoever counts them

    @property
    def place(self) -> Place:
        return self.dataset, self.step, self.number

    def read(self, convert: Callable[[Record], T]) -> Iterator[T]:
        for path, start in self.lines:
            with located(f"{path}, byte {start}"):
                if not (found := next(EPISODES.scan(path, start), None)):
                    raise InputError("the log was cut short while it was being read. Try again.")
                yield convert(found[0])


class EpisodeIndex:
    """Holds no episode. Reading again takes only what has been added."""

    def __init__(
        self,
        folder: Path,
        pattern: str,
        reward_range: Callable[[Record], Range | None],
        kind_of: Callable[[Record], Hashable] = lambda record: None,
    ) -> None:
        self._folder, self._pattern, self._reward_range, self._kind_of = folder, pattern, reward_range, kind_of
        self._groups: dict[tuple[object, ...], Group] = {}
        self._read_to: dict[Path, tuple[int, bytes]] = {}

    def groups(self) -> list[Group]:
        if any(_before(path, end) != tail for path, (end, tail) in self._read_to.items()):  # a resume has cut the log
            self._groups, self._read_to = {}, {}
        for path in sorted(self._folder.glob(self._pattern)):
            self._read_on(path)
        return list(self._groups.values())

    def _read_on(self, path: Path) -> None:
        end = self._read_to.get(path, (0,))[0]
        try:
            with progress(None, f"Reading {path}", _size(path) - end, unit="B") as bar:
                for record, start, after in EPISODES.scan(path, end):
                    self._add(record, path, start)
                    bar.update(after - end)
                    end = after
        finally:  # so that the lines before a bad one are not counted twice
            self._read_to[path] = end, _before(path, end)

    def _add(self, record: Record, path: Path, start: int) -> None:
        number = record.get("group", -start - 1)  # a person's game is a group by itself
        game, role = str(record.get("game") or "price"), str(record.get("role") or "buyer")
        key = record.get("dataset"), record.get("step"), number, game, role
        if key not in self._groups:
            self._groups[key] = Group(*key, self._reward_range(record))
        group = self._groups[key]
        group.lines.append((path, start))
        group.rewards.append(record.get("reward"))
        group.kinds.append(self._kind_of(record))


def by_evaluation(held_out: Sequence[Group]) -> dict[str, dict[int, list[Group]]]:
    """A run's held-out groups by dataset and step, without an evaluation that is only partly written."""
    found: dict[str, dict[int, list[Group]]] = {}
    for group in held_out:
        found.setdefault(str(group.dataset), {}).setdefault(group.step or 0, []).append(group)
    for by_step in found.values():
        if len(by_step[max(by_step)]) < len(by_step[min(by_step)]):
            del by_step[max(by_step)]
    return found


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # a new run has cleared it
        return 0


def _before(path: Path, end: int) -> bytes:
    """The last bytes that were read, which change if the log is cut and written again."""
    try:
        with path.open("rb") as file:
            file.seek(max(end - 256, 0))
            return file.read(min(end, 256))
    except FileNotFoundError:
        return b""
