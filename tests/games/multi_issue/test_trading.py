"""The game in use: its scripts, evaluation, `play`, and training."""

import io
from itertools import islice
from statistics import fmean

import pytest
from agendas import CAMP, CONTRACT, CONTRACT_FILE, CONTRACT_ROW, issue_game
from models import log
from support import lines

from negotiation_trl import evaluate, load_catalog
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.games.coach import lessons_in_heeding
from negotiation_trl.games.lessons import play_scripts
from negotiation_trl.games.multi_issue.scripts import TRADERS, Mediocre
from negotiation_trl.games.rules import OTHER
from negotiation_trl.games.scripts import SUITE
from negotiation_trl.games.splits import Reading

GAME = issue_game()
ON_CASINO = {"game": "multi_issue", "catalog": "casino", "episodes": 1}


@pytest.fixture(scope="module")
def pools():
    return GAME.catalog.read("item_pools", Reading())


@pytest.fixture(scope="module")
def scenarios():
    return load_catalog("casino", game="multi_issue")


@pytest.mark.parametrize("name", ["scripted", "scripted:even", "scripted:linear", *SUITE])
@pytest.mark.parametrize("role", OTHER)
def test_no_script_breaks_a_rule_or_takes_less_than_no_deal(name, role, pools):
    game = issue_game(role=role)
    for episode in play_scripts(game, [CAMP, CONTRACT, *pools[:6]], game.script(name, role), Mediocre(), seed=1):
        assert episode.reward >= 0
        assert all(turn.statement for turn in episode.turns)


def test_the_even_splitter_halves_each_count_and_takes_the_middle_option():
    for episode in play_scripts(GAME, [CAMP] * 6, GAME.script("scripted:even", "buyer"), TRADERS["unyielding"], 0):
        assert {*episode.offers_of("buyer")} in ({(1, 2, 1)}, {(2, 1, 2)})
    (episode,) = play_scripts(GAME, [CONTRACT], GAME.script("scripted:even", "buyer"), TRADERS["unyielding"], 0)
    assert str(episode.public[0][1].action).startswith("[PROPOSE] crates=2, delivery=14 days")


