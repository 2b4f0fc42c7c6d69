"""Helpers that several test files share. Imports no torch."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from negotiation_trl.cli import main
from negotiation_trl.games.environment import GameEnvironment
from negotiation_trl.games.price.catalog.product import Product
from negotiation_trl.games.registry import make_game
from negotiation_trl.protocols import Conversation, Reply
from negotiation_trl.rollout.episodes import Episode, play

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "data" / "referee-cases.jsonl"
ON_TINY = ["--config", str(ROOT / "recipes/quickstart_tiny.yaml")]  # a later --config wins
LAMP = Product("lamp_1", "Desk lamp", list_price=10000, budget=8000, cost=4000, description="A brass lamp.")


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def price_game(prompts=None, persona="neutral", oracle_feedback=False, **settings):
    """As a run has it. `settings` are its rules and options."""
    return make_game("price", settings, prompts=prompts, persona=persona, oracle_feedback=oracle_feedback)


def negotiate(*actions, product=LAMP, **settings):
    """An episode from bare actions such as "[BUY] $50", or from whole replies."""
    episode = price_game(**settings).begin(product)
    for action in actions:
        episode.submit(f"Action: {action}" if action.startswith("[") else action)
    return episode


def with_case(episode, case):
    """The same turns, on another scenario."""
    twin = episode.copy()
    twin.case = case
    return twin


def deal_at(dollars, product=LAMP):
    return negotiate(f"[BUY] ${dollars}", f"[DEAL] ${dollars}", product=product)


@dataclass
class Parrot:
    """Gives the replies, or raises the exceptions, that it was handed, and keeps the requests."""

    replies: list
    requests: list = field(default_factory=list)

    async def reply(self, request):
        self.requests.append(request)
        reply = self.replies[min(request.draw, len(self.replies) - 1)]
        if isinstance(reply, Exception):
            raise reply
        return reply if isinstance(reply, Reply) else Reply(reply)


def play_out(buyer, seller, products=(LAMP,), game=None, seeds=None):
    episodes = [
        Episode(GameEnvironment(game or price_game(), product, seller, seed + 10**6), Conversation(buyer, seed))
        for seed, product in zip(seeds or range(len(products)), products, strict=True)
    ]
    play(episodes)
    return episodes


def error_of(*words):
    """What a command prints as it refuses its input."""
    with redirect_stderr(io.StringIO()) as printed, pytest.raises(SystemExit, match=r"^2$"):
        main(list(map(str, words)))
    return printed.getvalue()


def command_environment():
    return {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def run_command(*arguments, cwd=ROOT, env=None, timeout=900):
    """Run a program of this Python environment."""
    environment = command_environment() | (env or {})
    return subprocess.run(
        list(map(str, arguments)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout
    )
