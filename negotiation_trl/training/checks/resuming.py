"""What becomes of a setting that differs from the checkpoint's: it is refused by name here, or else it applies."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import PreTrainedConfig
from trl import GRPOTrainer

from ...errors import InputError
from ...evaluation.settings import differences
from ...functions import identity_of
from ...games.own_reward import OwnReward
from ...players.folders import weights_digest
from ...storage.checkpoints import is_trls, read_seal
from ...storage.files import as_stored
from ...storage.formats import RUN, Record
from ...storage.reading import read_json
from ..config import NegotiationConfig
from ..output.row_order import micro_batches_done
from ..tasks.datasets import digest_rows

# They fix the order of the data, what ends an episode, and what a checkpoint holds.
SHARED = [
    *["seed", "shuffle_dataset", "episodes_per_step", "generation_batch_size", "num_generations", "num_iterations"],
    *["max_context_length", "max_completion_length", "optimizer_layout"],
]
# The settings behind those parts of a run's identity that have another name.
_SET_BY = {
    "episodes_per_step": "`per_device_train_batch_size` × `gradient_accumulation_steps` × processes",
    "generation_batch_size": "`steps_per_generation`",
    "optimizer_layout": "`deepspeed` and the number of processes",
    "moving_averages": "`teacher_model_kind`, `sdpo_lambda`, `sdpo_lambda_final`, `sync_ref_model` and snapshots",
    "opponent": "`opponent` and `opponent_selection`",
    "catalog": "`train_dataset`: in a recipe `catalog`, `validation_size`, `test_split` and how it is read. For "
    'a run of a release up to 0.1, a script passes `split_by="position"` to `load_catalog`',
    "held_out": "`eval_dataset`: in a recipe `catalog`, `validation_size` and `test_split`",
    "initial_model": "`model`: in a recipe `model_name_or_path`",
    "initial_digest": "`model` and `model_init_kwargs`: in a recipe also `dtype` and `model_revision`",
}
_OPTIMIZER = ["optim", "optim_args", "optim_target_modules"]
_PRECISION = ["bf16", "fp16"]
_BEST = ["metric_for_best_model", "greater_is_better"]
SCHEDULE = [
    *["learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"],
    *["weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"],
]
_STATEFUL_SCHEDULES = ["reduce_lr_on_plateau", "greedy"]
_BATCH = [
    *["per_device_train_batch_size", "steps_per_generation", "loss_type", "beta", "temperature", "use_vllm"],
    *["distillation_mode", "distillation_topk", "entropy_coef", "use_adaptive_entropy", "top_entropy_quantile"],
]
RECORDED = [*_OPTIMIZER, *_PRECISION, *_BEST, *SCHEDULE, *_BATCH, "teacher_guard"]
WARM_START_SETTINGS = [
    *["model_name_or_path", "model_revision", "warm_start_steps", "warm_start_episodes", "warm_start_deadline"],
    *["warm_start_learning_rate", "warm_start_batch_size"],
]
_ADAPTER = ["r", "lora_alpha", "use_rslora", "use_dora", "bias", "rank_pattern", "alpha_pattern"]
_ADAPTED_PARTS = ["target_modules", "target_parameters", "modules_to_save"]
_OF_A_PLACE = ["base_model_name_or_path", "peft_version", "inference_mode", "auto_mapping"]


def settings_to_record(args: NegotiationConfig) -> Record:
    recipe = {name: args._given[name] for name in WARM_START_SETTINGS if name in args._given}
    return {"config": as_stored({name: getattr(args, name) for name in RECORDED}), "recipe": recipe}


def inputs_to_record(trainer: GRPOTrainer, identity: Mapping[str, Any], functions: Record) -> Record:
    """What tells runs apart beside their settings, with None where that is not known. No seed is in it."""
    rows, args = identity["catalog"], trainer.args
    adapters = {name: config.to_dict() for name, config in getattr(trainer.model, "peft_config", {}).items()}
    held_out = {
        name: each["digest"] and each.get("whole_digest", each["digest"]) for name, each in identity["held_out"].items()
    }
    inputs: Record = {
        "train_dataset": {"digest": rows["digest"] and digest_rows(trainer.train_dataset, in_order=False)},
        "held_out": held_out,
        "adapter": {name: _as_set(config) for name, config in adapters.items()},
        "functions": functions,
    }
    if opponents := [str(each.spec.name) for each in args.pool if each.spec.kind == "model"]:
        inputs["opponent_weights"] = [weights_digest(name) or name for name in opponents]
    if args._given.get("warm_start_steps"):  # whose result differs from seed to seed
        start, log = args._given["model_name_or_path"], args._given.get("warm_start_episodes")
        inputs |= {"model": weights_digest(start) or start} | ({"warm_start_episodes": _digest_log(log)} if log else {})
    elif "initial_digest" in identity:
        inputs["model"] = identity["initial_digest"]
    return inputs


def _digest_log(name: str) -> str | None:
    """Of a file, or a folder of them. A resumed run may no longer have it."""
    digest, path = hashlib.sha256(), Path(name)
    for each in sorted(path.glob("*.json*")) if path.is_dir() else [path] if path.is_file() else []:
        with each.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest() if path.exists() else None


def identify_functions(args: NegotiationConfig, given: Mapping[str, object]) -> Record:
    """Call before they run, which may change what they hold."""
    reward = OwnReward.of(args.game_reward)
    given = {**given} | {
        "game_reward": reward and reward.function,
        "opponent": [each.spec.player for each in args.pool if each.spec.player],
    }
    return {name: identity_of(each) for name, each in given.items() if each}


def _as_set(config: Record) -> Record:
    """The fields of an adapter's config that are set, and say nothing of where or by which version it was made."""
    kept = {name: value for name, value in config.items() if value is not None and name not in _OF_A_PLACE}
    kept = {name: _as_set(value) if isinstance(value, dict) else value for name, value in kept.items()}
    return {name: sorted(value) if isinstance(value, set) else value for name, value in kept.items()}