@pytest.mark.parametrize("rules", [{}, {"role": "seller"}, {"first_mover": "seller"}])
@pytest.mark.parametrize("position", ["turn", "opening"])
def test_lessons_alternate_and_end_with_a_reply(rules, position):
    game = issue_game(**rules)
    lessons = [*islice(game.lessons([CONTRACT], 0, [position], False), 10)]
    lessons += islice(lessons_in_heeding(game, [CONTRACT], 0), 3)
    for lesson in lessons:
        assert [each.role for each in lesson.messages[1:]] == ["user", "assistant"] * (len(lesson.messages) // 2)
    assert sum("Hindsight" in str(lesson.messages) for lesson in lessons) == 2


def test_it_is_evaluated_with_its_own_metrics_and_is_no_other_games_evaluation(tmp_path, capsys):
    result = evaluate("scripted:even", "scripted", output_dir=tmp_path / "camp", **ON_CASINO)
    records = lines(tmp_path / "camp" / "episodes.jsonl")
    deals = [each["pareto_optimal"] for each in records if each["outcome"] == "deal"]
    assert result["metrics"]["pareto_optimal"]["mean"] == pytest.approx(fmean(deals))
    assert result["metrics"]["joint_points"]["mean"] == pytest.approx(fmean(sum(each["points"]) for each in records))
    assert {each["player"] for each in lines(tmp_path / "camp" / "baselines.jsonl")} == {
        "scripted:even",
        "scripted:linear",
    }
    with pytest.raises(InputError, match="holds another evaluation"):
        evaluate("scripted", "scripted", "demo", output_dir=tmp_path / "camp", episodes=1)

    main(
        [
            "eval",
            "--game=multi_issue",
            "--buyer=scripted",
            "--seller=scripted",
            "--limit=2",
            f"--output-dir={tmp_path}/b",
        ]
    )
    assert "pareto_optimal" in capsys.readouterr().out
    main(["export", str(tmp_path / "camp"), "--dialogues", "--output-dir", str(tmp_path / "rows")])
    assert "- food: 3 to divide" in lines(tmp_path / "rows" / "train.jsonl")[0]["messages"][1]["content"]


def test_a_person_plays_their_own_file_and_a_log_may_hold_both_games(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "own.yaml").write_text(CONTRACT_FILE, encoding="utf-8")
    monkeypatch.setattr("sys.stdin", io.StringIO("2 crates\nI take 1 crate, 30 days, no warranty\ndeal\nquit\n"))
    main(
        ["play", "--game", "multi_issue", "--catalog", str(path), "--seed", "0", "--output-dir", str(tmp_path / "log")]
    )
    said = capsys.readouterr().out
    assert "leaves out delivery, warranty" in said
    assert "read as [PROPOSE] crates=1, delivery=30 days, warranty=no" in said
    assert "To the seller: crates: 4 to divide, each worth 1" in said
    main(["play", "--output-dir", str(tmp_path / "log")])
    main(["replay", str(tmp_path / "log")])
    assert capsys.readouterr().out.endswith("2 episodes; 0 with another verdict than the log's.\n")


def test_it_trains_against_itself_with_the_teacher_and_the_model_remembers_its_game(make_trainer, scenarios, caplog):
    trainer = make_trainer("tiny-trader", game="multi_issue", train_dataset=scenarios["train"], first_mover="seller")
    trainer.train()
    trainer.save_model()
    (metrics,), episodes = log(trainer, "metrics"), log(trainer, "episodes")
    assert metrics["points"] == pytest.approx(fmean(each["points"][0] for each in episodes))
    assert metrics["grad_norm"] > 0 < metrics["teacher/credit_size"]
    assert {(each["game"], each["turns"][0]["role"]) for each in episodes} == {("multi_issue", "seller")}

    folder = trainer.args.output_dir
    result = evaluate(folder, "scripted", output_dir=f"{folder}-eval", limit=2, **ON_CASINO)
    assert result["settings"]["buyer"]["prompt"]["buyer_opening"].startswith("Turns: {max_turns}")
    caplog.clear()
    make_trainer(folder)
    assert "trained for `game: multi_issue`, and plays another" in caplog.text


def test_a_model_or_a_dataset_for_the_other_game_is_pointed_out(make_trainer, scenarios, caplog):
    make_trainer("tiny", game="multi_issue", train_dataset=scenarios["train"])
    assert "no tokens for '[PROPOSE]'" in caplog.text
    with pytest.raises(InputError, match="Set `game: multi_issue`"):
        make_trainer(train_dataset=scenarios["train"])
    with pytest.raises(InputError, match="This is a product"):
        make_trainer("tiny-trader", game="multi_issue")


def test_a_model_that_cannot_name_the_issues_is_stopped_and_sent_to_the_warm_start(make_trainer, monkeypatch):
    monkeypatch.setattr("negotiation_trl.training.callbacks.health.CHECK_EVERY", 8)
    settings = {"game": "multi_issue", "opponent": "scripted", "sdpo_lambda": 1, "sdpo_lambda_final": 1}
    rows = load_catalog([CONTRACT_ROW], game="multi_issue")["train"]
    trainer = make_trainer("tiny-trader", train_dataset=rows, max_steps=5, max_turns=1, **settings)
    trainer.train()
    last = log(trainer, "health")[-1]
    assert (last["step"], last["level"]) == (3, "stop")
    assert "`warm_start_steps`" in last["message"]


@pytest.mark.slow
def test_the_recipe_beats_its_start_and_the_linear_script_against_the_population(recipe, tmp_path):
    recipe("--config multi_issue --output_dir run")
    before, after = (each["eval_reward"] for each in lines(tmp_path / "run" / "eval_metrics.jsonl"))
    linear = fmean(each["reward"] for each in lines(tmp_path / "run" / "baselines.jsonl") if "linear" in each["player"])
    assert after > max(before, linear)
