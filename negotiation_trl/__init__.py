"""Teach a language model to bargain, with GRPO and SDPO on top of TRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .evaluation.evaluate import evaluate
    from .game.catalog import load_catalog
    from .training.config import NegotiationConfig
    from .training.trainer import NegotiationTrainer

__version__ = "0.1.0"
__all__ = ["NegotiationConfig", "NegotiationTrainer", "evaluate", "load_catalog"]

# Imported on first use, so that commands which need no torch start at once.
_HOMES = {
    "NegotiationConfig": ".training.config",
    "NegotiationTrainer": ".training.trainer",
    "evaluate": ".evaluation.evaluate",
    "load_catalog": ".game.catalog",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
