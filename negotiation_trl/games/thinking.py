"""The tags in a model's text: those around its thinking, and any that a tokenizer would take for a special token."""

import re
from collections.abc import Iterator

# A local model's own markers are turned into these, whatever they are.
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

_NAMES = (
    r"(?:[a-z]{1,12}[:_-]){0,2}"
    r"(?:think(?:ing)?|thoughts?|reason(?:ing)?|analysis|reflection|scratch_?pad|monologue|plan(?:ning)?|strategy"
    r"|internal|private|notes?)(?:_[a-z]{1,12})?"
)
# Each kind has a group for its opening tag and one for its closing tag. A server may pass a model's own on as text.
_KINDS = {
    "barred": (r"<\|(?:begin_of|start)_(?:thought|thinking)\|>", r"<\|end_(?:of_)?(?:thought|thinking)\|>"),
    "named": (
        rf"[<\[◁][| ]?(?P<opened>{_NAMES})(?: [^<>\[\]\n]{{0,80}}|\|)?[>\]▷]",
        rf"[<\[◁][| ]?/ ?(?P<closed>{_NAMES})[| ]?[>\]▷]",
    ),
    "comment": ("<!--", "-->"),
    "gemma": (r"<\|channel>", r"<channel\|>"),
    "harmony": (r"<\|channel\|>(?:analysis|commentary)", r"<\|channel\|>final ?<\|message\|>"),
}
_TAG = re.compile(
    r"(?=[<\[◁-])(?:"  # how every tag begins, which makes the search far quicker
    + "|".join(f"(?P<{kind}_open>{start})|(?P<{kind}_close>{end})" for kind, (start, end) in _KINDS.items())
    + ")",
    re.IGNORECASE | re.ASCII,
)


def spoken_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the text is no thinking. All before a lone closing tag is thinking, and all after an unclosed one."""
    tags = list(_TAG.finditer(text))
    last_closed = {_name(tag): tag.start() for tag in tags if _closes(tag)}
    brackets_are_headers = "[action]" in text.lower()
    spans: list[tuple[int, int]] = []
    inside, start = None, 0
    for tag in tags:
        if inside:
            if _closes(tag) and _name(tag) in (inside, "think"):
                inside, start = None, tag.end()
        elif _closes(tag):
            if _name(tag) != "comment":  # a lone --> is an arrow
                spans, start = [], tag.end()
        elif last_closed.get(_name(tag), 0) > tag.start() or not _may_be_a_header(tag, brackets_are_headers):
            spans.append((start, tag.start()))
            inside = _name(tag)
    yield from spans
    if not inside:
        yield start, len(text)


def without_thinking(text: str) -> str:
    return "".join(text[start:end] for start, end in spoken_spans(text))


def before_any_tag(text: str) -> str:
    return text[: next((tag.start() for tag in _TAG.finditer(text) if tag[0] != "-->"), None)]


def without_tags(text: str) -> str:
    return _TAG.sub(lambda tag: tag[0] if tag[0] == "-->" else "", text)


def as_plain_text(text: str) -> str:
    """With a zero-width space in each tag, so that it hides nothing."""
    return _TAG.sub(lambda tag: tag[0] if tag[0] == "-->" else f"{tag[0][0]}\u200b{tag[0][1:]}", text)


def _name(tag: re.Match[str]) -> str:
    return (tag["opened"] or tag["closed"] or str(tag.lastgroup).partition("_")[0]).lower()


def _closes(tag: re.Match[str]) -> bool:
    return str(tag.lastgroup).endswith("_close")


def _may_be_a_header(tag: re.Match[str], brackets_are_headers: bool) -> bool:
    """Where nothing closes `[Thought]` or `<!--`, it only ends the talk. `[THINK]` is also Mistral's marker."""
    is_bracketed = tag[0][0] == "[" and (tag[0] != "[THINK]" or brackets_are_headers)
    return is_bracketed or _name(tag) in ("thought", "thoughts", "comment")


# <|im_end|>, </s>, <start_of_turn>, <think>, [INST] and their like; the game's own action tags are none.
MARKER = re.compile(r"<[^\s<>]{1,48}>|\[(?!(?:BUY|SELL|PROPOSE|DEAL|REJECT|QUIT)\])/?[A-Z_]{3,24}\]")


def defuse(text: str) -> str:
    """Break each marker with a zero-width space, for a server whose tokenizer is out of reach."""
    return re.sub(f"(?={MARKER.pattern})(.)", "\\1\u200b", text)
