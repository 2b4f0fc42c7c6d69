"""The parts of a reply in any game: its thinking, and what stands under the headers Thought, Talk and Action."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..protocols import MOST_REPLY_CHARS
from .headers import NARROW, Header, header_of, start_of_aside
from .rules import OTHER, Role
from .thinking import before_any_tag, spoken_spans, without_tags, without_thinking

PARTS = ("thought", "talk", "action", "price", "other")
_MARKUP = re.compile(r"^[ \t*_`#]{0,9}(?:thoughts?|talk|action)[ \t*_`]{0,9}:[*_`]*", re.I | re.M)
_PRICE = re.compile(r"\d[\d,]*(?:\.\d+)?", re.ASCII)
_LAYOUT = re.compile(r"[\s>]*+(?:(?:```|~~~)[\w`~]*+|[-*_=]{3,}+|[*_`]*+)\s*+")  # a fence, a rule, or nothing
_TAG = re.compile(r"\[ ?[A-Z]{3,12} ?\\?\]", re.I)
_STARTS_WITH_TAG = re.compile(rf"[\W_\d]{{0,12}}?(?:or\W{{1,6}}?)?{_TAG.pattern}", re.I)
_CLOSING_TAG = re.compile(r"[<\[]/(?:talk|action)[>\]]", re.I)
_IN_CHINESE = {"buyer": "买家", "seller": "卖家"}
_AS_JSON = re.compile(r"\s*+(?:```\w*+\s*+)?(?=\{)")


@dataclass
class _Section:
    header: Header
    lines: list[tuple[int, str]] = field(default_factory=list)  # each with where it starts

    @property
    def filled(self) -> list[str]:
        return [line for _, line in self.lines if not _LAYOUT.fullmatch(line)]


def talk_and_action(text: str, role: Role | None = None, others_tag: str | None = None) -> tuple[str, str]:
    """The last action of the writer's own turn, and the last talk before it. Either is empty if there is none.

    `others_tag` begins an action that only the other side makes, and so shows where its turn is being made up.
    """
    spoken = _unpacked(without_thinking(text)) if len(text) <= MOST_REPLY_CHARS else ""
    sections = list(_own_turn(_sections(spoken), role, others_tag))
    actions = [at for at, each in enumerate(sections) if each.header.kind == "action"]
    if not actions:
        return "", _lone_action(sections)
    last = actions[-1]
    if sections[last].header.nested and last - 1 in actions:  # a list of options
        return "", ""
    return _last_talk(sections[: last + 1]), _action_line(sections[last])


def without_markup(text: str) -> str:
    """With no thinking tags and no headers."""
    return _MARKUP.sub("", without_tags(text)).strip()


def reply_parts(text: str) -> list[str]:
    """One of `PARTS` for each character. Headers, line ends and text under no header are `other`."""
    spans = list(spoken_spans(text))
    spoken = "".join(text[start:end] for start, end in spans)
    labels = ["other"] * len(spoken)
    for section in _sections(spoken):
        kind = section.header.kind
        for start, line in section.lines if kind in PARTS else []:
            labels[start : start + len(line)] = [kind] * len(line)
            if kind == "action" and (price := _PRICE.search(line.partition("(")[0])):
                labels[start + price.start() : start + price.end()] = ["price"] * len(price[0])
    parts, taken = ["thought"] * len(text), 0
    for start, end in spans:
        parts[start:end] = labels[taken : taken + end - start]
        taken += end - start
    return parts


def _unpacked(text: str) -> str:
    """A reply that is one JSON object, under headers. A value stays on its line, so that it forges no header."""
    if not (found := _AS_JSON.match(text)):
        return text
    try:
        fields = json.loads(text[found.end() :].rstrip().removesuffix("```"))
    except (ValueError, RecursionError):
        return text
    said = {key.lower(): " ".join(value.split()) for key, value in fields.items() if isinstance(value, str)}
    return f"Talk: {said.get('talk', '')}\nAction: {said.get('action', '')}"


def _sections(text: str) -> list[_Section]:
    sections, start = [_Section(Header("other", 0))], 0
    for whole in text.splitlines(keepends=True):
        line, at = whole.splitlines()[0], 0
        header = header_of(line)
        if header and header.kind == "speaker":  # as in `Buyer: Talk: Hello.`
            inner = header_of(line[header.end :])
            if inner and inner.kind in PARTS[:3]:
                sections.append(_Section(header))
                at, header = header.end, inner
        awaits_action = sections[-1].header.kind == "action" and len(sections[-1].lines) < 5 and not sections[-1].filled
        if header and not (awaits_action and header.kind == "other"):
            sections.append(_Section(header))
            at += header.end
        sections[-1].lines.append((start + at, line[at:]))
        start += len(whole)
    return sections


def _own_turn(sections: list[_Section], role: Role | None, others_tag: str | None) -> Iterator[_Section]:
    """Up to where the writer goes on with the other side's turn, or with its own next one."""
    others = {"user", "human", *([OTHER[role]] if role else [])}
    others |= {"buyer": {"vendor", "merchant"}, "seller": {"customer"}}.get(role or "", set())
    has_spoken = has_acted = acted_plainly = False
    for section in sections:
        header = section.header
        if header.speaker in others:
            # Before the writer has spoken, `Seller: I want $90` only recalls what it heard.
            if has_spoken or header.kind != "speaker" or not section.filled:
                return
        elif has_acted and header.kind == "speaker":
            return
        if header.kind == "action":
            if has_acted and others_tag and others_tag.lower() in _action_line(section).replace("\\", "").lower():
                return
            if acted_plainly and header.nested:  # a remark on the action
                continue
            has_acted, acted_plainly = True, acted_plainly or not header.nested
        has_spoken = has_spoken or has_acted or (header.kind == "talk" and not header.nested)
        yield section
        if header.kind == "action" and role and _hands_over(section, OTHER[role]):
            return


