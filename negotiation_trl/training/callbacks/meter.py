"""Adds up what happens during an optimizer step, for the Trainer's own logging."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

PHASES = ("play", "rewards", "teacher", "reference")


class StepMeter(TrainerCallback):
    def __init__(self, metrics: dict[str, list[float]]) -> None:
        self._metrics = metrics
        self._started = 0.0
        self._logged: dict[str, int] = {}  # how many values each metric had as the step began
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._sums: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = _now()
        yield
        self._seconds[name] += _now() - started

    def note(self, metrics: Mapping[str, float | None], counts: Mapping[str, int] | None = None) -> None:
        """A log has the mean of all that was noted since the last, in which a value stands `counts` times."""
        for name, value in metrics.items():
            self._metrics[name] += [math.nan if value is None else value] * ((counts or {}).get(name) or 1)

    def add(self, name: str, total: float, count: float) -> None:
        """Count toward a mean over the whole step and all ranks."""
        self._sums[name] = (self._sums[name][0] + total, self._sums[name][1] + count)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._started = _now()
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._sums.clear()
        self._logged = {name: len(values) for name, values in self._metrics.items()}
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        # Forward, backward and optimizer are one phase, because DeepSpeed steps inside the backward call.
        update = _now() - self._started - sum(self._seconds.values())
        for name, seconds in {**self._seconds, "update": update}.items():
            self._metrics[f"seconds/{name}"].append(seconds)
        ranks, peaks = zip(*gather_object([(dict(self._sums), _peak_gigabytes())]), strict=True)
        self.note({name: max(each[name] for each in peaks) for name in peaks[0]})
        for name, mean in means(ranks).items():
            # In place of TRL's own means over micro-batches, which those with no tokens would pull down.
            if name in self._metrics:
                del self._metrics[name][self._logged.get(name, 0) :]
            if mean is not None:
                self._metrics[name].append(mean)


def means(ranks: Iterable[Mapping[str, tuple[float, float]]]) -> dict[str, float | None]:
    """From each rank's sums and counts."""
    pairs = defaultdict(list)
    for sums in ranks:
        for name, pair in sums.items():
            pairs[name].append(pair)
    totals = {name: tuple(map(sum, zip(*each, strict=True))) for name, each in pairs.items()}
    return {name: total / count if count else None for name, (total, count) in totals.items()}


def _peak_gigabytes() -> dict[str, float]:
    """The GPU's in this step, and the host's since the process began."""
    peaks = {"memory/gpu_gb": torch.cuda.max_memory_allocated() / 1e9} if torch.cuda.is_initialized() else {}
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peaks["memory/host_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    return peaks


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
