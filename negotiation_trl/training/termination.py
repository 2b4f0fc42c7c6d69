"""Turns SIGTERM into a request to stop at the end of the step, on which all ranks agree."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

EXIT_CODE = 128 + signal.SIGTERM


class Termination(TrainerCallback):
    """transformers' own handler saves in the middle of a step, on whichever ranks have had the signal."""

    def __init__(self) -> None:
        self.heard = self.agreed = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Ends by exiting, if the signal came."""
        self.heard = self.agreed = False
        main = threading.current_thread() is threading.main_thread()  # no other may set a handler
        before = signal.signal(signal.SIGTERM, self._hear) if main else None
        try:
            yield
        finally:
            if main:
                signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
        if self.heard or self.agreed:
            raise SystemExit(EXIT_CODE)

    def _hear(self, *args: Any) -> None:
        self.heard = True

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.agreed = any(gather_object([self.heard]))
        control.should_training_stop |= self.agreed

    on_save = on_evaluate = on_step_end
