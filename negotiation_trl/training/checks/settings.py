"""Refuses a setting that is out of range, cannot be honoured, or would have no effect."""

from typing import TYPE_CHECKING

from ...errors import InputError, check_choice, check_count, check_number
from ...games.registry import make_game
from ...players.manner import Manner

if TYPE_CHECKING:
    from ..config import NegotiationConfig

LOSS_TYPES = ["dapo", "turn", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
_REFUSED = {
    "neftune_noise_alpha": "noise would train another distribution than the one that was sampled",
    "fsdp": "FSDP and FSDP2 are not supported, and DeepSpeed ZeRO-3 shards as much",
    "enable_jit_checkpoint": "SIGTERM saves a checkpoint anyway",
    "save_on_each_node": "all machines share one `output_dir`",
}
# A setting that has no effect unless another has one of these values.
_NEEDS = {
    "train_thinking": ("reasoning", ["native"]),
    "teacher_update_rate": ("teacher_model_kind", ["ema", "trust_region"]),
    "selector_learning_rate": ("opponent_selection", ["learned"]),
    "sdpo_clip": ("distillation_mode", ["sampled_token"]),
    **dict.fromkeys(["distillation_topk", "distillation_alpha"], ("distillation_mode", ["topk_logits"])),
    **dict.fromkeys(["discount", "turn_cost", "token_cost"], ("multi_objective_aggregation", ["sum_then_normalize"])),
}
CHOICES = {
    "opponent_selection": ["weights", "learned"],
    "reasoning": ["prompted", "native"],
    "feedback": ["strict", "oracle", "coach"],
    "feedback_position": ["turn", "opening"],
    "teacher_model_kind": ["live", "base", "ema", "trust_region"],
    "distillation_mode": ["sampled_token", "topk_logits", "reweight"],
    "loss_type": LOSS_TYPES,
    "vllm_mode": ["colocate", "server"],
    "vllm_importance_sampling_mode": ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"],
    "importance_sampling_level": ["token", "sequence"],
    "multi_objective_aggregation": ["sum_then_normalize", "normalize_then_sum"],
}
_SHARES = ["sdpo_lambda", "sdpo_lambda_final", "teacher_update_rate", "distillation_alpha", "discount", "top_p"]
_AMOUNTS = ["sdpo_clip", "turn_cost", "turn_cost_growth", "token_cost", "selector_learning_rate", "save_minutes"]
_LEAST_COUNTS = {
    **dict.fromkeys(["sdpo_lambda_steps", "health_patience"], 0),
    **dict.fromkeys(["distillation_topk", "max_context_length"], 1),
    **dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"], 1),
    "num_generations": 2,
}


def check_settings(args: "NegotiationConfig") -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name):
            raise InputError(f"`{name}` cannot be honoured: {reason}. Remove it.")
    make_game(args.game, vars(args))  # both check themselves
    Manner(regex=args.vllm_structured_outputs_regex).unless(args)
    for name in _SHARES:
        check_number(name, getattr(args, name), 0, 1)
    for name in _AMOUNTS:
        check_number(name, getattr(args, name), 0)
    check_number("temperature", args.temperature, 0.01)
    for name, least in _LEAST_COUNTS.items():
        check_count(name, getattr(args, name), least)
    if args.max_completion_length is not None:
        check_count("max_completion_length", args.max_completion_length)
    for name, choices in CHOICES.items():
        check_choice(name, getattr(args, name), choices)
    _check_combinations(args)


def _check_combinations(args: "NegotiationConfig") -> None:
    if len(args.pool) == 1 and args.opponent_selection == "learned":
        raise InputError("`opponent_selection: learned` needs a list of several as `opponent`. Give one.")
    if args.opponent_selection == "weights" and any(member.cost for member in args.pool):
        raise InputError("An opponent's `cost` needs `opponent_selection: learned`. Set that, or remove it.")
    for name, (other, needed) in _NEEDS.items():
        if name in args._given and getattr(args, other) not in needed:
            raise InputError(f"`{name}` needs `{other}: {' or '.join(needed)}`. Set that, or remove it.")
    if args.loss_type == "dr_grpo" and args.max_completion_length is None:
        raise InputError("`loss_type: dr_grpo` divides by `max_completion_length`. Set that.")
    if args.turn_cost_growth and not args.turn_cost:
        raise InputError("`turn_cost_growth` needs a `turn_cost`. Set that, or remove it.")
