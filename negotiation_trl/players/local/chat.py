"""Turns a conversation into token ids that only grow at the end, and in which text stays text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ...errors import InputError, located
from ...protocols import DetailedMessage, Message
from ...storage.formats import Record
from .thinking import END_THINKING, Thinking, find_thinking

# Unicode non-characters, which pass through any template. Text is encoded apart on both sides of a cut.
_CUT, _REPLY = "\ufdd0", "\ufdd1"
_UNENCODABLE = re.compile(f"[{_CUT}{_REPLY}\ud800-\udfff]")


class ChatFormat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_kwargs: Mapping[str, object] | None = None,
        thinking: bool | None = False,
    ):
        """With `thinking` None, the template has its own way."""
        self.tokenizer = tokenizer
        self._pieces: dict[int, str] = {}
        self._template_kwargs = {
            **({} if thinking is None else {"enable_thinking": thinking}),
            **(template_kwargs or {}),
        }
        added = tokenizer.added_tokens_decoder
        # Markers such as <think> are added tokens without being special; added words and spaces are ordinary text.
        self._markers = {
            id_: token.content for id_, token in added.items() if token.special or token.content[0] in "<["
        }
        spellings = "|".join(re.escape(text) for text in self._markers.values()) or "(?!)"
        self._marker_start = re.compile(f"(?=(?:{spellings}))(.)", re.DOTALL)
        self.end_of_turn = self._read_template()
        self.thinking = self._find_thinking()
        if ending := self.thinking.answer_ending:  # an earlier turn ends as the thinking does, which must not stop it
            self.end_of_turn = self._encode(ending)[-1]

    def _find_thinking(self) -> Thinking:
        def render(messages: list[dict[str, str]], prompt: bool, thinking: bool) -> str:
            settings = self._template_kwargs | {"enable_thinking": thinking}
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **settings
            )

        must_think = bool(self._template_kwargs.get("enable_thinking"))
        with located(self.tokenizer.name_or_path or "the tokenizer"):
            return find_thinking(render, self.tokenizer.get_chat_template(), self._markers.values(), must_think)

    def _read_template(self) -> int:
        """Returns the token that ends a turn."""
        tokenizer = self.tokenizer
        if not tokenizer.chat_template:
            raise InputError(
                f"{tokenizer.name_or_path} has no chat template. Use an instruction-tuned model, or set "
                "`chat_template` on its tokenizer and save it."
            )
        self._takes_system, self._takes_parts = self._shows_system_messages(), self._shows_text_parts()
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        after_reply = self._render([*exchange, {"role": "user", "content": f"{_CUT}?"}]).partition(_REPLY)[2]
        closing = self._encode(after_reply.partition(_CUT)[0])
        end = next((index for index, id_ in enumerate(closing) if id_ in self._markers), None)
        if end is None and tokenizer.eos_token_id is None:
            raise InputError(f"{tokenizer.name_or_path} has no token that ends a turn. Use an instruction-tuned model.")
        return tokenizer.eos_token_id if end is None else closing[end]

    def context(self, messages: Sequence[Message]) -> tuple[int, ...]:
        """The ids that precede the next reply. Earlier replies keep the ids that were drawn for them."""
        for index in reversed(range(len(messages))):
            if tokens := messages[index].tokens:
                return (*tokens.context, *tokens.reply, *self._following(tokens.reply, messages[index + 1 :]))
        tools = messages[0].tools if isinstance(messages[0], DetailedMessage) else ()
        return tuple(self._encode(self._render(self._plain(messages), tools=tools)))

    def _following(self, reply: Sequence[int], news: Sequence[Message]) -> list[int]:
        """The ids from the end of a reply to the start of the next."""
        rest = self._encode(self._after_reply(news))
        if reply[-1] == self.end_of_turn and self.end_of_turn in rest[:2]:
            return rest[rest.index(self.end_of_turn) + 1 :]
        return rest

    def with_feedback(self, messages: Sequence[Message], feedback: str) -> tuple[int, ...]:
        """The same context for the teacher. Some templates refuse two user messages in a row, so they are joined."""
        *earlier, last = messages
        return self.context([*earlier, replace(last, content=f"{last.content}\n\n{feedback}")])

    def encode_reply(self, text: str) -> tuple[int, ...]:
        """A written reply as the model should draw it, for supervised training."""
        opening, ending = map(self._encode, (self.thinking.answer_opening, self.thinking.answer_ending))
        return (*opening, *self.encode_text(text), *(ending or [self.end_of_turn]))

    def encode_text(self, text: str) -> tuple[int, ...]:
        """Untrusted text, in which a marker's spelling stays text."""
        return tuple(self._encode(self._defuse(text)))

    def encode_markup(self, text: str) -> tuple[int, ...]:
        """Trusted text, in which a marker becomes its token, and the end of thinking the model's own."""
        return tuple(self._encode(text.replace(END_THINKING, self.thinking.closing)))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def is_marker(self, id_: int) -> bool:
        return id_ in self._markers

    def piece(self, id_: int) -> str:
        """One token's text. That of a whole reply may differ in spaces and in characters that span tokens."""
        if id_ not in self._pieces:
            self._pieces[id_] = self.decode([id_])
        return self._pieces[id_]

    def opens_thinking(self, context: Sequence[int]) -> bool:
        opening = self.thinking.opening.strip()
        return self.decode(context[-len(opening) - 2 :]).rstrip().endswith(opening)

    def rewrites_history(self) -> bool:
        """Whether the template renders an earlier turn differently once the conversation has gone on."""
        question = {"role": "user", "content": "?"}
        marks = Thinking() if self.thinking.answer_opening else self.thinking  # channels are refused in `content`
        answer = {"role": "assistant", "content": f"{marks.opening}\nHm.{marks.closing}Yes."}
        before = self._render([question, answer], prompt=False)
        return not self._render([question, answer, question]).startswith(before)

    def _after_reply(self, messages: Sequence[Message]) -> str:
        """What the template writes from the end of a reply to the start of the next."""
        stand_in = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        return self._render(stand_in + self._plain(messages)).partition(_REPLY)[2]

    def _plain(self, messages: Sequence[Message]) -> list[Record]:
        if not self._takes_system and len(messages) > 1 and messages[0].role == "system":
            messages = [replace(messages[1], content=f"{messages[0].content}\n\n{messages[1].content}"), *messages[2:]]
        return [self._defused(self._as_dict(message)) for message in messages]

    def _as_dict(self, message: Message) -> Record:
        """A template that knows no text parts would drop them, or print their list."""
        given = message.as_dict()
        has_parts = isinstance(given.get("content"), list)
        return given | {"content": message.content} if has_parts and not self._takes_parts else given

    def _defused(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._defused(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._defused(each) for each in value]
        return self._defuse(value) if isinstance(value, str) else value

    def _defuse(self, text: str) -> str:
        return self._marker_start.sub(rf"\1{_CUT}", _UNENCODABLE.sub("\ufffd", text))

    def _shows_system_messages(self) -> bool:
        try:
            return _REPLY in self._render([{"role": "system", "content": _REPLY}, {"role": "user", "content": "?"}])
        except TemplateError:
            return False

    def _shows_text_parts(self) -> bool:
        try:
            in_parts = self._render([{"role": "user", "content": [{"type": "text", "text": _REPLY}]}])
        except (TemplateError, TypeError):
            return False
        return in_parts == self._render([{"role": "user", "content": _REPLY}])

    def _render(self, messages: list[Record], prompt: bool = True, tools: Sequence[object] = ()) -> str:
        settings = self._template_kwargs | ({"tools": list(tools)} if tools else {})
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt, **settings)

    def _encode(self, text: str) -> list[int]:
        return [id_ for piece in text.split(_CUT) for id_ in self.tokenizer.encode(piece, add_special_tokens=False)]


