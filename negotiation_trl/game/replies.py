"""Reads a reply's talk and action, and words what the other side gets to see."""

import re
from dataclasses import dataclass
from enum import Enum

from .money import format_price, parse_cents


class Move(Enum):
    BUY = "BUY"
    SELL = "SELL"
    DEAL = "DEAL"
    REJECT = "REJECT"
    QUIT = "QUIT"


@dataclass(frozen=True)
class Action:
    move: Move
    price: int = 0  # cents; REJECT and QUIT have none

    def __str__(self) -> str:
        return f"[{self.move.value}] {format_price(self.price)}" if self.price else f"[{self.move.value}]"


@dataclass(frozen=True)
class Statement:
    """The public part of a reply. As a string it is the canonical message."""

    talk: str
    action: Action

    def __str__(self) -> str:
        return f"Talk: {self.talk}\nAction: {self.action}" if self.talk else f"Action: {self.action}"


_FLAGS = re.IGNORECASE | re.ASCII
_THINK_TAG = re.compile(r"(</?think>)", _FLAGS)
_HEADER = re.compile(r"(?u:[\s*_`]*)(thought|talk|action)[ \t*_`]*:[*_`]*", _FLAGS)
_ACTION = re.compile(r"\[(buy|sell|deal|reject|quit)\]([^(]*)(?:\( ?1 ?[x×](.*)\))?", _FLAGS)
_PRICE = re.compile(r"\d[\d,]*(?:\.\d+)?", _FLAGS)
MOST_CHARS = 4_000_000  # a longer reply is unreadable
PARTS = ("thought", "talk", "action", "price", "other")


def read_reply(text: str, codename: str) -> Statement | None:
    """The last action and the last talk before it, or None if the action is unreadable."""
    if len(text) > MOST_CHARS:
        return None
    section, action_line = "", ""
    talk: list[str] = []
    talk_before_action = talk
    for line in strip_thinking(text).splitlines():
        if header := _HEADER.match(line):
            section, line = header[1].lower(), line[header.end() :]
            if section == "talk":
                talk = []
            elif section == "action":
                talk_before_action, action_line = talk, ""
        if section == "talk":
            talk.append(line)
        elif section == "action" and not action_line:
            action_line = line.strip()
    action = _read_action(action_line, codename)
    return Statement("\n".join(talk_before_action).strip(), action) if action else None


def reply_parts(text: str) -> list[str]:
    """One of `PARTS` for each character. Headers, line ends and text under no header are `other`."""
    parts: list[str] = []
    section, thinking = "other", False
    for piece in _THINK_TAG.split(text):
        is_tag = bool(_THINK_TAG.fullmatch(piece))
        thinking = piece[1] != "/" if is_tag else thinking
        if is_tag or thinking:
            parts += ["thought"] * len(piece)
            continue
        for line in piece.splitlines(keepends=True):
            start, end = 0, len(line.rstrip("\r\n"))
            if header := _HEADER.match(line):
                section, start = header[1].lower(), header.end()
            labels = ["other"] * start + [section] * (end - start) + ["other"] * (len(line) - end)
            if section == "action" and (price := _PRICE.search(line.partition("(")[0], start)):
                labels[price.start() : price.end()] = ["price"] * len(price[0])
            parts += labels
    return parts


def strip_thinking(text: str) -> str:
    kept: list[str] = []
    thinking = False
    for piece in _THINK_TAG.split(text):
        if piece.lower() == "<think>":
            thinking = True
        elif piece.lower() == "</think>":
            if not thinking:  # the chat template opened it, so all so far was thought
                kept.clear()
            thinking = False
        elif not thinking:
            kept.append(piece)
    return "".join(kept)


def _read_action(line: str, codename: str) -> Action | None:
    match = _ACTION.fullmatch(_undecorated(line))
    if not match:
        return None
    move, amount, item = Move(match[1].upper()), match[2].strip().removesuffix("."), match[3]
    if item is not None and _undecorated(item).casefold() != _undecorated(codename).casefold():
        return None
    price = parse_cents(amount)
    if move in (Move.REJECT, Move.QUIT):
        return Action(move) if price or not amount else None
    return Action(move, price) if price else None


def _undecorated(text: str) -> str:
    # Decoration becomes a space, so that `$5*0` does not close up to `$50`.
    return " ".join(text.replace("*", " ").replace("`", " ").split()).removesuffix(".").strip("_ ")
