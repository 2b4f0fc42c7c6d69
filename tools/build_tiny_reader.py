"""Builds `tiny-reader` from nothing: it reads a whole history of prices, on either side, and has no strategy. No RL.

    python tools/build_tiny_reader.py WORK_FOLDER      # run it again to carry on after an interruption

It learns to continue talks between members of the population, its opponent's moves included. It never meets a stranger.
The model lands in WORK_FOLDER/tiny_reader. Copy that over negotiation_trl/players/tiny_reader to ship it.
"""

import argparse
import math
import random
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from build_tiny import SPECIAL, for_chat, llama_config, take_steps
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from negotiation_trl.games.lessons import lesson_from, play_scripts
from negotiation_trl.games.population import POPULATION, TRAINED_ON, Families
from negotiation_trl.games.price.catalog.product import Product
from negotiation_trl.games.price.game import PricePrompts
from negotiation_trl.games.registry import make_game
from negotiation_trl.games.rules import OTHER
from negotiation_trl.players.folders import ModelRecord, write_record
from negotiation_trl.players.manner import LAST_TURN, Manner

BATCH, MOST_TURNS, MOST_PERCENT = 48, 12, 999
MANNER = Manner(legal_moves=True, stands_by_offers=True, offers_in="percent", announce_last_turn=True)
PROMPTS = PricePrompts(
    "", "You buy. List: {list_price}. Turns: {max_turns}.", "", "You sell. List: {list_price}. Turns: {max_turns}."
)
# The families whose part it takes. It hears all of them, but need not learn to stall, leave or go back on its word.
PUPILS = Families([f"{POPULATION}:{name}" for name in ("clock", "clock", "reciprocal", "splitter", "bluffer", "eager")])
PERCENTS = [f" {number}%" for number in range(MOST_PERCENT + 1)]
PHRASES = ["You buy. List:", "You sell. List:", "Action:", f"\n{LAST_TURN}", "\n\n"]
PHRASES += [f" [{tag}]" for tag in ("BUY", "SELL", "DEAL", "REJECT", "QUIT")]
PHRASES += [f". Turns: {turns}." for turns in range(1, MOST_TURNS + 1)]


def build_tokenizer() -> PreTrainedTokenizerFast:
    """A token for each stock phrase and each percentage, and bytes for the rest. Talk is left out: no words sway it."""
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [in_bytes.pre_tokenize_str(each)[0][0] for each in [*PERCENTS, *PHRASES]]
    vocabulary = {piece: at for at, piece in enumerate([*words, *SPECIAL, *sorted(in_bytes.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.normalizer = normalizers.Replace(Regex(r"Talk: [\s\S]*\n(?=Action: )"), "")
    pieces = pre_tokenizers.Split(Regex("|".join([r" \d+%", *map(re.escape, PHRASES)])), "isolated")
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([pieces, in_bytes]), decoders.ByteLevel()
    return for_chat(tokenizer)


def conversations(rng: random.Random) -> Iterator[str]:
    """On made-up products, with budgets and costs that range more widely than a catalogue's."""
    games = {role: make_game(settings={"role": role}, prompts=PROMPTS) for role in OTHER}
    while True:
        role, price = rng.choice(list(OTHER)), rng.randrange(1000, 200_000)
        budget, cost = round(price * rng.uniform(0.5, 1.2)), round(price * rng.triangular(0.12, 0.98, 0.55))
        turns = rng.choice([*range(1, MOST_TURNS + 1), *range(3, 9), *range(3, 9)])
        game = games[role].under(max_turns=turns, first_mover=rng.choice(list(OTHER)))
        product = Product("goods", "Goods", price, budget, cost)
        (episode,) = play_scripts(game, [product], PUPILS, Families(TRAINED_ON), rng.getrandbits(64))
        if lesson := lesson_from(episode, role, game):
            messages = MANNER.as_read(lesson.messages, game, lesson.view)
            yield "".join(f"<|{each.role}|>{each.content}<|end|>" for each in messages)


class BySize(torch.nn.Module):
    """While it trains, a percentage's embedding is a learned function of its size, so that neighbours stay alike."""

    def __init__(self, width: int) -> None:
        super().__init__()
        size = (torch.arange(len(PERCENTS)).clamp(min=1)[:, None] / 100).log()
        angles = 2 * math.pi * size * 2.0 ** torch.arange(-3, 4.1, 0.5)
        damping = 2.0 ** -torch.linspace(0, 2, angles.size(1))
        self.features = torch.cat([torch.ones_like(size), size, damping * angles.sin(), damping * angles.cos()], 1)
        self.mix = torch.nn.Parameter(0.03 * torch.randn(self.features.size(1), width))

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.features @ self.mix, weight[len(PERCENTS) :]])


def loss_of(model: LlamaForCausalLM, ids: torch.Tensor, pad: int, deal: int) -> torch.Tensor:
    """The list price cannot be known, and a grammar will copy the price that is accepted."""
    counts = (ids[:, 1:] != pad) & (ids[:, :-1] != deal)
    counts[:, :3] = False
    logits = model.lm_head(model.model(ids[:, :-1]).last_hidden_state[counts])
    return torch.nn.functional.cross_entropy(logits, ids[:, 1:][counts])


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the bundled model that reads a history of prices.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=2400)
    args = parser.parse_args()

    tokenizer, rng = build_tokenizer(), random.Random(0)
    texts = list(islice(conversations(rng), args.steps * BATCH // 5))
    rows = sorted((torch.tensor(each.ids) for each in tokenizer.backend_tokenizer.encode_batch(texts)), key=len)
    set_seed(0)
    torch.set_flush_denormal(True)
    config = llama_config(tokenizer, hidden_size=64, intermediate_size=160, num_hidden_layers=3, use_cache=False)
    model = LlamaForCausalLM(config)
    pad, (deal,) = tokenizer.pad_token_id, tokenizer.encode(" [DEAL]")

    def learn(step: int) -> float:
        rng, mean = random.Random(step), 0.0
        for third in range(3):  # short, middling and long talks apart, so that each needs little padding
            start = rng.randrange(third * len(rows) // 3, (third + 1) * len(rows) // 3 - 256)
            batch = pad_sequence(rng.sample(rows[start : start + 256], BATCH // 3), True, pad)
            (loss := loss_of(model, batch, pad, deal) / 3).backward()
            mean += loss.item()
        return mean

    take_steps(model, lambda: BySize(config.hidden_size), [(args.steps, 8e-3)], args.folder, learn)
    folder = args.folder / "tiny_reader"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_record(folder, ModelRecord(PROMPTS, manner=MANNER, max_tokens=24))


if __name__ == "__main__":
    main()
