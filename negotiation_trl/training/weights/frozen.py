"""The weights that stand beside the policy and get no gradient: initial, teacher, reference and snapshots."""

import copy

import torch
from torch.nn import Parameter
from transformers import PreTrainedModel
from trl.trainer.utils import add_fused_lm_head, use_adapter

from ...players.local.sampler import Weights
from .adapters import causal_lm, leaving_base, show_head_bias, trained_adapter, trains_base
from .averaging import MovingAverage
from .copies import Copies
from .sharding import gathered

Pairs = dict[str, tuple[Parameter, Parameter]]  # each trained parameter, and its like in a frozen version


class FrozenWeights:
    """Built from the model as it was loaded, before TRL adds adapters. No optimizer ever sees a copy.

    TRL would load its reference by name, or turn the adapters off, which for many a policy is not where it began.
    """

    def __init__(self, model: PreTrainedModel, copies: Copies) -> None:
        self._args, self._copies = copies.args, copies
        self._twin = self._copy(model, copies.initial_device) if copies.copies_initial else None
        self.averages: dict[str, MovingAverage] = {}

    def _copy(self, model: PreTrainedModel, device: str | None = None) -> PreTrainedModel:
        twin = frozen_copy(model).to(device or self._args.device)
        show_head_bias(twin)
        add_fused_lm_head(causal_lm(twin), self._args.temperature, self._args.cast_lm_head_to_fp32)
        return twin

    def attach(self, policy: PreTrainedModel) -> None:
        """Call with the model that TRL trains."""
        args = self._args
        show_head_bias(policy)
        self.initial = Weights(self._twin) if self._twin else Weights(policy, lambda: policy.disable_adapter())
        self.live = Weights(policy)
        following = {name: self._follow(policy, name, *pace) for name, pace in self._copies.followers.items()}
        self.snapshots = {every: following[f"snapshot_{every}"] for every in self._copies.snapshots}
        # The weights whose logits are blended, each with its share.
        teacher = following.get("teacher", self.initial if args.teacher_kind == "base" else self.live)
        self.teachers = [(1.0, teacher)]
        if args.teacher_kind == "trust_region":
            self.teachers = [(1 - args.teacher_update_rate, self.initial), (args.teacher_update_rate, self.live)]
        self.reference = None
        if "reference" in following:
            self.reference = following["reference"]
        elif args.beta and (self._copies.adapters_off_is_initial or not self._copies.adapted):
            self.reference = self.initial
        elif args.beta:
            self.reference = self._version(policy, "ref")[0]

    def _follow(self, policy: PreTrainedModel, name: str, rate: float, every: int) -> Weights:
        weights, pairs = self._version(policy, name)
        self.averages[name] = MovingAverage(pairs, rate, every)
        return weights

    def _version(self, policy: PreTrainedModel, name: str) -> tuple[Weights, Pairs]:
        """The policy as it is now: one more adapter if that is all that training changes, and else a copy."""
        if not self._copies.adapted or trains_base(policy):
            twin = self._copy(policy)
            trained = ((key, each) for key, each in policy.named_parameters() if each.requires_grad)
            return Weights(twin), {key: (each, twin.get_parameter(key)) for key, each in trained}
        while name in policy.peft_config:  # the user's own, or an earlier trainer's
            name += "_"
        return Weights(policy, lambda: use_adapter(policy, name)), _add_adapter(policy, name)


def _add_adapter(policy: PreTrainedModel, name: str) -> Pairs:
    """A frozen copy of the trained adapter, paired with it."""
    own = trained_adapter(policy)
    with torch.random.fork_rng([]):
        policy.add_adapter(name, leaving_base(policy.peft_config[own]))
    named, pairs = dict(policy.named_parameters()), {}
    for key, trained in named.items():
        before, found, after = f"{key}.".rpartition(f".{own}.")
        if found and (follower := named.get(f"{before}.{name}.{after}"[:-1])) is not None:
            pairs[key] = trained, follower
            with gathered([trained, follower], writer=0):
                follower.requires_grad_(False).data = trained.data.clone()
    return pairs


def frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    with gathered(model.parameters()):
        twin = copy.deepcopy(model)
    # An earlier TRL trainer leaves behind a `forward` that closes over the original model and its live weights.
    for module in {twin, causal_lm(twin)}:
        vars(module).pop("forward", None)
        vars(module).pop("_original_forward", None)
    return twin.requires_grad_(False).eval()
