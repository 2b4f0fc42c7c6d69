"""The house's side of a game that a client or a person plays."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import located
from ..game.environment import Game
from ..game.prompts import load_prompts
from ..game.referee import Rules
from ..game.reward import OTHER
from ..protocols import Player
from .folders import locate, read_record
from .seating import MAX_CONTEXT_LENGTH, MAX_TOKENS, Seat, prepare_player
from .spec import OPPONENT_TEMPERATURE, PlayerSpec


def prepare_opponent(given: Any, rules: Rules, prompts: str | None = None) -> tuple[Game, Callable[[], Player]]:
    """The game, and the function that loads the opponent. `prompts` are the guest's, and may name a trained model."""
    role = OTHER[rules.role]
    recorded = read_record(prompts).prompts if prompts and Path(locate(prompts)).is_dir() else None
    guests = recorded or load_prompts(prompts or {})
    with located(f"the {role}"):
        spec = PlayerSpec.parse(given)
        # No token tree, whose cache lasts as long as the event loop: here, for good.
        seat = Seat(role, OPPONENT_TEMPERATURE, MAX_TOKENS, MAX_CONTEXT_LENGTH, token_tree=False)
        load, _ = prepare_player(spec, seat)
        return Game(rules, guests.with_side(role, spec.prompts(load_prompts("default"))), spec.persona), load
