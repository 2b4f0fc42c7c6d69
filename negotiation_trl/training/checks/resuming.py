"""What tells one run from another. A setting that differs from a checkpoint's is refused by name, or else applies."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import PreTrainedConfig, PreTrainedModel

from ...errors import InputError
from ...evaluation.settings import differences
from ...functions import identity_of
from ...games.catalogs import load_catalog, loaded_with
from ...games.own_reward import OwnReward
from ...games.registry import GAMES, find_game
from ...players.folders import weights_digest
from ...storage.checkpoints import is_trls, read_seal
from ...storage.files import as_stored
from ...storage.formats import RUN, STATUS, Record
from ...storage.reading import read_json
from ...storage.upgrade import EARLIER_SPLIT, comparable_rows
from ..plan import RunPlan
from ..tasks.choice import Sources
from ..tasks.datasets import Rows, digest_rows
from ..tasks.task import Task

HeldOutRows = Rows | dict[str, Rows] | None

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
    *["per_device_train_batch_size", "steps_per_generation", "loss_type", "beta", "temperature", "use_vllm", "overlap"],
    *["distillation_mode", "distillation_topk", "entropy_coef", "use_adaptive_entropy", "top_entropy_quantile"],
]
RECORDED = [*_OPTIMIZER, *_PRECISION, *_BEST, *SCHEDULE, *_BATCH, "teacher_guard"]
WARM_START_SETTINGS = [
    *["model_name_or_path", "model_revision", "warm_start_steps", "warm_start_episodes", "warm_start_deadline"],
    *["warm_start_learning_rate", "warm_start_batch_size"],
]
_ADAPTER = ["r", "lora_alpha", "use_rslora", "use_dora", "bias", "rank_pattern", "alpha_pattern"]
_ADAPTED_PARTS = ["target_modules", "target_parameters", "modules_to_save"]
_OF_A_LAUNCH = ["resume_from_checkpoint", "overwrite_output_dir", "output_dir", "run_name", "local_rank"]
_OF_A_PLACE = ["base_model_name_or_path", "peft_version", "inference_mode", "auto_mapping"]


def settings_to_record(plan: RunPlan) -> Record:
    recipe = {name: plan.recipe[name] for name in WARM_START_SETTINGS if name in plan.recipe}
    return {"config": as_stored({name: getattr(plan, name) for name in RECORDED}), "recipe": recipe}


def inputs_to_record(
    plan: RunPlan, model: PreTrainedModel, rows: Rows, identity: Mapping[str, Any], functions: Record
) -> Record:
    """What tells runs apart beside their settings, with None where that is not known. No seed is in it."""
    adapters = {name: config.to_dict() for name, config in getattr(model, "peft_config", {}).items()}
    held_out = {
        name: each["digest"] and each.get("whole_digest", each["digest"]) for name, each in identity["held_out"].items()
    }
    inputs: Record = {
        "train_dataset": {"digest": identity["catalog"]["digest"] and digest_rows(rows, in_order=False)},
        "held_out": held_out,
        "adapter": {name: _as_set(config) for name, config in adapters.items()},
        "functions": functions,
    }
    if opponents := [str(each.spec.name) for each in plan.pool if each.spec.kind == "model"]:
        inputs["opponent_weights"] = [weights_digest(name) or name for name in opponents]
    if plan.recipe.get("warm_start_steps"):  # whose result differs from seed to seed
        start, log = plan.recipe["model_name_or_path"], plan.recipe.get("warm_start_episodes")
        inputs |= {"model": weights_digest(start) or start} | ({"warm_start_episodes": _digest_log(log)} if log else {})
    elif "initial_digest" in identity:
        inputs["model"] = identity["initial_digest"]
    return inputs


def _digest_log(name: str) -> str | None:
    """Of a file, or a folder of them. A resumed run may no longer have it."""
    digest, path = hashlib.sha256(), Path(name).expanduser()
    for each in sorted(path.glob("*.json*")) if path.is_dir() else [path] if path.is_file() else []:
        with each.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest() if path.exists() else None


def identify_functions(plan: RunPlan, sources: Sources) -> Record:
    """Call before they run, which may change what they hold."""
    reward = OwnReward.of(plan.game_reward)
    given = {each.name: getattr(sources, each.name) for each in fields(sources)} | {
        "game": None if plan.game in GAMES else find_game(plan.game),
        "game_reward": reward and reward.function,
        "opponent": [each.spec.player for each in plan.pool if each.spec.player],
    }
    return {name: identity_of(each) for name, each in given.items() if each}


def _as_set(config: Record) -> Record:
    """The fields of an adapter's config that are set, and say nothing of where or by which version it was made."""
    kept = {name: value for name, value in config.items() if value is not None and name not in _OF_A_PLACE}
    kept = {name: _as_set(value) if isinstance(value, dict) else value for name, value in kept.items()}
    return {name: sorted(value) if isinstance(value, set) else value for name, value in kept.items()}


def has_finished(plan: RunPlan) -> bool:
    """With these very settings. With others, such as more steps, the run is resumed or refused like any other."""
    path = Path(plan.output_dir)
    if not (RUN.is_in(path) and STATUS.is_in(path)) or STATUS.read(path)["state"] != "finished":
        return False
    then, now = (each | dict.fromkeys(_OF_A_LAUNCH) for each in (RUN.read(path)["recipe"], plan.changed_record))
    return not any(differences(then, now))


