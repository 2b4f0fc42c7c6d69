"""What a recipe does around RL: every check and the warm start before it, and the results after."""

import gc
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object
from trl import get_peft_config

from ..errors import InputError
from ..storage import locks as lock
from ..storage import ownership
from ..storage.files import refuse_to_replace
from ..storage.formats import CHECKPOINT_SEAL
from ..storage.run_folder import WARM_START, RunFolder
from ..terminal import say_once
from ..training.callbacks.termination import exit_on_sigterm
from ..training.checks.preflight import preflight
from ..training.checks.resuming import check_warm_start
from ..training.config import NegotiationConfig
from ..training.loss.teacher import notice_idle_teacher
from ..training.output import auto
from ..training.tasks.choice import Sources, kind_of_task
from ..training.tasks.datasets import Rows, first_row
from ..training.trainer import NegotiationTrainer
from .dry_run import dry_run
from .lessons import warm_start_examples
from .printing import summary
from .recipe import Functions, Recipe
from .warm_start import UNFINISHED, WarmStart


def prepare(
    recipe: Recipe, train_dataset: Rows, eval_dataset: Rows | None, functions: Functions
) -> tuple[str, NegotiationConfig]:
    """Return the model that RL starts from, and the trainer's config. A dry run prints its findings and exits."""
    args = recipe.training_args()
    args._in_recipe = True
    # A folder that is not there yet is locked once there is something to write.
    if not recipe.config.dry_run and any(gather_object([RunFolder(args.output_dir).path.exists()])):
        lock.take(args)
    with lock.released_on_error(args):
        if auto.is_auto(args) and auto.has_finished(args):
            PartialState().print(f"The run in {args.output_dir} has finished, so there is nothing to do.")
            raise SystemExit(0)
        if str(args.resume_from_checkpoint).lower() == "true" and _stopped_in_warm_start(RunFolder(args.output_dir)):
            args.resume_from_checkpoint = "auto"
        auto.settle(args)
        return _prepare(recipe, args, train_dataset, eval_dataset, functions)


def _stopped_in_warm_start(folder: RunFolder) -> bool:
    return not folder.latest() and any((folder.path / name).is_dir() for name in (UNFINISHED, WARM_START))


def _prepare(
    recipe: Recipe, args: NegotiationConfig, train_dataset: Rows, eval_dataset: Rows | None, functions: Functions
) -> tuple[str, NegotiationConfig]:
    model, folder = str(recipe.model.model_name_or_path), RunFolder(args.output_dir)
    sources = Sources(functions.environment, bool(functions.reward_funcs))
    kind = kind_of_task(first_row("train_dataset", train_dataset), sources)
    if recipe.config.warm_start_steps and kind != "game":
        raise InputError("The warm start teaches the game, and this recipe trains on another task. Remove its keys.")
    warmed, warm_start = (folder.path / WARM_START).resolve(), recipe.config.warm_start_steps > 0
    checkpoint = folder.checkpoint(args.resume_from_checkpoint) if args.resume_from_checkpoint else None
    if checkpoint:
        check_warm_start(checkpoint, args)
    if not folder.holds(checkpoint) and not args.overwrite_output_dir and kind != "prompts":
        folder.check_free(also=[] if checkpoint else [warmed])
    if warm_start and not ownership.saved_model(warmed):
        refuse_to_replace(ownership.named(warmed, ownership.CHECKPOINT), "the warm start", "`output_dir`")
    if warm_start and checkpoint:
        model, args = str(_warm_start_of(checkpoint)), _after_warm_start(recipe, args, args.overwrite_output_dir)
    to_teach = warm_start and not checkpoint
    to_bring = warm_start and checkpoint and not folder.holds(checkpoint)
    if not (to_teach or to_bring or recipe.config.dry_run):
        return model, args

    setup = preflight(model, args, train_dataset, eval_dataset, None, get_peft_config(recipe.model), sources)
    examples = warm_start_examples(recipe.config, args, setup, train_dataset) if to_teach else []
    if recipe.config.dry_run:
        notice_idle_teacher(args, functions.feedback_func is not None)
        PartialState().print(dry_run(recipe, args, setup, [train_dataset, eval_dataset]))
        raise SystemExit(0)
    lock.take(args)
    teaching = WarmStart(recipe, args, setup, examples, warmed)
    is_taught = all(gather_object([to_teach and auto.is_auto(args) and teaching.is_done]))
    if args.should_save:
        folder.clear()
        if is_taught:
            teaching.describe(warmed)
        elif Path(model) != warmed:
            ownership.remove(ownership.saved_model(warmed), warmed)
            for path in ownership.saved_model(Path(model)) if to_bring else []:  # so that this folder can be resumed
                ownership.link(path, warmed / path.relative_to(model))
    if to_teach and not is_taught:
        teaching.take()
        gc.collect()  # the supervised trainer's model and optimizer
    PartialState().wait_for_everyone()
    return str(warmed), _after_warm_start(recipe, args, overwrite=False)


def _warm_start_of(checkpoint: Path) -> Path:
    """Beside the checkpoint or, for a run that the first release resumed elsewhere, where its identity says."""
    beside = checkpoint.resolve().with_name(WARM_START)
    for path in (beside, Path(CHECKPOINT_SEAL.read(checkpoint)["identity"]["initial_model"]["name"])):
        if ownership.saved_model(path):
            return path
    raise InputError(f"{checkpoint} began from a warm start, and {beside} is missing. Copy it there from its run.")


def finish(trainer: NegotiationTrainer) -> None:
    """Exits with an error if the health callback stopped the run."""
    status, health = trainer._monitors.status, trainer._monitors.health
    with status.ending_on_failure(), exit_on_sigterm():
        if not status.model_saved:  # first, so that a failed evaluation cannot cost the model
            trainer.save_model(_internal_call=True)
            status.model_saved = True
        if health.stopped_by != "no_signal":  # or an evaluation would pay for more of the same
            _evaluate_and_publish(trainer)
        trainer._uploader.wait()
    status.end()
    status.leave_report(announce=False)
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()
    if health.stopped:
        raise SystemExit(f"The run was stopped early. {health.stopped}")


def _evaluate_and_publish(trainer: NegotiationTrainer) -> None:
    state = trainer.state
    try:
        evaluated = any("eval_runtime" in log and log["step"] == state.global_step for log in state.log_history)
        if not evaluated and trainer.eval_dataset is not None:
            trainer.evaluate()
        trainer.create_model_card()
    except BaseException:
        say_once(f"The trained model is saved in {trainer.args.output_dir}. `negotiation-trl eval` can evaluate it.")
        raise
    if trainer.is_world_process_zero():
        if trainer.args.push_to_hub:
            trainer._uploader.send_model("End of training")
        print(summary(Path(trainer.args.output_dir)))


def _after_warm_start(recipe: Recipe, args: NegotiationConfig, overwrite: bool) -> NegotiationConfig:
    loading = {key: value for key, value in args.model_init_kwargs.items() if key != "revision"}
    after = recipe.training_args(model_init_kwargs=loading)
    after.resume_from_checkpoint, after.overwrite_output_dir = args.resume_from_checkpoint, overwrite
    after._in_recipe = True
    return after
