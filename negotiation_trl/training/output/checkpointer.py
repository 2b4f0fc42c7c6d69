"""Saves all that the next step depends on, and carries on from it exactly."""

import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate.utils import gather_object
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedConfig
from trl import GRPOTrainer

from ...errors import InputError
from ...storage import checkpoints
from ...storage.files import as_stored
from ...storage.formats import CHECKPOINT_SEAL, Record
from ...storage.ownership import WRITE_ERRORS
from ...storage.run_folder import RunFolder
from ...terminal import say_once
from ..checks import resuming as changes
from ..config import changed
from ..tasks.splits import take_its_split
from ..weights.adapters import adapter_config
from ..weights.frozen import MovingAverage
from .hub import Uploader
from .progress import Progress, read_progress, write_progress
from .row_order import RowOrder, micro_batches_done

_OF_AN_OPTIMIZER = ["initial_lr", "weight_decay", "betas", "eps"]

SLOWEST_SHARE = 0.2  # of a run's time that timed checkpoints may take
_CHECKPOINT_BYTES = 16  # at most, for each trained weight with its optimizer's state


class Stateful(Protocol):
    """Its state is the same on all ranks."""

    def state_dict(self) -> Record: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class _Moment:
    """What a checkpoint holds of one moment in a run, beside the Trainer's own part."""

    step: int
    progress: Progress
    for_seal: Record  # the logs' sizes, the token count and a stream's position