def check_resumable(checkpoint: Path, identity: Mapping[str, Any], plan: RunPlan, config: PreTrainedConfig) -> None:
    """What `identity` does not know yet is not compared."""
    seal = read_seal(checkpoint)
    if not seal["has_optimizer"]:
        raise InputError(
            f"{checkpoint} was saved with `save_only_model`, so no run can carry on from it. Start a new one."
        )
    _refuse(checkpoint, _identity_differences(seal["identity"], as_stored(identity)))

    then = seal["settings"]["config"]
    check_unchanged(checkpoint, plan, _OPTIMIZER, "the saved state is that optimizer's")
    if plan.deepspeed_plugin is not None:
        check_unchanged(checkpoint, plan, _PRECISION, "DeepSpeed saved its state in that precision")
    if then.get("metric_for_best_model") and plan.metric_for_best_model:
        check_unchanged(checkpoint, plan, _BEST, "the best checkpoint so far was chosen by it")
    if then.get("use_adaptive_entropy") and plan.use_adaptive_entropy:
        check_unchanged(checkpoint, plan, ["entropy_coef"], "it has been adapting since")
    if then.get("lr_scheduler_type") in _STATEFUL_SCHEDULES or plan.lr_scheduler_type in _STATEFUL_SCHEDULES:
        check_unchanged(checkpoint, plan, SCHEDULE, "the schedule has a state of its own")
    if micro_batches_done(seal, plan, identity["catalog"]["count"]) % plan.micro_batches_per_generation:
        check_unchanged(checkpoint, plan, _BATCH, "the checkpoint holds a batch in mid-use")
    if is_trls(checkpoint) and config.get_text_config() is not config:
        raise InputError(
            f"TRL trained {checkpoint} together with its vision tower, and this trainer holds the text model alone, so "
            "the saved optimizer does not fit. Start a new run with the checkpoint as the model."
        )


def micro_batches_done(seal: Record, plan: RunPlan, rows: int | None) -> int:
    """By the time of a checkpoint. An epoch's last step may be short."""
    if "position" in seal:
        return seal["position"]["micro_batches"]
    if rows is None:
        return seal["step"] * plan.gradient_accumulation_steps
    per_epoch = rows // (plan.generation_batch_size // plan.num_generations) * plan.micro_batches_per_generation
    epochs, steps = divmod(seal["step"], -(-per_epoch // plan.gradient_accumulation_steps))
    return epochs * per_epoch + steps * plan.gradient_accumulation_steps


def check_unchanged(checkpoint: Path, plan: RunPlan, names: Iterable[str], reason: str) -> None:
    then, now = read_seal(checkpoint)["settings"]["config"], settings_to_record(plan)["config"]
    found = _differences(then, now, [name for name in names if name in then])
    _refuse(checkpoint, [f"{each}, and {reason}" for each in found])


def check_warm_start(checkpoint: Path, plan: RunPlan) -> None:
    """A resumed recipe does not take its warm start again, so a change to it would be lost."""
    then, now = read_seal(checkpoint)["settings"]["recipe"], settings_to_record(plan)["recipe"]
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


def _as_in_a_recipe(difference: str) -> str:
    return difference if difference.startswith(("lora_", "use_")) else f"lora_{difference}"


def _identity_differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterable[str]:
    for key in (key for key in now if key in then):
        old, new = then[key], now[key]
        if key == "held_out":  # a set may be added or dropped, but no result may be set beside one on other rows
            new = {name: comparable_rows(rows, old[name]) for name, rows in new.items() if name in old}
            old = {name: comparable_rows(old[name], rows) for name, rows in new.items()}
        elif key == "catalog":
            old, new = comparable_rows(old, new), comparable_rows(new, old)
        if found := "; ".join(differences(old, new, key)):
            yield f"{found} (set by {_SET_BY[key]})" if key in _SET_BY else found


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


def by_name(held_out: HeldOutRows) -> dict[str, Rows]:
    return held_out if isinstance(held_out, dict) else {} if held_out is None else {"eval": held_out}


def prepare_rows(task: Task, train: Rows, held_out: HeldOutRows) -> Record:
    """Returns what a resumed run must share with its checkpoint."""
    fingerprints = {name: task.fingerprint(rows) for name, rows in by_name(held_out).items()}
    return task.prepare(train) | {"held_out": fingerprints}


def as_it_began(checkpoint: Path, task: Task, train: Rows, held_out: HeldOutRows) -> tuple[Rows, HeldOutRows]:
    """A run whose catalogue was split in an earlier way gets those splits in place of today's."""
    how, begun = loaded_with(train), read_seal(checkpoint)["identity"].get("catalog", {}).get("digest")
    are_products = "catalog" in how and "list_price" in (train.column_names or ())
    if not are_products or task.fingerprint(train)["digest"] == begun:
        return train, held_out
    source = how.pop("catalog")
    now = load_catalog(source, **how)
    then = load_catalog(source, **how | EARLIER_SPLIT)
    if task.fingerprint(then["train"])["digest"] != begun:
        return train, held_out

    def earlier(rows: Rows) -> Rows:
        """Rows that a script has picked or changed stay as they are, and are refused if they differ."""
        return next((then[name] for name in now if task.fingerprint(now[name]) == task.fingerprint(rows)), rows)

    if isinstance(held_out, dict):
        return earlier(train), {name: earlier(rows) for name, rows in held_out.items()}
    return earlier(train), None if held_out is None else earlier(held_out)
