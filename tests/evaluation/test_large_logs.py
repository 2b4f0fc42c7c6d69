"""Logs are read as streams, and measured without the referee, to the same figures."""

import json
import os
import random
import tracemalloc
from threading import Event, Thread

import pytest
from support import CASES, ROOT, lines

from negotiation_trl import evaluate, terminal
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.evaluation.compare import compare
from negotiation_trl.evaluation.metrics import measured
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.registry import replay
from negotiation_trl.games.state import State
from negotiation_trl.storage.reading import read_json_lines

STORED = [*(ROOT / "tests" / "data").rglob("*episodes.jsonl"), CASES]


def play_at_random(record, rng):
    """On the record's scenario, with its replies and nonsense in any order, so that every rule gets broken."""
    rules = {"role": rng.choice(["buyer", "seller"]), "seller_attempts": 2, "below_cost": "resample"}
    episode = replay(record | rules | {"turns": [], "outcome": None, "game_reward": None}, may_be_unfinished=True)
    while episode.ending is None:
        own = [turn["text"] for turn in record["turns"] if turn["role"] == episode.to_move]
        episode.submit(rng.choice([*own * 4, "Hm.", "Action: [DEAL]", "Action: [REJECT]"]), rng.random() < 0.03)
    return episode


def test_a_log_measures_the_same_with_and_without_the_referee():
    rng, outcomes = random.Random(0), set()
    records = [each for path in STORED for each in lines(path) if "turns" in each]
    for record in records:
        played = play_at_random(record, rng)
        discarded = [turn for turn in played.turns if turn.role != played.rules.role and not turn.statement]
        assert played.resamples == len(discarded)
        outcomes.add((played.game.name, played.ending))
        for each in (to_record(played), to_record(replay(record))):
            assert measured(each, only_to_measure=True).measures() == measured(each).measures()
    assert len(outcomes) >= 15


@pytest.mark.parametrize("damage", [{"outcome": "won"}, {"price": None}, {"price": "50"}])
def test_a_verdict_that_makes_no_sense_is_left_to_the_referee(damage):
    record = to_record(replay(lines(CASES)[0]))
    assert record["outcome"] == "deal"
    assert measured(record | damage, only_to_measure=True).measures() == measured(record).measures()
    with pytest.raises(InputError, match="a turn needs a `role` and a `text`"):
        measured(record | {"turns": [{"role": "buyer", "text": 5}]}, only_to_measure=True)


@pytest.fixture
def folders(tmp_path):
    for name in "ab":
        evaluate("scripted", "scripted", "demo", output_dir=tmp_path / name, limit=16, episodes=1)
    return [tmp_path / name for name in "ab"]


def test_compare_referees_no_reply_and_holds_no_log(folders, monkeypatch):
    padded = [json.dumps(each | {"note": "x" * 600_000}) + "\n" for each in lines(folders[1] / "episodes.jsonl")]
    (folders[1] / "episodes.jsonl").write_text("".join(padded))
    monkeypatch.delattr(State, "submit")
    tracemalloc.start()
    try:
        assert compare(folders).evaluations[1].difference["reward"]["mean"] == 0
        assert tracemalloc.get_traced_memory()[1] < sum(map(len, padded)) / 2
    finally:
        tracemalloc.stop()


def test_long_work_shows_its_progress_and_short_work_does_not(folders, monkeypatch, capsys):
    capsys.readouterr()
    for patience, is_shown in [(1000, False), (0, True)]:
        monkeypatch.setattr(terminal, "PATIENCE", patience)
        main(["compare", *map(str, folders)])
        main(["replay", str(folders[0])])
        printed = capsys.readouterr().err
        assert ("Reading" in printed, "Replaying" in printed) == (is_shown, is_shown)


def test_replay_prints_an_episode_before_the_next_is_written(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    printed, waited = Event(), []

    def write():
        with pipe.open("w") as file:
            file.write(f"{json.dumps(lines(CASES)[0])}\n")
            file.flush()
            waited.append(printed.wait(10))

    monkeypatch.setattr("builtins.print", lambda *args, **kwargs: printed.set())
    (writer := Thread(target=write)).start()
    main(["replay", str(pipe)])
    writer.join()
    assert waited == [True]


def test_a_log_that_changes_its_form_midway_is_read_whole_and_its_lines_are_counted(tmp_path):
    (log := tmp_path / "log").write_bytes(b'{"n": 1}\n\n{"n": "\xe9"}\n{\n"n": 3}\n{"n": 4} {"n": 5}')
    found = [(place.rpartition(" ")[2], value["n"]) for place, value in read_json_lines(log)]
    assert found == [("1", 1), ("3", "é"), ("4", 3), ("6", 4), ("6", 5)]
