"""The replies that keep a game's rules, as a grammar in llguidance's Lark syntax, which vLLM takes too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..protocols import Pattern

ANSWER_TOKENS = 96  # the most that talk gets beside a thought, and that an answer gets after native thinking
# A line may be cut anywhere, in the middle of a character too, so the grammar is over bytes. No token of text has \xFF.
_OPTIONS = '"allow_invalid_utf8": true'
# One line, with no sign that could open a thinking tag, since the reader would take the action for a part of that.
_LINE = (
    r"LINE: /( [^\n\r\x0B\x0C\x1C-\x1E<\[\xFF]*)?/"
    r" & ~/(?s:.*)(\xC2\x85|\xE2\x80[\xA8\xA9]|\xE2\x97\x81)(?s:.*)/"
)
_CLOSING_TAG = r"/(?s:.*)([<\[]|\xE2\x97\x81)[| ]?\/ ?(?i:think)(?s:.*)/"


@lru_cache(maxsize=4096)
def literal(text: str) -> Pattern:
    return Pattern(re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text).replace("\n", r"\n"), len(text.encode()))


def one_of(patterns: Sequence[Pattern]) -> Pattern:
    if len(patterns) == 1:
        return patterns[0]
    return Pattern(f"({'|'.join(each.regex for each in patterns)})", max(each.longest for each in patterns))


def joined(*parts: Pattern | str) -> Pattern:
    patterns = [literal(each) if isinstance(each, str) else each for each in parts]
    return Pattern("".join(each.regex for each in patterns), sum(each.longest for each in patterns))


@lru_cache(maxsize=4096)
def whole_numbers(low: int, high: int) -> Pattern:
    lengths = range(len(str(low)), len(str(high)) + 1)
    bounds = [(max(low, 10 ** (length - 1) if length > 1 else 0), min(high, 10**length - 1)) for length in lengths]
    return one_of([digits(str(first), str(last)) for first, last in bounds])


def digits(low: str, high: str) -> Pattern:
    """The strings of digits between two that are equally long."""
    if low == high:
        return literal(low)
    if low[0] == high[0]:
        return joined(low[0], digits(low[1:], high[1:]))
    rest = len(low) - 1
    zeros, nines = "0" * rest, "9" * rest
    first, last = int(low[0]) + (low[1:] != zeros), int(high[0]) - (high[1:] != nines)
    parts = [] if low[1:] == zeros else [joined(low[0], digits(low[1:], nines))]
    parts += [Pattern(f"[{first}-{last}]" + "[0-9]" * rest, len(low))] if first <= last else []
    parts += [] if high[1:] == nines else [joined(high[0], digits(zeros, high[1:]))]
    return one_of(parts)


@dataclass(frozen=True)
class Frame:
    """What a model writes around its answer, as pieces of a Lark rule."""

    before: str = ""
    after_thinking: str | None = None  # None if it does not think
    end: str = ""  # unless that is the end-of-text token
    tokens: int = 1  # that all three take at most
    not_in_thinking: str = ""  # the character with which text, and no token, closes the thinking
    options: str = ""


def least_tokens(actions: Pattern, frame: Frame) -> int:
    """That surely hold an action: a token has at least one byte."""
    return len("Action: ") + actions.longest + frame.tokens


def has_room_for_talk(actions: Pattern, max_tokens: int) -> bool:
    return max_tokens - least_tokens(actions, Frame()) > len("Talk: \n")


def reply_grammar(actions: Pattern, max_tokens: int, frame: Frame) -> str:
    """A thought and talk, either of which may be left out or is cut short in time, and then one of the `actions`."""
    spare = max(max_tokens - least_tokens(actions, frame), 0)
    steps, rules = [frame.before], [f"ACTION: /{actions.regex}/", _LINE]
    if frame.after_thinking is not None:
        thinking, spare = max(spare - ANSWER_TOKENS, spare // 2), min(ANSWER_TOKENS, spare - spare // 2)
        steps += ["thinking?" * bool(thinking), frame.after_thinking]
        text = rf"/[^\xFF{literal(frame.not_in_thinking).regex}]+/ & ~{_CLOSING_TAG}"
        rules += [f"thinking[max_tokens={thinking}]: THINKING", f"THINKING: {text}"] * bool(thinking)
    talk = min(spare // 2, ANSWER_TOKENS) if spare > 2 * len("Thought: \n") else spare
    for name, tokens in {"Thought": spare - talk, "Talk": talk}.items():
        if tokens > len(f"{name}: \n"):
            steps.append(f'({name.lower()} "\\n")?')
            rules += [f"{name.lower()}[max_tokens={tokens - 1}]: {name.upper()}", f'{name.upper()}: "{name}:" LINE']
    return _lark([*steps, '"Action: " ACTION', frame.end], rules, [_OPTIONS, frame.options])


def regex_grammar(regex: str, frame: Frame) -> str:
    """A whole reply that matches a user's regular expression, in which a digit is 0 to 9."""
    from llguidance import regex_to_lark

    return _lark([f"/{regex_to_lark(regex, 'd')}/", frame.end], [], [frame.options])


def _lark(steps: Sequence[str], rules: Sequence[str], options: Sequence[str]) -> str:
    """No other engine reads the first line, so vLLM hands the grammar to llguidance."""
    start = " ".join(filter(None, steps))
    return "\n".join([f"%llguidance {{{', '.join(filter(None, options))}}}", f"start: {start}", *rules, ""])
