"""An evaluation's folder is carried on only by the very same player, environment and reward."""

import random
import re
import shutil
import threading
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from peft import LoraConfig, get_peft_model
from stand_in import completion
from support import LAMP, run_command

from negotiation_trl import Reply, Step, evaluate
from negotiation_trl.errors import InputError
from negotiation_trl.functions import identity_of
from negotiation_trl.players.folders import BUNDLED, TINY
from negotiation_trl.players.local.loading import load_weights

SHARE = 0.5


@dataclass
class Bidder:
    price: object

    def reply(self, request):
        return Reply(f"Action: [BUY] ${self.price}")


class Paying:
    def __init__(self, row, seed, pays):
        self.pays = pays

    def reset(self):
        return Step("Hello")

    def step(self, reply):
        return Step(reward=self.pays, done=True)


def scaled(factor):
    return lambda episode: episode["reward"] * factor


@cache
def share():
    return SHARE


def shared(episode):
    return episode["reward"] * share()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("buyer", lambda number: {"buyer": Bidder(number)}),
        ("seller", lambda number: {"seller": Bidder(number)}),
        ("game_reward", lambda number: {"game_reward": scaled(number)}),
        ("environment", lambda number: {"seller": None, "environment": partial(Paying, pays=number)}),
    ],
)
def test_another_of_the_same_name_is_refused_and_the_same_carries_on(tmp_path, name, make):
    settings = {"buyer": Bidder(1), "seller": "scripted", "catalog": [LAMP.to_row()], "output_dir": tmp_path}
    assert evaluate(**settings | make(50)) == evaluate(**settings | make(50))
    with pytest.raises(InputError, match=f"`{name}` is another"):
        evaluate(**settings | make(70))


def test_a_player_that_cannot_be_seen_through_is_reused_only_on_its_own_word(tmp_path):
    player = Bidder(50)
    player.lock = threading.Lock()
    run = partial(evaluate, player, "scripted", [LAMP.to_row()], output_dir=tmp_path)
    run()
    with pytest.raises(InputError, match="cannot be told to be the same"):
        run()
    player.fingerprint = "bids 50"
    assert run(overwrite=True) == run()


@pytest.mark.parametrize(
    "make",
    [random.Random, np.arange, lambda n: re.compile("a" * n), lambda n: {"a": {n}}, lambda n: Path(str(n)), scaled],
)
def test_an_identity_follows_what_an_object_holds(make):
    assert identity_of(Bidder(make(2000))) == identity_of(Bidder(make(2000))) != identity_of(Bidder(make(2001)))


def test_an_identity_follows_the_helpers_and_globals_that_are_used(monkeypatch):
    before = identity_of(shared)
    monkeypatch.setitem(globals(), "SHARE", 0.6)
    assert None is not identity_of(shared) != before


def test_code_that_reads_a_file_has_no_identity():
    assert identity_of(lambda episode: float(Path("bonus.txt").read_text())) is None


@pytest.mark.slow
def test_an_identity_is_the_same_in_another_process():
    code = "from test_own_code import *; print(identity_of([Bidder({'a', 'b', 'c'}), shared, Paying]))"
    paths = f"{Path(__file__).parent}:{Path(__file__).parents[1] / 'helpers'}"
    first, second = (run_command("python", "-c", code, env={"PYTHONPATH": paths, "PYTHONHASHSEED": n}) for n in "12")
    assert re.fullmatch(r"\w{64}\n", first.stdout)
    assert first.stdout == second.stdout


def test_an_adapter_on_a_base_that_has_changed_is_another_player(tmp_path):
    base = shutil.copytree(TINY, tmp_path / "base")
    get_peft_model(load_weights(str(base)), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    run = partial(evaluate, tmp_path / "adapter", "scripted", [LAMP.to_row()], episodes=1, output_dir=tmp_path / "e")
    assert run() == run()
    shutil.copy(BUNDLED["tiny-coachable"] / "model.safetensors", base)
    with pytest.raises(InputError, match="the buyer's model or its base has changed"):
        run()


def test_a_servers_finished_evaluation_is_not_given_out_again(server, tmp_path):
    server.answer = lambda body: completion("Action: [QUIT]")
    run = partial(evaluate, server.url, "scripted", "demo", episodes=1, output_dir=tmp_path)
    assert (run(limit=1)["episodes"], run(limit=2)["episodes"]) == (1, 2)
    with pytest.raises(InputError, match="another model under that name"):
        run(limit=2)
