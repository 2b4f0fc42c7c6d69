"""A moving average of the policy's weights, for the EMA teacher and for a synced reference."""

from collections.abc import Mapping

import torch
from accelerate import PartialState
from torch import Tensor
from torch.nn import Parameter
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .sharding import gathered


class MovingAverage(TrainerCallback):
    """Kept in fp32 on the host, each rank holding a share, since bf16 would round so small a move away."""

    def __init__(self, pairs: Mapping[str, tuple[Parameter, Parameter]], rate: float, every: int = 1) -> None:
        """`pairs` names each trained parameter and its follower."""
        self._pairs, self._rate, self._every = pairs, rate, every
        ranks = PartialState()
        self._rank, self._ranks = ranks.process_index, ranks.num_processes
        self.share: dict[str, Tensor] = {}
        for number, (name, (_, follower)) in enumerate(pairs.items()):
            with gathered([follower]):
                if number % self._ranks == self._rank:
                    self.share[name] = follower.detach().to("cpu", torch.float32, copy=True)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.global_step % self._every == 0:
            for name, (trained, _) in self._pairs.items():
                with gathered([trained]):
                    if name in self.share:
                        self.share[name].lerp_(trained.detach().to("cpu", torch.float32), self._rate)
            self._spread()

    def restore(self, shares: Mapping[str, Tensor]) -> None:
        """From the shares of all ranks, however many there were."""
        self.share = {name: shares.get(name, own).clone() for name, own in self.share.items()}
        self._spread()

    def _spread(self) -> None:
        for number, (name, (_, follower)) in enumerate(self._pairs.items()):
            with gathered([follower], writer=number % self._ranks):
                if name in self.share:
                    follower.data.copy_(self.share[name])
                if self._ranks > 1 and not hasattr(follower, "ds_id"):
                    value = follower.data.to(PartialState().device)
                    torch.distributed.broadcast(value, number % self._ranks)
                    follower.data.copy_(value)
