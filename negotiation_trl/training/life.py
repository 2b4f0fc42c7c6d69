"""A run's life in its folder: the lock, the signals, status.json, and what it says it has kept if it ends early."""

import os
import shlex
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..errors import InputError, on_full_disk
from ..games.own_reward import GameReward
from ..players.outages import cause_of
from ..storage import checkpoints, locks
from ..storage.formats import Record
from ..storage.run_folder import RunFolder
from ..terminal import say_once
from ..ui.report.page import leave_report
from .config import NegotiationConfig
from .output.hub import Uploader
from .plan import RunPlan, Start, resolve, says_auto

HEARTBEAT = 15.0  # seconds
_awaiting_trainer: ContextVar["Life | None"] = ContextVar("awaiting_trainer", default=None)


class Life(TrainerCallback):
    """It lasts for a `Run`, or else for each call of `train` or `evaluate`. All ranks call its methods together."""

    def __init__(self, plan: RunPlan) -> None:
        self.plan, self._start = plan, plan.start
        self.folder = RunFolder(plan.output_dir)
        self.status, self.termination, self.uploader = Status(self.folder), Termination(), Uploader(plan.config)
        self.outlasts_training = self.is_held = self.is_claimed = self.model_saved = False
        self._is_locked = self._took_lock = False

    @classmethod
    def of_trainer(cls, config: NegotiationConfig, game_reward: GameReward | None) -> "Life":
        """That of the `Run` in which the trainer is built, or else one of its own."""
        life = _awaiting_trainer.get()
        if life and life.folder.path == Path(config.output_dir):
            _awaiting_trainer.set(None)
        else:
            life = cls(resolve(config))
            if any(gather_object([(life.folder.path / locks.NAME).exists()])):  # refused now, if it is in use
                with life.held():
                    life.lock()
            life.start_as(Start.of(config, config.resume_from_checkpoint))
        life.plan, life.uploader = resolve(config, life.plan.start, life.plan.recipe, game_reward), Uploader(config)
        return life

    def start_as(self, start: Start, config: NegotiationConfig | None = None) -> None:
        self._start, self.plan = start, resolve(config or self.plan.config, start, self.plan.recipe)

    def begin_training(self, wanted: str | bool | None) -> Path | None:
        """Returns the checkpoint. `wanted` is the argument of `train`, which goes before the config's setting."""
        plan, start = self.plan, replace(self._start, resume=str(wanted)) if wanted else self._start
        start = Start.of(plan.config, wanted) if says_auto(wanted) else start
        self.plan, self.model_saved = resolve(plan.config, start, plan.recipe, plan.game_reward), False
        return self.plan.checkpoint()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """So that a launch which fails after the last step is not followed by a whole new run."""
        control.should_save |= self.plan.start.auto and state.global_step >= state.max_steps

    # The folder

    def lock(self) -> None:
        """The first rank holds it, until the outermost `held` ends."""
        if self._is_locked:
            return
        refusal = None
        try:
            with on_full_disk():
                self._took_lock = self.plan.should_save and locks.acquire(self.folder.path)
        except InputError as error:
            refusal = str(error)
        if refusal := next(filter(None, gather_object([refusal])), None):
            raise InputError(refusal)
        self._is_locked = True

    def claim(self, checkpoint: Path | None, describe: Callable[[], Record], has_trained: bool) -> None:
        """Makes the folder this run's, as it was at the checkpoint. `describe` gives run.json."""
        folder = self.folder
        # A trainer may write over its own evaluation, but not over its first run.
        untrained = self.is_claimed and not has_trained and not folder.latest()
        replaces = folder.holds(checkpoint) or self.plan.overwrite_output_dir or untrained
        if not (replaces or folder.moves_runs):
            folder.check_free()
        PartialState().wait_for_everyone()
        if self.plan.should_save:
            if not replaces:
                folder.move_aside()
            folder.begin(describe(), checkpoint)
        folder.is_ours = True
        PartialState().wait_for_everyone()
        if not all(gather_object([folder.is_visible()])):
            raise InputError(f"Not every machine sees {folder.path}. Put `output_dir` on a shared file system.")
        self.is_claimed = True

    # The end

    @contextmanager
    def around_trainer(self) -> Iterator[None]:
        """For a `Run`. Where there is no step to finish, SIGTERM is an exception, so that the status can say why."""
        self.outlasts_training, token = True, _awaiting_trainer.set(self)
        try:
            with self.held(), _handled([signal.SIGTERM], lambda number, frame: sys.exit(128 + number)):
                yield
        finally:
            self.outlasts_training = False
            _awaiting_trainer.reset(token)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Surrounds any work in the folder. The outermost one ends the run, however that comes about."""
        if self.is_held:
            yield
            return
        self.is_held = True
        try:
            with on_full_disk():
                yield
        except BaseException as error:
            if (kept := self._end(error)) and isinstance(error, InputError):
                raise InputError(f"{error} {kept}") from error
            raise
        self._end(None)

    def _end(self, error: BaseException | None) -> str | None:
        """Returns what has been kept of a run that did not finish."""
        try:
            if not self.status.is_running:
                return None
            kept = None if self.status.end(error) == "finished" else self._what_is_kept()
            if kept and not isinstance(error, InputError):  # whose message will say it
                say_once(kept)
            self.status.leave_report(announce=bool(error) or not self.outlasts_training)  # a `Run` has its summary
            return kept
        finally:
            if self._took_lock:
                locks.release(self.folder.path)
            self.is_held = self._is_locked = self._took_lock = False

    def _what_is_kept(self) -> str:
        plan, folder, latest = self.plan, self.folder, self.folder.latest()
        if self.model_saved and not plan.start.auto:
            return f"The model of step {self.status.step} is saved in {folder.path}."
        if not latest and (saved := checkpoints.by_step(folder.path)) and plan.save_only_model:
            return f"{saved[max(saved)]} holds the model, and no optimizer. Start a new run with it as the model."
        if latest:
            flags = "--resume_from_checkpoint true"
        elif plan.config.overwrite_output_dir or plan.save_only_model:  # which `auto` refuses
            flags = "--overwrite_output_dir"
        else:
            flags = "--resume_from_checkpoint auto"
        command = "the same command" if plan.start.auto else f"`{flags} --output_dir {shlex.quote(str(folder.path))}`"
        if not latest:
            return f"{folder.path} has the logs, and no checkpoint. Start again with {command}."
        return f"Step {latest.name.removeprefix('checkpoint-')} is saved in {latest}: carry on with {command}."


class Status(TrainerCallback):
    """Keeps status.json up to date."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._writes = folder, False
        self._status: Record = {}  # once the folder is this run's
        self._writing, self._ended = threading.Lock(), threading.Event()
        self._ended.set()
        self._began = 0, 0.0  # the step and the time
        self.stopped_by: str | None = None  # the health check that has stopped training
        self.stopped_for: str | None = None  # its reason

    @property
    def is_running(self) -> bool:
        return not self._ended.is_set()

    @property
    def step(self) -> int:
        return self._status["step"]

    def begin(self, args: TrainingArguments, step: int) -> None:
        """Call once the folder is claimed."""
        if not self.is_running:
            self._ended, self._writes = threading.Event(), args.should_save
            max_steps = args.max_steps if args.max_steps > 0 else None
            self._status = {"state": "running", "cause": None, "reason": None, "step": step, "max_steps": max_steps}
            self._write(seconds_per_step=None, step_time=None, host=socket.gethostname(), pid=os.getpid())
            threading.Thread(target=self._beat, args=[self._ended], daemon=True).start()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._began, self.stopped_by, self.stopped_for = (state.global_step, time.monotonic()), None, None
        self._write(step=state.global_step, max_steps=state.max_steps)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        pace = (time.monotonic() - self._began[1]) / (state.global_step - self._began[0])
        self._write(step=state.global_step, seconds_per_step=pace, step_time=time.time())

    def note_waiting(self, reason: str | None) -> None:
        if self.is_running and reason != self._status["reason"]:
            self._write(state="waiting" if reason else "running", cause="outage" if reason else None, reason=reason)

    def note_failed_save(self, error: InputError) -> None:
        """One within the run ends it by itself."""
        if self._status and not self.is_running:
            self.end(error)

    def end(self, error: BaseException | None) -> str:
        """Returns the state in which the run has ended."""
        self._ended.set()
        state, cause, reason = self._ending(error)
        self._write(state=state, cause=cause, reason=reason)
        return state

    def leave_report(self, announce: bool = True) -> None:
        if self._writes:
            leave_report(self._folder.path, announce)

    def _ending(self, error: BaseException | None) -> tuple[str, str | None, str | None]:
        if isinstance(error, KeyboardInterrupt):
            return "stopped", "signal", "It was interrupted."
        if isinstance(error, SystemExit) and error.code == 143:
            return "stopped", "signal", "It was sent SIGTERM."
        if error and (cause := cause_of(error)):
            return "stopped", cause, str(error)
        if isinstance(error, Exception):
            return (
                "failed",
                "error",
                str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}",
            )
        if self.stopped_for:
            return "stopped", "health", self.stopped_for
        if not error and self._status["step"] >= (self._status["max_steps"] or float("inf")):
            return "finished", None, None
        return "stopped", "script", "The script, or a callback of its own, ended the run."

    def _beat(self, ended: threading.Event) -> None:
        """However long a step takes, so that silence means death."""
        while not ended.wait(HEARTBEAT):
            self._write()

    def _write(self, **changes: object) -> None:
        with self._writing:
            self._status |= changes
            if self._writes:
                self._folder.write_status(self._status | {"time": time.time(), "heartbeat": HEARTBEAT})


