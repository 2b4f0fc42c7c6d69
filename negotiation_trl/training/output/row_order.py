"""Where a run stands in its dataset, so that a resumed one reads the rows that would have come next."""

from dataclasses import dataclass

import torch
from datasets import IterableDataset
from torch.utils.data import Sampler
from trl import GRPOTrainer
from trl.trainer.utils import RepeatSampler

from ...storage.formats import Record
from ..config import NegotiationConfig


@dataclass
class RowOrder:
    trainer: GRPOTrainer
    sampler: Sampler[int] | None = None  # a stream has none
    resumed: Record | None = None  # the `position` in the checkpoint
    _epoch: int = 0
    _epoch_began: int = 0  # after how many micro-batches

    def where_to_resume(self, epoch: int, skipped: int) -> tuple[int, int]:
        """The Trainer works these out from the dataset's length, and so takes a stream for one long epoch."""
        if not self.resumed or self.trainer.args.ignore_data_skip:
            return epoch, skipped
        return self.resumed["epoch"], self.resumed["micro_batches"] - self.resumed["epoch_began"]

    def begin_epoch(self, epoch: int) -> None:
        goes_on = self.resumed and self.resumed["epoch"] == epoch and not self.trainer.args.ignore_data_skip
        self._epoch_began = self.resumed["epoch_began"] if self.resumed and goes_on else self.trainer._step
        self._epoch = epoch
        # TRL draws each epoch's order from one stream, and so would give a resumed run the first epoch's again.
        if isinstance(sampler := self.sampler, RepeatSampler) and sampler.shuffle and sampler.seed is not None:
            sampler.generator.manual_seed(sampler.seed)
            for _ in range(epoch):
                torch.randperm(sampler.num_samples, generator=sampler.generator)

    def to_record(self) -> Record:
        """For a checkpoint's seal. In a table, the step tells the position."""
        if not isinstance(self.trainer.train_dataset, IterableDataset):
            return {}
        position = {"epoch": self._epoch, "epoch_began": self._epoch_began, "micro_batches": self.trainer._step}
        return {"position": position}


def micro_batches_done(seal: Record, args: NegotiationConfig, rows: int | None) -> int:
    """By the time of a checkpoint. An epoch's last step may be short."""
    if "position" in seal:
        return seal["position"]["micro_batches"]
    if rows is None:
        return seal["step"] * args.gradient_accumulation_steps
    per_epoch = rows // (args.generation_batch_size // args.num_generations) * args.micro_batches_per_generation
    epochs, steps = divmod(seal["step"], -(-per_epoch // args.gradient_accumulation_steps))
    return epochs * per_epoch + steps * args.gradient_accumulation_steps
