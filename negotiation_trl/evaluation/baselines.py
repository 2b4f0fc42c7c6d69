"""The scripts that a report shows beside a model, and how they are logged."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from ..games.setup import GameSetup
from ..players.spec import PlayerSpec
from ..protocols import Player
from ..rollout.episodes import Episode, in_batches
from ..storage.formats import Record

Keys = Sequence[tuple[int, int]]  # each is a scenario's index, and which of its episodes


def baselines_for(game: GameSetup, opponents: Sequence[PlayerSpec], repeats: int) -> tuple[dict[str, Player], int]:
    """The scripts, and their episodes for each scenario. Nothing is spent on a server or on a user's own player."""
    if any(spec.kind in ("server", "object") for spec in opponents):
        return {}, 0
    free = all(spec.kind == "script" for spec in opponents)
    return {name: game.stand_in(name) for name in game.baselines()}, repeats if free else 1


def play_baselines(
    scripts: Mapping[str, Player], keys: Keys, batch_size: int, play: Callable[[Player, Keys], Sequence[Episode]]
) -> Iterator[Record]:
    for name, script in scripts.items():
        for some in in_batches(keys, batch_size):
            for (group, _), episode in zip(some, play(script, some), strict=True):
                yield {"player": name, "group": group, "reward": episode.environment.result.reward}
