"""Weights & Biases in its real offline mode."""

import json
import math

import pytest
import wandb
from models import log


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    yield
    wandb.finish()
    wandb.teardown()


def test_a_run_has_a_name_a_group_its_metrics_episodes_and_alerts(make_trainer, tmp_path):
    trainer = make_trainer(report_to="wandb", seed=3, max_steps=2)
    compute_loss = trainer._compute_loss
    trainer._compute_loss = lambda *args: compute_loss(*args) * (math.nan if trainer.state.global_step else 1)
    trainer.train()
    assert (wandb.run.name, wandb.run.group) == ("tiny-sdpo-live-lr0.0001-seed3", "tiny-sdpo-live-lr0.0001")
    last, summary = log(trainer, "metrics")[-1], wandb.run.summary
    assert wandb.run.config["role"] == "buyer"
    for name in ("reward", "memory/host_gb", "products/conflict_rate", "teacher/gap"):
        assert summary[f"train/{name}"] == last[name]
    assert sum(value for name, value in last.items() if name.startswith("products/category/")) == 1
    wandb.finish()

    tables = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("wandb/offline-*/**/episodes*.table.json"))]
    first = log(trainer, "episodes")[0]
    assert [len(table["data"]) for table in tables] == [4, 4]
    assert tables[0]["data"][0][:3] == [1, 0, first["reward"]]
    assert first["product"]["title"] in tables[0]["data"][0][3]
    assert b"warning: non_finite" in next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes()


@pytest.mark.parametrize("call", ["init", "Table"])
def test_its_failure_does_not_end_the_run(make_trainer, monkeypatch, caplog, call):
    def fail(*args, **kwargs):
        raise wandb.errors.CommError("down")

    monkeypatch.setattr(wandb, call, fail)
    trainer = make_trainer(report_to="wandb", max_steps=2, save_strategy="steps", save_steps=1, log_completions=True)
    trainer.train()
    assert len(log(trainer, "metrics")) == 2
    assert "Weights & Biases failed" in caplog.text


def test_it_is_not_started_unless_asked(make_trainer, tmp_path):
    make_trainer().train()
    assert wandb.run is None
    assert not (tmp_path / "wandb").exists()
