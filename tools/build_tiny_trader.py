"""Builds `tiny-trader`, the bundled model for `game: multi_issue`, from nothing. It learns the moves, and no strategy.

    python tools/build_tiny_trader.py WORK_FOLDER      # run it again to carry on after an interruption

The model lands in WORK_FOLDER/tiny_trader. Copy that over negotiation_trl/players/tiny_trader to ship it.
"""

import argparse
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from build_tiny import BATCH, SPECIAL, for_chat, llama_config, pretrain
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from negotiation_trl.games.lessons import Lesson, heeding, play_scripts, up_to_a_turn
from negotiation_trl.games.moves import Statement
from negotiation_trl.games.multi_issue.agenda import Agenda
from negotiation_trl.games.multi_issue.game import IssuePrompts, MultiIssueGame
from negotiation_trl.games.multi_issue.scripts import TRADERS, Mediocre
from negotiation_trl.games.registry import make_game
from negotiation_trl.games.rules import OTHER
from negotiation_trl.games.scripts import LINES
from negotiation_trl.games.setup import GameSetup
from negotiation_trl.games.splits import Reading
from negotiation_trl.players.folders import ModelRecord, write_record
from negotiation_trl.players.local.chat import ChatFormat

PROMPTS = IssuePrompts.load("brief")
GAME = make_game(MultiIssueGame.name, prompts=PROMPTS)
VOCABULARY = 720


def hint_lesson(game: GameSetup, agenda: Agenda, rng: random.Random) -> Lesson:
    """A reply that does what the advice says. The advice is drawn by chance, so it teaches no strategy."""
    (episode,) = play_scripts(game, [agenda], Mediocre(), TRADERS["neutral"], rng.getrandbits(64))
    view = (so_far := up_to_a_turn(episode, rng)).view()
    deal = tuple(rng.randrange(len(each)) for each in view.interests.worth)
    action = view.accept if view.accept and rng.random() < 0.25 else view.propose(deal)
    return heeding(so_far, game, game.game.advice(so_far, action), Statement(LINES[action.move], action))


def curriculum(rng: random.Random) -> Iterator[Lesson]:
    """On the demo's train split alone, so that its test scenarios stay unseen."""
    agendas = GAME.catalog.split("demo", Reading())["train"]
    while True:
        role, opens = rng.choice(list(OTHER)), rng.random() < 0.7
        turns = rng.choice([2, 3, 4, 5, 8] + [6] * 15)
        game = GAME.under(max_turns=turns, role=role, first_mover=role if opens else OTHER[role])
        positions = [rng.choice(["turn", "opening"])] if rng.random() < 0.2 else []
        yield from islice(game.lessons(agendas, rng.getrandbits(64), positions, deadline=False), 5)
        yield from (hint_lesson(game, rng.choice(agendas), rng) for _ in range(2))


def build_tokenizer(lessons: list[Lesson]) -> PreTrainedTokenizerFast:
    """Stock phrases become single tokens. Any other text, such as a user's own issues, is spelled in bytes."""
    tokenizer = Tokenizer(models.BPE())
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = pre_tokenizers.Split(Regex(r"\d+|\n+|\[[A-Z]+\]|,? [a-z]+="), "isolated")
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([pieces, in_bytes]), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=in_bytes.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator((message.content for lesson in lessons for message in lesson.messages), trainer)
    return for_chat(tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the bundled model for the multi-issue game.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=900)
    args = parser.parse_args()

    lessons = list(islice(curriculum(random.Random(0)), args.steps * BATCH * 2 // 3))
    tokenizer = build_tokenizer(lessons)
    set_seed(0)
    config = llama_config(tokenizer, hidden_size=80, intermediate_size=192, num_hidden_layers=3)
    model, folder = LlamaForCausalLM(config), args.folder / "tiny_trader"
    pretrain(model, ChatFormat(tokenizer), lessons, args.folder, args.steps)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_record(folder, ModelRecord(PROMPTS, game=MultiIssueGame.name))


if __name__ == "__main__":
    main()
