"""Sets up the callbacks that watch a run, and shows them each batch that is played."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import PreTrainedModel, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import WandbCallback
from trl import GRPOTrainer

from ...rollout.episodes import Episode
from ...storage.checkpoints import read_seal
from ...storage.run_folder import RunFolder
from ...terminal import say_once
from ..config import NegotiationConfig
from ..output.auto import SaveTheLastStep, is_auto
from ..output.checkpointer import Stateful
from ..output.owed import OwedEvaluation
from ..rewards import Scored
from ..tasks.bargaining import Bargaining
from ..tasks.general import OwnEnvironment
from ..tasks.task import Task
from .diagnostics import TeacherDiagnostics
from .futility import Futility
from .health import FiniteUpdates, Health, reply_totals
from .meter import StepMeter, means
from .servers import RollCall, Spending
from .status import Status
from .termination import Termination, exit_on_sigterm

COLUMNS = ["step", "group", "reward", "episode"]

logger = logging.getLogger(__name__)


class Monitors:
    def __init__(self, trainer: GRPOTrainer, task: Task, folder: RunFolder, has_feedback_func: bool) -> None:
        """Adds its callbacks to the trainer's."""
        self._trainer, self._task, self._folder = trainer, task, folder
        args: NegotiationConfig = trainer.args
        self.meter = StepMeter(trainer._metrics["train"])
        self.health = Health(args.health_patience, args.limits, self._alert)
        self.diagnostics = TeacherDiagnostics(
            args.sdpo_clip, task.parts, self.meter, self.health, folder.log_gaps, selective=task.coach is not None
        )
        self.termination, self.status = Termination(), Status(folder, args, self.health)
        usages = task.pool.usages() if isinstance(task, Bargaining) else {}
        self._spending = Spending(usages, args, trainer._metrics["train"])
        in_environment = isinstance(task, OwnEnvironment)
        self.roll_call = RollCall(args, in_environment or bool(usages), self.status, self.termination, self._spending)
        self._futility = Futility(args, self.health, has_feedback_func or not in_environment, task.like_trl)
        self.owed = OwedEvaluation(trainer)
        self.states: dict[str, Stateful] = {"health": self.health, "futility": self._futility, "owed": self.owed}
        self.states["usage"] = self._spending
        self._begun = False
        self._tracking = Tracking(run_group(trainer.model, args)) if trainer.pop_callback(WandbCallback) else None
        # In this order, since each may feed the next.
        trainer.callback_handler.callbacks += [
            self.diagnostics,
            self.meter,
            FiniteUpdates(trainer.accelerator, self.health),
            self._futility,
            self.health,
            self._spending,
            SaveTheLastStep(),
            self.termination,
            self.status,
            *filter(None, [self._tracking]),
        ]

    @property
    def stops_early(self) -> bool:
        return bool(self.termination.agreed or self.health.stopped)

    def begin_training(self, checkpoint: Path | None) -> None:
        """Call once the folder is claimed."""
        self._spending.begin(checkpoint.resolve().parent if checkpoint else self._earlier_launch())
        self.status.begin(read_seal(checkpoint)["step"] if checkpoint else 0)
        self._begun = True

    def begin_evaluation(self) -> None:
        """Call once the folder is claimed. An evaluation may come before training."""
        if not self._begun and self._folder.is_ours:
            self._spending.begin(self._earlier_launch())
            if self._trainer.args._in_recipe:
                self.status.begin(step=0)
            self._begun = True

    def _earlier_launch(self) -> Path | None:
        args = self._trainer.args
        return self._folder.path if args.resume_from_checkpoint or is_auto(args) else None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self._trainer.is_in_train:
            yield
            return
        with self.status.evaluating(), exit_on_sigterm() if self._trainer.args._in_recipe else nullcontext():
            yield

    def observe(self, episodes: Sequence[Episode], scored: Scored) -> None:
        """Log a training batch, and take its metrics. `episodes` are this rank's."""
        task, groups = self._task, scored.groups
        if self._trainer.args.should_save:
            self._folder.log_episodes(each.record for each in scored.episodes)
        metrics = task.metrics(scored.episodes, len(groups))
        signs = means(gather_object([reply_totals([turn for episode in episodes for turn in episode.turns])]))
        unscored = {"unscored": metrics.get("outcome/unscored")}
        self.health.observe(task.vital_signs(metrics) | signs | unscored, len(scored.episodes))
        records = [[each.record for each in group] for group in groups]
        self._futility.observe(records, all_tied=scored.metrics["frac_reward_zero_std"] == 1)
        if self._tracking:
            self._tracking.episodes = [
                [*(each.record[key] for key in ("step", "group", "reward")), task.as_text(each.result)]
                for each in groups[0]
            ]
        replies = {f"replies/{name}": value for name, value in signs.items()}
        own = metrics | task.mix(scored.episodes) | replies | scored.metrics
        self.meter.note(own, scored.counts)
        for name, logged in scored.logged_beside(own).items():  # training's batches are of one size
            self._trainer._metrics["train"][name] += [value for each in logged for value in each.values]

    def _alert(self, level: str, signal: str, message: str) -> None:
        args, step = self._trainer.args, self._trainer.state.global_step
        if args.should_save:
            logger.warning(f"Health {level} at step {step}: {message}")
            self._folder.log_alert({"step": step, "level": level, "signal": signal, "message": message})
            if self._tracking:
                self._tracking.alert(args, level, signal, message)


