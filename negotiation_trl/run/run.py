"""A recipe from its first check to its last upload: all that a script does not have to write around the trainer."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerControl, TrainerState, TrainingArguments
from trl import get_peft_config

from ..errors import InputError
from ..games.display import describe
from ..games.registry import replay
from ..storage import checkpoints, ownership
from ..storage.files import refuse_to_replace
from ..storage.formats import EVAL_EPISODES, EVAL_METRICS, Record
from ..storage.run_folder import WARM_START
from ..storage.upgrade import warm_start_left_behind
from ..terminal import exit_on_input_error, format_table, say_once
from ..training.checks.preflight import preflight
from ..training.checks.resuming import check_warm_start, has_finished
from ..training.life import Life
from ..training.output.model_card import figure, headline, held_out_table
from ..training.plan import Start, resolve, says_auto
from ..training.tasks.choice import kind_of_task
from ..training.tasks.datasets import first_row
from ..training.trainer import NegotiationTrainer
from .dry_run import dry_run
from .lessons import warm_start_examples
from .recipe import load_datasets, load_functions, parse_recipe
from .warm_start import WarmStart


class Run:
    """Runs a recipe around a trainer that you build. It owns the output folder, its lock, the signals and the finish.

    Entering it checks the recipe and takes any warm start. It then has the trainer's arguments under their own names:
    `model`, `args`, `train_dataset`, `eval_dataset`, `peft_config`, `reward_funcs`, `feedback_func` and `environment`.
    Leaving it evaluates the model, writes its card and the report, and waits for any upload. As a command does, it
    exits with a message on bad input, and with 0 after a dry run or where `auto` finds the run finished.

    Args:
        recipe: A shipped recipe's name or a YAML file, which a `--config` among the flags replaces.
        flags: Settings that override the recipe's. By default they are the command line's.

    Example:
    ```python
    from negotiation_trl import NegotiationTrainer, Run

    with Run("quickstart", ["--max_steps", "1", "--validation_size", "2"]) as run:
        rows = {"train_dataset": run.train_dataset, "eval_dataset": run.eval_dataset}
        run.train(NegotiationTrainer(run.model, args=run.args, **rows))
    ```
    """

    def __init__(self, recipe: str | Path = "quickstart", flags: Sequence[str] | None = None) -> None:
        self._context = self._from_start_to_finish(recipe, flags)
        self._trained: NegotiationTrainer | None = None

    def __enter__(self) -> Self:
        self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._context.__exit__(*error)

    def train(self, trainer: NegotiationTrainer) -> None:
        """Evaluate the model as it begins, train it with a short line for each step, and save it.

        Args:
            trainer: One that was built inside this run, with its `args`.
        """
        if trainer.run_plan is not self._life.plan:
            raise InputError("Build the trainer inside the `with Run(...)` block, with `args=run.args`.")
        trainer.remove_callback(PrinterCallback)  # some fifty metrics a step, which stay in metrics.jsonl
        trainer.remove_callback(ProgressCallback)
        trainer.add_callback(_Lines if trainer.args.disable_tqdm else _LinesAndBar)
        if trainer.eval_dataset is not None and not (self._life.plan.start.resume or trainer.args.eval_on_start):
            trainer.evaluate()
        trainer.train()
        self._trained = trainer

    @contextmanager
    def _from_start_to_finish(self, default: str | Path, flags: Sequence[str] | None) -> Iterator[None]:
        with exit_on_input_error():
            self._recipe = recipe = parse_recipe(default, flags)
            self._sources = sources = load_functions(recipe)
            self.reward_funcs = list(sources.reward_funcs)
            self.feedback_func, self.environment = sources.feedback_func, sources.environment
            self.train_dataset, self.eval_dataset = load_datasets(recipe)
            self.model, self.peft_config = str(recipe.model.model_name_or_path), get_peft_config(recipe.model)
            self.args = recipe.training_args()
            self._life = life = Life(resolve(self.args, recipe=recipe.record))
            with life.around_trainer():
                self._begin()
                self._prepare()
                yield
                self._finish()
                life.uploader.wait()
        if self._trained:
            self._trained.accelerator.wait_for_everyone()
            self._trained.accelerator.end_training()
        if life.status.stopped_for:
            raise SystemExit(f"The run was stopped early. {life.status.stopped_for}")

    def _begin(self) -> None:
        """Decides what becomes of any run that the folder holds."""
        life, wanted = self._life, self.args.resume_from_checkpoint
        # A folder that is not there yet is locked once there is something to write.
        if not self._recipe.config.dry_run and any(gather_object([life.folder.path.exists()])):
            life.lock()
        if says_auto(wanted) and has_finished(life.plan):
            PartialState().print(f"The run in {life.folder.path} has finished, so there is nothing to do.")
            raise SystemExit(0)
        if str(wanted).lower() == "true" and life.folder.stopped_in_warm_start():
            wanted = "auto"
        life.start_as(Start.of(self.args, wanted))

    def _prepare(self) -> None:
        """All that comes before RL. A dry run prints its findings and exits."""
        config, plan, folder = self._recipe.config, self._life.plan, self._life.folder
        kind = kind_of_task(first_row("train_dataset", self.train_dataset), self._sources)
        if config.warm_start_steps and kind != "game":
            raise InputError(
                "The warm start teaches the game, and this recipe trains on another task. Remove its keys."
            )
        warmed, checkpoint = (folder.path / WARM_START).resolve(), plan.checkpoint()
        if checkpoint:
            check_warm_start(checkpoint, plan)
        if not folder.holds(checkpoint) and not plan.overwrite_output_dir and kind != "prompts":
            folder.check_free(also=[] if checkpoint else [warmed])
        if config.warm_start_steps and not ownership.saved_model(warmed):
            refuse_to_replace(ownership.named(warmed, ownership.CHECKPOINT), "the warm start", "`output_dir`")
        if config.warm_start_steps and checkpoint:
            self._start_from(_warm_start_of(checkpoint), plan.overwrite_output_dir)
        needs_warm_start = config.warm_start_steps and not folder.holds(checkpoint)
        if not (needs_warm_start or config.dry_run):
            return

        plan, rows = self._life.plan, (self.train_dataset, self.eval_dataset)
        setup = preflight(self.model, plan, *rows, None, get_peft_config(self._recipe.model), self._sources)
        teaches = bool(needs_warm_start and not checkpoint)
        examples = warm_start_examples(config, plan, setup, self.train_dataset) if teaches else []
        if config.dry_run:
            PartialState().print(dry_run(self._recipe, plan, setup, [*rows]))
            raise SystemExit(0)
        self._life.lock()
        self._provide(WarmStart(self._recipe, setup, examples, warmed), teaches)
        self._start_from(warmed, overwrite=False)

    def _provide(self, warm_start: WarmStart, teaches: bool) -> None:
        """Takes it, unless it is there already, or is that of a checkpoint in another folder, which is brought here."""
        plan, warmed, model = self._life.plan, warm_start.folder, Path(self.model)
        is_taught = all(gather_object([teaches and plan.start.auto and warm_start.is_done]))
        if plan.should_save:
            self._life.folder.clear()
            if is_taught:
                warm_start.describe(warmed)
            elif model != warmed:
                ownership.remove(ownership.saved_model(warmed), warmed)
                for path in [] if teaches else ownership.saved_model(model):  # so that this folder can be resumed
                    ownership.link(path, warmed / path.relative_to(model))
        if teaches and not is_taught:
            warm_start.take()
            gc.collect()  # the supervised trainer's model and optimizer
        PartialState().wait_for_everyone()

    def _start_from(self, warm_start: Path, overwrite: bool) -> None:
        loading = {key: value for key, value in self.args.model_init_kwargs.items() if key != "revision"}
        self.model, self.args = str(warm_start), self._recipe.training_args(model_init_kwargs=loading)
        self._life.start_as(replace(self._life.plan.start, overwrite=overwrite), self.args)

    def _finish(self) -> None:
        trainer, life = self._trained, self._life
        if trainer is None or life.status.stopped_by == "no_signal":  # an evaluation would pay for more of the same
            return
        try:
            step, logs = trainer.state.global_step, trainer.state.log_history
            if trainer.eval_dataset is not None and not any(
                "eval_runtime" in log and log["step"] == step for log in logs
            ):
                trainer.evaluate()
            trainer.create_model_card()
        except BaseException:
            say_once(f"The trained model is saved in {life.folder.path}. `negotiation-trl eval` can evaluate it.")
            raise
        if trainer.is_world_process_zero():
            if trainer.args.push_to_hub:
                life.uploader.send_model("End of training")
            print(summary(life.folder.path))


def _warm_start_of(checkpoint: Path) -> Path:
    beside = checkpoint.resolve().with_name(WARM_START)
    for path in (beside, warm_start_left_behind(checkpoints.read_seal(checkpoint))):
        if ownership.saved_model(path):
            return path
    raise InputError(f"{checkpoint} began from a warm start, and {beside} is missing. Copy it there from its run.")


class _Lines(PrinterCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Record, **kwargs: object
    ) -> None:
        for prefix, title in (("", "step"), ("eval_", "held out at step")):
            if state.is_world_process_zero and f"{prefix}reward" in logs:
                figures = (f"{label} {figure(logs, prefix, name)}" for name, label in headline(logs, prefix).items())
                tqdm.write(f"{title} {state.global_step}: {', '.join(figures)}")


class _LinesAndBar(_Lines, ProgressCallback):
    pass


def summary(folder: Path) -> str:
    evaluations, where = list(EVAL_METRICS.read(folder)), f"The model, the logs and report.html are in {folder}"
    if not evaluations:
        return f"\n{where}"
    before, after = evaluations[0], evaluations[-1]
    rows = held_out_table(before, after)
    final = [record for record in EVAL_EPISODES.read(folder) if record["step"] == after["step"]]
    median = sorted(final, key=lambda record: record["reward"] or 0.0)[len(final) // 2]
    if "messages" in median:  # not of a game
        return f"\n{format_table(rows)}\n\n{where}"
    episode = replay(median)
    return (
        f"\n{format_table(rows)}\n\nOf the {len(final)} held-out episodes after training, the one with the median "
        f"reward:\n{describe(episode)}\n\n{where}"
    )
