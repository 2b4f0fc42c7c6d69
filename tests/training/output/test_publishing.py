import threading

import pytest
import torch
from hub_stand_in import Hub
from huggingface_hub import ModelCard
from models import weights_of
from support import lines

from negotiation_trl.players.local.loading import load_weights

SMALL = "--gradient_accumulation_steps 1 --per_device_train_batch_size 8 --validation_size 1 --max_turns 2"
SMALL += " --num_generations_eval 1"
SAVING = f"{SMALL} --max_steps 2 --output_dir out --save_strategy steps --save_steps 1"
PUSHING = "--push_to_hub --hub_model_id team/buyer --hub_token hf_secret"
pytestmark = pytest.mark.slow


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield hub
    hub.stop()


def test_each_checkpoint_becomes_a_revision_and_the_card_has_the_recipe_and_the_results(recipe, hub, tmp_path):
    recipe(f"{SAVING} {PUSHING} --save_total_limit 1")
    assert list(hub.branches) == ["main", "step-1", "step-2"]
    main, first, second = (weights_of(load_weights(hub.download(name, tmp_path / name))) for name in hub.branches)
    assert torch.equal(main, weights_of(load_weights("out")))
    assert torch.equal(main, second)
    assert not torch.equal(main, first)

    card = ModelCard.load(tmp_path / "main" / "README.md")
    before, after = (line["eval_reward"] for line in lines("out/eval_metrics.jsonl"))
    assert f"| reward | {before:.3f} | {after:.3f} |" in card.text
    assert {"max_turns: 2", "model_name_or_path: tiny", "validation_size: 1"} <= set(card.text.splitlines())
    assert "negotiation-trl" in card.data.tags
    for name, content in (file for files in hub.branches.values() for file in files.items()):
        assert b"hf_secret" not in content
        assert not name.endswith((".jsonl", ".pt"))
    assert not list((tmp_path / "out").glob(".upload-*"))


def test_a_whole_checkpoint_from_the_hub_can_be_resumed(recipe, hub, tmp_path):
    recipe(f"{SAVING} {PUSHING} --hub_strategy all_checkpoints")
    checkpoint = hub.download("step-1", tmp_path / "fetched")
    assert [name for name, content in hub.branches["step-1"].items() if b"hf_secret" in content] == []
    recipe(f"{SAVING} --output_dir again --resume_from_checkpoint {checkpoint}")
    assert torch.equal(weights_of(load_weights("again")), weights_of(load_weights("out")))


def test_a_hub_that_refuses_everything_does_not_end_the_run(recipe, hub, caplog):
    hub.refusing = True
    recipe(f"{SAVING} {PUSHING}")
    assert [line["step"] for line in lines("out/metrics.jsonl")] == [1, 2]
    assert "Uploading out/checkpoint-2 failed" in caplog.text


def test_a_slow_hub_holds_up_no_step_and_keeps_one_checkpoint_on_the_disk(recipe, hub, tmp_path, monkeypatch, caplog):
    answer, evaluated, on_disk = hub.answer, threading.Event(), []

    def slowly(path, body):
        if "/commit/" in path:
            assert evaluated.wait(60)
        return answer(path, body)

    def summary(folder):
        on_disk.extend({path.stat().st_ino for path in (tmp_path / "out").rglob("model.safetensors")})
        evaluated.set()

    hub.answer = slowly
    monkeypatch.setattr("negotiation_trl.run.run.summary", summary)
    (tmp_path / "out/.upload-leftover").mkdir(parents=True)
    recipe(f"{SAVING} {PUSHING} --max_steps 4 --save_total_limit 1")
    assert len(on_disk) == 3  # the one under way, the latest checkpoint, and the final model
    assert list(hub.branches) == ["main", "step-1", "step-4"]
    assert "model.safetensors" in hub.branches["main"]
    assert "step 2 was deleted before it could be uploaded" in caplog.text
    assert not list((tmp_path / "out").glob(".upload-*"))


def test_the_hub_hears_nothing_unless_asked(recipe, hub, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **report: hub.requests.append(report))
    recipe(f"{SAVING} --warm_start_steps 1")
    assert hub.requests == []


def test_a_readme_of_the_users_own_is_not_written_over(recipe, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "README.md").write_text("Mine")
    recipe(f"{SAVING} --max_steps 1")
    assert (tmp_path / "out" / "README.md").read_text() == "Mine"
