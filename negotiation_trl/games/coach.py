"""What `feedback: coach` asks of a game's coach."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..errors import InputError
from ..protocols import Player
from ..storage.formats import MODEL_RECORD, Record
from .state import State

if TYPE_CHECKING:
    from .lessons import Lesson
    from .setup import GameSetup

T = TypeVar("T")
COACH = "coach:"  # and a run's folder: its coach, as a player
LEAST_TURNS = 100  # that a coach must have seen before it gives advice
BROKEN_RULE = -1.0  # its reward
LEAST_REGRET = 0.02  # below this a move is as good as the best, for all that a coach can tell
FULL_REGRET = 0.2  # from here on advice has its full weight


@dataclass(frozen=True)
class Correction:
    """The coach's word on a turn that it would have played otherwise. The episode log holds these fields."""

    regret: float  # the reward that the move is thought to have lost
    advice: str  # what the teacher reads
    weight: float  # of the teacher's view of this turn

    @classmethod
    def of(cls, regret: float, advice: str) -> "Correction | None":
        weight = min(regret / FULL_REGRET, 1.0)
        return cls(round(regret, 4), advice, round(weight, 4)) if regret > LEAST_REGRET else None


Review = list[Correction | None]  # an entry for each turn of the scored side


class Coach(Protocol):
    """Learns from the episodes of all ranks, and draws nothing by chance, so it is the same on each."""

    def learn(self, episodes: Iterable[State]) -> None: ...

    def review(self, episodes: Sequence[State]) -> list[Review] | None:
        """None as long as it has seen too little."""

    def lessons(self, game: "GameSetup", scenarios: Sequence[Any], seed: int) -> Iterator["Lesson"]:
        """For a warm start: endless replies that follow random advice, which teach reading and no strategy."""

    def fitted(self) -> Record | None:
        """All that it needs to play, to be saved with the model."""

    def saved(self, folder: str) -> Player:
        """One that plays by what a run's coach had fitted."""

    def state_dict(self) -> Record: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def saved_coach(folder: str, build: Callable[[Record], T]) -> T:
    """Made from what a run's coach had `fitted`."""
    path = Path(folder).expanduser()
    if not (fitted := MODEL_RECORD.read(path).get("coach")):
        raise InputError(
            f"{folder!r} holds no coach. Name the folder or a checkpoint of a run with `feedback: coach` that has "
            f"played {LEAST_TURNS} turns or more, as in coach:runs/quickstart."
        )
    try:
        return build(fitted)
    except (TypeError, ValueError, LookupError):
        raise InputError(
            f"{path / MODEL_RECORD.name}: its `coach` is not as a run saves it for this game. Check `game`, or take "
            "the file from a checkpoint."
        ) from None
