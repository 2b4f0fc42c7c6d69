"""The study: its arithmetic, its protocol, and that its page says what its log holds."""

import importlib
import math

import numpy as np
import pytest
from support import ROOT, lines, run_command


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize(("target", "cost"), [(0.05, 0), (0.2, 50), (0.3, 100), (0.4, 350), (0.51, math.inf)])
def test_a_reward_is_reached_where_the_curve_first_crosses_it(benchmark, target, cost):
    costs, rewards = np.array([0, 100, 200, 500]), np.array([0.1, 0.3, 0.3, 0.5])
    assert benchmark("study_report").first_reached(costs, rewards, target) == pytest.approx(cost)


def test_the_page_has_the_figures_of_the_committed_log(benchmark):
    report, page = benchmark("study_report"), (ROOT / "docs/study.md").read_text()
    tasks = report.by_task(ROOT / "benchmarks/results/runs.jsonl")
    assert len(tasks) == 3
    for arms in tasks.values():
        assert {tuple(run["settings"]["seed"] for run in runs) for runs in arms.values()} == {(1, 2, 3, 4, 5)}
        assert all(row in page for row in report.table(arms).splitlines()[2:])


@pytest.mark.release
def test_it_tunes_before_anything_sees_the_test_split_and_carries_on(tmp_path):
    log = tmp_path / "runs.jsonl"
    study = ["python", "benchmarks/study.py", "--log", log, "--tasks", "lock", "--arms", "forks", "--seeds"]
    result = run_command(*study, 0)
    assert result.returncode == 0, result.stderr[-4000:]
    assert not any("test" in run for run in lines(log))
    assert " tune " not in run_command(*study, 1).stdout
    assert [(run["phase"], len(run["test"])) for run in lines(log)[-2:]] == [("start", 128), ("test", 128)]


@pytest.mark.slow
def test_the_quick_start_learns_and_its_guard_trusts_the_coach(tmp_path):
    result = run_command("negotiation-trl", "train", "--output_dir", tmp_path)
    assert result.returncode == 0, result.stderr[-4000:]
    before, after = (line["eval_reward"] for line in lines(tmp_path / "eval_metrics.jsonl"))
    assert after >= before + 0.2  # every seed that was tried gained 0.27 or more
    assert lines(tmp_path / "metrics.jsonl")[1]["teacher/trust"] == 1
    assert not (tmp_path / "health.jsonl").exists()
