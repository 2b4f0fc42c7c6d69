"""What a run trains on is never held out, the test split picks nothing, and other rows are not resumed on."""

import json
from pathlib import Path

import pytest
from agendas import CONTRACT_ROW
from datasets import Dataset
from models import log
from peft import LoraConfig
from support import CASES, lines

from negotiation_trl import Step, evaluate, load_catalog
from negotiation_trl.errors import InputError
from negotiation_trl.players.folders import weights_digest
from negotiation_trl.training.tasks.datasets import fingerprint

QUICK = {"opponent": "scripted", "max_turns": 1, "num_generations_eval": 1}
BEST = {"eval_strategy": "steps", "save_strategy": "steps", "load_best_model_at_end": True}


class Once:
    def __init__(self, row, seed):
        pass

    def reset(self):
        return Step("You buy.")

    def step(self, reply):
        return Step(reward=1.0, done=True)


def test_a_run_leaves_out_what_it_or_its_starting_model_trained_on(make_trainer, catalog):
    rows = catalog["train"].select(range(6))
    first = make_trainer(train_dataset=rows.select([0, 1]), **QUICK)
    first.save_model()
    second = make_trainer(first.args.output_dir, train_dataset=rows.select([2, 3]), **QUICK)
    second.evaluate(rows)
    assert [each["product"]["codename"] for each in log(second, "eval_episodes")] == rows["codename"][4:]
    assert "eval_reward" not in second.evaluate(rows.select([0, 2]))
    assert "eval_train_reward" in second.evaluate({"train": rows.select([0, 2])})


def test_a_lone_scenarios_copies_are_not_held_out(recipe, tmp_path, caplog):
    (tmp_path / "one.json").write_text(json.dumps(CONTRACT_ROW))
    small = "--max_steps 1 --gradient_accumulation_steps 1 --per_device_train_batch_size 8 --max_turns 1"
    recipe(f"--config multi_issue --catalog one.json --output_dir run {small}")
    assert "nothing is held out" in caplog.text
    assert not (tmp_path / "run" / "eval_episodes.jsonl").exists()
    with pytest.raises(InputError, match="trained on every scenario"):
        evaluate("run", "scripted", output_dir="e")
    assert evaluate("run", "scripted", split="train", limit=1, output_dir="e")["episodes"] == 4


def test_an_environment_follows_its_run_whose_rows_are_not_held_out(make_trainer, catalog, tmp_path):
    trainer = make_trainer(environment=Once, train_dataset=load_catalog("demo")["train"], max_turns=2)
    trainer.save_model()
    model = {"name": trainer.args.output_dir, "max_tokens": 2}
    game = evaluate(model, limit=1, output_dir=tmp_path / "e")["settings"]["game"]
    assert (game["environment"], game["max_turns"]) == ("Once", 2)
    for rows in ({"catalog": catalog["validation"]}, {"split": "validation", "validation_size": 4}):
        with pytest.raises(InputError, match="trained on every row"):
            evaluate(model, **rows, output_dir=tmp_path / "f")


def test_the_test_split_picks_no_checkpoint(make_trainer, catalog, recipe, monkeypatch, capsys):
    both = {"tuning": catalog["validation"], "final": catalog["test"].select(range(2))}
    make_trainer(**BEST, eval_dataset=both, metric_for_best_model="tuning_reward")
    monkeypatch.setattr("negotiation_trl.training.trainer.load_policy", lambda *_: pytest.fail("loaded"))
    with pytest.raises(InputError, match="by the test split"):
        make_trainer(**BEST, eval_dataset=both, metric_for_best_model="final_reward")
    with pytest.raises(InputError, match="by the test split"):  # as early stopping needs it
        make_trainer(eval_dataset=both["final"], metric_for_best_model="reward")
    with pytest.raises(InputError, match="by rows that the model is trained on"):
        make_trainer(**BEST, eval_dataset=catalog["train"].select(range(2)))
    with pytest.raises(SystemExit, match="2"):
        recipe("--eval_strategy steps --save_strategy steps --load_best_model_at_end --output_dir run")
    assert "Set `validation_size`" in capsys.readouterr().err


