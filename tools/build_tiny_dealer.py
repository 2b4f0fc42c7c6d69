"""Builds `tiny-dealer`: `tiny-trader`, taught to work out what a deal is worth by imitating the population. No RL.

    python tools/build_tiny_dealer.py WORK_FOLDER      # run it again to carry on after an interruption

The model lands in WORK_FOLDER/tiny_dealer. Copy that over negotiation_trl/players/tiny_dealer to ship it.
"""

import argparse
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from build_tiny import BATCH, pretrain
from build_tiny_reader import PUPILS

from negotiation_trl.games.lessons import Lesson, lesson_from, play_scripts
from negotiation_trl.games.population import TRAINED_ON, Families
from negotiation_trl.games.registry import make_game
from negotiation_trl.games.replies import talk_and_action
from negotiation_trl.games.rules import OTHER
from negotiation_trl.games.splits import Reading
from negotiation_trl.players.folders import read_record, write_record
from negotiation_trl.players.local.chat import ChatFormat
from negotiation_trl.players.local.loading import load_tokenizer, load_weights
from negotiation_trl.players.manner import Manner

START, MANNER = "tiny-trader", Manner(legal_moves=True, announce_last_turn=True)


def curriculum(rng: random.Random) -> Iterator[Lesson]:
    """On the demo's train split alone, and with no talk of its own."""
    plain = make_game("multi_issue", prompts=read_record(START).prompts)
    agendas = plain.catalog.split("demo", Reading(validation_size=96))["train"]
    while True:
        role, opens = rng.choice(list(OTHER)), rng.random() < 0.7
        turns = rng.choice([2, 3, 4, 5, 8] + [6] * 10)
        game = plain.under(max_turns=turns, role=role, first_mover=role if opens else OTHER[role])
        (episode,) = play_scripts(game, [rng.choice(agendas)], PUPILS, Families(TRAINED_ON), rng.getrandbits(64))
        if lesson := lesson_from(episode, role, game):
            silent = [
                replace(each, content=f"Action: {talk_and_action(each.content)[1]}")
                if each.role == "assistant"
                else each
                for each in lesson.messages
            ]
            yield replace(lesson, messages=tuple(MANNER.as_read(silent, game, lesson.view)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the bundled model that weighs deals over several issues.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=800)
    args = parser.parse_args()

    lessons = list(islice(curriculum(random.Random(0)), args.steps * BATCH // 2))
    model, tokenizer = load_weights(START, dtype=torch.float32), load_tokenizer(START)
    pretrain(model, ChatFormat(tokenizer), lessons, args.folder, args.steps)
    model.save_pretrained(folder := args.folder / "tiny_dealer")
    tokenizer.save_pretrained(folder)
    write_record(folder, replace(read_record(START), manner=MANNER, max_tokens=48))


if __name__ == "__main__":
    main()
