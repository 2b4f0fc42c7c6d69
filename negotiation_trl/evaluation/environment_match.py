"""A model in a user's environment, on rows of any kind."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from ..environments.hosted import HostedEnvironment, MakeEnvironment, Transcript, check_maker
from ..errors import InputError, check_choice, located
from ..functions import digest_of, find_function, name_of
from ..games.registry import make_game
from ..games.rules import Role
from ..games.splits import Reading
from ..players.preparing import Side, prepare_player
from ..players.spec import PlayerSpec
from ..protocols import Conversation, Player, Row, derive_seed
from ..rollout.episodes import Episode
from ..storage.formats import Record
from ..storage.reading import load_splits
from .match import Match
from .metrics import Logged, Measured

if TYPE_CHECKING:
    from ..players.remote import RemotePlayer

_NO_ROWS = "`catalog` must hold the environment's rows: a file, a Dataset, or a list of dicts."


@dataclass(frozen=True)
class _Row:
    row: Row
    codename: str
    category: str = "any"

    def to_row(self) -> Record:
        return dict(self.row)


@dataclass
class EnvironmentMatch(Match):
    """Stored as an evaluation of a buyer whose seller is the environment, so that it is read like any other."""

    environment: MakeEnvironment | str
    scenarios: Sequence[_Row]
    spec: PlayerSpec
    side: Side
    max_turns: int
    repeats: int
    seed: int

    def __post_init__(self) -> None:
        with located("`environment`"):
            self._make = self.environment if callable(self.environment) else find_function(self.environment)
        check_maker(self._make)
        if self.spec.kind == "script" or self.spec.prompt:
            raise InputError("An environment has no scripts and no `prompt`. Name a model, a server or a `Player`.")
        game, name = make_game(), name_of(self._make)
        self._load, found = prepare_player(self.spec, self.side, game)
        described = self.side.describe(self.spec, game.prompts) | found
        limits = {"max_turns": self.max_turns, "max_context_length": self.side.max_context_length}
        self.settings = {
            "buyer": {key: value for key, value in described.items() if key != "prompt"},
            "seller": {"name": name, "persona": "neutral"},
            "game": {"role": "buyer", "environment": name, **limits},
            "environment_digest": digest_of(self._make),
        }

    def load(self) -> dict[Role, "RemotePlayer"]:
        self._player = self._load()
        return {"buyer": cast("RemotePlayer", self._player)} if self.spec.kind == "server" else {}

    def own_code(self) -> dict[str, object]:
        return {"buyer": self.spec.player, "environment": self._make}

    def episode(self, index: int, repeat: int, stand_in: Player | None) -> Episode:
        """As in training, the episodes of a row share the environment's seed."""
        row, seed = self.scenarios[index].row, derive_seed(self.seed, index)
        environment = HostedEnvironment(self._make, row, seed % 2**31, self.max_turns)
        return Episode(environment, Conversation(stand_in or self._player, derive_seed(seed, repeat)))

    def record(self, episode: Episode, **extras: object) -> Record:
        return cast(Transcript, episode.environment.result).record(**extras)

    def measured(self, episode: Episode, record: Record) -> Logged:
        return Logged(record)

    def findings(self, played: Sequence[Measured]) -> Record:
        outcomes = Counter(cast(Logged, each).record["outcome"] for each in played)
        return {"outcomes": dict(outcomes.most_common()), "audit": {}}


def load_rows(source: object, split: str, reading: Reading) -> Iterator[_Row]:
    """A file's or a lone dataset's rows are all evaluated. Of a dataset with splits, those of `split`."""
    rows = source
    if isinstance(source, str) and source in ("demo", "amazon"):
        rows = [each.to_row() for each in make_game().catalog.load_splits(source, split, reading)[split]]
    elif replace(reading, split_by="identity") != Reading():
        raise InputError("An environment's rows are read as they are. Remove the settings of a catalogue of products.")
    elif isinstance(source, str | os.PathLike):
        with located("`catalog`"):
            splits = load_splits(os.fspath(source))
        rows = splits["train"] if os.path.isfile(os.path.expanduser(source)) else splits
    if isinstance(rows, Mapping):
        check_choice("split", split, rows)
        rows = rows[split]
    number = 0
    for number, row in enumerate(rows if isinstance(rows, Iterable) else [None], 1):
        if not isinstance(row, Mapping):
            raise InputError(_NO_ROWS)
        yield _Row(row, str(number))
    if not number:
        raise InputError(_NO_ROWS)
