"""A dataset's prompts as the ids that `GRPOTrainer` would make of them.

They are trusted. Feedback and tools' results are not, since they may repeat what a model wrote.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError
from ...protocols import Message
from ...storage.formats import Record
from .chat import ChatFormat
from .thinking import Thinking


@dataclass(frozen=True)
class GivenContext(Message):
    """Stands for all that preceded a turn which the user's own code has played. Only its ids are known."""

    prompt: tuple[int, ...] = ()


class ChatPrompts(ChatFormat):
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
