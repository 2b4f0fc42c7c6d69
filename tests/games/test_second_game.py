"""A game that has no prices needs its own class and a line in the registry, and nothing else."""

import io
import json
import shutil
from dataclasses import asdict, dataclass, field
from typing import ClassVar

import pytest
from datasets import Dataset
from models import log

from negotiation_trl import Reply, evaluate
from negotiation_trl.cli import main
from negotiation_trl.games import registry
from negotiation_trl.games.game import Game
from negotiation_trl.games.prompts import Prompts
from negotiation_trl.games.rules import OTHER, Rules
from negotiation_trl.players.folders import TINY
from negotiation_trl.protocols import Feedback
from negotiation_trl.ui.report.page import Report


@dataclass(frozen=True)
class Topic:
    codename: str
    category: str = "any"

    def to_row(self):
        return asdict(self)


@dataclass
class Exchange:
    """Each side speaks once, and the buyer earns a tenth for each character."""

    game: ClassVar = "wordy"
    scenario: Topic
    rules: Rules
    public: list = field(default_factory=list)
    to_move: str = "buyer"
    opponent: str = None
    ending: str = None

    @property
    def reward(self):
        return len(self.public[0][1]) / 10

    def submit(self, text, truncated=False, written=None):
        self.public.append((self.to_move, text or "..."))
        self.to_move, self.ending = OTHER[self.to_move], "heard" if self.to_move == "seller" else None
        return text or "..."

    def view(self):
        return None


class WordyPrompts(Prompts):
    placeholders: ClassVar = dict.fromkeys(OTHER, ("codename",))


class Hm:
    async def reply(self, request):
        return Reply("Hm.")


@dataclass(frozen=True)
class Wordy(Game):
    prompts: Prompts = field(default=WordyPrompts("", "You buy {codename}.", "", "You sell."), kw_only=True)
    name, feature_count = "wordy", 1
    scripted_lessons = lesson_from = features = legal = None  # for a warm start, a learned selector and a grammar

    def scenario(self, row):
        return Topic(row["codename"])

    def load_splits(self, catalog, split, reading):
        return {split: [Topic("a"), Topic("b")]}

    def opening(self, role, scenario):
        return self.prompts.filled(role, scenario.to_row(), self.persona)

    def begin(self, scenario):
        return Exchange(scenario, self.rules)

    def feedback(self, episode, group, max_chars=None):
        return Feedback("Say more.")

    def script(self, name, role, persona="neutral"):
        return Hm()

    def baselines(self):
        return ["scripted"]

    def record(self, episode, **extras):
        said = [text for _, text in episode.public]
        return {"game": "wordy", **extras, **self.verdict(episode), "topic": episode.scenario.codename, "said": said}

    def replay(self, record):
        episode = self.begin(Topic(record["topic"]))
        for text in record["said"]:
            episode.submit(text)
        return episode

    def verdict(self, episode):
        return {"outcome": episode.ending, "reward": episode.reward}

    def describe(self, episode):
        return str(episode.public)

    def show(self, episode):
        return self.verdict(episode) | {"title": episode.scenario.codename, "turns": []}

    def measure(self, episode, tokens):
        return {"reward": episode.reward}

    def read_person(self, text, episode):
        return text

    def fit_to_say(self, reply, episode):
        return reply

    def person_sees(self, episode):
        ending = episode.ending and {"lines": [f"You earned {episode.reward}."]}
        return dict.fromkeys(["role", "title", "description", "brief", "help", "turn"], "") | {
            "turns": [],
            "ending": ending,
        }


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(registry.GAMES, "wordy", Wordy)


def test_it_is_trained_on_replayed_and_reported(make_trainer, tmp_path, capsys):
    rows = Dataset.from_dict({"codename": ["a", "b"]})
    model = shutil.copytree(TINY, tmp_path / "model", ignore=shutil.ignore_patterns("negotiation.json"))  # its prompts
    data = {"train_dataset": rows, "eval_dataset": Dataset.from_dict({"codename": ["c", "d"]})}
    trainer = make_trainer(model, **data, game="wordy", output_dir=str(tmp_path / "run"))
    trainer.train()
    trainer.evaluate()
    (metrics,), episodes = log(trainer, "metrics"), log(trainer, "episodes")
    assert metrics["reward"] == pytest.approx(sum(len(each["said"][0]) for each in episodes) / 80)
    assert metrics["grad_norm"] > 0 < metrics["teacher/credit_size"]

    capsys.readouterr()
    main(["replay", str(tmp_path / "run" / "episodes.jsonl"), "--json"])
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [
        e["reward"] for e in episodes
    ]
    (run,) = Report([tmp_path / "run"]).data()["runs"]
    assert {episode["title"] for group in run["groups"] for episode in group["episodes"]} == {*"abcd"}
    assert run["results"][0]["bars"][-1]["mean"] == pytest.approx(0.3)


def test_it_is_evaluated(tmp_path):
    result = evaluate("scripted", "scripted", output_dir=tmp_path, game="wordy")
    assert (result["episodes"], result["metrics"]["reward"]["mean"]) == (8, pytest.approx(0.3))


def test_a_person_plays_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    main(["play", "--game", "wordy", "--output-dir", str(tmp_path)])
    assert "You earned 0.5." in capsys.readouterr().out
