"""A run that stops in the middle of an evaluation saves its step, and so has to evaluate it when it is resumed."""

from collections.abc import Mapping
from typing import Any

from trl import GRPOTrainer

from ...storage.formats import Record


class OwedEvaluation:
    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer, self._is_owed = trainer, False

    def state_dict(self) -> Record:
        return {"evaluation": self._trainer.control.should_evaluate}  # which the Trainer clears once it has evaluated

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._is_owed = state["evaluation"]

    def make_up(self) -> None:
        if self._is_owed and self._trainer.args.eval_strategy != "no":
            self._trainer._determine_best_metric(self._trainer.evaluate(), None)
        self._is_owed = False
