"""The weights that stand beside the policy and get no gradient: initial, teacher, reference and snapshots."""

import copy

import torch
from peft import LoraConfig
from torch.nn import Parameter
from transformers import PreTrainedModel
from trl.trainer.utils import add_fused_lm_head, use_adapter

from ...players.local.weights import Weights
from .averaging import MovingAverage
from .copies import Copies
from .sharding import gathered


class FrozenWeights:
    """Built from the model as it was loaded, before TRL adds adapters. No optimizer ever sees a copy."""

    def __init__(self, model: PreTrainedModel, copies: Copies) -> None:
        self._args, self._copies, adapted = copies.args, copies, copies.adapted
        self._twin = self._copy(model, copies.initial_device) if copies.copies_initial else None
        self._followers = {} if adapted else {name: self._copy(model) for name in copies.followers}
        # TRL would load its reference by name, which gives other weights or another class for many a policy.
        self.holds_reference = not adapted
        self.averages: dict[str, MovingAverage] = {}

    def _copy(self, model: PreTrainedModel, device: str | None = None) -> PreTrainedModel:
        twin = frozen_copy(model).to(device or self._args.device)
        add_fused_lm_head(causal_lm(twin), self._args.temperature, self._args.cast_lm_head_to_fp32)
        return twin

    def attach(self, policy: PreTrainedModel) -> None:
        """Call with the model that TRL trains."""
        args = self._args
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
        elif args.beta and self.holds_reference:
            self.reference = self.initial
        elif args.beta:
            self.reference = Weights(
                policy, lambda: use_adapter(policy, "ref" if "ref" in policy.peft_config else None)
            )

    def _follow(self, policy: PreTrainedModel, name: str, rate: float, every: int) -> Weights:
        twin = self._followers.get(name)
        self.averages[name] = MovingAverage(_paired(policy, twin) if twin else _add_adapter(policy, name), rate, every)
        return Weights(twin) if twin else Weights(policy, lambda: use_adapter(policy, name))


def _add_adapter(policy: PreTrainedModel, name: str) -> dict[str, tuple[Parameter, Parameter]]:
    """A frozen copy of the trained adapter, paired with it."""
    config = copy.deepcopy(policy.peft_config["default"])
    if isinstance(config, LoraConfig):
        config.init_lora_weights = True  # others, such as PiSSA, would change the weights underneath again
    with torch.random.fork_rng([]):
        policy.add_adapter(name, config)
    named = dict(policy.named_parameters())
    keys = [key for key in named if ".default." in key]
    pairs = {key: (named[key], named[key.replace(".default.", f".{name}.")]) for key in keys}
    for trained, follower in pairs.values():
        with gathered([trained, follower], writer=0):
            follower.requires_grad_(False).data = trained.data.clone()
    return pairs


def _paired(policy: PreTrainedModel, follower: PreTrainedModel) -> dict[str, tuple[Parameter, Parameter]]:
    trained = ((name, each) for name, each in policy.named_parameters() if each.requires_grad)
    return {name: (each, follower.get_parameter(name)) for name, each in trained}


def frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    with gathered(model.parameters()):
        twin = copy.deepcopy(model)
    # An earlier TRL trainer leaves behind a `forward` that closes over the original model and its live weights.
    for module in {twin, causal_lm(twin)}:
        vars(module).pop("forward", None)
        vars(module).pop("_original_forward", None)
    return twin.requires_grad_(False).eval()


def causal_lm(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model inside any PEFT wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
