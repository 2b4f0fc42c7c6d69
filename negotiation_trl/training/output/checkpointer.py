"""Saves all that the next step depends on, and carries on from it exactly."""

import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, send_to_device
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import Sampler
from transformers import PreTrainedModel
from trl.trainer.utils import RepeatSampler

from ...errors import InputError
from ...protocols import Tokens
from ...storage import checkpoints
from ...storage.files import as_stored
from ...storage.formats import CHECKPOINT_SEAL, Record
from ...storage.ownership import WRITE_ERRORS
from ...storage.progress import Progress, read_progress, write_progress
from ...terminal import say_once
from ..checks.resuming import SCHEDULE, check_unchanged, micro_batches_done, settings_to_record
from ..config import changed
from ..life import Life
from ..loss.inputs import Experience, Hindsight, MicroBatch, TeacherScores, pack
from ..trl_bridge import Loop
from ..weights.frozen import MovingAverage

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
    life: Life
    loop: Loop
    model: PreTrainedModel
    pad_id: int
    identity: Record  # what a resumed run must share with its checkpoint
    states: Mapping[str, Stateful]  # by their stored names. One that a checkpoint lacks starts afresh
    averages: Mapping[str, MovingAverage]

    def __post_init__(self) -> None:
        self.folder, self.order = self.life.folder, RowOrder(self.loop)
        self.owes_evaluation = False  # the resumed run stopped in the middle of one, and saved its step
        self._step_began: _Moment | None = None
        self._optimizer_settings: OptimizerSettings
        self._saved_at = self._save_took = 0.0

    def begin_training(self, checkpoint: Path | None) -> None:
        self._step_began, self._saved_at = None, time.monotonic()
        skips_data = not self.life.plan.ignore_data_skip
        self.order.resumed = checkpoints.read_seal(checkpoint).get("position") if checkpoint and skips_data else None
        self.loop.go_to(0)

    def keep_only_the_best(self) -> None:
        """What `save_total_limit: 1` leaves of a run that has finished."""
        plan, best = self.life.plan, self.loop.state.best_model_checkpoint
        if plan.should_save and plan.save_total_limit == 1 and best:
            for path in checkpoints.by_step(self.folder.path).values():
                if not checkpoints.is_same(path, best):
                    checkpoints.discard(path)

    # Saving

    def note_step_begins(self) -> None:
        """A step may play several batches, so one that fails is saved as it began."""
        self._step_began = self._now()

    def is_due(self) -> bool:
        """Whether `save_minutes` have passed. All ranks call this together, and go by the first one's clock."""
        plan = self.life.plan
        pause = max(60 * plan.save_minutes, self._save_took * (1 / SLOWEST_SHARE - 1))
        is_due = plan.should_save and plan.save_minutes and time.monotonic() - self._saved_at >= pause
        return any(gather_object([bool(is_due) and self._has_room()]))

    def _has_room(self) -> bool:
        """A checkpoint that nobody asked for must not end the run, nor take the room of the next save."""
        trained = (each for each in self.model.parameters() if each.requires_grad)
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
        plan, state, step = self.life.plan, self.loop.state, self.loop.state.global_step
        folder, began = self.folder.path / f"checkpoint-{step}", time.monotonic()
        if plan.should_save and self.loop.control.should_save and checkpoints.is_timed(folder):
            checkpoints.discard(folder)  # a stream's epoch has turned out to end with this step
        PartialState().wait_for_everyone()
        users_files = {*folder.rglob("*")} - {*checkpoints.files_of(folder)}
        if all(gather_object([CHECKPOINT_SEAL.exists(folder) or checkpoints.is_trls(folder)])):
            return
        moment = self._step_began if self._step_began and self._step_began.step == step else self._now()
        try:
            with (
                changed(plan.config, save_total_limit=None),  # no old checkpoint may go before this one is whole
                changed(state, num_input_tokens_seen=moment.for_seal["num_tokens"]),
            ):
                save_the_trainers_part()
            if not plan.save_only_model:
                write_progress(folder, plan.process_index, moment.progress)
            PartialState().wait_for_everyone()
            if plan.should_save:
                shutil.copy(self.folder.path / "README.md", folder)  # the model card, which TRL has just had written
                for name in moment.for_seal["logs"]:
                    checkpoints.flush(self.folder.path / name)
                about = {"step": step, "has_optimizer": not plan.save_only_model, "identity": as_stored(self.identity)}
                about |= {"settings": settings_to_record(plan), "widens": plan.widens, "timed": timed}
                checkpoints.seal(folder, about | moment.for_seal, users_files)
        except WRITE_ERRORS as error:
            checkpoints.discard(folder)
            raise InputError(f"Could not write {folder} ({error}). Make room on the disk.") from error
        if plan.should_save:
            if not timed:
                self.life.uploader.send_checkpoint(folder, step)
            checkpoints.rotate(self.folder.path, plan.save_total_limit, state.best_model_checkpoint)
        PartialState().wait_for_everyone()
        self._saved_at = time.monotonic()
        self._save_took = self._saved_at - began

    def _now(self) -> _Moment:
        loop = self.loop
        in_use = loop.micro_batches % self.life.plan.micro_batches_per_generation
        owed = {"evaluation": loop.control.should_evaluate}  # which the Trainer clears once it has evaluated
        progress = Progress(
            unlogged={name: list(values) for name, values in loop.metrics.items()},
            states={name: part.state_dict() for name, part in self.states.items()} | {"owed": owed},
            averages={name: average.share for name, average in self.averages.items()},
            buffer=[_converted(inputs, _stored) for inputs in loop.buffer if in_use],
        )
        for_seal = {"logs": self.folder.log_sizes(), "num_tokens": loop.state.num_input_tokens_seen}
        return _Moment(loop.state.global_step, progress, for_seal | self.order.to_record())

    # Loading

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """Call once it has its scheduler."""
        if hasattr(optimizer, "param_groups"):  # DeepSpeed makes one early too, for a placeholder
            self._optimizer_settings = OptimizerSettings.of(optimizer)

    def restore(self, checkpoint: Path, optimizer: Optimizer, scheduler: object) -> None:
        """Call once the Trainer has loaded its part."""
        plan, loop = self.life.plan, self.loop
        if not self._optimizer_settings.apply(optimizer, scheduler):
            check_unchanged(checkpoint, plan, SCHEDULE, "the schedule has a state of its own")
        replay_bias_correction(optimizer)
        loop.state.compute_steps(plan.config, loop.state.max_steps)  # how often it logs, evaluates and saves
        done = micro_batches_done(checkpoints.read_seal(checkpoint), plan, self.identity["catalog"]["count"])
        loop.go_to(done)
        if checkpoints.is_trls(checkpoint):  # as in TRL, a batch that was still being used is played anew
            return

        ranks = read_progress(checkpoint, plan.process_index, partial(send_to_device, device=plan.device), self._pack)
        loop.metrics.clear()
        loop.metrics.update(ranks[0].unlogged)
        self.owes_evaluation = ranks[0].states.get("owed", {}).get("evaluation", False)
        for name in self.states.keys() & ranks[0].states.keys():
            self.states[name].load_state_dict(ranks[0].states[name])
        for name, average in self.averages.items():
            average.restore({key: value for rank in ranks for key, value in rank.averages[name].items()})
        if done % plan.micro_batches_per_generation:
            if len(ranks) != plan.world_size:
                raise InputError(
                    f"{checkpoint} holds a batch that is still being used. Resume with the same number of processes."
                )
            loop.go_to(done, [_converted(inputs, _restored) for inputs in ranks[plan.process_index].buffer])

    def _pack(self, episodes: list[Record], items: int, logprobs: Mapping[str, list[torch.Tensor]]) -> Record:
        """A stored micro-batch, from its stored episodes and their log-probs for each trained token."""
        inputs = pack([*map(_restored, episodes)], items, self.pad_id, self.life.plan)
        batch = MicroBatch.of(inputs["experience"], inputs["completion_ids"])
        rows = {name: batch.rows(torch.cat(each)) for name, each in logprobs.items()}
        return {**inputs, **rows, "experience": episodes}


