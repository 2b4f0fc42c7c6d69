"""Builds `tiny`, the bundled model, from nothing: a tokenizer, a small Llama and a long warm start. No RL.

    python tools/build_tiny.py WORK_FOLDER      # run it again to carry on after an interruption

The model lands in WORK_FOLDER/tiny. Copy that over negotiation_trl/players/tiny to ship it.
"""

import argparse
import math
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers
from torch.nn.utils import parametrize
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from negotiation_trl.games.lessons import Lesson, lesson_from, play_scripts
from negotiation_trl.games.moves import Move, Statement
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.price.catalog.product import Product
from negotiation_trl.games.price.game import PricePrompts
from negotiation_trl.games.price.lessons import feedback_lesson
from negotiation_trl.games.price.moves import Action
from negotiation_trl.games.price.scripts import LINES, TEMPERAMENTS, MediocreBuyer, ScriptedSeller, tidy_price
from negotiation_trl.games.prompts import PERSONAS
from negotiation_trl.games.registry import make_game
from negotiation_trl.games.rules import Role
from negotiation_trl.players.folders import ModelRecord, write_record
from negotiation_trl.players.local.chat import ChatFormat
from negotiation_trl.protocols import Player, Reply, Request
from negotiation_trl.run.warm_start import Example, encode_lesson, length_of, teach

