"""Keeps the ranks in touch while they play against servers.

A rank that has played its share would otherwise sit in a collective, which times out if another waits long enough for
a server. Nor could the first rank say that the run is waiting, or a signal to one rank end the wait of another.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from threading import Event, Thread
from typing import Any

import torch.distributed
from transformers import TrainingArguments

from ...players.outages import WAITS, never
from .spending import Counts, Spending
from .status import Status
from .termination import Termination, let_gloo_finish_at_exit

INTERVAL = 0.5  # seconds


@dataclass(frozen=True)
class _Report:
    done: bool
    waiting: str | None
    signal: int
    used: Counts


class RollCall:
    def __init__(
        self, args: TrainingArguments, needed: bool, status: Status, termination: Termination, spending: Spending
    ) -> None:
        """All ranks build it together."""
        self._needed, self._ranks = needed, args.world_size
        self._status, self._termination, self._spending = status, termination, spending
        self._group = None
        if needed and self._ranks > 1:  # its own, since the samplers use the default one meanwhile
            self._group = torch.distributed.new_group(backend="gloo", timeout=timedelta(seconds=args.ddp_timeout))
            let_gloo_finish_at_exit()

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Returns once every rank has played."""
        if not self._needed:
            yield
            return
        done, termination = Event(), self._termination
        thread = Thread(target=self._call_until_all_are_done, args=[done], daemon=True)
        WAITS.called_off = lambda: bool(termination.heard or termination.agreed)
        thread.start()
        patience: float | None = 2 * INTERVAL  # a rank that has crashed does not wait for the others
        try:
            yield
            for usage in self._spending.usages.values():
                usage.wait_for_answers()
            patience = None
        finally:
            done.set()
            thread.join(patience)
            WAITS.called_off = never

    def _call_until_all_are_done(self, done: Event) -> None:
        while True:
            is_done = done.wait(INTERVAL)
            reports = self._exchange(_Report(is_done, WAITS.reason, self._termination.heard, self._spending.own()))
            self._termination.agreed = max(each.signal for each in reports)
            self._status.note_waiting(next((each.waiting for each in reports if each.waiting and not each.done), None))
            if all(each.done for each in reports):
                self._spending.settle([each.used for each in reports])
                return
            self._spending.record([each.used for each in reports])

    def _exchange(self, own: _Report) -> list[_Report]:
        reports: list[Any] = [own] * self._ranks
        if self._ranks > 1:
            torch.distributed.all_gather_object(reports, own, self._group)
        return reports
