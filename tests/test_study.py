"""The study of the coach: its arithmetic, its controls, and that its page says what its log holds."""

import importlib
import math

import numpy as np
import pytest
from support import ROOT, lines, run_command

AMAZON = ROOT.parent / "shared" / "amazon-history-price"


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("study_report")


@pytest.mark.parametrize(("target", "episodes"), [(0.05, 0), (0.2, 50), (0.3, 100), (0.4, 350), (0.51, math.inf)])
def test_a_reward_is_reached_where_the_curve_first_crosses_it(report, target, episodes):
    costs, rewards = np.array([0, 100, 200, 500]), np.array([0.1, 0.3, 0.3, 0.5])
    assert report.first_reached(costs, rewards, target) == pytest.approx(episodes)


def test_the_page_has_the_figures_of_the_committed_log(report):
    runs, page = lines(ROOT / "benchmarks" / "results" / report.LOG), (ROOT / "docs" / "study.md").read_text()
    for start in (run for run in runs if run["phase"] == "start"):
        table = report.results_table(start, report._by_arm(runs, "test", start["seller"]))
        for row in table.replace("-", "\u2212").splitlines()[2:]:
            assert row.partition(" | ")[2] in page


@pytest.mark.release
def test_it_tunes_before_anything_sees_the_test_split_and_carries_on(tmp_path):
    rows = [f"Lamp,{100 + 10 * number},{40 + number}" for number in range(24)]
    (tmp_path / "lamps.csv").write_text("\n".join(["title,list_price,cost", *rows]))
    study = ["python", "benchmarks/study.py", "--output-dir", tmp_path, "--catalog", tmp_path / "lamps.csv"]
    study += ["--arms", "regret", "--sellers", "scripted", "--seeds", 1, "--steps", 1, "--validation-size", 2]
    tuned = run_command(*study, "--tune-only")
    assert {run["phase"] for run in lines(tmp_path / "runs.jsonl")} == {"tune"}, tuned.stderr[-4000:]
    finished = run_command(*study)
    assert "tune regret" not in finished.stdout
    reward = np.mean(lines(tmp_path / "runs.jsonl")[-1]["test"])
    assert f"| regret | {reward:.3f} [" in (tmp_path / "results.md").read_text()


def rewards_of(folder, *flags):
    """Before and after training."""
    result = run_command("negotiation-trl", "train", "--output_dir", folder, *flags)
    assert result.returncode == 0, result.stderr[-4000:]
    return [line["eval_reward"] for line in lines(folder / "eval_metrics.jsonl")]


@pytest.mark.slow
def test_the_quick_start_beats_itself_without_the_teacher(tmp_path):
    seed = ["--seed", 31]  # the first of those in docs/results.md
    _, coached = rewards_of(tmp_path / "coach", *seed)
    _, plain = rewards_of(tmp_path / "grpo", *seed, "--sdpo_lambda", 1, "--sdpo_lambda_final", 1)
    assert coached >= plain + 0.02
    assert not (tmp_path / "coach" / "health.jsonl").exists()


@pytest.mark.release
@pytest.mark.skipif(not AMAZON.is_dir(), reason="it needs the Amazon catalogue in ../shared")
def test_with_the_teachers_settings_left_alone_50_steps_of_tiny_gain(tmp_path):
    config = ROOT / "benchmarks" / "trials" / "default_teacher.yaml"
    before, after = rewards_of(tmp_path, "--config", config, "--catalog", AMAZON, "--seed", 2)
    assert after >= before + 0.08