PROMPTS = PricePrompts(
    buyer_system="",
    buyer_opening="You buy. Turns: {max_turns}, list price: {list_price}, budget: {budget}",
    seller_system="",
    seller_opening="You sell. Turns: {max_turns}, list price: {list_price}, cost: {cost}",
)
GAME = make_game(prompts=PROMPTS)
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SPECIAL = ["<|pad|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
UNKNOWN, FOREIGN = "<unk>", "~"
# A digit's token says its place value, which makes prices far easier to compare and to copy. The normalizer
# writes a private-use mark after each digit: thousands, hundreds, tens (or tenths). The decoder drops the marks.
PLACES = {"\ue003": r"(?<=\d)(?=\d{3})", "\ue002": r"(?<=\d)(?=\d{2})", "\ue001": r"(?<=\d)(?=\d)"}
PHRASE_BREAK = re.compile(r"\d|\n\n|(?<=\S)(?=\n)|(?<=\.)(?= [A-Z])|(?<=~)|(?=~)")
BATCH, MICRO_BATCH = 48, 16


@dataclass
class Mumbler:
    """Swaps a player's talk for words that the pupil does not know, so that it learns to read past them."""

    player: Player

    async def reply(self, request: Request) -> Reply:
        rng = random.Random(request.seed + request.draw)
        words = rng.choices([FOREIGN, f"{FOREIGN}.", f"{FOREIGN}{rng.randrange(3000)}"], k=rng.randrange(3))
        action = (await self.player.reply(request)).text.splitlines()[-1]
        return Reply(f"Talk: {''.join(words)}\n{action}")


def drill_products(count: int, rng: random.Random) -> list[Product]:
    """Demo products, two thirds of them repriced across the whole range, some with an unusual budget."""
    products = demo_products(count, seed=1)
    for index, product in enumerate(products):
        if index % 3:
            price = round(math.exp(rng.uniform(math.log(450), math.log(550_000))))
            price = rng.choice([price, round(price, -2), round(price, -2) - 1])
            budget = round(price * (rng.uniform(0.6, 1.0) if rng.random() < 0.3 else 0.8))
            cost = round(price * product.cost / product.list_price)
            cost = rng.choice([cost, cost, math.ceil(cost / 100) * 100 - rng.randrange(2)])
            products[index] = replace(product, list_price=price, budget=budget, cost=cost)
    return products


def drill(product: Product, rng: random.Random) -> Lesson:
    """Haggling with arbitrary prices, in which only the last reply is taught: accept, or stay within the limit.

    In ordinary episodes the price to accept can be guessed nearly right, and a model this small settles for that.
    """
    role: Role = rng.choice(["buyer", "buyer", "seller"])
    episode = GAME.begin(product)

    def price(low: float, high: float) -> int:
        cents = max(1, round(rng.uniform(low, high)))
        return rng.choice([cents, cents, tidy_price(cents)])

    def say(move: Move, cents: int) -> None:
        lines = LINES if episode.to_move == "buyer" else TEMPERAMENTS["neutral"].lines
        episode.submit(str(Statement(rng.choice(lines[move]), Action(move, cents))))

    budget, cost = product.budget, product.cost
    for _ in range(rng.choice([0, 0, 0, 1, 1, 2, 4]) * 2 + (role == "buyer")):
        if episode.to_move == "buyer":
            say(Move.BUY, price(0.4 * budget, 0.95 * budget))
        else:
            say(Move.SELL, max(cost, price(0.7 * product.list_price, product.list_price)))
    if role == "buyer":
        offer = episode.view().other_offer or 0
        ask = max(cost, price(0.5 * budget, 1.2 * budget))
        say(Move.SELL, ask)
        next_offer = max(offer, tidy_price(round(offer + 0.4 * (0.97 * budget - offer))))
        say(*((Move.DEAL, ask) if ask <= 0.97 * budget else (Move.BUY, next_offer)))
    else:
        offer = min(budget, price(0.9 * budget, budget))
        say(Move.BUY, offer)
        say(*((Move.DEAL, offer) if offer > cost else (Move.SELL, max(cost, product.list_price))))
    lesson = lesson_from(episode, role, GAME)
    assert lesson is not None
    return replace(lesson, last_reply_only=True)


def curriculum(rng: random.Random) -> Iterator[Lesson]:
    products = drill_products(60_000, rng)
    while True:
        game = GAME.under(max_turns=rng.choice([1, 2, 3, 4, 5, 8] + [6] * 14))
        if rng.random() < 0.3:
            for product in rng.choices(products, k=8):
                # Half get an unrelated cost, or the seller's ask could never be far below the budget.
                yield drill(rng.choice([product, replace(product, cost=product.budget * 2 // 5)]), rng)
            continue
        if rng.random() < 0.2:
            game = replace(game, oracle_feedback=rng.random() < 0.1)
            for product in rng.choices(products, k=8):
                yield feedback_lesson(game, product, rng.choice(["turn", "turn", "opening"]), rng)
            continue
        role: Role = "buyer" if rng.random() < 0.55 else "seller"
        if role == "seller" and rng.random() < 0.2:
            game = replace(game, persona=rng.choice(list(PERSONAS)))
        buyer: Player = MediocreBuyer()
        seller: Player = ScriptedSeller(game.persona)
        if role == "seller" and rng.random() < 0.5:
            buyer = MediocreBuyer(thrift=rng.uniform(0.6, 1.18))  # the seller must also meet tough buyers
        if rng.random() < 0.15:
            buyer, seller = (buyer, Mumbler(seller)) if role == "buyer" else (Mumbler(buyer), seller)
        for episode in play_scripts(game, rng.choices(products, k=8), buyer, seller, rng.getrandbits(64)):
            yield from filter(None, [lesson_from(episode, role, game)])


def build_tokenizer(lessons: list[Lesson]) -> PreTrainedTokenizerFast:
    """Each stock phrase of the game is one token, and any run of other text is the unknown token."""
    texts = {message.content for lesson in lessons for message in lesson.messages}
    phrases = {phrase for text in texts for phrase in PHRASE_BREAK.split(text) if phrase and FOREIGN not in phrase}
    digits = {f"{digit}{mark}" for digit in range(10) for mark in ["", *PLACES]}
    pieces = [UNKNOWN, *SPECIAL, *sorted(phrases | digits | {"\n", "\n\n"})]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(Regex(at), mark) for mark, at in PLACES.items()])
    tokenizer.decoder = decoders.Sequence([decoders.Replace(Regex(f"[{''.join(PLACES)}]"), ""), decoders.Fuse()])
    return for_chat(tokenizer)


def for_chat(tokenizer: Tokenizer) -> PreTrainedTokenizerFast:
    """With the special tokens and the chat template that all bundled models share."""
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<|pad|>",
        eos_token="<|end|>",
        extra_special_tokens=SPECIAL[2:],
        chat_template=TEMPLATE,
    )


class Muon(torch.optim.AdamW):
    """AdamW, except that the layers' matrices take orthogonalised momentum steps (Muon), which learn much faster.

    `torch.optim.Muon` takes matrices only and computes in bf16, which most CPUs do slowly.
    """

    def __init__(self, model: torch.nn.Module, lr: float) -> None:
        super().__init__(model.parameters(), lr, betas=(0.9, 0.98), weight_decay=0.0)
        self._matrices = [each for name, each in model.named_parameters() if "proj" in name]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        lr = self.param_groups[0]["lr"]
        for matrix in self._matrices:
            assert matrix.grad is not None
            state = self.state[matrix]
            state.setdefault("step", torch.tensor(0.0))  # AdamW expects one when it loads a checkpoint
            momentum = state.setdefault("momentum", torch.zeros_like(matrix)).lerp_(matrix.grad, 0.05)
            update = matrix.grad.lerp(momentum, 0.95)
            tall = matrix.size(0) > matrix.size(1)
            update = (update.T if tall else update) / (update.norm() + 1e-7)
            for _ in range(5):  # Newton-Schulz
                gram = update @ update.T
                update = 3.4445 * update + (-4.775 * gram + 2.0315 * gram @ gram) @ update
            matrix.mul_(1 - 0.1 * lr).sub_(update.T if tall else update, alpha=lr * 0.2 * max(matrix.shape) ** 0.5)
            matrix.grad = None
        return super().step(closure)


def in_batches(examples: list[Example], steps: int) -> Iterator[Example]:
    """Random batches, each sorted by length so that its micro-batches need little padding."""
    rng = random.Random(0)
    order: list[Example] = []
    while len(order) < steps * BATCH:
        order += rng.sample(examples, len(examples))
    for start in range(0, steps * BATCH, BATCH):
        yield from sorted(order[start : start + BATCH], key=length_of)


def llama_config(tokenizer: PreTrainedTokenizerFast, **sizes: Any) -> LlamaConfig:
    tokens = {"pad_token_id": tokenizer.pad_token_id, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    shared = {"num_attention_heads": 4, "max_position_embeddings": 8192, "initializer_range": 0.06}
    return LlamaConfig(vocab_size=len(tokenizer), **tokens, **shared, **sizes)


def pretrain(model: LlamaForCausalLM, chat: ChatFormat, lessons: list[Lesson], folder: Path, steps: int) -> None:
    """Carries on from a checkpoint in `folder`, if there is one."""
    teach(
        model,
        list(in_batches([encode_lesson(lesson, chat) for lesson in lessons], steps)),
        token_tree=False,
        optimizer=Muon(model, lr=5e-3),
        resume=any(folder.glob("checkpoint-*")),
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=BATCH // MICRO_BATCH,
        train_sampling_strategy="sequential",
        warmup_steps=40,
        lr_scheduler_type="linear",
        logging_steps=50,
        save_steps=250,
        save_total_limit=2,
        activation_checkpointing=False,
        bf16=False,
        use_cpu=True,
    )


def take_steps(
    model: LlamaForCausalLM,
    embedding: Callable[[], torch.nn.Module],
    stages: list[tuple[int, float]],
    folder: Path,
    learn: Callable[[int], float],
) -> None:
    """For a loss of the builder's own: `learn` adds a step's gradient. It carries on from a checkpoint in `folder`.

    Each stage has its steps and its peak rate. Meanwhile an `embedding` computes each of the two tables of tokens.
    """
    rates = [peak * min((at + 1) / 40, 1 - at / steps) for steps, peak in stages for at in range(steps)]
    tables = [model.model.embed_tokens, model.lm_head]
    for table in tables:
        parametrize.register_parametrization(table, "weight", embedding())
    optimizer, checkpoint, done = Muon(model, 0.0), folder / "checkpoint.pt", 0
    folder.mkdir(parents=True, exist_ok=True)
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(done + 1, len(rates) + 1):
        loss = learn(step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rates[step - 1]
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)
            torch.save((step, model.state_dict(), optimizer.state_dict()), checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)
    for table in tables:
        parametrize.remove_parametrizations(table, "weight")


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the bundled model.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=3600)
    parser.add_argument("--lessons", type=int, default=90_000)
    args = parser.parse_args()

    lessons = list(islice(curriculum(random.Random(0)), args.lessons))
    tokenizer = build_tokenizer(lessons)
    chat = ChatFormat(tokenizer)
    set_seed(0)
    config = llama_config(tokenizer, hidden_size=128, intermediate_size=384, num_hidden_layers=4)
    model = LlamaForCausalLM(config)
    pretrain(model, chat, lessons, args.folder, args.steps)
    model.save_pretrained(args.folder / "tiny")
    tokenizer.save_pretrained(args.folder / "tiny")
    write_record(args.folder / "tiny", ModelRecord(PROMPTS))


if __name__ == "__main__":
    main()
