"""The scripts that measure a step's speed and a method's learning, at their smallest."""

import json

import pytest
from support import ROOT, run_command


def test_a_speedup_is_how_many_of_our_steps_fit_into_the_baselines(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("sys.argv", ["step.py", "--quick", "--json"])
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    import step

    for arm, seconds in {"plain": 12, "ours": 3, "trl": 5, "ours_grpo": 2}.items():
        figures = {"seconds": seconds, "update_tokens": 1, "distinct_tokens": 1, "peak_megabytes": 1}
        monkeypatch.setitem(step.ARMS, arm, lambda setting, figures=figures: figures)
    step.main()
    ratios = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (ratios["speedup_vs_plain"], ratios["speedup_vs_trl"]) == (4, 2.5)


@pytest.mark.slow
def test_the_quick_benchmark_counts_the_tokens_of_its_workload_and_none_is_computed_twice():
    # benchmarks/workload.py has 8 episodes of 4 turns, and its template puts a token before and after each message.
    opening = (300 + 2) + (600 + 2) + 1  # the system prompt, the product and the reply's header
    turn = 60 + 1 + (50 + 2) + 1  # a reply, its end, the seller's answer and the next header
    rows = [opening + earlier * turn + 60 for earlier in range(4)]
    plain = 8 * (sum(rows) + sum(row + 400 for row in rows))  # the teacher's rows hold the feedback too
    students = opening + 8 * (3 * turn + 59)  # nothing is predicted from a last token
    distinct = students + 8 * 4 * (400 + 2 + 59)  # the teacher branches off at the end of each user message

    result = run_command("python", "benchmarks/step.py", "--quick", "--json")
    assert result.returncode == 0, result.stderr[-4000:]
    figures = json.loads(result.stdout.splitlines()[-1])
    arms = figures["arms"]
    # Random replies may begin with the same token, or end with the end token.
    expected = {"plain": plain, "trl": 8 * rows[-1], "ours": distinct, "ours_grpo": students}
    assert {name: arm["update_tokens"] for name, arm in arms.items()} == pytest.approx(expected, rel=0.002)
    assert arms["plain"]["distinct_tokens"] == pytest.approx(distinct, rel=0.002)  # both did the same work
    assert figures["tokens_vs_plain"] == pytest.approx(0.22, abs=0.005)
    assert figures["token_overhead"] == 1
    assert {"speedup_vs_plain", "speedup_vs_trl"} <= figures.keys()


@pytest.mark.slow
def test_a_gpu_recipes_step_is_timed_in_miniature(tmp_path):
    small = "--num_generations 2 --per_device_train_batch_size 2 --gradient_accumulation_steps 1 --bf16 false"
    small += " --dtype float32 --max_completion_length 16 --max_turns 2"
    result = run_command("python", "benchmarks/gpu_step.py", tmp_path / "model", "--toy", "--worst", *small.split())
    assert result.returncode == 0, result.stderr[-4000:]
    figures = json.loads(result.stdout.splitlines()[-1])
    assert min(figures[f"seconds/{phase}"] for phase in ("play", "update")) > 0
