"""What a run will do: the user's config, resolved once. All else reads this, and nothing writes to it."""

import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..games.own_reward import GameReward
from ..players.local.sampler import Sampling
from ..players.pool import Member, parse_pool
from ..storage import checkpoints, ownership
from ..storage.files import as_stored
from ..storage.formats import RUN, Record
from ..storage.run_folder import WARM_START, RunFolder
from ..terminal import say_once
from .config import DEFAULTS, NegotiationConfig, given_settings, with_defaults
from .loss.advantages import Shaping

MAX_CONTEXT_LENGTH = 4096
_SAMPLING = [field.name for field in fields(Sampling)]


@dataclass(frozen=True)
class Start:
    """What a launch does about the run that its folder holds."""

    resume: str | None = None  # a checkpoint's folder, or "true" for the latest
    overwrite: bool = False
    auto: bool = False  # the same command serves for every launch

    @classmethod
    def of(cls, config: NegotiationConfig, wanted: object) -> "Start":
        """`wanted` is a `resume_from_checkpoint`. "auto" becomes what the folder calls for."""
        if not says_auto(wanted):
            return cls(str(wanted) if wanted else None, bool(config.overwrite_output_dir))
        for name, harm in {"overwrite_output_dir": "delete the run", "save_only_model": "find no optimizer"}.items():
            if getattr(config, name):
                raise InputError(
                    f"With `{name}`, a later launch under `resume_from_checkpoint: auto` would {harm}. Remove it."
                )
        folder = RunFolder(config.output_dir)
        if folder.latest() or any(map(checkpoints.is_trls, checkpoints.by_step(folder.path).values())):
            return cls("true", auto=True)
        folder.check_no_weights()
        if has_begun := RUN.is_in(folder.path) or bool(ownership.saved_model(folder.path / WARM_START)):
            say_once(f"The run in {folder.path} did not reach a checkpoint, so it starts again.")
        return cls(overwrite=has_begun, auto=True)


def says_auto(resume_from_checkpoint: object) -> bool:
    return str(resume_from_checkpoint).lower() == "auto"


