"""Sets up the callbacks that watch a run, and shows them each batch that is played."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import PreTrainedModel, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import WandbCallback

from ...rollout.episodes import Episode
from ...storage.checkpoints import read_seal
from ...terminal import say_once
from ..checks.preflight import Setup
from ..life import Life
from ..output.checkpointer import Stateful
from ..plan import RunPlan
from ..rewards import Scored
from ..tasks.bargaining import Bargaining
from ..tasks.general import OwnEnvironment
from ..trl_bridge import Loop
from .diagnostics import TeacherDiagnostics
from .health import FiniteUpdates, Futility, Health, reply_totals
from .meter import StepMeter, means
from .servers import RollCall, Spending

COLUMNS = ["step", "group", "reward", "episode"]

logger = logging.getLogger(__name__)


class Monitors:
    def __init__(
        self, setup: Setup, life: Life, loop: Loop, accelerator: Accelerator, tracking: "Tracking | None"
    ) -> None:
        plan, task = setup.plan, setup.task
        self._task, self._life, self._loop, self._tracking = task, life, loop, tracking
        self.meter, self.status = StepMeter(loop.metrics), life.status
        self.health = Health(plan.health_patience, plan.limits, self._alert)
        self.diagnostics = TeacherDiagnostics(
            plan.sdpo_clip, task.parts, self.meter, self.health, life.folder.log_gaps, selective=plan.advises_by_turn
        )
        self.diagnostics.guard.is_on = plan.teacher_guard
        usages = task.pool.usages() if isinstance(task, Bargaining) else {}
        self._spending = Spending(usages, plan.config, loop.metrics)
        in_environment = isinstance(task, OwnEnvironment)
        has_servers = in_environment or bool(usages)
        self.roll_call = RollCall(plan.config, has_servers, life.status, life.termination, self._spending)
        has_advice = setup.sources.feedback_func is not None or not in_environment
        self._futility = Futility(plan, self.health, has_advice, task.like_trl)
        self.states: dict[str, Stateful] = {"health": self.health, "futility": self._futility}
        self.states |= {"usage": self._spending, "guard": self.diagnostics.guard}
        self._begun = False
        # In this order, since each may feed the next.
        self.callbacks = [self.diagnostics, self.meter, FiniteUpdates(accelerator, self.health), self._futility]
        self.callbacks += [self.health, self._spending, life, life.termination, life.status, *filter(None, [tracking])]

    @property
    def stops_early(self) -> bool:
        return bool(self._life.termination.agreed or self.health.stopped)

    def begin_training(self, checkpoint: Path | None) -> None:
        """Call once the folder is claimed."""
        self.diagnostics.guard.is_on = self._life.plan.teacher_guard
        self._spending.begin(checkpoint.resolve().parent if checkpoint else self._earlier_launch())
        self.status.begin(self._life.plan.config, read_seal(checkpoint)["step"] if checkpoint else 0)
        self._begun = True

    def begin_evaluation(self) -> None:
        """Call once the folder is claimed. An evaluation may come before training."""
        if not self._begun and self._life.folder.is_ours:
            self._spending.begin(self._earlier_launch())
            if self._life.outlasts_training:
                self.status.begin(self._life.plan.config, step=0)
            self._begun = True

    def _earlier_launch(self) -> Path | None:
        start = self._life.plan.start
        return self._life.folder.path if start.resume or start.auto else None

    def log(self, scored: Scored) -> None:
        if self._life.plan.should_save:
            self._life.folder.log_episodes(each.record for each in scored.episodes)

    def observe(self, episodes: Sequence[Episode], scored: Scored) -> None:
        """Log a training batch, and take its metrics. `episodes` are this rank's."""
        task, groups = self._task, scored.groups
        self.log(scored)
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
        self.meter.note(own, self._counts(scored) | scored.counts)
        for name, logged in scored.logged_beside(own).items():  # training's batches are of one size
            self._loop.metrics[name] += [value for each in logged for value in each.values]

    def _counts(self, scored: Scored) -> dict[str, int]:
        """How many episodes each of the task's metrics is over, which matters where a log covers several batches."""
        plan = self._life.plan
        logs_each_step = plan.logging_strategy == "steps" and self._loop.state.logging_steps == 1
        if logs_each_step and plan.micro_batches_per_generation >= plan.gradient_accumulation_steps:
            return {}
        alone = (self._task.metrics([each], 1) for each in scored.episodes)
        return dict(Counter(name for metrics in alone for name, value in metrics.items() if value is not None))

    def _alert(self, level: str, signal: str, message: str) -> None:
        args, step = self._life.plan.config, self._loop.state.global_step
        if level == "stop":
            self.status.stopped_by, self.status.stopped_for = signal, message
        if args.should_save:
            logger.warning(f"Health {level} at step {step}: {message}")
            self._life.folder.log_alert({"step": step, "level": level, "signal": signal, "message": message})
            if self._tracking:
                self._tracking.alert(args, level, signal, message)


class Tracking(WandbCallback):
    """transformers' own callback, with episodes and alerts added, and unable to end a run."""

    def __init__(self, model: PreTrainedModel, plan: RunPlan) -> None:
        super().__init__()
        self._group, self._settings = _run_group(model, plan), plan.own_record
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
        if state.is_world_process_zero:  # in the config, what was not given is None
            self._wandb.config.update(self._settings, allow_val_change=True)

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


def _run_group(model: PreTrainedModel, plan: RunPlan) -> str:
    """The same for runs that differ in their seed alone, such as Qwen3.5-9B-lora-sdpo-live-lr3e-05."""
    name = Path(plan.recipe.get("model_name_or_path") or model.config.name_or_path or model.config.model_type).name
    method = "grpo"
    if plan.uses_teacher:
        method = f"sdpo-{plan.teacher_model_kind}-{plan.distillation_mode}".removesuffix("-sampled_token")
    return f"{name}{'-lora' * hasattr(model, 'peft_config')}-{method}-lr{plan.learning_rate:g}"
