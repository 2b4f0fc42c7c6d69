"""Builds `tiny-coachable` from nothing: a buyer with skills and no strategy, which also plays the seller. No RL.

    python tools/build_tiny_coachable.py WORK_FOLDER      # run it again to carry on after an interruption

The model lands in WORK_FOLDER/tiny_coachable. Copy that over negotiation_trl/players/tiny_coachable to ship it.
"""

import argparse
import itertools
import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from build_tiny import (
    FOREIGN,
    PLACES,
    PROMPTS,
    SPECIAL,
    UNKNOWN,
    drill_products,
    for_chat,
    llama_config,
    take_steps,
)
from coachable_lessons import ASKS, MOST_TURNS, Lesson, curriculum, situation
from tokenizers import Regex, Tokenizer, decoders, models, normalizers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from negotiation_trl.games.price.money import format_price
from negotiation_trl.players.folders import ModelRecord, write_record

BATCH, MICRO_BATCH = 33, 11
STAGES = [(3400, 5e-3), (700, 2e-3)]  # steps and peak rate: the skills, and then also the situation's code
ASK_KNOTS, CODE_SIZE, CODE_GAIN = torch.arange(0.55, 1.3, 0.1), 20, 8000
AIM_MARGIN = 20  # nats by which any aim is favoured after a situation, so that RL cannot sink them below other tokens
# Weights in the loss. What is drawn by chance mostly adds noise, and a price that is accepted must be copied exactly.
BY_CHANCE, COPIED = 0.25, 2.5
MARKS = {"\ue004": r"(?<=\.\d\d)", **PLACES}  # each digit's token says its place value
PHRASE_BREAK = re.compile(rf"\$[\d.]*\d|\n\n|(?<=\S)(?=\n)|(?<=\.)(?= (?!The ask|No ask)[A-Z])|{FOREIGN}|(?=, list)")
KINDS = ["price", "situation", "aim", "hint"]


@dataclass(frozen=True)
class Number:
    """What a token that holds a number means."""

    kind: str  # one of KINDS
    size: float
    tag: int = 0  # below 10: a price's second digit, or the turns after this one


