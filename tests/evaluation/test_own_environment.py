"""`evaluate` in a user's environment: the same folder, intervals and resuming as for a game."""

import json

import pytest
from datasets import Dataset, DatasetDict
from support import lines

from negotiation_trl import Reply, Step, Unavailable, evaluate
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError

ROWS = [{"number": number} for number in range(6)]


class Doubling:
    def __init__(self, row, seed):
        self.number = row["number"]

    def reset(self):
        return Step(str(self.number))

    def step(self, reply):
        right = reply.text == str(2 * self.number)
        return Step(reward=float(right), done=True, outcome="right" if right else "wrong")


class Squaring:
    """Right for 0 and 2."""

    fingerprint = "whether or not it is available"

    def __init__(self, fails_on=None):
        self.fails_on, self.asked = fails_on, 0

    def reply(self, request):
        self.asked += 1
        if (number := int(request.messages[-1].content)) == self.fails_on:
            raise Unavailable
        return Reply(str(number**2))


@pytest.mark.parametrize("rows", [ROWS, Dataset.from_list(ROWS), DatasetDict(test=Dataset.from_list(ROWS))])
def test_a_player_is_measured_on_the_rows(rows, tmp_path):
    result = evaluate(Squaring(), environment=Doubling, catalog=rows, output_dir=tmp_path, episodes=2)
    reward = result["metrics"]["reward"]
    assert reward == {"mean": pytest.approx(2 / 6), "low": None, "high": None}  # six rows are too few
    assert result["outcomes"] == {"wrong": 8, "right": 4}
    assert [each["messages"][1]["content"] for each in lines(tmp_path / "episodes.jsonl")[::2]] == [*"0149", "16", "25"]
    assert (tmp_path / "report.html").exists()


def test_it_plays_only_what_is_missing_and_can_be_compared(tmp_path, capsys):
    settings = {"environment": Doubling, "catalog": ROWS, "output_dir": tmp_path / "a", "episodes": 1}
    assert evaluate(Squaring(fails_on=2), limit=4, **settings)["unscored"] == 1
    result = evaluate(player := Squaring(), **settings)
    assert (player.asked, result["unscored"], result["metrics"]["reward"]["mean"]) == (3, 0, pytest.approx(2 / 6))

    class Zero:
        def reply(self, request):
            return Reply("0")

    evaluate(Zero(), **settings | {"output_dir": tmp_path / "b"})
    main(["compare", str(tmp_path / "a"), str(tmp_path / "b")])
    assert "-0.167" in capsys.readouterr().out


def test_the_log_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", "open (sesame)")
    monkeypatch.setenv("MONKEY", "capuchin")
    harmless = "capuchin hf_hub_download_with_a_retry_and_a_cache"
    keys = ["open (sesame)", "hf_" + "a" * 34, "sk-proj-" + "b" * 40, "AKIA" + "C" * 16]

    class Shell(Doubling):
        def step(self, reply):
            return Step(f"{harmless} {' '.join(keys)}", done=True, feedback=keys[0])

    evaluate(Squaring(), environment=Shell, catalog=ROWS[:1], output_dir=tmp_path, episodes=1)
    assert lines(tmp_path / "episodes.jsonl")[0]["messages"][-1]["content"] == harmless + " <REDACTED>" * 4
    assert not any(key in path.read_text() for key in keys for path in tmp_path.iterdir())


def test_the_command_takes_a_dotted_path_a_file_and_a_model(tmp_path, capsys):
    (rows := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[:2]))
    model = json.dumps({"name": "tiny", "max_tokens": 4})
    main(
        [
            "eval",
            f"--environment={__name__}.Doubling",
            f"--catalog={rows}",
            f"--buyer={model}",
            f"--output-dir={tmp_path}/e",
        ]
    )
    assert "8 episodes" in capsys.readouterr().out
    assert all(0 < each["tokens"] <= 4 for each in lines(tmp_path / "e" / "episodes.jsonl"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seller": "scripted"}, "`seller` has no effect beside an `environment`"),
        ({"first_mover": "seller"}, "`first_mover` has no effect"),
        ({"game": "multi_issue"}, "`game` has no effect"),
        ({"buyer": "scripted"}, "has no scripts"),
        ({"environment": lambda: None}, "takes a row and a seed"),
        ({"environment": None}, "needs a `seller`"),
        ({"catalog": [1, 2]}, "must hold the environment's rows"),
        ({"catalog": {"train": ROWS}}, "`split` is 'test'"),
    ],
)
def test_what_it_cannot_honour_is_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        evaluate(**{"buyer": Squaring(), "environment": Doubling, "catalog": ROWS, "output_dir": tmp_path} | settings)