def _hands_over(action: _Section, other: Role) -> bool:
    """Whether a line below the action leads in to the other side's answer, as `Then the seller might say:` does."""
    lines = (line.translate(NARROW).lower().rpartition(":")[0] for line in action.filled[1:])
    return any(other in line or _IN_CHINESE[other] in line for line in lines)


def _action_line(section: _Section) -> str:
    first, second, *_ = [*section.filled[:2], "", ""]
    is_below_header = section.lines[0][1] != first
    if is_below_header and _STARTS_WITH_TAG.match(second):  # a list of options
        return ""
    if first.rstrip("*`: ").endswith("]") and second.lstrip("*` ").startswith("$"):  # the price, below its tag
        first += f" {second}"
    return _CLOSING_TAG.sub("", first).strip()


def _lone_action(sections: list[_Section]) -> str:
    """A reply that is nothing but an action needs no header."""
    lines = [line for section in sections for line in section.filled]
    return lines[0] if len(lines) == len(sections) == 1 and _STARTS_WITH_TAG.match(lines[0]) else ""


def _last_talk(sections: list[_Section]) -> str:
    """Of sections that end with the action."""
    talk, in_thought = None, False
    for section in sections:
        header = section.header
        # A list item or a quotation inside a thought is a draft, unless the action is set out in the same way.
        is_draft = in_thought and header.nested and not sections[-1].header.nested
        if header.kind == "talk" and not is_draft:
            talk = section
        if not header.nested and header.kind in PARTS[:3]:
            in_thought = header.kind == "thought"
    return _said(talk) if talk else ""


def _said(section: _Section) -> str:
    lines = []
    for _, line in section.lines:
        if line.strip() and _LAYOUT.fullmatch(line):
            if start_of_aside(f"{line.strip('`~> ')}:") == 0:  # a fence that is labelled as thinking
                break
            continue
        lines.append(line[: (aside := start_of_aside(line))])
        if aside is not None:
            break
    talk = _CLOSING_TAG.split(before_any_tag("\n".join(lines)), maxsplit=1)[0].strip()
    return talk.removesuffix("**") if talk.count("**") == 1 else talk  # the bold began before the header
