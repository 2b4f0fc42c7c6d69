"""What users stored with a release opens in every later one."""

import json
import shutil

import pytest
from peft import LoraConfig
from support import ROOT, lines

from negotiation_trl import evaluate, load_catalog
from negotiation_trl.cli import main
from negotiation_trl.players.folders import TINY
from negotiation_trl.ui.report.page import Report

DATA = ROOT / "tests" / "data"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(DATA / "format_1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(TINY, tmp_path / "base")  # users' checkpoints also rely on `tiny` staying as it is
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_checkpoint_resumes_as_its_run_would_have_gone_on_and_logs_all_that_it_did(stored, recipe):
    recipe("--config quickstart --output_dir run --max_steps 3 --resume_from_checkpoint true")  # as it then was
    first, second, third = lines(stored / "run" / "metrics.jsonl")
    assert first == lines(DATA / "format_1" / "run" / "metrics.jsonl")[0]
    assert second["grad_norm"] == pytest.approx(0.273803, rel=1e-3)  # from the batch that the checkpoint holds
    assert third.keys() >= first.keys()
    for name in ("episodes", "eval_episodes", "eval_metrics"):
        old, *_, new = lines(stored / "run" / f"{name}.jsonl")
        assert new.keys() >= old.keys()
    assert "reader" not in lines(stored / "run" / "episodes.jsonl")[-1]  # and so it is the first


@pytest.mark.parametrize("log", ["run/episodes", "run/eval_episodes", "evaluation/episodes", "unfinished/episodes"])
def test_a_log_replays_to_its_verdicts(stored, capsys, log):
    main(["replay", f"{log}.jsonl", "--json"])
    replayed, logged = map(json.loads, capsys.readouterr().out.splitlines()), lines(stored / f"{log}.jsonl")
    keys = ["outcome", "price", "reward"]
    assert [[each[key] for key in keys] for each in replayed] == [[each[key] for key in keys] for each in logged]


def test_a_model_folder_is_the_same_player_and_its_evaluation_can_be_compared(stored, capsys, caplog):
    old = json.loads((stored / "evaluation" / "eval.json").read_text())
    new = evaluate("run", "scripted", "products.csv", split="train", episodes=1, max_turns=3, output_dir="again")
    assert new.keys() >= old.keys()
    assert new["metrics"].keys() >= old["metrics"].keys()
    assert new["settings"]["buyer"].items() >= old["settings"]["buyer"].items()
    capsys.readouterr()
    main(["compare", "evaluation", "again", "--format", "csv"])
    assert "different readers" in caplog.text
    assert f"\nreward,evaluation,{old['metrics']['reward']['mean']}," in capsys.readouterr().out


def test_an_unfinished_evaluation_carries_on(stored):
    (first,) = lines(stored / "unfinished" / "episodes.jsonl")
    assert evaluate("scripted", "scripted", "products.csv", episodes=2, output_dir="unfinished")["episodes"] == 2
    kept, added = lines(stored / "unfinished" / "episodes.jsonl")
    assert (kept, added.get("reader")) == (first, None)


def test_a_report_shows_all_of_each_folder(stored):
    folders = [stored / name for name in ("run", "evaluation", "unfinished", "environment")]
    run, evaluation, unfinished, environment = runs = Report(folders).data()["runs"]
    assert [sum(len(group["episodes"]) for group in each["groups"]) for each in runs] == [8, 3, 1, 2]
    assert [each["status"]["state"] for each in runs] == ["finished", "finished", "unfinished", "finished"]
    assert [bar["kind"] for bar in run["results"][0]["bars"]] == ["start", "model", "script", "script"]
    assert any(episode["credit"] for group in run["groups"] for episode in group["episodes"])
    assert run["curves"]["reward"]["x"] == [1]
    assert (evaluation["audited"], unfinished["status"]["total"]) == (3, 2)
    assert [alert["signal"] for alert in environment["alerts"]] == ["reward"]


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("run/episodes.jsonl", "replay run/episodes.jsonl"),
        *((f"run/{name}", "report run") for name in ("run.json", "status.json", "metrics.jsonl", "credit.jsonl")),
        ("evaluation/eval.json", "compare evaluation evaluation"),
        ("run/negotiation.json", "play --opponent run"),
        ("run/checkpoint-1/checkpoint.json", "train --config recipe.yaml --resume_from_checkpoint true"),
    ],
)
def test_a_later_format_is_refused_with_a_message(stored, capsys, monkeypatch, file, command):
    monkeypatch.setattr("sys.argv", ["test"])
    (stored / file).write_text((stored / file).read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert "Upgrade the package" in capsys.readouterr().err


@pytest.fixture
def second(tmp_path, monkeypatch):
    shutil.copytree(DATA / "format_2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(TINY, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def titles(log):
    return list(dict.fromkeys(each["product"]["title"] for each in lines(log)))


@pytest.mark.parametrize("by", ["recipe", "script"])
def test_a_run_that_was_split_by_position_resumes_on_its_own_split(second, recipe, make_trainer, by):
    if by == "recipe":
        for steps in (2, 3):  # a shipped recipe gives way to the run's own, however often it is resumed
            recipe(f"--config multi_issue --output_dir run --max_steps {steps} --resume_from_checkpoint auto")
    else:
        catalog, config = (
            load_catalog("products.csv", validation_size=2),
            json.loads((second / "run/run.json").read_text()),
        )
        assert catalog["validation"]["title"] != ["Rug", "Hammock"]
        names = ["output_dir", "opponent", "budget_ratio", "max_completion_length", "per_device_train_batch_size"]
        names += ["learning_rate", "adam_epsilon", "lr_scheduler_type", "num_generations_eval", "save_strategy"]
        data = {"train_dataset": catalog["train"], "eval_dataset": catalog["validation"]}
        adapter = LoraConfig(r=1, lora_alpha=32, target_modules=["q_proj"], task_type="CAUSAL_LM")
        trainer = make_trainer(
            "base", max_steps=3, peft_config=adapter, **data, **{name: config["config"][name] for name in names}
        )
        trainer.train(resume_from_checkpoint=True)
        trainer.evaluate()
        trainer.save_model()
    # As that release went on.
    assert [each["grad_norm"] for each in lines("run/metrics.jsonl")] == pytest.approx(
        [0.275902, 0.404708, 0.285242], rel=1e-3
    )
    assert titles("run/episodes.jsonl") == ["Stool", "Mirror", "Tent"]
    assert titles("run/eval_episodes.jsonl") == ["Rug", "Hammock"]
    evaluate("run", "scripted", episodes=1, output_dir="after")
    assert titles("after/episodes.jsonl") == ["Blender", "Clock"]


@pytest.mark.parametrize("model", ["run", "run/checkpoint-1", "exported"])
def test_an_earlier_runs_rules_and_split_follow_it(second, model):
    if model == "exported":
        main(["export", "run", "--output-dir", model])
    again = evaluate(model, "scripted", episodes=2, output_dir="again")
    assert again["settings"]["game"] == json.loads((second / "evaluation/eval.json").read_text())["settings"]["game"]
    assert lines("again/episodes.jsonl") == lines("evaluation/episodes.jsonl")
    evaluate(model, "scripted", episodes=1, split="validation", validation_size=5, output_dir="more")
    assert titles("more/episodes.jsonl") == ["Rug", "Hammock"]


def test_what_an_earlier_run_logged_is_not_held_out_once_its_catalogue_has_changed(second):
    (second / "products.csv").write_text("title,list_price,cost\nStool,60,25\nVase,30,10\n")
    evaluate(
        "run",
        "scripted",
        [{"title": title, "list_price": 60, "cost": 25} for title in ("Stool", "Vase")],
        output_dir="e",
    )
    assert titles("e/episodes.jsonl") == ["Vase"]


def test_the_second_format_replays_and_is_reported(second, capsys):
    for log in ("run/episodes.jsonl", "run/eval_episodes.jsonl", "evaluation/episodes.jsonl"):
        main(["replay", log, "--json"])
        replayed = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]
        assert replayed == [each["reward"] for each in lines(log)]
    runs = Report([second / "run", second / "evaluation"]).data()["runs"]
    assert [sum(len(group["episodes"]) for group in each["groups"]) for each in runs] == [12, 4]


def test_stored_multi_issue_episodes_keep_their_verdicts(capsys):
    path = DATA / "multi_issue_episodes.jsonl"  # as runs wrote them; never edit it
    main(["replay", str(path), "--json"])
    keys = ["outcome", "deal", "points", "pareto_optimal", "reward"]
    replayed = map(json.loads, capsys.readouterr().out.splitlines())
    assert [[each[key] for key in keys] for each in replayed] == [[each[key] for key in keys] for each in lines(path)]