class Tracking(WandbCallback):
    """transformers' own callback, with episodes and alerts added, and unable to end a run."""

    def __init__(self, group: str) -> None:
        """`group` is the same for runs that differ in their seed alone."""
        super().__init__()
        self._group = group
        self.episodes: Sequence[list[object]] = []  # rows for the next log

    def setup(
        self, args: TrainingArguments, state: TrainerState, model: PreTrainedModel, **kwargs: TrainingArguments
    ) -> None:
        if state.is_world_process_zero and self._wandb.run is None:
            self._wandb.init(
                project=os.environ.get("WANDB_PROJECT", "negotiation-trl"),
                group=os.environ.get("WANDB_RUN_GROUP", self._group),
                name=args.run_name or os.environ.get("WANDB_NAME", f"{self._group}-seed{args.seed}"),
            )
        super().setup(args, state, model, **kwargs)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        with self._or_give_up(args):
            super().on_log(args, state, control, **kwargs)
            if self._wandb and self.episodes and state.is_world_process_zero:
                table = self._wandb.Table(COLUMNS, list(self.episodes))
                self._wandb.log({"episodes": table, "train/global_step": state.global_step})
        self.episodes = []

    def alert(self, args: TrainingArguments, level: str, signal: str, message: str) -> None:
        with self._or_give_up(args):
            if self._wandb and self._wandb.run:
                title, severity = f"{level}: {signal}", "ERROR" if level == "stop" else "WARN"
                self._wandb.run.alert(title, message, severity)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        with self._or_give_up(args):
            super().on_train_begin(args, state, control, **kwargs)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        with self._or_give_up(args):
            super().on_train_end(args, state, control, **kwargs)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        with self._or_give_up(args):
            if self._wandb:
                super().on_save(args, state, control, **kwargs)

    @contextmanager
    def _or_give_up(self, args: TrainingArguments) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (its failures have no common class)
            say_once(f"Weights & Biases failed, and the run goes on without it: {error}. The logs are in `output_dir`.")
            self._wandb: Any = None
            args.report_to = [name for name in args.report_to if name != "wandb"]  # TRL's own table looks here


def run_group(model: PreTrainedModel, args: NegotiationConfig) -> str:
    """Such as Qwen3.5-9B-lora-sdpo-live-lr3e-05."""
    name = Path(args._given.get("model_name_or_path") or model.config.name_or_path or model.config.model_type).name
    method = "grpo"
    if args.uses_teacher:
        method = f"sdpo-{args.teacher_model_kind}-{args.distillation_mode}".removesuffix("-sampled_token")
    return f"{name}{'-lora' * hasattr(model, 'peft_config')}-{method}-lr{args.learning_rate:g}"
