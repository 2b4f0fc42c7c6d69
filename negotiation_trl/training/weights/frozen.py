"""The weights that stand beside the policy and get no gradient: initial, teacher, reference and snapshots."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from accelerate import PartialState
from peft import LoraConfig, PeftConfig
from torch import Tensor
from torch.nn import Parameter
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from trl.trainer.utils import add_fused_lm_head, use_adapter

from ...players.local.sampler import Weights
from ...players.spec import PlayerSpec
from ...tree.layers import MODEL_TYPES
from ..plan import RunPlan
from .adapters import causal_lm, leaving_base, show_head_bias, trained_adapter, trains_base
from .sharding import gathered

Pairs = dict[str, tuple[Parameter, Parameter]]  # each trained parameter, and its like in a frozen version

MOST_FOR_TWO_ENGINES = 1 / 3  # of the GPU, for each: the last third is the trainer's
LORA_RANKS = [8, 16, 32, 64, 128, 256, 320, 512]  # that vLLM can make room for
_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
_PROJECTIONS = {*_ATTENTION, "gate_proj", "up_proj", "down_proj"}
# With any other setting changed, an adapter may be more than two matrices of one rank beside a layer.
_PLAIN_LORA = [
    *["task_type", "peft_type", "peft_version", "base_model_name_or_path", "revision", "inference_mode"],
    *["r", "lora_alpha", "lora_dropout", "use_rslora", "init_lora_weights"],
    *["target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"],
]


@dataclass(frozen=True)
class Copies:
    """Which frozen versions of the policy a run holds, for the trainer, its checks and its memory estimate."""

    plan: RunPlan
    opponents: Sequence[PlayerSpec]
    peft_config: PeftConfig | None
    adapted: bool  # the policy has adapters, new or loaded

    @property
    def initial_device(self) -> str | None:
        """Where an opponent asks for the initial policy to be."""
        return next((spec.device for spec in self.opponents if spec.kind == "initial"), None)

    @property
    def copies_initial(self) -> bool:
        plan = self.plan
        plays = any(each.kind == "initial" for each in self.opponents) and not self.has_seller_engine
        needed = plan.teacher_kind in ("base", "trust_region") or plays
        referring = bool(plan.beta) and not self.adapted and not plan.sync_ref_model
        return bool(self.initial_device) or referring or (needed and not self.adapters_off_is_initial)

    @property
    def adapters_off_is_initial(self) -> bool:
        return _adapters_off_is_initial(self.peft_config)

    @property
    def has_own_engine(self) -> bool:
        """Whether each rank has a vLLM engine to itself."""
        plan = self.plan
        return plan.use_vllm and plan.vllm_mode == "colocate" and plan.vllm_tensor_parallel_size == 1

    @property
    def _may_serve_initial(self) -> bool:
        return self.has_own_engine and not self.initial_device and any(s.kind == "initial" for s in self.opponents)

    @property
    def has_seller_engine(self) -> bool:
        """Whether a second engine, as large as the first, plays the initial policy. Only one engine can sleep."""
        plan = self.plan
        has_room = plan.vllm_gpu_memory_utilization <= MOST_FOR_TWO_ENGINES and not plan.vllm_enable_sleep_mode
        return self._may_serve_initial and not self.adapted and has_room

    def may_share_engine(self, config: PreTrainedConfig) -> bool:
        """Whether one engine can play both the initial policy and, with the adapter, the trained one."""
        return self._may_serve_initial and _vllm_applies(self.peft_config, config)

    @property
    def followers(self) -> dict[str, tuple[float, int]]:
        """Copies, or under LoRA adapters, that move toward the policy: how far, and every how many steps."""
        plan, followers = self.plan, {}
        if plan.beta and plan.sync_ref_model:
            followers["reference"] = (plan.ref_model_mixup_alpha, plan.ref_model_sync_steps)
        if plan.teacher_kind == "ema":
            followers["teacher"] = (plan.teacher_update_rate, 1)
        return followers | {f"snapshot_{every}": (1.0, every) for every in self.snapshots}

    @property
    def snapshots(self) -> list[int]:
        return sorted({spec.snapshot_every for spec in self.opponents if spec.kind == "snapshot"})

    @property
    def for_overlap(self) -> list[str]:
        """Who gets a copy of their own, since they play while the update uses the others."""
        plan = self.plan
        is_shared = not self.copies_initial or plan.teacher_kind in ("base", "trust_region") or bool(plan.beta)
        needs = {"player": not plan.use_vllm, "initial": is_shared and any(s.kind == "initial" for s in self.opponents)}
        return [name for name, is_needed in needs.items() if is_needed and plan.overlap]

    @property
    def plays_locally(self) -> bool:
        """Whether either side may decode from the policy's own weights."""
        return not self.plan.use_vllm or (self.adapted and any(s.is_policy and not s.device for s in self.opponents))


def _adapters_off_is_initial(peft_config: PeftConfig | None) -> bool:
    """Whether training will leave the weights under the adapters untouched, so that no copy is needed."""
    return (
        isinstance(peft_config, LoraConfig)
        and peft_config.init_lora_weights in (True, "gaussian")
        and peft_config.bias == "none"
    )


