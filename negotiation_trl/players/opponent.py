"""The house's side of a game that a client or a person plays."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..errors import located
from ..games.rules import OTHER
from ..games.setup import GameSetup
from ..protocols import Player
from .folders import ModelRecord, locate, read_record
from .preparing import MAX_CONTEXT_LENGTH, MAX_TOKENS, Side, prepare_player
from .runs import Run
from .spec import OPPONENT_TEMPERATURE, PlayerSpec


def runs_of(opponent: object, prompts: str | None = None) -> tuple[Run, Run]:
    """Those of the guest, if `prompts` name a trained model, and of the opponent."""
    with located("the opponent"):
        return _guests_record(prompts).run, PlayerSpec.parse(opponent).recorded.run


def _guests_record(prompts: str | None) -> ModelRecord:
    return read_record(prompts) if prompts and Path(locate(prompts)).is_dir() else ModelRecord()


def prepare_opponent(
    given: object, game: GameSetup, prompts: str | None = None
) -> tuple[GameSetup, Callable[[], Player]]:
    """The game with both sides' prompts, and the opponent's loader. `prompts` are the guest's, or a trained model."""
    role = OTHER[game.rules.role]
    recorded = _guests_record(prompts)
    guests = recorded.prompts_or(game.prompts) if recorded.prompts else game.prompts.changed(prompts)
    with located(f"the {role}"):
        spec = PlayerSpec.parse(given)
        # No token tree, whose cache lasts as long as the event loop: here, for good.
        side = Side(role, OPPONENT_TEMPERATURE, MAX_TOKENS, MAX_CONTEXT_LENGTH, token_tree=False)
        load, _ = prepare_player(spec, side, game)
        return replace(game, prompts=guests.with_side(role, spec.prompts(game.prompts)), persona=spec.persona), load