class Termination(TrainerCallback):
    """Ends all ranks together after SIGTERM or Ctrl-C. transformers' own handler would save in the middle of a step."""

    def __init__(self) -> None:
        self.heard = self.agreed = 0  # a signal's number

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Ends as the signal would have, if one came."""
        self.heard = self.agreed = 0
        try:
            with _handled([signal.SIGTERM, signal.SIGINT], self._hear):
                yield
        except InputError as error:
            if cause_of(error) != "signal":  # which has ended a wait for a server
                raise
        if heard := self.agreed or self.heard:
            raise KeyboardInterrupt if heard == signal.SIGINT else SystemExit(128 + heard)

    def _hear(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self.heard:
                raise KeyboardInterrupt
            # Not by `logging` or `print`, in the middle of which the signal may have come.
            os.write(2, b"\nFinishing this step, and saving. Press Ctrl-C again to stop at once.\n")
        self.heard = self.heard or number

    def agree(self) -> bool:
        """All ranks call this together."""
        self.agreed = max(gather_object([self.heard]))
        return bool(self.agreed)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        control.should_training_stop |= self.agree()

    on_save = on_evaluate = on_step_end


@contextmanager
def _handled(numbers: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()  # no other may set a handler
    before = {each: signal.signal(each, handler) for each in numbers if main}
    try:
        yield
    finally:
        for each, earlier in before.items():
            signal.signal(each, signal.SIG_DFL if earlier is None else earlier)
