"""Picks the few episodes whose teacher gaps are logged token by token, and spells out their tokens."""

from collections.abc import Sequence
from math import ceil

from ...players.local.chat import ChatFormat
from ...protocols import Tokens
from ...storage.formats import Record

MOST_STEPS = 25  # of a run


def sampled_indices(step: int, max_steps: int, rewards: Sequence[float | None]) -> set[int]:
    """The best and the worst of one group, at steps spread evenly from the first to the last."""
    scored = sorted((reward, index) for index, reward in enumerate(rewards) if reward is not None)
    due = (step - 1) % ceil(max(max_steps, 1) / MOST_STEPS) == 0 or step == max_steps
    return {scored[0][1], scored[-1][1]} if due and scored else set()


def spell(turn: Tokens, chat: ChatFormat) -> list[str]:
    """Each token's text. A character that spans tokens goes to the last of them."""
    pieces, said = [], ""
    for end in range(1, len(turn.reply) + 1):
        text = chat.decode(turn.reply[:end])
        text = text if end == len(turn.reply) else text.rstrip("\ufffd")
        pieces.append(text[len(said) :])
        said = max(said, text, key=len)
    return pieces


def with_gaps(sample: Record, turns: Sequence[Tokens], gaps: Sequence[float]) -> Record:
    """`gaps` has one for each trained token. The others get None."""
    given = iter(gaps)
    each_turn = [[None if each is None else round(next(given), 4) for each in turn.logprobs] for turn in turns]
    return sample | {"credits": each_turn}
