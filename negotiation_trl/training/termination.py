"""Ends all ranks together and cleanly: at the end of the step after a SIGTERM, and at exit."""

import atexit
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

EXIT_CODE = 128 + signal.SIGTERM


@cache
def let_gloo_finish_at_exit() -> None:
    """Its threads take the GIL to free a collective's tensors, which aborts a Python that has begun to shut down."""
    atexit.register(time.sleep, 1)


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