@dataclass(frozen=True)
class OptimizerSettings:
    """Gives a restored optimizer this run's settings in place of those that it was saved with."""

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


@dataclass
class RowOrder:
    """Where a run stands in its dataset, so that a resumed one reads the rows that would have come next."""

    loop: Loop
    sampler: Sampler[int] | None = None  # a stream has none
    resumed: Record | None = None  # the `position` in the checkpoint
    _epoch: int = 0
    _epoch_began: int = 0  # after how many micro-batches

    def where_to_resume(self, epoch: int, skipped: int) -> tuple[int, int]:
        """The Trainer works these out from the dataset's length, and so takes a stream for one long epoch."""
        if not self.resumed:
            return epoch, skipped
        return self.resumed["epoch"], self.resumed["micro_batches"] - self.resumed["epoch_began"]

    def begin_epoch(self, epoch: int) -> None:
        goes_on = self.resumed and self.resumed["epoch"] == epoch
        self._epoch_began = self.resumed["epoch_began"] if self.resumed and goes_on else self.loop.micro_batches
        self._epoch = epoch
        # TRL draws each epoch's order from one stream, and so would give a resumed run the first epoch's again.
        if isinstance(sampler := self.sampler, RepeatSampler) and sampler.shuffle and sampler.seed is not None:
            sampler.generator.manual_seed(sampler.seed)
            for _ in range(epoch):
                torch.randperm(sampler.num_samples, generator=sampler.generator)

    def to_record(self) -> Record:
        """For a checkpoint's seal. In a table, the step tells the position."""
        if not self.loop.reads_a_stream:
            return {}
        position = {"epoch": self._epoch, "epoch_began": self._epoch_began, "micro_batches": self.loop.micro_batches}
        return {"position": position}


