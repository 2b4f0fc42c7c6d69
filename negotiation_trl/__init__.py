"""Teach a language model to negotiate, by GRPO and self-distillation (SDPO) on top of TRL.

Train with `NegotiationTrainer` and `NegotiationConfig`, on products from `load_catalog` or on an `Environment` of your
own. Measure the result with `evaluate`, and put it to work with `Negotiator`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .protocols import Environment, Message, Player, Reply, Request, Step, Unavailable

if TYPE_CHECKING:
    from .environments.clients import HttpClient, OpenEnvClient
    from .environments.service import json_action
    from .games.catalogs import load_catalog
    from .games.game import Game
    from .games.moves import Action, Form
    from .games.state import State, View
    from .run.evaluate import evaluate
    from .run.run import Run
    from .training.config import NegotiationConfig
    from .training.trainer import NegotiationTrainer
    from .ui.negotiator import Negotiator

__version__ = "0.3.0"
__all__ = [
    "Action",
    "Environment",
    "Form",
    "Game",
    "HttpClient",
    "Message",
    "NegotiationConfig",
    "NegotiationTrainer",
    "Negotiator",
    "OpenEnvClient",
    "Player",
    "Reply",
    "Request",
    "Run",
    "State",
    "Step",
    "Unavailable",
    "View",
    "evaluate",
    "json_action",
    "load_catalog",
]

# Imported on first use, so that commands which need no torch start at once.
_HOMES = {
    **dict.fromkeys(["Action", "Form"], ".games.moves"),
    **dict.fromkeys(["State", "View"], ".games.state"),
    "Game": ".games.game",
    "HttpClient": ".environments.clients",
    "NegotiationConfig": ".training.config",
    "NegotiationTrainer": ".training.trainer",
    "Negotiator": ".ui.negotiator",
    "OpenEnvClient": ".environments.clients",
    "Run": ".run.run",
    "evaluate": ".run.evaluate",
    "json_action": ".environments.service",
    "load_catalog": ".games.catalogs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
