"""All that the trainer asks of what it trains on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import get_training_chat_template

from ...games.coach import Coach
from ...players.folders import ModelRecord, write_record
from ...players.local.chat import ChatFormat
from ...players.local.player import END_THINKING
from ...players.manner import Manner
from ...protocols import AsyncEnvironment, Message, Player, Result, Row
from ...rollout.episodes import Episode
from ...rollout.forks import Answers
from ...storage.formats import Record
from ...terminal import say_once
from ..plan import RunPlan
from ..weights.frozen import FrozenWeights
from .datasets import Rows

R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class Finished(Generic[R]):
    """What every rank gets to know of an episode."""

    index: int  # in its batch
    result: R
    record: Record  # as the log has it
    turns: list[tuple[float, int]]  # each one's step reward and tokens
    path: Sequence[tuple[int, int]] = ()  # under forks, the hashes of each turn's context and reply
    forks_at: int = 0  # as its `Episode` has it


@dataclass(frozen=True)
class Seeds:
    episode: int
    group: int
    training: bool
    answers: Answers | None = None  # under forks, what players have said so far in the batch


@dataclass(frozen=True)
class Shown:
    """What TRL's reward functions get of an episode."""

    prompt: object
    completion: object
    ids: list[int]
    columns: Row = field(default_factory=dict)  # beside the row's own
    instance: object = None  # of the user's `environment_factory`


def _own_reward(episodes: list[Record], **kwargs: object) -> list[float | None]:
    """The environment's own reward, as the first of TRL's reward functions."""
    return [episode["reward"] for episode in episodes]


_own_reward.__name__ = "game"  # as the metrics have it: rewards/game/mean


class Task(ABC, Generic[R]):
    """Building one checks the settings and loads no weights."""

    purpose: ClassVar[str]  # for the model card
    parts: ClassVar[Sequence[str]]  # of a reply
    forced_finish: ClassVar[str] = END_THINKING
    reward_funcs: ClassVar[Sequence[Callable[..., object]]] = (_own_reward,)
    like_trl: ClassVar[bool] = False  # `GRPOTrainer` takes this task too, so its ways hold where they differ
    plays_one_turn: ClassVar[bool] = False

    def __init__(self, plan: RunPlan) -> None:
        self._plan = plan
        self.coach: Coach | None = None
        self.manner = Manner(regex=plan.vllm_structured_outputs_regex)

    def chat_format(self, tokenizer: PreTrainedTokenizerBase) -> ChatFormat:
        build = partial(ChatFormat, tokenizer, self._plan.chat_template_kwargs, self._plan.reasoning == "native")
        if build().rewrites_history():
            # Rollouts never render a turn twice. The swap makes a server show the saved model what it saw in training.
            try:
                tokenizer.chat_template = get_training_chat_template(tokenizer) or tokenizer.chat_template
            except ValueError:
                say_once(
                    "This chat template rewrites earlier turns, and TRL has no version that does not. Training keeps "
                    "them as they were drawn; a server that applies the template will show the model another history."
                )
        return build()

    @abstractmethod
    def check(self, name: str, dataset: Rows, chat: ChatFormat, max_context_length: int) -> None: ...

    @abstractmethod
    def prepare(self, train_dataset: Rows) -> Record:
        """Returns what a resumed run must share with its checkpoint."""

    @abstractmethod
    def fingerprint(self, dataset: Rows) -> Record:
        """Tells one set of rows from another."""

    def held_out(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Those that the model is not trained on, and was not before this run."""
        return rows

    def load_opponents(self, frozen: FrozenWeights, chat: ChatFormat) -> None:
        return

    def seat(self, policy: Player) -> Player:
        """The policy as its environments meet it."""
        return policy

    def reading(self, result: R) -> Callable[[Sequence[Message]], list[Message]] | None:
        """What turns this episode's conversation into what the policy was shown, if that differs."""
        return None

    def begin_batch(self) -> None:
        """The episodes that were played so far have been scored."""
        return

    @abstractmethod
    def environment(self, row: Row, seeds: Seeds) -> AsyncEnvironment: ...

    @abstractmethod
    def parts_of(self, text: str) -> Sequence[str]:
        """One of `parts` for each character."""

    def better_reply(self, result: R, turn: int) -> str:
        """Tells the teacher that this episode's reply at that turn earned more."""
        raise NotImplementedError

    def shown_to_reward_funcs(self, episode: Episode, row: Row, chat: ChatFormat) -> Shown:
        return Shown(*episode.transcript(), [id_ for turn in episode.turns for id_ in turn.reply])

    def tool_use(self, episodes: Sequence[Episode]) -> tuple[int, int] | None:
        """How many calls they made, and how many of those failed. None where there are no tools."""
        return None

    def grade(self, result: R, total: float | None) -> Record:
        """Tell a result what it earned from all the reward functions. Returns what that changes in its record."""
        return {}

    def baselines(self, repeats: int) -> tuple[dict[str, Player], int]:
        """Players to set beside the policy in evaluation, and their episodes for each row."""
        return {}, 0

    def learn(self, groups: Sequence[Sequence[Finished[R]]], rewards: Sequence[float]) -> None:
        """Every rank is shown a training batch before it is logged. `rewards` are its totals, NaN where unscored."""
        return

    @abstractmethod
    def record(self, result: R, **extras: object) -> Record: ...

    @abstractmethod
    def metrics(self, played: Sequence[Finished[R]], groups: int) -> dict[str, float | None]: ...

    def mix(self, played: Sequence[Finished[R]]) -> dict[str, float]:
        """What kinds of row a step played."""
        return {}

    @abstractmethod
    def vital_signs(self, metrics: Mapping[str, Any]) -> dict[str, float | None]:
        """Its own signals for the health callback."""

    def as_text(self, result: R) -> str:
        return str(result)

    @abstractmethod
    def describe(self) -> Record: ...

    def save(self, model_folder: Path) -> None:
        if self.manner.regex:  # a model that learned under a grammar needs it wherever it plays
            asked = {"reasoning": self._plan.reasoning, "chat_template_kwargs": self._plan.chat_template_kwargs}
            write_record(model_folder, ModelRecord(**asked, manner=self.manner))

    @abstractmethod
    def state_dict(self) -> Record: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
