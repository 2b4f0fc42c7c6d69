"""Runs recipes/sdpo.py as if the host had as many bytes as the first argument says, and measures one rank's tensors."""

import gc
import json
import math
import runpy
import sys
from pathlib import Path

import torch
from transformers import TrainerCallback

from negotiation_trl import NegotiationTrainer
from negotiation_trl.training.weights import offload

BUCKET = 5e8  # bytes, from which on a tensor can only be the one in which ranks exchange gradients
train, room = NegotiationTrainer.train, float(sys.argv.pop(1))
offload.host_memory = lambda: room
rounding, found = [], {}


def storages():
    gc.unfreeze()
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}


def pin(tensor, **options):
    """On a CPU nothing is pinned, so this notes what torch would add to the block."""
    rounding.append(2 ** math.ceil(math.log2(tensor.nbytes)) - tensor.nbytes)
    return tensor


class Measure(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def held(self):
        """All but the models' weights and the bucket, which would be on the GPU."""
        weights = [*self.trainer.model.parameters(), *self.trainer._frozen.initial.model.parameters()]
        on_device = {getattr(each, "ds_tensor", each).untyped_storage().data_ptr() for each in weights}
        on_device |= {each.untyped_storage().data_ptr() for each in weights}
        return sum(rounding) + sum(size for at, size in storages().items() if at not in on_device and size < BUCKET)

    def on_step_end(self, *args, **kwargs):
        found["held"] = self.held()


def measured(trainer):
    from deepspeed.accelerator import get_accelerator

    get_accelerator().pin_memory = pin
    sizes = [getattr(each, "ds_numel", each.numel()) for each in trainer.model.parameters()]
    estimate = offload.Offload(trainer.run_plan, sum(sizes), max(sizes), 2 if trainer.args.bf16 else 4)
    trainer.add_callback(Measure(trainer))
    train(trainer)
    found.update(estimated=estimate.held(estimate.pins), trained=sum(sizes), pinned=len(rounding))
    if trainer.is_world_process_zero():
        Path(trainer.args.output_dir).with_suffix(".json").write_text(json.dumps(found))


NegotiationTrainer.train = measured
runpy.run_path("recipes/sdpo.py", run_name="__main__")
