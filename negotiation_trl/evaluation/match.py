"""What an evaluation plays. A match is checked when it is made, and loads its players only if there is more to play."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..functions import identity_of
from ..games.rules import Role
from ..games.splits import Scenario
from ..protocols import Player
from ..rollout.episodes import Episode, play
from ..storage.formats import Record
from .baselines import Keys
from .metrics import Measured

if TYPE_CHECKING:
    from ..players.remote import RemotePlayer


class Match(ABC):
    scenarios: Sequence[Scenario]
    repeats: int  # episodes for each scenario
    settings: Record  # of the players and the game, as eval.json has them

    @abstractmethod
    def load(self) -> dict[Role, "RemotePlayer"]:
        """Loads the players, and returns those that are servers."""

    @abstractmethod
    def episode(self, index: int, repeat: int, stand_in: Player | None) -> Episode:
        """`stand_in` takes the scored side's place."""

    @abstractmethod
    def record(self, episode: Episode, **extras: object) -> Record: ...

    @abstractmethod
    def measured(self, episode: Episode, record: Record) -> Measured: ...

    @abstractmethod
    def findings(self, played: Sequence[Measured]) -> Record:
        """What eval.json holds beside the metrics."""

    @abstractmethod
    def own_code(self) -> dict[str, object]:
        """The players, environment and reward function, by their settings. None for what is not the user's own."""

    def identities(self) -> dict[str, str | None]:
        """Call before they play, which may change them."""
        return {name: identity_of(each) for name, each in self.own_code().items() if each is not None}

    def baselines(self) -> tuple[dict[str, Player], int]:
        """The scripts to set beside the scored side, and their episodes for each scenario."""
        return {}, 0

    def play(self, stand_in: Player | None, keys: Keys) -> list[Episode]:
        play(episodes := [self.episode(index, repeat, stand_in) for index, repeat in keys])
        return episodes


def describe_scenarios(scenarios: Sequence[Scenario]) -> Record:
    text = json.dumps([scenario.to_row() for scenario in scenarios], default=str)
    return {"count": len(scenarios), "digest": hashlib.sha256(text.encode()).hexdigest()}