@dataclass(frozen=True, eq=False)
class RunPlan:
    """This package's settings under the config's names, each with the value that the run uses.

    TRL's own are read through to the config, since the Trainer and its callbacks keep them there.
    """

    config: NegotiationConfig
    start: Start
    recipe: Record  # a recipe's other settings that differ from their defaults. Empty for a script
    given: frozenset[str]  # the settings below that the user wrote, be it with their defaults
    widens: bool  # whether 16-bit weights are trained in fp32

    game: str
    game_options: dict | str | None
    game_reward: GameReward | str | None
    role: str
    first_mover: str
    max_turns: int
    min_turns: int | None
    max_context_length: int
    seller_attempts: int
    below_cost: str
    show_price_history: bool
    budget_ratio: Any
    currency: str
    opponent: dict | str | None
    opponent_selection: str
    selector_learning_rate: float
    reasoning: str
    train_thinking: bool
    # Where these are None, the model's own record decides.
    prompts: dict | str | None
    legal_moves: bool | None
    stands_by_offers: bool | None
    offers_in: str | None
    announce_last_turn: bool | None

    turn_credit: str
    max_redraws: int

    sdpo_lambda: float
    sdpo_lambda_final: float
    sdpo_lambda_steps: int
    sdpo_clip: float
    teacher_guard: bool
    feedback: str
    feedback_position: str
    teacher_model_kind: str
    teacher_update_rate: float
    distillation_mode: str
    distillation_topk: int
    distillation_alpha: float

    discount: float
    turn_cost: float
    turn_cost_growth: float
    token_cost: float

    token_tree: bool
    overlap: bool
    health_patience: int
    health_limits: dict[str, float] | None
    save_minutes: float
    overwrite_output_dir: bool
    resume_from_checkpoint: str | None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "config"), name)

    def checkpoint(self) -> Path | None:
        """The one to resume from, as the folder is now."""
        return RunFolder(self.output_dir).checkpoint(self.start.resume) if self.start.resume else None

    # The game and the loss

    @property
    def pool(self) -> list[Member]:
        return parse_pool(self.opponent)

    @property
    def uses_teacher(self) -> bool:
        return min(self.sdpo_lambda, self.sdpo_lambda_final) < 1

    @property
    def advises_by_turn(self) -> bool:
        """Whether the teacher reads only about turns that could have been played better."""
        return self.feedback in ("coach", "forks")

    @property
    def teacher_kind(self) -> str | None:
        return self.teacher_model_kind if self.uses_teacher else None

    @property
    def shaping(self) -> Shaping:
        return Shaping(self.discount, self.turn_cost, self.turn_cost_growth, self.token_cost)

    @property
    def limits(self) -> dict[str, float]:
        return self.health_limits or {}

    # Generation

    @property
    def reply_limit(self) -> int:
        own = self._for_generate.get("max_tokens" if self.use_vllm else "max_new_tokens")
        return own or self.max_completion_length or sys.maxsize

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{name: self._for_generate.get(name, getattr(self, name)) for name in _SAMPLING})

    @property
    def static_cache(self) -> bool:
        """Whether the token tree's decoder has static shapes, and so replays CUDA graphs."""
        return self.token_tree and self.cache_implementation == "static"

    @property
    def needs_generate(self) -> list[str]:
        """The settings that only transformers' own `generate` can honour."""
        kwargs = self._for_generate
        others = kwargs.keys() - {*_SAMPLING, "max_new_tokens"} - ({"do_sample"} if kwargs.get("do_sample") else set())
        names = [*([] if self.static_cache else ["cache_implementation"]), "use_transformers_continuous_batching"]
        wanted = [*(["generation_kwargs"] if others else []), *(name for name in names if getattr(self, name))]
        return [] if self.use_vllm else wanted

    @property
    def _for_generate(self) -> Record:
        return {name: value for name, value in (self.generation_kwargs or {}).items() if value is not None}

    # Batches and ranks

    @property
    def episodes_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size

    @property
    def micro_batches_per_generation(self) -> int:
        return self.steps_per_generation * self.num_iterations

    @property
    def held_out_repeats(self) -> int:
        return self.num_generations_eval or self.num_generations

    @property
    def is_sharded(self) -> bool:
        return self.deepspeed_plugin is not None and self.deepspeed_plugin.zero_stage == 3

    @property
    def optimizer_layout(self) -> str:
        """DeepSpeed saves one part of the optimizer for each rank."""
        return f"ZeRO-{self.deepspeed_plugin.zero_stage} × {self.world_size}" if self.deepspeed_plugin else "whole"

    # Records

    @property
    def own_record(self) -> Record:
        return as_stored({name: getattr(self, name) for name in DEFAULTS})

    @property
    def changed_record(self) -> Record:
        """What the user wrote that differs from the defaults: a recipe for this run."""
        own = {name: value for name, value in self.own_record.items() if name in self.given}
        written = self.config.as_written | own | ({"resume_from_checkpoint": "auto"} if self.start.auto else {})
        if self.recipe:  # it restates the model's settings
            written.pop("model_init_kwargs", None)
        usual = {name for name, default in DEFAULTS.items() if written.get(name) == default}
        return {name: value for name, value in written.items() if name not in usual} | self.recipe


def resolve(
    config: NegotiationConfig,
    start: Start | None = None,
    recipe: Record | None = None,
    game_reward: GameReward | str | None = None,
) -> RunPlan:
    """What was given stays. What was not is as the resumed run had it, or else has its default."""
    start, settings, given = start or Start(), with_defaults(config), set(given_settings(config))
    if game_reward is not None:
        if config.game_reward not in (None, game_reward):
            raise InputError("The config and the trainer each have a `game_reward`. Keep one.")
        settings["game_reward"] = game_reward
        given.add("game_reward")
    settings["max_context_length"] = config.max_context_length or MAX_CONTEXT_LENGTH
    settings["teacher_guard"] = config.teacher_guard is not False
    if config.use_transformers_continuous_batching and not config.use_vllm:  # it needs the model's own attention
        settings["token_tree"] = False
    settings |= {"overwrite_output_dir": start.overwrite, "resume_from_checkpoint": start.resume}
    plan = RunPlan(config, start, recipe or {}, frozenset(given), widens=True, **settings)
    if not (checkpoint := plan.checkpoint()):
        return plan
    seal = checkpoints.read_seal(checkpoint)
    began_with_guard = seal["settings"]["config"].get("teacher_guard", True)
    guard = began_with_guard if config.teacher_guard is None else config.teacher_guard
    return replace(plan, teacher_guard=guard, widens=seal["widens"])
