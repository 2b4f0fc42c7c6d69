"""TRL's own task: a dataset of prompts, each answered once, and scored by reward functions."""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import parse_response

from ...environments.hosted import RecordedEnvironment
from ...environments.service import is_shallow
from ...errors import InputError, located
from ...players.local.chat import ChatFormat, ChatPrompts, PlainPrompts
from ...protocols import ContextFull, Interruption, Message, Reply, Row, Step, Tokens, as_messages, well_formed
from ...rollout.episodes import Episode
from ...storage.formats import Record
from ...terminal import say_once
from ..config import NegotiationConfig
from .datasets import Rows, column, first_row
from .general import GeneralTask
from .task import Seeds, Shown


class OneTurn(GeneralTask):
    """Reward functions are shown what `GRPOTrainer` would show them."""

    purpose = "on a dataset of prompts"
    reward_funcs = ()
    like_trl = plays_one_turn = True

    def __init__(self, args: NegotiationConfig, plain: bool) -> None:
        super().__init__(args, without=["max_turns"])
        self.plain = plain

    def chat_format(self, tokenizer: PreTrainedTokenizerBase) -> ChatFormat:
        thinking = self._args.reasoning == "native" or None
        return (PlainPrompts if self.plain else ChatPrompts)(tokenizer, self._args.chat_template_kwargs, thinking)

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