def check_resumable(checkpoint: Path, identity: Mapping[str, Any], args: NegotiationConfig) -> None:
    """What `identity` does not know yet is not compared."""
    seal = read_seal(checkpoint)
    if not seal["has_optimizer"]:
        raise InputError(
            f"{checkpoint} was saved with `save_only_model`, so no run can carry on from it. Start a new one."
        )
    _refuse(checkpoint, _identity_differences(seal["identity"], as_stored(identity)))

    then = _recorded(checkpoint)["config"]
    check_unchanged(checkpoint, args, _OPTIMIZER, "the saved state is that optimizer's")
    if args.deepspeed_plugin is not None:
        check_unchanged(checkpoint, args, _PRECISION, "DeepSpeed saved its state in that precision")
    if then.get("metric_for_best_model") and args.metric_for_best_model:
        check_unchanged(checkpoint, args, _BEST, "the best checkpoint so far was chosen by it")
    if then.get("use_adaptive_entropy") and args.use_adaptive_entropy:
        check_unchanged(checkpoint, args, ["entropy_coef"], "it has been adapting since")
    if then.get("lr_scheduler_type") in _STATEFUL_SCHEDULES or args.lr_scheduler_type in _STATEFUL_SCHEDULES:
        check_unchanged(checkpoint, args, SCHEDULE, "the schedule has a state of its own")
    if micro_batches_done(seal, args, identity["catalog"]["count"]) % args.micro_batches_per_generation:
        check_unchanged(checkpoint, args, _BATCH, "the checkpoint holds a batch in mid-use")


def keep_guard_setting(checkpoint: Path, args: NegotiationConfig) -> None:
    """Unless `teacher_guard` is given, a run goes on as it was. The first release had no guard, and TRL no teacher."""
    if "teacher_guard" not in args._given and not is_trls(checkpoint):
        args.teacher_guard = _recorded(checkpoint)["config"].get("teacher_guard", False)