@dataclass(frozen=True)
class GivenContext(Message):
    """Stands for all that preceded a turn which the user's own code has played. Only its ids are known."""

    prompt: tuple[int, ...] = ()


class ChatPrompts(ChatFormat):
    """A dataset's prompts as the ids that `GRPOTrainer` would make of them.

    They are trusted. Feedback and tools' results are not, since they may repeat what a model wrote.
    """

    def _find_thinking(self) -> Thinking:
        try:
            return super()._find_thinking()
        except InputError:  # there is no other side for it to reach
            return Thinking()

    def with_feedback(self, messages: Sequence[Message], feedback: str) -> tuple[int, ...]:
        if not isinstance(first := messages[0], GivenContext):
            # A tool's result is defused when it is rendered.
            return super().with_feedback(messages, feedback if _is_result(messages) else self._defuse(feedback))
        ends = [at for at, id_ in enumerate(first.prompt) if id_ == self.end_of_turn]
        if not ends:
            return _in_front(self, first.prompt, feedback)
        return (*first.prompt[: ends[-1]], *self.encode_text(f"\n\n{feedback}"), *first.prompt[ends[-1] :])

    def _plain(self, messages: Sequence[Message]) -> list[Record]:
        return [self._as_dict(message) for message in messages]

    def _following(self, reply: Sequence[int], news: Sequence[Message]) -> list[int]:
        """Tools' results. Some templates head them with the name in the call, so the stand-in makes that call."""
        results = [self._defused(self._as_dict(message)) for message in news]
        call = {"type": "function", "function": {"name": results[0]["name"], "arguments": {}}}
        calling: Record = {"role": "assistant", "content": "", "tool_calls": [call]}
        exchange = [{"role": "user", "content": "?"}, calling]
        drawn = self._render(exchange, prompt=False).rstrip()  # a model stops before the space that follows its turn
        rest = self._encode(self._render(exchange + results)[len(drawn) :])
        return rest[1:] if rest[0] == reply[-1] and rest[0] in self._markers else rest  # it may stop on their heading


class PlainPrompts(ChatFormat):
    """A prompt is text that the model continues, and needs no chat template."""

    def _read_template(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise InputError(f"{self.tokenizer.name_or_path} has no token that ends a text. Set its `eos_token`.")
        return self.tokenizer.eos_token_id

    def _find_thinking(self) -> Thinking:
        return Thinking()

    def context(self, messages: Sequence[Message]) -> tuple[int, ...]:
        first = messages[0]
        return first.prompt if isinstance(first, GivenContext) else tuple(self.tokenizer.encode(first.content))

    def with_feedback(self, messages: Sequence[Message], feedback: str) -> tuple[int, ...]:
        return _in_front(self, self.context(messages), feedback)


def _is_result(messages: Sequence[Message]) -> bool:
    return any(message.tokens for message in messages)


def _in_front(chat: ChatFormat, ids: tuple[int, ...], feedback: str) -> tuple[int, ...]:
    """So that the reply still continues the prompt."""
    start = int(ids[:1] == (chat.tokenizer.bos_token_id,))
    return (*ids[:start], *chat.encode_text(f"{feedback}\n\n"), *ids[start:])
