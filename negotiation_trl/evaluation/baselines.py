"""The scripts that a report shows beside a model, and how they are logged."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..game.episode_log import FORMAT_VERSION
from ..game.reward import Role
from ..players.scripted_seller import ScriptedSeller
from ..players.seating import SCRIPTED_BUYERS
from ..players.spec import PlayerSpec
from ..protocols import Player
from ..rollout.play import Episode, in_batches

Seats = Sequence[tuple[int, int]]  # each is a product's index, and which of its episodes


def baselines_for(role: Role, opponents: Sequence[PlayerSpec], repeats: int) -> tuple[dict[str, Player], int]:
    """The scripts, and their episodes for each product. Nothing is spent on a server or on a user's own player."""
    if any(spec.kind in ("server", "object") for spec in opponents):
        return {}, 0
    buyers: dict[str, Player] = {name: SCRIPTED_BUYERS[name]() for name in ("scripted:naive", "scripted:linear")}
    free = all(spec.kind == "script" for spec in opponents)
    return buyers if role == "buyer" else {"scripted": ScriptedSeller()}, repeats if free else 1


def play_baselines(
    scripts: Mapping[str, Player], seats: Seats, batch_size: int, play: Callable[[Player, Seats], Sequence[Episode]]
) -> Iterator[dict[str, Any]]:
    for name, script in scripts.items():
        for some in in_batches(seats, batch_size):
            for (group, _), episode in zip(some, play(script, some), strict=True):
                reward = episode.environment.result.reward
                yield {"format_version": FORMAT_VERSION, "player": name, "group": group, "reward": reward}