# Experience as a checkpoint holds it. These names are a stored format.


def _converted(inputs: Mapping[str, Any], convert: Callable[[Any], object]) -> Any:
    return {**inputs, "experience": list(map(convert, inputs.get("experience", [])))}


def _stored(episode: Experience) -> Record:
    stored: Record = {
        "turns": list(map(_stored_turn, episode.turns)),
        "advantages": episode.advantages,
        "trained": episode.trained,
        "sdpo_lambda": episode.sdpo_lambda,
    }
    if hindsight := episode.hindsight:
        stored |= {"informed": list(map(_stored_turn, hindsight.turns)), "feedback_weights": hindsight.weights}
        stored |= {"group": hindsight.group, "reward": hindsight.reward}
        stored |= {"parts": hindsight.parts, "sample": hindsight.sample}
        stored |= {"merits": hindsight.merits} if hindsight.merits else {}
    if teacher := episode.teacher:
        stored["teacher"] = [teacher.logprobs, teacher.on_support, teacher.support, teacher.undropped]
    return stored


def _restored(stored: Record) -> Experience:
    hindsight = teacher = None
    if "informed" in stored:
        about = stored["group"], stored["reward"], stored["parts"], stored["sample"], stored.get("merits")
        hindsight = Hindsight([Tokens(*turn) for turn in stored["informed"]], stored["feedback_weights"], *about)
    if "teacher" in stored:
        teacher = TeacherScores(*stored["teacher"])
    turns = [Tokens(*turn) for turn in stored["turns"]]
    return Experience(turns, stored["advantages"], stored["trained"], stored["sdpo_lambda"], hindsight, teacher)


def _stored_turn(turn: Tokens) -> tuple[object, ...]:
    return turn.context, turn.reply, turn.logprobs, *[turn.masks] * bool(turn.masks)
