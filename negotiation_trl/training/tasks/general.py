"""The tasks that are no game: a user's environment, and TRL's own dataset of prompts."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from datasets import Dataset
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import parse_response
from trl.trainer.utils import redact_secrets

from ...environments.hosted import HostedEnvironment, MakeEnvironment, RecordedEnvironment, Transcript, check_maker
from ...environments.service import is_shallow
from ...errors import InputError, located
from ...functions import digest_of, path_of
from ...games.catalogs import loaded_with
from ...games.replies import reply_parts
from ...hosting import run
from ...players.folders import ModelRecord, write_record
from ...players.local.chat import ChatFormat, ChatPrompts, PlainPrompts
from ...players.outages import WAITS
from ...players.runs import Run, row_identity, without_defaults
from ...protocols import (
    ContextFull,
    Interruption,
    Message,
    Reply,
    Row,
    Step,
    Tokens,
    as_messages,
    strip_thinking,
    well_formed,
)
from ...rollout.episodes import Episode
from ...storage.formats import Record
from ...terminal import say_once
from ..config import GAME_SETTINGS
from ..plan import RunPlan
from .datasets import Rows, column, fingerprint, first_row
from .task import Finished, Seeds, Shown, Task

MOST_OUTCOMES = 20  # that get a metric of their own


class GeneralTask(Task[Transcript]):
    parts = ("thought", "other")

    def __init__(self, plan: RunPlan, without: Sequence[str] = ()) -> None:
        super().__init__(plan)
        given = [name for name in [*GAME_SETTINGS, *without] if name in plan.given]
        # An environment can be forked. The rest needs a game.
        usable = ["none", "strict", *([] if self.like_trl else ["forks"])]
        given += [
            f"{name}: {value}" for name in ("turn_credit", "feedback") if (value := getattr(plan, name)) not in usable
        ]
        if given:
            raise InputError(f"`{given[0]}` has no effect on a model that is trained {self.purpose}. Remove it.")
        self._outcomes = ["unscored", "context_full"]
        self.longest_prompt = 0  # of those that were checked, in tokens

    def _check_fits(self, tokens: int, limit: int) -> None:
        self.longest_prompt = max(self.longest_prompt, tokens)
        if tokens > limit:
            raise InputError(
                f"its prompt has {tokens} tokens, and prompts are limited to {limit}. Raise `max_context_length`, "
                "if the model's own context is longer."
            )

    def prepare(self, train_dataset: Rows) -> Record:
        game = {"task": self.describe()["task"], "max_turns": self._plan.max_turns, "reasoning": self._plan.reasoning}
        return {"game": game | self.manner.changed, "catalog": self.fingerprint(train_dataset)}

    def fingerprint(self, dataset: Rows) -> Record:
        return fingerprint(dataset)

    def parts_of(self, text: str) -> list[str]:
        return [part if part == "thought" else "other" for part in reply_parts(text)]

    def grade(self, result: Transcript, total: float | None) -> Record:
        result.reward = total
        if total is None and result.outcome != "context_full":
            result.outcome = "unscored"
        return {"reward": result.reward, "outcome": result.outcome}

    def record(self, result: Transcript, **extras: object) -> Record:
        return redact_secrets(result.record(**extras))  # a model with a shell may print the trainer's environment

    def as_text(self, result: Transcript) -> str:
        return redact_secrets(str(result))

    def metrics(self, played: Sequence[Finished[Transcript]], groups: int) -> dict[str, float | None]:
        outcomes = [each.result.outcome for each in played]
        words = [each for each in outcomes if re.fullmatch(r"\w{1,40}", each)]
        self._outcomes = list(dict.fromkeys([*self._outcomes, *words]))[:MOST_OUTCOMES]
        scored = [
            (each.result.reward, len(each.turns), each.record["tokens"] or 0)
            for each in played
            if each.result.reward is not None
        ]
        means = map(fmean, zip(*scored, strict=True)) if scored else [None] * 3
        shares = {f"outcome/{name}": outcomes.count(name) / len(played) for name in self._outcomes}
        return dict(zip(["reward", "turns", "tokens"], means, strict=True)) | shares

    def vital_signs(self, metrics: Mapping[str, Any]) -> dict[str, float | None]:
        """Only the user knows the reward's scale."""
        return {"reward": metrics["reward"]} if "reward" in self._plan.limits else {}

    def state_dict(self) -> Record:
        return {"outcomes": self._outcomes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._outcomes = list(state["outcomes"])


class OwnEnvironment(GeneralTask):
    purpose = "in an environment"

    def __init__(self, plan: RunPlan, make: MakeEnvironment, seen_before: frozenset[str] = frozenset()) -> None:
        super().__init__(plan)
        check_maker(make)
        self._make, self._seen_before, self._run = make, seen_before, Run()

    def prepare(self, train_dataset: Rows) -> Record:
        given, source = self._plan.recipe, without_defaults(loaded_with(train_dataset))
        settings = {"environment": given.get("environment") or path_of(self._make), "max_turns": self._plan.max_turns}
        settings |= source if source.get("catalog") in ("demo", "amazon") else {}  # `eval` reads a file as plain rows
        settings |= {"catalog": given["dataset_name"]} if "dataset_name" in given else {}
        rows = map(row_identity, train_dataset.with_format(None) if isinstance(train_dataset, Dataset) else [])
        self._run = Run("", settings, digest_of(self._make), " ".join({*rows, *self._seen_before}))
        return super().prepare(train_dataset)

    def save(self, model_folder: Path) -> None:
        write_record(model_folder, ModelRecord(run=self._run))

    def check(self, name: str, dataset: Rows, chat: ChatFormat, max_context_length: int) -> None:
        """Opens and closes one episode, and for forks a second."""
        row = first_row(name, dataset)
        if "episodes" in row:
            raise InputError(f"Reward functions get `episodes` from the trainer. Rename that column of `{name}`.")

        async def opening() -> Step:
            environment = self.environment(row, Seeds(0, 0, training=False))
            try:
                return await environment.reset()
            except Interruption as cause:
                raise InputError(f"The environment is unavailable ({cause}). Mend that first.") from None
            finally:
                await environment.close(None)

        with located(f"`{name}`, row 1"), WAITS.connecting(resuming=bool(self._plan.resume_from_checkpoint)):
            if messages := as_messages(run(opening()).messages):
                self._check_fits(len(chat.context(messages)), max_context_length)
            if self._plan.turn_credit == "forks" and as_messages(run(opening()).messages) != messages:
                raise InputError(
                    "the environment opened in two ways with one seed, so its episodes cannot be forked. Draw all its "
                    "chance from the seed, or set `turn_credit: none`."
                )

    def better_reply(self, result: Transcript, turn: int) -> str:
        replies = [each["content"] for each in result.messages[result.opening :] if each["role"] == "assistant"]
        return f"Another reply earned more here:\n{strip_thinking(replies[turn]).strip()}"

    def environment(self, row: Row, seeds: Seeds) -> HostedEnvironment:
        return HostedEnvironment(self._make, row, seeds.group % 2**31, self._plan.max_turns)

    def describe(self) -> Record:
        return {"task": "environment", "environment": getattr(self._make, "__name__", type(self._make).__name__)}


class OneTurn(GeneralTask):
    """Reward functions are shown what `GRPOTrainer` would show them."""

    purpose = "on a dataset of prompts"
    reward_funcs = ()
    like_trl = plays_one_turn = True

    def __init__(self, plan: RunPlan, plain: bool) -> None:
        super().__init__(plan, without=["max_turns"])
        self.plain = plain

    def chat_format(self, tokenizer: PreTrainedTokenizerBase) -> ChatFormat:
        thinking = self._plan.reasoning == "native" or None
        return (PlainPrompts if self.plain else ChatPrompts)(tokenizer, self._plan.chat_template_kwargs, thinking)

    def check(self, name: str, dataset: Rows, chat: ChatFormat, max_context_length: int) -> None:
        if "prompt" not in first_row(name, dataset):
            raise InputError(f"`{name}` needs a `prompt` column.")
        self._check_prompts(name, dataset, chat, max_context_length)

    def _check_prompts(self, name: str, dataset: Rows, chat: ChatFormat, max_context_length: int) -> None:
        if any(any(column(dataset, key)) for key in ("image", "images")):
            raise InputError(f"`{name}` has images, and only text is supported.")
        longest: tuple[int, int, list[Message]] = (-1, 0, [])
        for number, prompt in enumerate(column(dataset, "prompt"), 1):
            with located(f"`{name}`, row {number}"):
                messages = self._messages(prompt)
            if (length := sum(len(each.content) for each in messages)) > longest[0]:
                longest = length, number, messages
        with located(f"`{name}`, row {longest[1]}"):
            try:
                self._check_fits(len(chat.context(longest[2])), max_context_length)
            except TemplateError as error:
                raise InputError(f"the model's chat template refuses it ({error}).") from None

    def _messages(self, prompt: object) -> list[Message]:
        if not prompt or isinstance(prompt, str) != self.plain:
            raise InputError("no `prompt` may be empty, and all must be text, or all lists of messages.")
        return as_messages(prompt)

    def environment(self, row: Row, seeds: Seeds) -> "Prompt":
        with located("A row of the dataset"):
            return Prompt(row.get("prompt"), self._messages(row.get("prompt")), seeds.group % 2**31)

    def shown_to_reward_funcs(self, episode: Episode, row: Row, chat: ChatFormat) -> Shown:
        environment = cast(Prompt, episode.environment)
        if environment.shown:
            return environment.shown
        turn = episode.turns[0] if episode.turns else Tokens((), (), ())
        if self.plain:
            text = chat.tokenizer.decode(list(turn.reply), skip_special_tokens=True)
            return Shown(environment.prompt, text, list(turn.reply))
        return Shown(environment.prompt, [parsed(turn, chat.tokenizer)], list(turn.reply))

    def describe(self) -> Record:
        return {"task": "prompts"}


class Prompt(RecordedEnvironment):
    shown: Shown | None = None  # if it is more than the prompt and the reply

    def __init__(self, prompt: object, messages: Sequence[Message], seed: int) -> None:
        super().__init__(seed, max_turns=None)
        self.prompt, self._opening = prompt, messages

    async def _open(self) -> Step:
        return Step(self._opening)

    async def _answer(self, reply: Reply) -> Step:
        return Step(done=True, outcome="truncated" if reply.truncated else None)

    async def close(self, cause: Interruption | None) -> None:
        if isinstance(cause, ContextFull) and not self.result.step_rewards:
            say_once("Some prompts are longer than the model or `max_context_length` allows, and are left unscored.")
        await super().close(cause)


def parsed(turn: Tokens, tokenizer: PreTrainedTokenizerBase, tools: Sequence[Record] = ()) -> Record:
    """A reply as a message, with its thinking and tool calls apart if the tokenizer knows how to find them."""
    ids = list(turn.reply)
    if ids and (getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)):
        with suppress(RecursionError):  # JSON that is nested too deeply is no call
            if is_shallow(message := parse_response(tokenizer, ids, prefix=list(turn.context), tools=list(tools))):
                return well_formed(message)
    return {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