@dataclass
class Checkpointer:
    trainer: GRPOTrainer
    folder: RunFolder
    identity: Record  # what a resumed run must share with its checkpoint
    describe: Callable[[], Record]  # for run.json
    states: Mapping[str, Stateful]  # by their stored names. One that a checkpoint lacks starts afresh
    averages: Mapping[str, MovingAverage]
    uploader: Uploader
    model_config: PreTrainedConfig

    def __post_init__(self) -> None:
        self._claimed = False
        self.order = RowOrder(self.trainer)
        self._step_began: _Moment | None = None
        self._optimizer_settings: OptimizerSettings
        self._saved_at = self._save_took = 0.0

    # The folder

    def begin_training(self, wanted: str | bool | None) -> Path | None:
        """Returns the checkpoint that `resume_from_checkpoint` names."""
        checkpoint = self.folder.checkpoint(wanted) if wanted else None
        if checkpoint or self.trainer.state.global_step or not self._claimed:
            self._claim(checkpoint)
        self._step_began, self._saved_at = None, time.monotonic()
        self.order.resumed = checkpoints.read_seal(checkpoint).get("position") if checkpoint else None
        return checkpoint

    def begin_evaluation(self) -> None:
        """It may come before a resumed training. By itself it is no reason to move an earlier run aside."""
        wanted = self.trainer.args.resume_from_checkpoint
        if not self._claimed and (wanted or self.folder.is_ours):
            self._claim(self.folder.checkpoint(wanted) if wanted else None)

    def _claim(self, checkpoint: Path | None) -> None:
        trainer, args, folder = self.trainer, self.trainer.args, self.folder
        if checkpoint:
            self.identity |= take_its_split(checkpoint, trainer, trainer._setup.task)
            changes.check_resumable(checkpoint, self.identity, args)
            changes.keep_guard_setting(checkpoint, args)
            adapter = adapter_config(trainer.model)
            changes.check_adapter(checkpoint, adapter is not None, adapter)
            changes.check_same_layout(checkpoint, self.model_config)
        # This trainer may write over its own evaluation, but not over its first run.
        untrained = self._claimed and not trainer.state.global_step and not folder.latest()
        replaces = folder.holds(checkpoint) or args.overwrite_output_dir or untrained
        if not (replaces or folder.moves_runs):
            folder.check_free()
        trainer.accelerator.wait_for_everyone()
        if args.should_save:
            if not replaces:
                folder.move_aside()
            folder.begin(self.describe(), checkpoint)
        folder.is_ours = True
        trainer.accelerator.wait_for_everyone()
        if not all(gather_object([folder.is_visible()])):
            raise InputError(f"Not every machine sees {folder.path}. Put `output_dir` on a shared file system.")
        self._claimed = True

    def keep_only_the_best(self) -> None:
        """What `save_total_limit: 1` leaves of a run that has finished."""
        args, best = self.trainer.args, self.trainer.state.best_model_checkpoint
        if args.should_save and args.save_total_limit == 1 and best:
            for path in checkpoints.by_step(self.folder.path).values():
                if not checkpoints.is_same(path, best):
                    checkpoints.discard(path)

    # Saving

    def note_step_begins(self) -> None:
        """A step may play several batches, so one that fails is saved as it began."""
        self._step_began = self._now()

    def is_due(self) -> bool:
        """Whether `save_minutes` have passed. All ranks call this together, and go by the first one's clock."""
        args = self.trainer.args
        pause = max(60 * args.save_minutes, self._save_took * (1 / SLOWEST_SHARE - 1))
        is_due = args.should_save and args.save_minutes and time.monotonic() - self._saved_at >= pause
        return any(gather_object([bool(is_due) and self._has_room()]))

    def _has_room(self) -> bool:
        """A checkpoint that nobody asked for must not end the run, nor take the room of the next save."""
        trained = (each for each in self.trainer.model.parameters() if each.requires_grad)
        replaces_one = any(map(checkpoints.is_timed, checkpoints.by_step(self.folder.path).values()))
        needed = (
            (2 - replaces_one) * _CHECKPOINT_BYTES * sum(getattr(each, "ds_numel", each.numel()) for each in trained)
        )
        if not (has_room := shutil.disk_usage(self.folder.path).free > needed):
            say_once(
                f"No timed checkpoint is saved until {self.folder.path} has {needed / 1e9:.3g} GB free. Make room."
            )
        return has_room

    def save(self, save_the_trainers_part: Callable[[], None], timed: bool = False) -> None:
        """A `timed` checkpoint lasts until the next of any kind, and is not uploaded."""
        trainer, args, step = self.trainer, self.trainer.args, self.trainer.state.global_step
        folder, began = self.folder.path / f"checkpoint-{step}", time.monotonic()
        if args.should_save and trainer.control.should_save and checkpoints.is_timed(folder):
            checkpoints.discard(folder)  # a stream's epoch has turned out to end with this step
        trainer.accelerator.wait_for_everyone()
        users_files = {*folder.rglob("*")} - {*checkpoints.files_of(folder)}
        if all(gather_object([CHECKPOINT_SEAL.exists(folder) or checkpoints.is_trls(folder)])):
            return
        moment = self._step_began if self._step_began and self._step_began.step == step else self._now()
        try:
            with (
                changed(args, save_total_limit=None),  # no old checkpoint may go before this one is whole
                changed(trainer.state, num_input_tokens_seen=moment.for_seal["num_tokens"]),
            ):
                save_the_trainers_part()
            if not args.save_only_model:
                write_progress(folder, args.process_index, moment.progress)
            trainer.accelerator.wait_for_everyone()
            if args.should_save:
                shutil.copy(self.folder.path / "README.md", folder)  # the model card, which TRL has just had written
                for name in moment.for_seal["logs"]:
                    checkpoints.flush(self.folder.path / name)
                about = {"step": step, "has_optimizer": not args.save_only_model, "identity": as_stored(self.identity)}
                about |= {"settings": changes.settings_to_record(args), "timed": timed}
                checkpoints.seal(folder, about | moment.for_seal, users_files)
        except WRITE_ERRORS as error:
            checkpoints.discard(folder)
            raise InputError(f"Could not write {folder} ({error}). Make room on the disk.") from error
        if args.should_save:
            if not timed:
                self.uploader.send_checkpoint(folder, step)
            checkpoints.rotate(self.folder.path, args.save_total_limit, trainer.state.best_model_checkpoint)
        trainer.accelerator.wait_for_everyone()
        self._saved_at = time.monotonic()
        self._save_took = self._saved_at - began

    def _now(self) -> _Moment:
        trainer = self.trainer
        in_use = trainer._step % trainer.args.micro_batches_per_generation
        progress = Progress(
            unlogged={name: list(values) for name, values in trainer._metrics["train"].items()},
            states={name: part.state_dict() for name, part in self.states.items()},
            averages={name: average.share for name, average in self.averages.items()},
            buffer=(trainer._buffered_inputs or []) if in_use else [],
        )
        for_seal = {"logs": self.folder.log_sizes(), "num_tokens": trainer.state.num_input_tokens_seen}
        return _Moment(trainer.state.global_step, progress, for_seal | self.order.to_record())

    # Loading

    def note_optimizer(self) -> None:
        """Call once it has its scheduler."""
        if hasattr(self.trainer.optimizer, "param_groups"):  # DeepSpeed makes one early too, for a placeholder
            self._optimizer_settings = OptimizerSettings.of(self.trainer.optimizer)

    def restore(self, checkpoint: Path) -> None:
        """Call once the Trainer has loaded its part."""
        trainer, args, state = self.trainer, self.trainer.args, self.trainer.state
        if not self._optimizer_settings.apply(trainer.optimizer, trainer.lr_scheduler):
            changes.check_unchanged(checkpoint, args, changes.SCHEDULE, "the schedule has a state of its own")
        replay_bias_correction(trainer.optimizer)
        state.compute_steps(args, state.max_steps)  # how often it logs, evaluates and saves
        trainer._step = micro_batches_done(checkpoints.read_seal(checkpoint), args, self.identity["catalog"]["count"])
        if checkpoints.is_trls(checkpoint):  # as in TRL, a batch that was still being used is played anew
            return

        ranks = read_progress(checkpoint, args, trainer.processing_class.pad_token_id)
        trainer._metrics["train"].clear()
        trainer._metrics["train"].update(ranks[0].unlogged)
        for name in self.states.keys() & ranks[0].states.keys():
            self.states[name].load_state_dict(ranks[0].states[name])
        for name, average in self.averages.items():
            average.restore({key: value for rank in ranks for key, value in rank.averages[name].items()})
        if trainer._step % args.micro_batches_per_generation:
            if len(ranks) != args.world_size:
                raise InputError(
                    f"{checkpoint} holds a batch that is still being used. Resume with the same number of processes."
                )
            trainer._buffered_inputs = list(ranks[args.process_index].buffer) or None