def build_tokenizer(lessons: Iterator[Lesson]) -> tuple[PreTrainedTokenizerFast, dict[int, Number]]:
    """Each stock phrase is one token, and so are the first two digits of a price. Also says which hold a number."""
    normalizer = normalizers.Sequence([normalizers.Replace(Regex(at), mark) for mark, at in MARKS.items()])
    texts = {message.content for lesson in lessons for message in lesson.messages}
    phrases = {phrase for text in texts for phrase in PHRASE_BREAK.split(text) if phrase}
    numbers = {
        normalizer.normalize_str(phrase): Number(kind, int(percent[1]) / 100)
        for phrase in phrases
        for kind, start in (("aim", " I offer"), ("hint", "A better move"))
        if phrase.startswith(start) and (percent := re.search(r"(\d+)%", phrase))
    }
    for left in range(1, MOST_TURNS + 1):
        for ask in [None, *ASKS]:
            number = Number("situation", (ask or 300) / 100, left - 1)
            numbers[normalizer.normalize_str(situation(left, ask))] = number
    for first_two, zeros in itertools.product(range(10, 100), range(1, 5)):
        cents = first_two * 10**zeros
        for price in (cents, cents + 1):  # $4 and $4.01 begin differently
            start = re.match(r"\$\d\D*?(?:\d[\ue001-\ue003]?|$)", normalizer.normalize_str(format_price(price)))
            assert start
            numbers[start[0]] = Number("price", cents / 100, first_two % 10)
    digits = {form.format(digit) for digit in range(10) for form in ["{}", ".{}\ue001", *("{}" + m for m in MARKS)]}
    others = {*map(normalizer.normalize_str, phrases), "$", ".", "\n", "\n\n"}
    pieces = [UNKNOWN, *SPECIAL, *sorted(others | digits | set(numbers))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.normalizer = normalizer
    tokenizer.decoder = decoders.Sequence([decoders.Replace(Regex(f"[{''.join(MARKS)}]"), ""), decoders.Fuse()])
    return for_chat(tokenizer), {pieces.index(piece): number for piece, number in numbers.items()}


def encode(lesson: Lesson, tokenizer: Tokenizer) -> tuple[torch.Tensor, torch.Tensor]:
    """Its ids, and the weight of each in the loss."""
    ids: list[int] = []
    weights: list[float] = []
    replies = 0
    for message in lesson.messages:
        role, *own = tokenizer.encode(f"<|{message.role}|>{message.content}<|end|>").ids
        each = [0.0] * len(own)
        if message.role == "assistant" and replies >= lesson.first_taught:
            rest = COPIED if "[DEAL]" in message.content else BY_CHANCE if "[SELL]" in message.content else 1.0
            # The situation, the aim, the talk and the move; a seller has no aim, and its talk stands in that place.
            each = [1.0, lesson.aims.get(replies, 1.0 if lesson.sells else BY_CHANCE), 1.0, 1.0]
            each = [*each, *[rest] * len(own)][: len(own)]
        replies += message.role == "assistant"
        ids, weights = [*ids, role, *own], [*weights, 0.0, *each]
    return torch.tensor(ids), torch.tensor(weights)


class BySize(torch.nn.Module):
    """While it trains, a number's embedding is mostly a function of its logarithm, so products are learned as sums."""

    def __init__(self, numbers: dict[int, Number], tokens: int, width: int) -> None:
        super().__init__()
        self.features, self.own_share = torch.zeros(tokens, len(KINDS), 28), torch.ones(tokens, 1)
        for id_, number in numbers.items():
            log = math.log10(number.size)
            angles = 2 * math.pi * log * 2.0 ** torch.arange(-3, 5)
            parts = [torch.tensor([2, log / 2]), angles.sin(), angles.cos(), 2 * torch.eye(10)[number.tag]]
            self.features[id_, KINDS.index(number.kind)] = torch.cat(parts)
            self.own_share[id_] = 0.2 if number.kind in ("price", "situation") else 1.0
        self.mix = torch.nn.Parameter(0.06 * torch.randn(self.features[0].numel(), width))

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return self.own_share * weight + 0.4 * self.features.flatten(1) @ self.mix


def situation_codes(numbers: dict[int, Number], tokens: int) -> torch.Tensor:
    """For each token, what some of the last hidden units must show after it: the situation, if it is one, else zeros.

    Without them, a step that is large enough to tie the aim to the situation also ruins the arithmetic. The output head
    starts with no weight on these units, so they hold no strategy, and their gain makes that weight quick to learn.
    """
    codes = torch.zeros(tokens, CODE_SIZE)
    for id_, number in numbers.items():
        if number.kind == "situation":
            ask = (1 - (ASK_KNOTS - min(max(number.size, 0.55), 1.25)).abs() / 0.1).clamp(min=0)
            last = float(number.tag == 0)
            codes[id_] = torch.cat([ask * last, ask * (1 - last), torch.eye(4)[min(number.tag, 3)]])
    return codes


def learn_from(
    model: LlamaForCausalLM, batch: list[tuple[torch.Tensor, torch.Tensor]], codes: torch.Tensor | None
) -> float:
    """Adds the batch's gradient, and returns its loss. It is sorted so that its micro-batches need little padding."""
    batch, total = sorted(batch, key=lambda example: len(example[0])), 0.0
    count = sum(weights.sum().item() for _, weights in batch)
    for start in range(0, len(batch), MICRO_BATCH):
        ids, weights = (
            pad_sequence(list(each), True) for each in zip(*batch[start : start + MICRO_BATCH], strict=True)
        )
        taught = weights[:, 1:] > 0
        hidden, loss = model.model(ids[:, :-1]).last_hidden_state[taught], torch.zeros(())
        if codes is not None:
            loss = 3 * (hidden[:, :CODE_SIZE] - codes[ids[:, :-1][taught]]).square().sum() / count
            hidden = hidden * (torch.arange(hidden.size(1)) >= CODE_SIZE)
        losses = torch.nn.functional.cross_entropy(model.lm_head(hidden), ids[:, 1:][taught], reduction="none")
        loss = loss + losses @ weights[:, 1:][taught] / count
        loss.backward()
        total += loss.item()
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the bundled model that can act on advice.")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()

    products = drill_products(60_000, random.Random(0))
    tokenizer, numbers = build_tokenizer(curriculum(products, -1, 12_000))
    set_seed(0)
    torch.set_flush_denormal(True)
    config = llama_config(tokenizer, hidden_size=96, intermediate_size=192, num_hidden_layers=3, use_cache=False)
    model = LlamaForCausalLM(config)
    codes, skills_end = situation_codes(numbers, len(tokenizer)), STAGES[0][0]

    def learn(step: int) -> float:
        if step == skills_end + 1:
            model.model.norm.weight.data[:CODE_SIZE] = 0.25
        batch = [encode(lesson, tokenizer.backend_tokenizer) for lesson in curriculum(products, step, BATCH)]
        return learn_from(model, batch, codes if step > skills_end else None)

    take_steps(model, lambda: BySize(numbers, len(tokenizer), config.hidden_size), STAGES, args.folder, learn)
    model.lm_head.weight.data[:, :CODE_SIZE] = 0
    aims = [id_ for piece, id_ in tokenizer.get_vocab().items() if piece.startswith((" I offer", " I accept"))]
    model.lm_head.weight.data[aims, CODE_SIZE - 4 : CODE_SIZE] = AIM_MARGIN / CODE_GAIN
    model.model.norm.weight.data[:CODE_SIZE] *= CODE_GAIN
    model.save_pretrained(args.folder / "tiny_coachable")
    tokenizer.save_pretrained(args.folder / "tiny_coachable")
    write_record(args.folder / "tiny_coachable", ModelRecord(PROMPTS))


if __name__ == "__main__":
    main()
