"""TRL's `tools` and `environment_factory`: a reply's tool calls are answered, until a reply makes none."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import (
    add_response_schema,
    get_training_chat_template,
    is_chat_template_prefix_preserving,
    supports_tool_calling,
)

from ...environments.tool_calls import call_tools
from ...errors import InputError, located
from ...hosting import in_callers_thread
from ...players.local.chat import ChatFormat, ChatPrompts
from ...protocols import (
    ContextFull,
    DetailedMessage,
    Interruption,
    Message,
    Reply,
    Row,
    Step,
    TokenBudget,
    Tokens,
    as_messages,
    completion_ids,
    text_of,
    well_formed,
)
from ...rollout.episodes import Episode
from ...storage.formats import Record
from ..config import NegotiationConfig
from .datasets import Rows, column
from .prompts import OneTurn, Prompt, parsed
from .task import Seeds, Shown
from .toolbox import Kit, Toolbox

NO_PROMPT = [{"role": "user", "content": ""}]  # where `reset` writes all of it


class ToolUse(OneTurn):
    purpose = "to use tools"
    plays_one_turn = False

    def __init__(self, args: NegotiationConfig, toolbox: Toolbox, plain: bool) -> None:
        super().__init__(args, plain=False)
        if plain:
            raise InputError("With `tools` or `environment_factory`, a `prompt` is a list of messages, and not a text.")
        self._toolbox = toolbox

    def chat_format(self, tokenizer: PreTrainedTokenizerBase) -> ChatFormat:
        settings = dict(self._args.chat_template_kwargs or {})
        if self._toolbox.has_tools:
            try:
                settings |= _prepare_for_tools(tokenizer)
            except ValueError as error:
                raise InputError(f"{tokenizer.name_or_path} cannot be trained with tools. {error}") from None
        self._chat = ChatPrompts(tokenizer, settings, self._args.reasoning == "native" or None)
        return self._chat

    def check(self, name: str, dataset: Rows, chat: ChatFormat, max_context_length: int) -> None:
        for number, value in enumerate(column(dataset, "environment"), 1):
            with located(f"`{name}`, row {number}"):
                self._toolbox.name_in({"environment": value})
        self._check_prompts(name, dataset, chat, max_context_length)

    def _messages(self, prompt: object) -> list[Message]:
        return super()._messages(NO_PROMPT if prompt is None and self._toolbox.factories else prompt)

    def begin_batch(self) -> None:
        self._toolbox.take_back()

    def environment(self, row: Row, seeds: Seeds) -> "ToolLoop":
        with located("A row of the dataset"):
            self._messages(row.get("prompt"))
            kit = self._toolbox.lend(row)
        limits = Limits(self._args.reply_limit, self._args.max_tool_calling_iterations)
        return ToolLoop(row.get("prompt") or NO_PROMPT, kit, self._chat, limits, seeds.group % 2**31)

    def shown_to_reward_funcs(self, episode: Episode, row: Row, chat: ChatFormat) -> Shown:
        loop = cast(ToolLoop, episode.environment)
        completion = loop.completion or [{"role": "assistant", "content": ""}]
        return Shown(loop.prompt, completion, list(completion_ids(episode.turns)), instance=loop.kit.instance)

    def tool_use(self, episodes: Sequence[Episode]) -> tuple[int, int] | None:
        loops = [cast(ToolLoop, episode.environment) for episode in episodes]
        counts = sum(each.calls for each in loops), sum(each.failures for each in loops)
        return counts if self._toolbox.has_tools else None

    def describe(self) -> Record:
        return {"task": "tools", "tools": self._toolbox.names}


def _prepare_for_tools(tokenizer: PreTrainedTokenizerBase) -> Record:
    """Teaches it to find tool calls in a reply. Returns what to tell its template."""
    if not supports_tool_calling(tokenizer):
        raise ValueError("Its chat template does not support tool calling. Use a model whose template does.")
    if not (getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)):
        add_response_schema(tokenizer)
    if is_chat_template_prefix_preserving(tokenizer):
        return {}
    return {"chat_template": get_training_chat_template(tokenizer)}


@dataclass(frozen=True)
class Limits:
    tokens: int  # of all that follows the prompt, the tools' results too
    rounds: int | None  # of tool calls


class ToolLoop(Prompt):
    prompt: list[Record]

    def __init__(self, prompt: list[Record], kit: Kit, chat: ChatFormat, limits: Limits, seed: int) -> None:
        super().__init__(copy.deepcopy(prompt), (), seed)
        self.kit, self._chat, self._limits = kit, chat, limits
        self.completion: list[Record] = []  # as reward functions get it
        self.calls = self.failures = 0
        self._prompt_length = 0
        self._unread = 0  # results that no reply has followed

    async def _open(self) -> Step:
        if self.kit.reset and (observation := await in_callers_thread(self.kit.reset)) is not None:
            with located(f"What {type(self.kit.instance).__name__}.reset returned"):
                self.prompt[-1]["content"] = _joined(self.prompt[-1]["content"], well_formed(observation))
        first, *rest = as_messages(self.prompt)
        return Step([DetailedMessage(first.role, first.content, None, first.as_dict(), self.kit.schemas), *rest])

    async def _answer(self, reply: Reply) -> Step:
        turn, rounds = cast(Tokens, reply.tokens), len(self.result.step_rewards)
        self._prompt_length, self._unread = self._prompt_length or len(turn.context), 0
        self.completion.append(parsed(turn, self._chat.tokenizer, self.kit.schemas))
        calls = self.completion[-1].get("tool_calls") if self.kit.answers_calls else None
        if not calls or rounds == self._limits.rounds:
            return Step(done=True, outcome="truncated" if reply.truncated else "timeout" if calls else None)

        results, failures = await call_tools(calls, self.kit.tools, self.kit.loop)
        self.calls, self.failures = self.calls + len(calls), self.failures + failures
        messages = as_messages([each | {"content": _readable(each["content"])} for each in results])
        context = self._chat.context([Message("assistant", reply.text, turn), *messages])
        used = len(context) - self._prompt_length
        if used >= self._limits.tokens:  # results that leave no room for an answer are dropped
            return Step(done=True, outcome="truncated")
        self.completion += results
        self._unread = len(results)
        return Step(messages, view=TokenBudget(self._limits.tokens - used, context))

    async def close(self, cause: Interruption | None) -> None:
        if isinstance(cause, ContextFull) and self._unread:
            del self.completion[-self._unread :]
        await super().close(cause)


def _joined(content: str | list[Record], observation: object) -> object:
    text_of(observation)  # refuses all but text
    if isinstance(content, str) and isinstance(observation, str):
        return content + observation
    parts = [[{"type": "text", "text": each}] if isinstance(each, str) else each for each in (content, observation)]
    return [part for each in parts for part in cast(list[Record], each)]


def _readable(content: object) -> object:
    """A list that is not made of text parts, such as a query's rows, is shown as Python writes it."""
    try:
        return content if text_of(content) else str(content)
    except InputError:
        # Only a loaded image is refused, which no model can have made a tool return.
        if any(isinstance(part, dict) and hasattr(part.get("image"), "size") for part in cast(list[object], content)):
            raise InputError("A tool returned an image, and only text is supported. Return text.") from None
        return str(content)
