"""Adds up what a run has asked of hosted players, over all its ranks and launches."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainingArguments

from ...players.usage import COUNTS, Usage
from ...storage.files import refuse_to_replace
from ...storage.formats import USAGE, Record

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
