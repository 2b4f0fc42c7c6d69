"""A run removes and replaces only what a run wrote."""

from pathlib import Path

import pytest
from models import lora

from negotiation_trl import evaluate
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.players.local.loading import load_tokenizer, load_weights
from negotiation_trl.training.output.model_card import write_model_card

SAVING = {"max_turns": 1, "per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 1}
SMALL = "--max_steps 1 --gradient_accumulation_steps 1 --per_device_train_batch_size 8 --validation_size 1"
SMALL += " --max_turns 1 --num_generations_eval 1 --output_dir out"
LOOKALIKES = [
    *["checkpoint-notes.md", "checkpoint-1-best/model.safetensors", "checkpoint-1/notes.md", "checkpoint-9/notes.md"],
    *["model_old.safetensors", "model_old-00001-of-00002.safetensors", "model.safetensors.bak", "tokenizer_notes.txt"],
    *["completions/mine.parquet", "snapshot_mine/adapter_notes.md", "warm_start/notes.md", "README.md", "report.html"],
]
pytestmark = pytest.mark.slow


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def missing(folder, *names):
    return [name for name in names if not (folder / name).is_file() or (folder / name).read_bytes() != b"mine"]


def test_a_first_run_and_one_that_overwrites_it_keep_the_users_files(recipe, tmp_path, caplog):
    put(tmp_path / "out", *LOOKALIKES)
    flags = f"{SMALL} --warm_start_steps 1 --save_strategy steps --save_steps 1 --save_total_limit 1"
    recipe(f"{flags} --max_steps 2")
    assert [path.name for path in (tmp_path / "out" / "checkpoint-1").iterdir()] == ["notes.md"]
    recipe(f"{flags} --overwrite_output_dir --use_peft --lora_target_modules q_proj")
    assert missing(tmp_path / "out", *LOOKALIKES) == []
    assert not [name for name in ("checkpoint-2", "model.safetensors", "config.json") if Path("out", name).exists()]
    assert "report.html is your own" in caplog.text


def test_keeping_only_the_best_checkpoint_spares_the_users_folders(make_trainer, catalog, tmp_path):
    put(tmp_path / "out", "checkpoint-1-best/model.safetensors")
    best = {"load_best_model_at_end": True, "save_total_limit": 1, "eval_strategy": "steps", "eval_steps": 1}
    best |= {"eval_dataset": catalog["validation"], "num_generations_eval": 1, "learning_rate": 0.0, "max_steps": 2}
    make_trainer(output_dir=str(tmp_path / "out"), **SAVING, **best).train()
    assert sorted(path.name for path in tmp_path.glob("out/checkpoint-*")) == ["checkpoint-1", "checkpoint-1-best"]


@pytest.mark.parametrize(
    "name",
    [
        *["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"],
        *["metrics.jsonl", "run.json", "status.json", "negotiation.json", "checkpoint-5/model.safetensors"],
    ],
)
def test_a_file_whose_name_the_run_needs_is_refused_by_name(make_trainer, tmp_path, monkeypatch, name):
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    put(tmp_path, name)
    with pytest.raises(InputError, match=f"holds {name.partition('/')[0]}, which the run would replace"):
        make_trainer(output_dir=str(tmp_path), overwrite_output_dir=True)
    assert missing(tmp_path, name) == []


def test_adapters_need_no_config_json_and_the_same_tokenizer_is_no_obstacle(make_trainer, tmp_path):
    put(tmp_path, "config.json")
    load_tokenizer("tiny").save_pretrained(tmp_path)
    for _ in range(2):
        trainer = make_trainer(output_dir=str(tmp_path), overwrite_output_dir=True, peft_config=lora(), **SAVING)
        trainer.train()
        trainer.save_model()
    assert missing(tmp_path, "config.json") == []


def test_a_file_that_takes_the_models_name_during_the_run_is_set_aside(make_trainer, tmp_path):
    trainer = make_trainer(output_dir=str(tmp_path), max_turns=1)
    trainer.train()
    put(tmp_path, "config.json")
    trainer.save_model()
    assert [path.read_text() for path in tmp_path.glob("yours-*/config.json")] == ["mine"]
    load_weights(str(tmp_path))


def test_a_folder_named_warm_start_is_not_written_over(recipe, tmp_path, capsys):
    put(tmp_path, "out/warm_start/config.json")
    with pytest.raises(SystemExit):
        recipe(f"{SMALL} --warm_start_steps 1 --overwrite_output_dir")
    assert "which the warm start would replace" in capsys.readouterr().err


def test_a_run_does_not_overwrite_an_evaluation(make_trainer, tmp_path):
    evaluate("scripted", "scripted", "demo", episodes=1, output_dir=tmp_path)
    with pytest.raises(InputError, match="holds an evaluation"):
        make_trainer(output_dir=str(tmp_path), overwrite_output_dir=True)


@pytest.mark.parametrize("name", ["episodes.jsonl", "baselines.jsonl", "eval.json"])
def test_an_evaluation_does_not_overwrite_what_no_evaluation_wrote(tmp_path, name):
    put(tmp_path, name)
    with pytest.raises(InputError, match=f"holds {name}, which an evaluation would replace"):
        evaluate("scripted", "scripted", "demo", episodes=1, output_dir=tmp_path, overwrite=True)
    assert missing(tmp_path, name) == []


def test_a_report_does_not_replace_a_page_of_the_users_own(tmp_path, capsys):
    put(tmp_path, "report.html")
    evaluate("scripted", "scripted", "demo", episodes=1, output_dir=tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path)])
    assert missing(tmp_path, "report.html") == []
    assert "--output" in capsys.readouterr().err


def test_a_readme_that_names_the_package_and_a_card_that_was_edited_stay(tmp_path):
    card, readme = (
        "---\ntags:\n- negotiation-trl\n---\n\nStep {}.\n\nWith negotiation-trl 1.0.\n",
        tmp_path / "README.md",
    )
    readme.write_text(card.format(0))  # as an earlier release wrote it
    for step in (1, 2):
        write_model_card(tmp_path, card.format(step))
        assert readme.read_text().startswith(card.format(step))
    for text in (
        readme.read_text().replace("Step", "My step"),
        readme.read_text() + "Notes.",
        "Needs:\n- negotiation-trl\n",
    ):
        readme.write_text(text)
        write_model_card(tmp_path, card.format(3))
        assert readme.read_text() == text
