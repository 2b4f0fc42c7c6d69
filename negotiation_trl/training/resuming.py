"""The part of the trainer that saves all that the next step depends on, and carries on from it exactly."""

import shutil
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open
from transformers.trainer_utils import rotate_checkpoints
from trl import GRPOTrainer

from ..errors import InputError
from ..files import as_stored, check_format
from ..players.loading import load_weights
from ..terminal import say_once
from . import checkpoints
from .config import changed
from .micro_batch import MicroBatch
from .playing import PlayFailed
from .run_folder import RunFolder
from .termination import Termination


class ResumableTrainer(GRPOTrainer):
    _folder: RunFolder
    _identity: dict[str, Any]  # what a resumed run must share with its checkpoint
    _termination: Termination
    _buffered_inputs: list[MicroBatch] | None
    _claimed = False

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        wanted = resume_from_checkpoint or self.args.resume_from_checkpoint
        checkpoint = self._folder.checkpoint(wanted) if wanted else None
        if checkpoint:
            checkpoints.check_resumable(checkpoint, as_stored(self._identity))
        if checkpoint or self.state.global_step:  # a second run by this trainer must not write over its first
            self._claimed = False
        self._claim_folder(checkpoint)
        self._buffered_inputs, self._step = None, 0
        # The evaluation at the start is in the logs already.
        with self._termination.listening(), changed(self.args, eval_on_start=self.args.eval_on_start and not wanted):
            return super().train(checkpoint and str(checkpoint), *args, **kwargs)

    def _claim_folder(self, checkpoint: Path | None = None) -> None:
        if self._claimed:
            return
        if not self._folder.holds(checkpoint) and not self.args.overwrite_output_dir:
            self._folder.check_free()
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            self._folder.begin(self._describe(), checkpoint)
        self.accelerator.wait_for_everyone()
        if not all(gather_object([self._folder.is_visible()])):
            raise InputError(f"Not every machine sees {self._folder.path}. Put `output_dir` on a shared file system.")
        self._claimed = True

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        self._sampler = super()._get_train_sampler(dataset)
        return self._sampler

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # the Trainer would take one more step before it looked
            self.control.should_training_stop = True
            return
        _wind_to(epoch, self._sampler)
        try:
            super()._run_epoch(epoch=epoch, **kwargs)
        except PlayFailed as failure:
            if not self.state.global_step:
                raise
            self._save_checkpoint(self.model_wrapped, None)
            step = self.state.global_step
            raise InputError(f"{failure} Step {step} is saved: carry on with `resume_from_checkpoint`.") from None
        if self._termination.agreed or self._health.stopped:
            self._save_checkpoint(self.model_wrapped, None)
            say_once(f"Stopped at step {self.state.global_step}, with a checkpoint in {self._folder.path}.")

    # Saving

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args, folder = self.args, self._folder.path / f"checkpoint-{self.state.global_step}"
        if all(gather_object([(folder / checkpoints.SEAL).exists()])):
            return
        try:
            with changed(args, save_total_limit=None):  # no old checkpoint may go before this one is whole
                super()._save_checkpoint(model, trial)
            if not args.save_only_model:
                torch.save(self._progress(), folder / f"progress_{args.process_index}.pt")
            self.accelerator.wait_for_everyone()
            if args.should_save:
                shutil.copy(self._folder.path / "README.md", folder)  # the model card, which TRL has just had written
                about = {"step": self.state.global_step, "has_optimizer": not args.save_only_model}
                logs = self._folder.log_sizes()
                checkpoints.seal(folder, about | {"identity": as_stored(self._identity), "logs": logs})
        except (OSError, RuntimeError, SafetensorError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise InputError(
                f"Could not write {folder} ({error}). Earlier checkpoints are untouched: "
                "make room on the disk, and pass `resume_from_checkpoint`."
            ) from error
        if args.should_save:
            self._publish_checkpoint(folder)
            rotate_checkpoints(args.output_dir, args.save_total_limit, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()

    def _progress(self) -> dict[str, Any]:
        """What the Trainer does not save, in plain containers that load without this package."""
        args = self.args
        reused = self.state.global_step * args.gradient_accumulation_steps % args.micro_batches_per_generation
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "unlogged": dict(self._metrics["train"]),
            "health": self._health.state_dict(),
            "task": self._setup.task.state_dict(),
            "averages": {name: average.share for name, average in self._frozen.averages.items()},
            "buffer": [batch.stored() for batch in self._buffered_inputs or []] if reused else [],
        }

    # Loading

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        args = self.args
        paths = (Path(checkpoint, f"progress_{rank}.pt") for rank, _ in enumerate(Path(checkpoint).glob("progress_*")))
        ranks = [torch.load(path, "cpu", weights_only=True, mmap=True) for path in paths]
        check_format(ranks[0], checkpoints.FORMAT_VERSION)
        self._step = self.state.global_step * args.gradient_accumulation_steps
        self._metrics["train"].clear()
        self._metrics["train"].update(ranks[0]["unlogged"])
        self._health.load_state_dict(ranks[0]["health"])
        self._setup.task.load_state_dict(ranks[0]["task"])
        for name, average in self._frozen.averages.items():
            average.restore({key: value for rank in ranks for key, value in rank["averages"][name].items()})
        if buffer := ranks[0]["buffer"]:
            if (len(ranks), len(buffer)) != (args.world_size, args.steps_per_generation):
                raise InputError(f"{checkpoint} holds a batch in mid-use. Resume with the same ranks and batch sizes.")
            self._buffered_inputs = [
                MicroBatch.restored(each, args.device) for each in ranks[args.process_index]["buffer"]
            ]
        if self.is_deepspeed_enabled:
            _replay_bias_correction(self.model_wrapped.optimizer.optimizer)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._load_renamed(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if self.is_deepspeed_enabled or not self._load_renamed(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_renamed(self, checkpoint: str) -> bool:
        """Qwen3.5 and mixtures of experts are saved under other names than they have, which the Trainer would skip."""
        saved: set[str] = set()
        for path in Path(checkpoint).glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                saved.update(file.keys())
        if saved <= self.model.state_dict().keys():
            return False
        widest = max((each.dtype for each in self.model.parameters()), key=lambda dtype: dtype.itemsize)
        loaded = load_weights(checkpoint, dtype=widest, trust_remote_code=self.args.trust_remote_code)
        self.model.load_state_dict(loaded.state_dict())
        return True


def _wind_to(epoch: int, sampler: Any) -> None:
    """TRL draws each epoch's order from one stream, and so would give a resumed run the first epoch's again."""
    if sampler.shuffle:
        sampler.generator.manual_seed(sampler.seed)
        for _ in range(epoch):
            torch.randperm(sampler.num_samples, generator=sampler.generator)


def _replay_bias_correction(adam: Any) -> None:
    """DeepSpeed's CPU Adam multiplies its betas up step by step, but after a load it would take a power."""
    if hasattr(adam, "ds_opt_adam"):
        steps = max((int(state.get("step", 0)) for state in adam.state.values()), default=0)
        for step in range(1, steps + 1):
            dummies = [torch.zeros(1) for _ in range(4)]
            adam.ds_opt_adam.adam_update(adam.opt_id, step, 0, *adam.param_groups[0]["betas"], 1, 0, True, *dummies)