@dataclass(frozen=True)
class OptimizerSettings:
    groups: list[Record]
    clip: float | None  # ZeRO-2 saves `max_grad_norm` too

    @classmethod
    def of(cls, optimizer: Optimizer) -> "OptimizerSettings":
        """Call once it has its scheduler, and before a checkpoint is loaded."""
        groups = [{name: group[name] for name in _OF_AN_OPTIMIZER if name in group} for group in optimizer.param_groups]
        return cls(groups, getattr(_unwrapped(optimizer), "clip_grad", None))

    def apply(self, optimizer: Optimizer, scheduler: object) -> bool:
        """Whether it could: only a schedule that is a function of the step can be moved to other settings."""
        if self.clip is not None:
            _unwrapped(optimizer).clip_grad = self.clip
        if not isinstance(scheduler, LambdaLR):
            return False
        scheduler.base_lrs = [group["initial_lr"] for group in self.groups]
        for group, own, factor in zip(optimizer.param_groups, self.groups, scheduler.lr_lambdas, strict=True):
            group.update(own, lr=own["initial_lr"] * factor(scheduler.last_epoch))
        scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]
        return True


def replay_bias_correction(optimizer: Optimizer) -> None:
    """DeepSpeed's CPU Adam multiplies its betas up step by step, but after a load it would take a power."""
    adam = _unwrapped(_unwrapped(optimizer))
    if hasattr(adam, "ds_opt_adam"):
        steps = max((int(state.get("step", 0)) for state in adam.state.values()), default=0)
        for step in range(1, steps + 1):
            dummies = [torch.zeros(1) for _ in range(4)]
            adam.ds_opt_adam.adam_update(adam.opt_id, step, 0, *adam.param_groups[0]["betas"], 1, 0, True, *dummies)


def _unwrapped(optimizer: Optimizer) -> Any:
    """accelerate's wrapper holds DeepSpeed's, which holds Adam."""
    return getattr(optimizer, "optimizer", optimizer)