def _vllm_applies(lora: PeftConfig | None, config: PreTrainedConfig) -> bool:
    """Whether vLLM's own LoRA layers compute what PEFT's do."""
    if not (lora and _adapters_off_is_initial(lora) and config.model_type in MODEL_TYPES):
        return False
    usual = LoraConfig().to_dict()
    unusual = {name for name, value in lora.to_dict().items() if value and value != usual.get(name)}
    if lora.r > LORA_RANKS[-1] or unusual.difference(_PLAIN_LORA):
        return False
    has_experts = hasattr(config, "num_experts_per_tok")
    if isinstance(targets := lora.target_modules or (), str):
        return targets == "all-linear" and not has_experts
    return set(targets) <= (_ATTENTION if has_experts else _PROJECTIONS)


class FrozenWeights:
    """Built from the model as it was loaded, before TRL adds adapters. No optimizer ever sees a copy.

    TRL would load its reference by name, or turn the adapters off, which for many a policy is not where it began.
    """

    def __init__(self, model: PreTrainedModel, copies: Copies) -> None:
        self._plan, self._copies = copies.plan, copies
        self._twins: list[PreTrainedModel] = []
        self._adapters: list[Pairs] = []
        self._twin = self._copy(model, copies.initial_device) if copies.copies_initial else None
        self.averages: dict[str, MovingAverage] = {}

    def _copy(self, model: PreTrainedModel, device: str | None = None) -> PreTrainedModel:
        twin = frozen_copy(model).to(device or self._plan.device)
        show_head_bias(twin)
        add_fused_lm_head(causal_lm(twin), self._plan.temperature, self._plan.cast_lm_head_to_fp32)
        self._twins.append(twin)
        return twin

    def attach(self, policy: PreTrainedModel) -> None:
        """Call with the model that TRL trains."""
        plan = self._plan
        show_head_bias(policy)
        self.initial = Weights(self._twin) if self._twin else Weights(policy, lambda: policy.disable_adapter())
        self.live = Weights(policy)
        following = {name: self._follow(policy, name, *pace) for name, pace in self._copies.followers.items()}
        self.snapshots = {every: following[f"snapshot_{every}"] for every in self._copies.snapshots}
        # The weights whose logits are blended, each with its share.
        teacher = following.get("teacher", self.initial if plan.teacher_kind == "base" else self.live)
        self.teachers = [(1.0, teacher)]
        if plan.teacher_kind == "trust_region":
            self.teachers = [(1 - plan.teacher_update_rate, self.initial), (plan.teacher_update_rate, self.live)]
        self.reference = None
        if "reference" in following:
            self.reference = following["reference"]
        elif plan.beta and (self._copies.adapters_off_is_initial or not self._copies.adapted):
            self.reference = self.initial
        elif plan.beta:
            self.reference = self._version(policy, "ref")[0]
        self.player, self._played = self._twin_of(policy) if "player" in self._copies.for_overlap else (self.live, {})
        if "initial" in self._copies.for_overlap:  # from here on only the opponent asks for it
            self.initial = Weights(self._copy(policy, self._copies.initial_device))

    @property
    def scoring_models(self) -> list[PreTrainedModel]:
        """Those that the update runs."""
        return [each.model for each in (self.live, self.reference, *(own for _, own in self.teachers)) if each]

    def update_player(self) -> None:
        """Gives the copy that plays under `overlap` the policy's weights. All ranks call this together."""
        for trained, follower in self._played.values():
            with gathered([trained]):
                follower.data.copy_(trained.data)

    def _twin_of(self, policy: PreTrainedModel) -> tuple[Weights, Pairs]:
        twin = self._copy(policy)
        trained = ((key, each) for key, each in policy.named_parameters() if each.requires_grad)
        return Weights(twin), {key: (each, twin.get_parameter(key)) for key, each in trained}

    def _follow(self, policy: PreTrainedModel, name: str, rate: float, every: int) -> Weights:
        weights, pairs = self._version(policy, name)
        self.averages[name] = MovingAverage(pairs, rate, every)
        return weights

    def _version(self, policy: PreTrainedModel, name: str) -> tuple[Weights, Pairs]:
        """The policy as it is now: one more adapter if that is all that training changes, and else a copy."""
        if not self._copies.adapted or trains_base(policy):
            return self._twin_of(policy)
        while name in policy.peft_config:  # the user's own, or an earlier trainer's
            name += "_"
        self._adapters.append(_add_adapter(policy, name))
        return Weights(policy, lambda: use_adapter(policy, name)), self._adapters[-1]

    def cast(self, dtypes: Mapping[str, torch.dtype]) -> None:
        """The named weights of the policy, and their likes in each frozen version."""
        for model in (self.live.model, *self._twins):
            for key, each in model.named_parameters():
                each.data = each.data.to(dtypes.get(key, each.dtype))
        for trained, follower in (pair for pairs in self._adapters for pair in pairs.values()):
            follower.data = follower.data.to(trained.dtype)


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
