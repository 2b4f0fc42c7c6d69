"""Decides which frozen versions of the policy a run holds, for the trainer, its checks and its memory estimate."""

from collections.abc import Sequence
from dataclasses import dataclass

from peft import LoraConfig, PeftConfig
from transformers import PreTrainedConfig

from ...players.spec import PlayerSpec
from ...tree.layers import MODEL_TYPES
from ..config import NegotiationConfig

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
    args: NegotiationConfig
    opponents: Sequence[PlayerSpec]
    peft_config: PeftConfig | None
    adapted: bool  # the policy has adapters, new or loaded

    @property
    def initial_device(self) -> str | None:
        """Where an opponent asks for the initial policy to be."""
        return next((spec.device for spec in self.opponents if spec.kind == "initial"), None)

    @property
    def copies_initial(self) -> bool:
        args = self.args
        plays = any(each.kind == "initial" for each in self.opponents) and not self.has_seller_engine
        needed = args.teacher_kind in ("base", "trust_region") or plays
        referring = bool(args.beta) and not self.adapted and not args.sync_ref_model
        return bool(self.initial_device) or referring or (needed and not self.adapters_off_is_initial)

    @property
    def adapters_off_is_initial(self) -> bool:
        return _adapters_off_is_initial(self.peft_config)

    @property
    def has_own_engine(self) -> bool:
        """Whether each rank has a vLLM engine to itself."""
        args = self.args
        return args.use_vllm and args.vllm_mode == "colocate" and args.vllm_tensor_parallel_size == 1

    @property
    def _may_serve_initial(self) -> bool:
        return self.has_own_engine and not self.initial_device and any(s.kind == "initial" for s in self.opponents)

    @property
    def has_seller_engine(self) -> bool:
        """Whether a second engine, as large as the first, plays the initial policy. Only one engine can sleep."""
        args = self.args
        has_room = args.vllm_gpu_memory_utilization <= MOST_FOR_TWO_ENGINES and not args.vllm_enable_sleep_mode
        return self._may_serve_initial and not self.adapted and has_room

    def may_share_engine(self, config: PreTrainedConfig) -> bool:
        """Whether one engine can play both the initial policy and, with the adapter, the trained one."""
        return self._may_serve_initial and _vllm_applies(self.peft_config, config)

    @property
    def followers(self) -> dict[str, tuple[float, int]]:
        """Copies, or under LoRA adapters, that move toward the policy: how far, and every how many steps."""
        args, followers = self.args, {}
        if args.beta and args.sync_ref_model:
            followers["reference"] = (args.ref_model_mixup_alpha, args.ref_model_sync_steps)
        if args.teacher_kind == "ema":
            followers["teacher"] = (args.teacher_update_rate, 1)
        return followers | {f"snapshot_{every}": (1.0, every) for every in self.snapshots}

    @property
    def snapshots(self) -> list[int]:
        return sorted({spec.snapshot_every for spec in self.opponents if spec.kind == "snapshot"})

    @property
    def plays_locally(self) -> bool:
        """Whether either side may decode from the policy's own weights."""
        return not self.args.use_vllm or (self.adapted and any(s.is_policy and not s.device for s in self.opponents))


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
