"""TRL's `tools` and `environment_factory`: a reply's tool calls are answered, until a reply makes none."""

import asyncio
import copy
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema
from trl.chat_template_utils import (
    add_response_schema,
    get_training_chat_template,
    is_chat_template_prefix_preserving,
    supports_tool_calling,
)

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
from ..plan import RunPlan
from .datasets import Rows, column
from .general import OneTurn, Prompt, parsed
from .task import Seeds, Shown

Tool = Callable[..., object]
NO_PROMPT = [{"role": "user", "content": ""}]  # where `reset` writes all of it

Factory = Callable[[], Any]
Factories = Factory | Mapping[str, Factory]


@dataclass(frozen=True)
class Kit:
    """What one episode has at hand."""

    instance: object
    reset: Callable[[], object] | None
    tools: Mapping[str, Tool]
    schemas: Sequence[Record]
    loop: asyncio.AbstractEventLoop | None
    answers_calls: bool  # also with no tools of its own, if another environment has some


class Toolbox:
    loop: asyncio.AbstractEventLoop | None = None  # TRL's, which asynchronous tools share with reward functions

    def __init__(self, tools: Sequence[Tool], factories: Factories | None) -> None:
        """Makes one instance of each environment, to read its methods."""
        self.tools, self._routed = list(tools), isinstance(factories, Mapping)
        self.factories: dict[str | None, Factory] = (
            {**factories} if isinstance(factories, Mapping) else {None: factories} if factories else {}  # type: ignore[dict-item]
        )
        if not all(map(callable, [*self.tools, *self.factories.values()])):
            raise InputError("`tools` are functions, and an `environment_factory` is a class or a function.")
        self._instances = {name: [make()] for name, make in self.factories.items()}
        firsts = {name: made[0] for name, made in self._instances.items()}
        for instance in firsts.values():
            _check_reset(instance)
        self._schemas = {
            name: [_schema(tool) for tool in self._tools_of(instance)]
            for name, instance in (firsts or {None: None}).items()
        }
        for schemas in self._schemas.values():
            if twice := [name for name, n in Counter(each["function"]["name"] for each in schemas).items() if n > 1]:
                raise InputError(
                    f"Two tools are called {twice[0]}, and the model could call only one. Rename the other."
                )
        self.names = sorted({schema["function"]["name"] for each in self._schemas.values() for schema in each})
        self.has_tools = bool(self.names)
        self.pays = any(hasattr(instance, "get_reward") for instance in firsts.values())
        self._lent: Counter[str | None] = Counter()

    def for_trl(self) -> Factories | None:
        """Factories that give the instances which are there already, since one may hold a server's only session."""
        again = {name: partial(made.__getitem__, 0) for name, made in self._instances.items()}
        return again if self._routed else again.get(None)  # type: ignore[return-value]

    def name_in(self, row: Row) -> str | None:
        name = row.get("environment") if self._routed else None
        if self._routed and name not in self.factories:
            raise InputError(
                f"its `environment` is {name!r}, which is not among the environments of `environment_factory`. "
                f"Use one of {', '.join(map(str, self.factories))}."
            )
        return name

    def lend(self, row: Row) -> Kit:
        name, instance, reset = self.name_in(row), None, None
        if self.factories:
            made = self._instances[name]
            if self._lent[name] == len(made):
                made.append(self.factories[name]())
            instance = made[self._lent[name]]
            self._lent[name] += 1
            columns = {key: value for key, value in row.items() if not (self._routed and key == "environment")}
            reset = partial(instance.reset, **copy.deepcopy(columns))
        tools = {tool.__name__: tool for tool in self._tools_of(instance)}
        return Kit(instance, reset, tools, self._schemas[name], self.loop, self.has_tools)

    def take_back(self) -> None:
        self._lent.clear()

    def _tools_of(self, instance: object) -> list[Tool]:
        methods = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
        public = [name for name in methods if name not in ("reset", "get_reward") and not name.startswith("_")]
        return [*self.tools, *(getattr(instance, name) for name in public)]


def _check_reset(instance: object) -> None:
    reset = getattr(instance, "reset", None)
    if not callable(reset) or inspect.iscoroutinefunction(reset):
        raise InputError(
            f"{type(instance).__name__}, from `environment_factory`, needs a `reset` method that is not async. Add one."
        )


def _schema(tool: Tool) -> Record:
    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, AttributeError) as error:
        raise InputError(
            f"The model cannot be told of the tool {getattr(tool, '__name__', tool)}: {error} A tool is a function "
            "with type hints, and a docstring with `Args:`. An environment's other methods must begin with _."
        ) from None


class ToolUse(OneTurn):
    purpose = "to use tools"
    plays_one_turn = False

    def __init__(self, plan: RunPlan, toolbox: Toolbox, plain: bool) -> None:
        super().__init__(plan, plain=False)
        if plain:
            raise InputError("With `tools` or `environment_factory`, a `prompt` is a list of messages, and not a text.")
        self._toolbox = toolbox

    def chat_format(self, tokenizer: PreTrainedTokenizerBase) -> ChatFormat:
        settings = dict(self._plan.chat_template_kwargs or {})
        if self._toolbox.has_tools:
            try:
                settings |= _prepare_for_tools(tokenizer)
            except ValueError as error:
                raise InputError(f"{tokenizer.name_or_path} cannot be trained with tools. {error}") from None
        self._chat = ChatPrompts(tokenizer, settings, self._plan.reasoning == "native" or None)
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
        limits = Limits(self._plan.reply_limit, self._plan.max_tool_calling_iterations)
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


async def call_tools(
    calls: Sequence[Record], tools: Mapping[str, Tool], loop: asyncio.AbstractEventLoop | None
) -> tuple[list[Record], int]:
    """The tool messages, and how many calls failed. Plain tools go first, and then the others together on `loop`."""
    results: list[tuple[str, object]] = []
    waiting: list[tuple[str, Awaitable[object]]] = []
    for call in calls:
        name = str((call.get("function") or call).get("name", "unknown"))
        result = await in_callers_thread(partial(_attempt, call, tools.get(name), name))
        (waiting if inspect.iscoroutine(result) else results).append((name, result))  # type: ignore[arg-type]
    if waiting and loop:
        together = asyncio.run_coroutine_threadsafe(_gathered([work for _, work in waiting]), loop)
        results += zip((name for name, _ in waiting), await asyncio.wrap_future(together), strict=True)
    messages = [{"role": "tool", "name": name, "content": well_formed(_content(result))} for name, result in results]
    return messages, sum(isinstance(result, Exception) for _, result in results)


def _attempt(call: Record, tool: Tool | None, name: str) -> object:
    if call.get("type") != "function":
        return ValueError(f"Unsupported tool call type: {call.get('type')}")
    if tool is None:
        return ValueError(f"Tool {name} not found.")  # as TRL words it, since the model reads this
    try:
        return tool(**copy.deepcopy(call["function"]["arguments"]))
    except Exception as error:  # noqa: BLE001 - the model is told, and the failure is counted
        return error


async def _gathered(work: Sequence[Awaitable[object]]) -> list[object]:
    return await asyncio.gather(*work, return_exceptions=True)


def _content(result: object) -> object:
    if isinstance(result, Exception):
        return str({"error": str(result)})
    return result if isinstance(result, list) else str(result)
