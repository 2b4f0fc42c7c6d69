"""The games by name, with their settings, and the logs of any of them."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import InputError, check_count, check_keys, check_number, located
from ..functions import find_function
from ..storage.files import whole
from ..storage.formats import EPISODES, Record
from ..storage.reading import parse_json, read_json_lines
from .checks import check_class
from .game import DEFINED, Game
from .logs import from_record
from .multi_issue.game import MultiIssueGame
from .price.game import PriceGame
from .prompts import Prompts
from .rules import BOTH, DEFAULT, EITHER, Rules, Variety
from .setup import GameSetup
from .splits import Scenario
from .state import State

GAMES = [PriceGame.name, MultiIssueGame.name]
FLAT_OPTIONS = PriceGame.flags
_RULES = [each.name for each in fields(Rules)]
SETTINGS = [*(name for name in _RULES if name != "reader"), "min_turns", *FLAT_OPTIONS, "game_options"]
DEFAULTS = {each.name: each.default for each in (*fields(Rules), *fields(PriceGame.Options))} | {"game": DEFAULT}


def find_game(name: object) -> type[Game]:
    """A shipped one by its name, or a user's by its dotted path. A log may name it, so nothing is called."""
    found: Any = DEFINED.get(name or DEFAULT) if isinstance(name, str | None) else name
    if found is None:
        parts = str(name).replace(":", ".").split(".")
        if len(parts) == 1 or parts[0] in sys.stdlib_module_names:
            raise InputError(f"`game` is {name!r}; it must be {', '.join(GAMES)}, or the dotted path of your own.")
        if "__main__" in parts:
            raise InputError(f"{name} was defined in a script. Define it again before this call, or in a module.")
        with located("`game`"):
            found = find_function(name)
    if not (isinstance(found, type) and issubclass(found, Game)):
        raise InputError(f"`game` is {name!r:.200}, which is no subclass of negotiation_trl.Game. Name one.")
    return found


def make_game(name: object = None, settings: Mapping[str, Any] | None = None, **more: Any) -> GameSetup:
    """`settings` are named as the flags are, and may hold others too. `more` are fields of the setup."""
    given = dict(settings or {})
    variety = Variety(whole(given.get("min_turns")), given.get("first_mover") == EITHER, given.get("role") == BOTH)
    given |= dict.fromkeys(variety.settings)
    game = _with_settings(find_game(name), given)
    if variety.min_turns is not None:
        check_count("min_turns", variety.min_turns)
        check_number("min_turns", variety.min_turns, 1, game.rules.max_turns)
    if variety.both_roles:  # the game checks its options against each
        _with_settings(type(game), given | {"role": "seller"})
    return GameSetup(game, more.pop("prompts", None) or _default_prompts(game.Prompts.load), variety=variety, **more)


@cache
def _default_prompts(load: Callable[[str], Prompts]) -> Prompts:
    return load("default")


def _with_settings(kind: type[Game], settings: Mapping[str, Any]) -> Game:
    check_class(kind)
    given = {name: whole(settings[name]) for name in [*_RULES, *FLAT_OPTIONS] if settings.get(name) is not None}
    options = settings.get("game_options") or {}
    with located("`game_options`"):
        options = parse_json(options) if isinstance(options, str) else options
        if not isinstance(options, Mapping):
            raise InputError('they must be a mapping, such as {"patience": 3}.')
        if not is_dataclass(kind.Options):
            raise InputError(f"{kind.name}.Options must be a dataclass.")
        known = {each.name: each for each in fields(kind.Options)}
        if options and not known:
            raise InputError(f"{kind.name} has no `Options`. Remove them.")
        check_keys("option", options, known)
        if bare := [name for name, each in known.items() if each.default is each.default_factory is MISSING]:
            raise InputError(f"give `{bare[0]}` a default in {kind.name}.Options.")
        for name, value in options.items():
            _check_like(name, value, known[name].default)
    for name in FLAT_OPTIONS:
        if name not in kind.flags and given.pop(name, DEFAULTS[name]) != DEFAULTS[name]:
            raise InputError(f"`{name}` is a setting of the price game, and `game` is {kind.name}. Remove it.")
    rules = Rules(**{name: given.pop(name) for name in _RULES if name in given})
    try:
        return kind(rules, kind.Options(**given | dict(options)))
    except ValueError as error:  # a game's own refusal
        raise InputError(str(error)) from None


def _check_like(name: str, value: object, default: object) -> None:
    kinds = {bool: (bool,), int: (int, float), float: (int, float), str: (str,)}.get(type(default))
    if kinds and value is not None and type(value) not in kinds:
        raise InputError(f"`{name}` is {value!r}; it must be of the kind of its default, {default!r}.")


_last: tuple[object, Game, Scenario] | None = None  # the next line of a log mostly has the same, as a group does


def _as_logged(record: Record) -> tuple[Game, Scenario]:
    global _last
    kind = find_game(record.get("game"))
    if (noun := kind.Catalog.noun) not in record or not isinstance(record.get("turns"), list):
        raise InputError(f"an episode needs a `{noun}` and a list of `turns`. For another game's log, pass its --game.")
    key, known = (kind, repr(list(map(record.get, [noun, "reader", *SETTINGS])))), _last
    if known is None or known[0] != key:
        first = {"reader": 1} if record.get("reader") is None and kind.name == DEFAULT else {}
        game = _with_settings(kind, record | first)
        known = _last = key, game, game.Catalog(game).case(record[noun])
    return known[1:]


def replay(record: object, may_be_unfinished: bool = False, only_to_measure: bool = False) -> State:
    """The episode as the referee judges it now. To measure it, the log's verdict may do."""
    stored = EPISODES.checked(record)
    episode = from_record(*_as_logged(stored), stored, only_to_measure)
    if episode.ending is None and not may_be_unfinished:
        raise InputError(f"the turns stop before the episode ends. The {episode.to_move}'s reply is missing.")
    return episode


def read_log(path: Path, may_be_unfinished: bool = False, game: str | None = None) -> Iterator[tuple[Record, State]]:
    """Each record of a log as a user may have saved it, with the episode as its referee judges it now.

    With a `game`, every record must be of that game, and may be in the format of one of its public corpora.
    """
    for file in logs_in(path):
        for place, record in read_json_lines(file):
            with located(place):
                record = _of_game(game, EPISODES.checked(record)) if game else record
                episode = replay(record, may_be_unfinished)
            yield record, episode


def _of_game(name: str, record: Record) -> Record:
    kind = find_game(name)
    if not record.get("game") and PriceGame.Catalog.noun not in record and kind is not PriceGame:
        record = kind.display.adopt(record) | {"game": kind.name}
    if (found := record.get("game") or DEFAULT) != kind.name:
        raise InputError(f"this is an episode of the game {found!r}, and `game` is {name!r}. Change one of them.")
    return record


def logs_in(path: Path) -> list[Path]:
    """Of a run's or an evaluation's folder its episodes, and of any other folder all JSON files, by name."""
    if not path.is_dir():
        return [path]
    if EPISODES.exists(path):
        return [path / EPISODES.name]
    if not (files := [each for each in sorted(path.glob("[!.]*")) if each.suffix.lower() in (".json", ".jsonl")]):
        raise InputError(f"{path} holds no {EPISODES.name} and no other JSON file. Pass a log of episodes.")
    return files
