"""What a recipe does around RL: every check and the warm start before it, and the results after."""

import gc
import shutil
from pathlib import Path
from typing import Any

from accelerate import PartialState
from trl import get_peft_config

from .config import NegotiationConfig
from .dry_run import dry_run
from .preflight import preflight
from .progress import summary
from .recipe import Recipe
from .run_folder import WARM_START, RunFolder
from .warm_start import take_warm_start, warm_start_examples


def prepare(recipe: Recipe, train_dataset: Any, eval_dataset: Any) -> tuple[str, NegotiationConfig]:
    """Return the model that RL starts from, and the trainer's config. A dry run prints its findings and exits."""
    model, args = str(recipe.model.model_name_or_path), recipe.training_args()
    folder = RunFolder(args.output_dir)
    warmed = (folder.path / WARM_START).resolve()
    if args.resume_from_checkpoint:
        warmed = folder.checkpoint(args.resume_from_checkpoint).resolve().with_name(WARM_START)
    elif not args.overwrite_output_dir:
        folder.check_free(also=[warmed])
    warm_start = recipe.config.warm_start_steps > 0
    to_teach = warm_start and not args.resume_from_checkpoint
    if warm_start and not to_teach:
        model, args = str(warmed), _after_warm_start(recipe, args)
    if not to_teach and not recipe.config.dry_run:
        return model, args

    setup = preflight(model, args, train_dataset, eval_dataset, peft_config=get_peft_config(recipe.model))
    examples = warm_start_examples(recipe, args, setup, train_dataset) if to_teach else []
    if recipe.config.dry_run:
        PartialState().print(dry_run(recipe, args, setup, [train_dataset, eval_dataset]))
        raise SystemExit(0)
    PartialState().wait_for_everyone()
    if args.should_save:
        folder.clear()
        shutil.rmtree(warmed, ignore_errors=True)
    take_warm_start(recipe, args, setup, examples, warmed)
    gc.collect()  # the supervised trainer's model and optimizer
    return str(warmed), _after_warm_start(recipe, args, overwrite_output_dir=False)


def finish(trainer: Any) -> None:
    """Exits with an error if the health callback stopped the run."""
    trainer.save_model(_internal_call=True)  # first, so that a failed evaluation cannot cost the model
    if not any("eval_runtime" in log and log["step"] == trainer.state.global_step for log in trainer.state.log_history):
        trainer.evaluate()
    trainer.create_model_card()
    if trainer.args.push_to_hub:
        trainer._publish_model("End of training")
    if trainer.is_world_process_zero():
        print(summary(Path(trainer.args.output_dir)))
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()
    if trainer._health.stopped:
        raise SystemExit(f"The run was stopped early. {trainer._health.stopped}")


def _after_warm_start(recipe: Recipe, args: NegotiationConfig, **overrides: Any) -> NegotiationConfig:
    loading = {key: value for key, value in args.model_init_kwargs.items() if key != "revision"}
    return recipe.training_args(model_init_kwargs=loading, **overrides)