def check_unchanged(checkpoint: Path, args: NegotiationConfig, names: Iterable[str], reason: str) -> None:
    then, now = _recorded(checkpoint)["config"], settings_to_record(args)["config"]
    found = _differences(then, now, [name for name in names if name in then])
    _refuse(checkpoint, [f"{each}, and {reason}" for each in found])


def check_warm_start(checkpoint: Path, args: NegotiationConfig) -> None:
    """A resumed recipe does not take its warm start again, so a change to it would be lost."""
    then, now = _recorded(checkpoint)["recipe"], settings_to_record(args)["recipe"]
    if "model_name_or_path" in then and (then.get("warm_start_steps") or now.get("warm_start_steps")):
        _refuse(checkpoint, _differences(then, now, WARM_START_SETTINGS))


def check_adapter(checkpoint: Path, adapted: bool, config: PeftConfig | None) -> None:
    """PEFT would load the saved weights under the new config, where they mean something else."""
    if adapted != (checkpoint / "adapter_config.json").exists():
        _refuse(checkpoint, ["one has adapters (`peft_config`, `use_peft`), and the other has none"])
    if config is not None:
        then, now = read_json(checkpoint / "adapter_config.json"), vars(config)
        # Until PEFT has seen the model, "all-linear" and its defaults are not spelled out.
        parts = [name for name in _ADAPTED_PARTS if isinstance(now.get(name), set | list)]
        then, now = (each | {name: sorted(each.get(name) or []) for name in parts} for each in (then, now))
        found = _differences(then, now, [name for name in [*_ADAPTER, *parts] if name in then])
        _refuse(checkpoint, [f"{_as_in_a_recipe(each)} (`peft_config`)" for each in found])


def check_same_layout(checkpoint: Path, config: PreTrainedConfig) -> None:
    if is_trls(checkpoint) and config.get_text_config() is not config:
        raise InputError(
            f"TRL trained {checkpoint} together with its vision tower, and this trainer holds the text model alone, so "
            "the saved optimizer does not fit. Start a new run with the checkpoint as the model."
        )


def _as_in_a_recipe(difference: str) -> str:
    return difference if difference.startswith(("lora_", "use_")) else f"lora_{difference}"


def _recorded(checkpoint: Path) -> Record:
    """The first release kept the settings in run.json alone."""
    if settings := read_seal(checkpoint).get("settings"):
        return settings
    run = checkpoint.resolve().parent
    return RUN.read(run) if RUN.is_in(run) else {"config": {}, "recipe": {}}


def _identity_differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterable[str]:
    for key in (key for key in now if key in then):
        old, new = then[key], now[key]
        if key == "held_out":  # a set may be added or dropped, but no result may be set beside one on other rows
            new = {name: _as_known(rows, old[name]) for name, rows in new.items() if name in old}
            old = {name: _as_known(old[name], rows) for name, rows in new.items()}
        elif key == "catalog":
            old, new = _as_known(old, new), _as_known(new, old)
        if found := "; ".join(differences(old, new, key)):
            yield f"{found} (set by {_SET_BY[key]})" if key in _SET_BY else found


def _as_known(rows: Record, other: Record) -> Record:
    """Earlier releases took the digest of a sample alone."""
    return rows if rows.get("whole_digest") and other.get("whole_digest") else rows | {"whole_digest": None}


def _differences(then: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    pairs = {name: (then.get(name) or None, now.get(name) or None) for name in names}
    return [
        each
        for name, (old, new) in pairs.items()
        if old != new
        for each in differences(then.get(name), now.get(name), name)
    ]


def _refuse(checkpoint: Path, found: Iterable[str]) -> None:
    if listing := "; ".join(found):
        raise InputError(
            f"{checkpoint} and this run differ: {listing}. Resume with the checkpoint's settings, which are in "
            "run.json, or start a new run with it as the model."
        )
