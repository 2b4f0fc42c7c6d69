"""What a model's run played and trained on, and how that follows the model into a command."""

import json
import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..functions import digest_of, find_own_function
from ..games.own_reward import OwnReward
from ..games.registry import DEFAULTS, SETTINGS, find_game, make_game
from ..games.rules import BOTH, DEFAULT, READER, Role
from ..games.setup import GameSetup
from ..games.splits import Reading, short_hash
from ..protocols import Row
from ..storage.formats import CHECKPOINT_SEAL, EPISODES, RUN, Record
from ..terminal import say_once

NONE = "none"  # in place of a run's `game_reward` or `budget_ratio`: the game's own, or the catalogue's
READING = [each.name for each in fields(Reading)]
_OF_ONE_SOURCE = ["columns", "decimal", "skip_incomplete", "validation_size"]
SHIPPED_CATALOGS = ("demo", "amazon", "casino", "item_pools")
_DEFAULTS = DEFAULTS | asdict(Reading())


@dataclass(frozen=True)
class Run:
    """`settings` are named as the flags are. Of a model that does not say how it was trained, they are empty."""

    model: str = ""
    settings: Record = field(default_factory=dict)
    digest: str | None = None  # of its `game_reward` or `environment`
    identities: str = ""  # of what it trained on, with spaces between them
    folder: Path | None = None  # of a run from before those were recorded, whose log has to tell

    @classmethod
    def of(cls, model: str, folder: Path, stored: Record) -> "Run":
        """`stored` is the negotiation.json in `folder`."""
        game = {"game": stored.get("game") or DEFAULT}
        if run := stored.get("run"):
            kinds = {"settings": dict, "trained_on": str}
            if not isinstance(run, dict) or not all(isinstance(run.get(key), kind) for key, kind in kinds.items()):
                raise InputError(f"the `run` in the record of {model} is damaged. Copy that file from a checkpoint.")
            return cls(model, game | run["settings"], run.get("digest"), run["trained_on"])
        place = folder.resolve().parent if re.fullmatch(r"checkpoint-\d+|warm_start", folder.resolve().name) else folder
        if RUN.is_in(place):
            return cls(model, game | _settings_in(RUN.read(place)), folder=place)
        played = CHECKPOINT_SEAL.read(folder)["identity"]["game"] if CHECKPOINT_SEAL.is_in(folder) else {}
        return cls(model, game | _only([*SETTINGS, "game_reward"], played))

    def to_record(self) -> Record | None:
        if not self.role and not self.is_of_an_environment:
            return None
        trained_on = " ".join(sorted(self.trained_on))
        return {"settings": self.settings, "digest": self.digest, "trained_on": trained_on}

    @property
    def role(self) -> Role | None:
        """A model of both sides is taken for a buyer, unless it is told otherwise."""
        role = self.settings.get("role")
        return "buyer" if role == BOTH else role

    @property
    def is_of_an_environment(self) -> bool:
        return "environment" in self.settings

    @cached_property
    def trained_on(self) -> frozenset[str]:
        if self.folder is None or self.is_of_an_environment:
            return frozenset(self.identities.split())
        game = make_game(self.settings["game"]).catalog
        rows = (record.get("product") or record.get("scenario") for record in EPISODES.read(self.folder))
        played = list({game.case(row) for row in rows if row})
        with suppress(InputError):  # the whole train split, which a warm start sees, if the catalogue is as it was
            train = game.split(self.catalog, Reading(**_only(READING, self.settings)))["train"] if self.catalog else []
            whole = game.seen_in(train)
            if all(game.is_among(whole, each) for each in played):
                return whole
        return game.seen_in(played)

    @cached_property
    def catalog(self) -> str | None:
        """Its path is relative to where training was started, which was most likely here or above the run."""
        named = self.settings.get("catalog")
        if named is None or named in SHIPPED_CATALOGS:
            return named
        here = Path(named).expanduser()
        if here.exists():
            return named
        above = (folder / here for folder in Path(self.model).resolve().parents)
        return next((str(path) for path in above if path.exists()), None)

    def complete(self, given: Record, needs_its_catalog: bool = False) -> Record:
        """`given` has the settings that a command takes, with None where the user gave none. Its `role` is the scored
        side. Returns those that the user or the run has set."""
        is_same_game = given.get("game") is None or find_game(given["game"]).name == self.settings.get("game")
        own = self.settings if is_same_game and self.is_of_an_environment == ("environment" in given) else {}
        own = {name: value for name, value in own.items() if name in given and given[name] is None}
        unfit = (
            [] if self.settings.get("role") in (given["role"], BOTH) else ["game_reward"]
        )  # it is written for the other side
        unfit += ["below_cost"] if given["role"] == "seller" else []
        unfit += ["min_turns"] if given.get("max_turns") else []
        if "catalog" in own:
            if needs_its_catalog and not self.catalog:
                raise InputError(f"{self.model} was trained on {own['catalog']}, which is not here. Pass --catalog.")
            own["catalog"] = self.catalog
        source = own.get("catalog", given.get("catalog"))
        if not isinstance(source, str | os.PathLike | None):  # it is read and split already
            unfit += READING
        elif source is None or not self.catalog or not _is_same(source, self.catalog):
            wants_validation = given.get("split") == "validation"
            unfit += [name for name in _OF_ONE_SOURCE if not (wants_validation and name == "validation_size")]
        own = without_defaults({name: value for name, value in own.items() if name not in unfit})
        for name in own.keys() & {"game_reward", "environment"}:
            self._check_function(name)
        if own:
            say_once(f"As {self.model} was trained: {as_flags(own)}")
        return {name: value for name, value in (given | own).items() if value is not None}

    def _check_function(self, name: str) -> None:
        path = self.settings[name]
        function = find_own_function(path)  # no library's function is called because a model's folder names it
        if not function or self.digest not in (None, digest_of(function)):
            cause = "has changed since" if function else "is not found in your code from here"
            other = f", or pass `{NONE}` for the game's own" if name == "game_reward" else ""
            raise InputError(
                f"{self.model} was trained with the `{name}` {path}, which {cause}. Name it with "
                f"--{name.replace('_', '-')}{other}."
            )


