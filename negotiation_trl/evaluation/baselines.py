"""The scripts that a report shows beside a model, and how they are logged."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from ..game.episode_log import FORMAT_VERSION
from ..game.reward import Role
from ..players.scripted_buyers import LinearBuyer, NaiveBuyer
from ..players.scripted_seller import ScriptedSeller
from ..players.spec import PlayerSpec
from ..protocols import Player
from ..rollout.play import play
from .match import Match


def baselines_for(role: Role, opponents: Sequence[PlayerSpec], repeats: int) -> tuple[dict[str, Player], int]:
    """The scripts, and their episodes for each product. Nothing is spent on a server or on a user's own player."""
    if any(spec.kind in ("server", "object") for spec in opponents):
        return {}, 0
    buyers: dict[str, Player] = {"scripted:naive": NaiveBuyer(), "scripted:linear": LinearBuyer()}
    free = all(spec.kind == "script" for spec in opponents)
    return buyers if role == "buyer" else {"scripted": ScriptedSeller()}, repeats if free else 1


def baseline_record(player: str, group: int, reward: float | None, **extras: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **extras, "player": player, "group": group, "reward": reward}


def play_baselines(match: Match, opponent: PlayerSpec, repeats: int, batch_size: int) -> Iterator[dict[str, Any]]:
    scripts, repeats = baselines_for(match.game.rules.role, [opponent], repeats)
    seats = list(product(scripts, range(len(match.products)), range(repeats)))
    for start in range(0, len(seats), batch_size):
        some = seats[start : start + batch_size]
        play(batch := [match.episode(group, repeat, scripts[name]) for name, group, repeat in some])
        for (name, group, _), episode in zip(some, batch, strict=True):
            yield baseline_record(name, group, episode.environment.result.reward)
