"""Keeps a run's status.json and its report up to date, and says what a run that ended early has kept."""

import atexit
import os
import shlex
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock, Thread

from transformers import TrainerCallback, TrainerControl, TrainerState

from ...errors import InputError, on_full_disk
from ...players.outages import cause_of
from ...storage import checkpoints
from ...storage import locks as lock
from ...storage.formats import Record
from ...storage.run_folder import RunFolder
from ...terminal import say_once
from ...ui.report.page import leave_report
from ..config import NegotiationConfig
from ..output.auto import is_auto
from .health import Health

HEARTBEAT = 15.0  # seconds


class Status(TrainerCallback):
    """In a recipe it follows the whole job, with its evaluations and its upload. Elsewhere it follows `train`."""

    def __init__(self, folder: RunFolder, args: NegotiationConfig, health: Health) -> None:
        self._folder, self._args, self._health = folder, args, health
        self._status: Record = {}  # once the folder is this run's
        self._writing, self._ended = Lock(), Event()
        self._ended.set()
        self._began = 0, 0.0  # the step and the time
        self.model_saved = False

    def begin(self, step: int) -> None:
        """Call once the folder is claimed."""
        if self._ended.is_set():
            self._ended = Event()
            max_steps = self._args.max_steps if self._args.max_steps > 0 else None
            self._status = {"state": "running", "cause": None, "reason": None, "step": step, "max_steps": max_steps}
            self._write(seconds_per_step=None, step_time=None, host=socket.gethostname(), pid=os.getpid())
            Thread(target=self._beat, args=[self._ended], daemon=True).start()
            atexit.register(self.end)  # for a script that never calls `finish`

    def on_train_begin(
        self, args: NegotiationConfig, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._began = state.global_step, time.monotonic()
        self._write(step=state.global_step, max_steps=state.max_steps)

    def on_step_end(
        self, args: NegotiationConfig, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        pace = (time.monotonic() - self._began[1]) / (state.global_step - self._began[0])
        self._write(step=state.global_step, seconds_per_step=pace, step_time=time.time())

    def note_waiting(self, reason: str | None) -> None:
        if not self._ended.is_set() and reason != self._status["reason"]:
            self._write(state="waiting" if reason else "running", cause="outage" if reason else None, reason=reason)

    def note_failed_save(self, error: InputError) -> None:
        """One within the run ends it by itself."""
        if self._ended.is_set():
            self.end(error)

    def end(self, error: BaseException | None = None) -> None:
        self._ended.set()
        atexit.unregister(self.end)
        if self._status:
            state, cause, reason = self._ending(error)
            self._write(state=state, cause=cause, reason=reason)
        lock.release(self._args)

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
        if self._health.stopped:
            return "stopped", "health", self._health.stopped
        if not error and self._status["step"] >= (self._status["max_steps"] or float("inf")):
            return "finished", None, None
        return "stopped", "script", "The script, or a callback of its own, ended the run."

    def _beat(self, ended: Event) -> None:
        """However long a step takes, so that silence means death."""
        while not ended.wait(HEARTBEAT):
            self._write()

    def _write(self, **changes: object) -> None:
        with self._writing:
            self._status |= changes
            if self._args.should_save:
                self._folder.write_status(self._status | {"time": time.time(), "heartbeat": HEARTBEAT})

    @contextmanager
    def following(self) -> Iterator[None]:
        """Surrounds a training, however it ends."""
        self.model_saved = False
        if self._ended.is_set():
            self._status = {}
        lock.take(self._args)
        try:
            with self.ending_on_failure():
                yield
            if not self._args._in_recipe:
                self.end()
            if self._ending(None)[0] != "finished":
                say_once(self._what_is_kept())
        finally:
            if self._status:
                self.leave_report()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Surrounds an evaluation outside of training."""
        lock.take(self._args)
        if self._args._in_recipe:
            with self.ending_on_failure():
                yield
            return
        try:
            yield
        finally:
            lock.release(self._args)

    @contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        try:
            with on_full_disk():
                yield
        except BaseException as error:
            was_running = not self._ended.is_set()
            self.end(error)
            if was_running and isinstance(error, InputError):
                raise InputError(f"{error} {self._what_is_kept()}") from error
            if was_running:
                say_once(self._what_is_kept())
            raise

    def leave_report(self, announce: bool = True) -> None:
        if self._args.should_save:
            leave_report(self._folder.path, announce)

    def _what_is_kept(self) -> str:
        folder, latest = self._folder, self._folder.latest()
        if self.model_saved and not is_auto(self._args):
            return f"The model of step {self._status['step']} is saved in {folder.path}."
        if not latest and (saved := checkpoints.by_step(folder.path)) and self._args.save_only_model:
            return f"{saved[max(saved)]} holds the model, and no optimizer. Start a new run with it as the model."
        if latest:
            flags = "--resume_from_checkpoint true"
        elif {"overwrite_output_dir", "save_only_model"} & self._args._given.keys():  # which `auto` refuses
            flags = "--overwrite_output_dir"
        else:
            flags = "--resume_from_checkpoint auto"
        command = (
            "the same command" if is_auto(self._args) else f"`{flags} --output_dir {shlex.quote(str(folder.path))}`"
        )
        if not latest:
            return f"{folder.path} has the logs, and no checkpoint. Start again with {command}."
        return f"Step {latest.name.removeprefix('checkpoint-')} is saved in {latest}: carry on with {command}."