def row_identity(row: Row) -> str:
    """Of an environment's row."""
    return short_hash(json.dumps(dict(row), sort_keys=True, default=str))


def leading(*runs: Run) -> Run:
    """The first that knows its rules, or else the first that knows its game."""
    return max(runs, key=lambda run: (bool(run.role), bool(run.settings)))


def game_and_reading(settings: Record, reader: int = READER, **more: Any) -> tuple[GameSetup, Reading]:
    """From settings that are named as the flags are. `more` are further fields of the game."""
    settings = settings | {name: None for name in ("game_reward", "budget_ratio") if settings.get(name) == NONE}
    own_reward = OwnReward.of(settings.get("game_reward"))
    game = make_game(settings.get("game"), settings | {"reader": reader}, own_reward=own_reward, **more)
    return game, Reading(**_only(READING, settings))


def as_flags(settings: Record) -> str:
    words = []
    for name, value in settings.items():
        text = json.dumps(value) if isinstance(value, dict | list) else str(value)
        if name == "columns" and isinstance(value, dict):
            text = ",".join(f"{key}={each}" for key, each in value.items())
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [shlex.quote(text)])]
    return " ".join(words)


def describe_game(game: GameSetup, source: Record) -> str:
    """As flags. `source` says where its scenarios come from."""
    always = {"game": game.name, "role": game.rules.role, "max_turns": game.rules.max_turns}
    reward = {"game_reward": game.own_reward and game.own_reward.path}
    return as_flags(always | without_defaults(game.rule_settings | reward | source))


def without_defaults(settings: Record) -> Record:
    return {name: value for name, value in settings.items() if value != _DEFAULTS.get(name)}


def _settings_in(run: Record) -> Record:
    """From the run.json of a release that split products by their position."""
    config, recipe = run["config"], run.get("recipe", {})
    if run.get("task") == "environment":
        return {"environment": recipe.get("environment") or run["environment"], "max_turns": config["max_turns"]}
    if run.get("task") == "prompts":
        return {}
    settings = _only([*SETTINGS, "game_reward"], config)
    if "model_name_or_path" in recipe and "dataset_name" not in recipe:  # a script's catalogue is not recorded
        settings |= {"catalog": "demo"} | _only(["catalog", *READING], recipe)
    is_own = config.get("game", DEFAULT) == DEFAULT and settings.get("catalog") not in SHIPPED_CATALOGS
    return settings | ({"split_by": "position"} if is_own else {})


def _only(names: Iterable[str], settings: Record) -> Record:
    return {name: settings[name] for name in names if settings.get(name) is not None}


def _is_same(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()
