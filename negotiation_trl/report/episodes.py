"""Chooses the episodes that a report has room for, and puts them as the page shows them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..game.episode_log import replay
from ..game.money import to_dollars
from ..game.referee import Turn
from ..game.replies import reply_parts, strip_thinking
from ..protocols import derive_seed
from .logs import Group

NEWEST = 4  # groups
MISFITS = 20  # groups that were too large, after which the search for a smaller one ends
_MARKUP = re.compile(r"</?think>|^[ \t*_`]{0,9}(?:thought|talk|action)[ \t*_`]{0,9}:[*_`]*", re.I | re.M)


def embedded(value: object) -> str:
    """JSON that is safe inside a script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def sample(groups: Sequence[Group], credits: Sequence[Mapping[str, Any]], room: int) -> list[dict[str, Any]]:
    """Whole groups, newest first, in at most `room` bytes."""
    credited: dict[tuple[Any, ...], dict[int, Any]] = {}
    for each in credits:
        credited.setdefault((None, each["step"], each["group"]), {})[each["index"]] = each
    chosen, misfits = {}, 0
    for index in _by_priority(groups, credited):
        if index not in chosen:
            group = groups[index]
            credit = credited.get((group.dataset, group.step, group.number), {})
            episodes = [each | {"credit": credit.get(at)} for at, each in enumerate(group.read(show))]
            shown = {"step": group.step, "dataset": group.dataset, "episodes": episodes}
            if (size := len(embedded(shown)) + 1) <= room:
                chosen[index], room = shown, room - size
            elif (misfits := misfits + 1) == MISFITS:
                break
    order = sorted(chosen, key=lambda index: (-(groups[index].step or 0), index))
    return [
        chosen[index] | {"id": f"{groups[index].dataset}/{groups[index].step}/{groups[index].number}"}
        for index in order
    ]


def _by_priority(groups: Sequence[Group], credited: Mapping[tuple[Any, ...], Any]) -> Iterator[int]:
    """The newest, one for each outcome, those with the teacher's credit, and then any."""
    keys = [(group.dataset, group.step, group.number) for group in groups]
    shuffled = sorted(range(len(groups)), key=lambda index: derive_seed(*keys[index]))
    yield from sorted(range(len(groups)), key=lambda index: (groups[index].step or 0, index))[: -NEWEST - 1 : -1]
    yield from list({outcome: index for index in shuffled for outcome in groups[index].outcomes}.values())[:20]
    yield from (index for index in shuffled if keys[index] in credited)
    yield from shuffled


def show(record: Mapping[str, Any]) -> dict[str, Any]:
    shown = {"outcome": record.get("outcome"), "reward": record.get("reward")}
    if "messages" in record:
        messages, opening = record["messages"], record["messages"][: record["opening"]]
        title = opening[-1]["content"][:100] if opening else ""
        return shown | {"title": title, "opening": opening, "turns": list(map(_message, messages[len(opening) :]))}
    episode = replay(record)
    product, role = episode.product, episode.rules.role
    prices = {"list": product.list_price, "budget": product.budget, "cost": product.cost, "deal": episode.price}
    return {
        "outcome": episode.outcome and episode.outcome.value,
        "reward": episode.reward,
        "title": product.title,
        "codename": product.codename,
        "opponent": record.get("opponent"),
        "prices": {name: to_dollars(cents) for name, cents in prices.items()},
        "turns": [_turn(turn) | {"own": turn.role == role} for turn in episode.turns],
    }


def _turn(turn: Turn) -> dict[str, Any]:
    if turn.statement is None:
        return {"who": turn.role, "said": turn.text, "invalid": "cut off" if turn.truncated else "invalid"}
    private = "".join(
        char for char, part in zip(turn.text, reply_parts(turn.text), strict=True) if part in ("thought", "other")
    )
    talk, action = turn.statement.talk, turn.statement.action
    price = to_dollars(action.price or None)
    return {
        "who": turn.role,
        "thought": _MARKUP.sub("", private).strip(),
        "said": talk,
        "action": str(action),
        "price": price,
    }


def _message(message: Mapping[str, str]) -> dict[str, Any]:
    text = message["content"]
    if message["role"] != "assistant":
        return {"who": "environment", "said": text}
    said = strip_thinking(text).strip()
    return {
        "who": "model",
        "own": True,
        "thought": _MARKUP.sub("", "".join(text.rsplit(said, 1)) if said else text).strip(),
        "said": said,
    }