@pytest.mark.parametrize(
    "shape", [lambda rows: rows, Dataset.to_iterable_dataset, lambda rows: rows.with_transform(lambda batch: batch)]
)
def test_any_changed_row_changes_a_datasets_fingerprint(shape):
    def of(last):
        return fingerprint(shape(Dataset.from_dict({"prompt": ["a"] * 2000, "answer": [b"x"] * 1999 + [last]})))

    assert of(b"x") == of(b"x") != of(b"y")


def test_a_resume_refuses_rows_that_a_sample_would_miss(make_trainer, tmp_path):
    def run(odd, **more):
        rows = Dataset.from_dict({"task": [odd if number % 2 else "a" for number in range(2000)]})
        settings = {"environment": Once, "output_dir": str(tmp_path), "save_strategy": "steps"}
        return make_trainer(train_dataset=rows, **settings, **more)

    run("b").train()
    with pytest.raises(InputError, match="`train_dataset`"):
        run("c", resume_from_checkpoint=True)
    seal = json.loads((path := tmp_path / "checkpoint-1" / "checkpoint.json").read_text())
    del seal["identity"]["catalog"]["whole_digest"]  # as earlier releases wrote it
    path.write_text(json.dumps(seal))
    run("b", max_steps=2).train(resume_from_checkpoint=True)
    assert len(lines(tmp_path / "metrics.jsonl")) == 2


def test_a_run_records_its_rows_adapter_and_functions_and_not_its_seed(make_trainer, catalog):
    def inputs(seed=0, rows=range(4), rank=1, bonus=1.0):
        given = {"train_dataset": catalog["train"].select(rows).shuffle(seed), "game_reward": lambda episode: bonus}
        trainer = make_trainer(**given, **QUICK, seed=seed, peft_config=LoraConfig(r=rank, target_modules=["q_proj"]))
        trainer.evaluate(catalog["validation"].select([0]))
        return json.loads(Path(trainer.args.output_dir, "run.json").read_text())["inputs"]

    first, other = inputs(), inputs(rows=range(1, 5), rank=2, bonus=2.0)
    assert inputs(seed=1) == first
    assert "null" not in json.dumps(first)
    assert [name for name in first if first[name] != other[name]] == ["train_dataset", "adapter", "functions"]


def test_a_run_records_its_held_out_rows_its_opponents_weights_and_what_its_warm_start_began_from(recipe, tmp_path):
    small = "--max_steps 1 --gradient_accumulation_steps 1 --per_device_train_batch_size 8 --max_turns 1"
    small += " --validation_size 1 --num_generations_eval 1 --opponent tiny-coachable"
    recipe(f"{small} --warm_start_steps 1 --warm_start_episodes {CASES} --output_dir run")
    inputs = json.loads((tmp_path / "run" / "run.json").read_text())["inputs"]
    assert (inputs["model"], inputs["opponent_weights"]) == (weights_digest("tiny"), [weights_digest("tiny-coachable")])
    assert [len(inputs["held_out"]["eval"]), len(inputs["warm_start_episodes"])] == [64, 64]


def test_a_run_whose_reward_was_edited_on_the_way_has_no_known_reward(make_trainer, tmp_path, caplog):
    for steps, bonus in [(1, 1.0), (2, 2.0)]:
        settings = {"output_dir": str(tmp_path), "save_strategy": "steps", "resume_from_checkpoint": "auto"}
        make_trainer(**settings, **QUICK, max_steps=steps, game_reward=lambda episode, bonus=bonus: bonus).train()
    assert json.loads((tmp_path / "run.json").read_text())["inputs"]["functions"] == {"game_reward": None}
    assert "`game_reward` is not what it was" in caplog.text
