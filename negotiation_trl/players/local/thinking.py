"""Learns from a model's chat template and tokenizer how it marks its thinking."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from jinja2 import TemplateError

from ...errors import InputError
from ...games.thinking import MARKER, THINK_CLOSE, THINK_OPEN

END_THINKING = f"\n{THINK_CLOSE}\n\n"
# Renders messages, with or without the prompt for a reply, and with thinking switched on or off.
Render = Callable[[list[dict[str, str]], bool, bool], str]

_QUESTION, _THOUGHT, _ANSWER = "\ufdd2", "\ufdd3", "\ufdd4"  # non-characters, which no template has of its own
_ASKED = {"role": "user", "content": _QUESTION}
_FIELDS = ["reasoning_content", "reasoning", "thinking"]  # of a message, in one template or another
_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_SIDE = re.compile(r"/|(?:begin|start|end)(?:_of)?_|_(?:begin|start|end)", re.IGNORECASE)
_CLOSES = re.compile(r"/|(?<![a-z])end(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Thinking:
    """What a model writes around its thinking. The rest of the package knows only the default's tags."""

    opening: str = THINK_OPEN
    closing: str = END_THINKING  # all that stands between the thinking and the answer
    # Only where the answer is a channel of its own, as with gpt-oss.
    answer_opening: str = ""
    answer_ending: str = ""  # with the token that ends the turn

    @property
    def last_mark(self) -> str:
        """After which the thinking is over."""
        return (self.answer_opening or self.closing).strip()

    def in_common_tags(self, text: str) -> str:
        """A reply, with its thinking between `<think>` and `</think>`."""
        if not self.answer_opening:
            return text.replace(self.opening.strip(), THINK_OPEN).replace(self.last_mark, THINK_CLOSE)
        thought, found, answer = text.rpartition(self.last_mark)
        if not found:  # every other channel is private
            is_marked = any(marker in text for marker in MARKER.findall(self.opening))
            return THINK_OPEN + self._bare(text) if is_marked else self._up_to_its_end(text)
        thought = self._bare(thought + found)
        return (f"{THINK_OPEN}{thought}{THINK_CLOSE}" if thought.strip() else "") + self._up_to_its_end(answer)

    def _bare(self, thought: str) -> str:
        for marks in (self.closing, self.opening, self.answer_opening, THINK_CLOSE):
            thought = thought.replace(marks.strip(), "")
        return thought

    def _up_to_its_end(self, answer: str) -> str:
        for marker in MARKER.findall(self.closing + self.answer_ending):
            answer = answer.partition(marker)[0]
        return answer


def find_thinking(render: Render, template: str, markers: Collection[str], must_think: bool) -> Thinking:
    """`markers` are the tokenizer's. Refuses a model that will think in a way that is not understood."""
    in_template = sorted({*MARKER.findall(template), *(each for each in markers if each in template)})
    if thinking := _as_rendered(render):
        return thinking
    if THINK_CLOSE in template or THINK_OPEN in template:
        return Thinking()
    hints = [each for each in [*in_template, *sorted(markers)] if _ABOUT_THINKING.search(each)]
    if thinking := next(_as_dropped(render, in_template, markers), None) or _as_named(hints):
        return thinking
    prompt = render([_ASKED], True, must_think).rpartition(_QUESTION)[2]
    has_switch = render([_ASKED], True, True) != render([_ASKED], True, False)
    if _ABOUT_THINKING.search(prompt) or (must_think and (hints or has_switch)):
        raise _not_understood(" ".join(dict.fromkeys(hints)) or prompt)
    return Thinking()


def _as_rendered(render: Render) -> Thinking | None:
    """From a reply that the template writes with its thinking."""
    plain = {"role": "assistant", "content": _ANSWER}
    replies = (_after_question(render, [_ASKED, plain | {name: _THOUGHT}]) for name in _FIELDS)
    before, found, after = next((each for each in replies if _THOUGHT in each), "").partition(_THOUGHT)
    if not found:
        return None
    if before.rstrip().endswith(THINK_OPEN):
        return Thinking()
    prompt = render([_ASKED], True, True).rpartition(_QUESTION)[2]
    closing, has_answer, _ = after.partition(_ANSWER)
    # Where the prompt opens the thinking itself, its last marker does.
    opening = before.removeprefix(prompt).rstrip() or "".join(MARKER.findall(before)[-1:])
    if not (before.startswith(prompt) and has_answer and opening and closing.strip()):
        raise _not_understood(f"{before}…{closing}")
    head, _, ending = _after_question(render, [_ASKED, plain]).partition(_ANSWER)
    channel = head.removeprefix(prompt) if head.startswith(prompt) else ""
    if channel.strip() and closing.endswith(channel) and channel.strip() != closing.strip():
        return Thinking(opening, closing, channel, ending.rstrip())
    return Thinking(opening, closing)


def _as_dropped(render: Render, candidates: list[str], markers: Collection[str]) -> Iterator[Thinking]:
    """From what the template cuts out of an earlier reply."""

    def kept(content: str) -> set[str]:
        shown = _after_question(render, [_ASKED, {"role": "assistant", "content": content}, _ASKED])
        return {_THOUGHT, _ANSWER} & {*shown}

    for marker in candidates:
        if kept(f"{_THOUGHT}{marker}{_ANSWER}") == {_ANSWER}:
            if not (opening := _opening_for(marker, [*candidates, *markers, marker.replace("/", "")])):
                raise _not_understood(marker)
            yield Thinking(opening, marker)
        elif kept(f"{_ANSWER}{marker}{_THOUGHT}") == {_ANSWER}:
            closings = (each for each in candidates if kept(f"{marker}{_THOUGHT}{each}{_ANSWER}") == {_ANSWER})
            yield from (Thinking(marker, closing) for closing in closings)


def _as_named(hints: list[str]) -> Thinking | None:
    """From a pair of markers such as `<seed:think>` and `</seed:think>`."""
    for closing in filter(_CLOSES.search, hints):
        if opening := _opening_for(closing, hints):
            return Thinking() if opening == THINK_OPEN else Thinking(opening, closing)
    return None


def _opening_for(closing: str, candidates: list[str]) -> str | None:
    name = _SIDE.sub("", closing)
    return next((each for each in candidates if _SIDE.sub("", each) == name and not _CLOSES.search(each)), None)


def _after_question(render: Render, messages: list[dict[str, str]]) -> str:
    """Empty if the template refuses them."""
    with suppress(TemplateError):
        return render(messages, False, True).partition(_QUESTION)[2]
    return ""


def _not_understood(marks: str) -> InputError:
    return InputError(
        f"The model marks its thinking in a way that is not understood ({marks[-120:]!r}), so it could reach the other "
        "side. Give it a chat template that writes a message's `reasoning_content` between two markers."
    )
