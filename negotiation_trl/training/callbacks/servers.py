"""Watches a run that plays against servers: adds up what it has asked of them, and keeps its ranks in touch."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from threading import Event, Thread
from typing import Any

import torch.distributed
from transformers import TrainerCallback, TrainingArguments

from ...players.outages import WAITS, never
from ...players.usage import COUNTS, Usage
from ...storage.files import refuse_to_replace
from ...storage.formats import USAGE, Record
from ..config import let_gloo_finish_at_exit
from ..life import Status, Termination

INTERVAL = 0.5  # seconds between roll calls

Counts = Mapping[str, Counter[str]]  # by a player's label


class Spending(TrainerCallback):
    """Its file never goes back to a checkpoint: a step that a kill undid was paid for all the same."""

    def __init__(self, usages: Mapping[str, Usage], args: TrainingArguments, metrics: dict[str, list[float]]) -> None:
        self.usages, self._args, self._metrics = usages, args, metrics
        self._folder = Path(args.output_dir)
        self._written: Counts = {}
        for usage in usages.values():
            usage.share(args.process_index, args.world_size)

    def begin(self, earlier: Path | None) -> None:
        """`earlier` is the folder of the launch that this one follows."""
        path, is_own = self._folder / USAGE.name, USAGE.is_in(self._folder)
        if self.usages and not is_own and path.exists() and path.stat().st_size:
            refuse_to_replace([path], "the run", "`output_dir`")
        if earlier and USAGE.is_in(earlier):
            self.load_state_dict(USAGE.read(earlier)["servers"])
        elif is_own and self._args.should_save and not self._written:
            path.unlink()

    def own(self) -> Counts:
        """What this rank has used since the last `settle`."""
        return {label: usage.own for label, usage in self.usages.items()}

    def record(self, ranks: Sequence[Counts]) -> Counts:
        """From each rank's `own`."""
        totals = {label: sum((own[label] for own in ranks), usage.before) for label, usage in self.usages.items()}
        if self._args.should_save and totals != self._written:
            with suppress(OSError):  # the logs will report a full disk
                USAGE.write(self._folder, {"servers": _stored(totals)})
                self._written = totals
        return totals

    def settle(self, ranks: Sequence[Counts]) -> None:
        """All ranks call this with the same counts."""
        for label, total in self.record(ranks).items():
            self.usages[label].carry_on_from(total, ranks[self._args.process_index][label])

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        """Totals so far, which a mean over the steps since the last log would blur."""
        for name in COUNTS if self.usages else ():
            used = {f"opponent/{label}/usage/{name}": usage.before[name] for label, usage in self.usages.items()}
            shown = {f"usage/{name}": sum(used.values())} | (used if len(used) > 1 else {})
            self._metrics.update({key: [value] for key, value in shown.items()})

    def state_dict(self) -> Record:
        return _stored({label: usage.before for label, usage in self.usages.items()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # One server's label may be its address, which a resume can change.
        alone = len(state) == len(self.usages) == 1
        for label, usage in self.usages.items():
            used = next(iter(state.values())) if alone else state.get(label, {})
            usage.carry_on_from(usage.before | Counter(used))


def _stored(counts: Counts) -> Record:
    return {label: {name: used[name] for name in COUNTS} for label, used in counts.items()}


@dataclass(frozen=True)
class _Report:
    done: bool
    waiting: str | None
    signal: int
    used: Counts


class RollCall:
    """A rank that has played its share would otherwise sit in a collective, which times out if another waits for long.

    Nor could the first rank say that the run is waiting, or a signal to one rank end the wait of another.
    """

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
