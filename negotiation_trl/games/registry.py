"""The games by name, and the logs of any of them. A new game is a folder beside `price`, and a line here."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from ..errors import InputError, check_choice, located
from ..storage.formats import EPISODES, Record
from ..storage.reading import read_json_lines
from .game import DEFAULT, Game, Referee
from .multi_issue.game import MultiIssueGame
from .price.game import PriceGame

GAMES: dict[str, Callable[..., Game]] = {"price": PriceGame, "multi_issue": MultiIssueGame}


def make_game(name: str | None = None, **settings: object) -> Game:
    """`settings` are the fields of `Game`."""
    check_choice("game", name or DEFAULT, GAMES)
    return GAMES[name or DEFAULT](**settings)


def game_of(episode: Referee) -> Game:
    """With its defaults, which are enough to record, show and measure an episode."""
    return _with_defaults(episode.game)


@cache
def _with_defaults(name: str) -> Game:
    return make_game(name)


def replay(record: object, may_be_unfinished: bool = False, only_to_measure: bool = False) -> Referee:
    stored = EPISODES.checked(record)
    check_choice("game", name := stored.get("game") or DEFAULT, GAMES)
    game = _with_defaults(name)
    episode = game.skim(stored) if only_to_measure else game.replay(stored)
    if episode.ending is None and not may_be_unfinished:
        raise InputError(f"the turns stop before the episode ends. The {episode.to_move}'s reply is missing.")
    return episode


def read_log(path: Path, may_be_unfinished: bool = False, game: str | None = None) -> Iterator[tuple[Record, Referee]]:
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
    record = record if record.get("game") else _with_defaults(name).adopt(record)
    if (found := record.get("game") or DEFAULT) != name:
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
