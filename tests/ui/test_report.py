import json
import os
import re
import shutil
import socket
import sys

import pytest
import torch
from made_up_runs import forked_group, group_at, make_run, make_seed, make_two_arms, set_status
from support import ROOT, deal_at, lines, negotiate, run_command

from negotiation_trl import cli, evaluate
from negotiation_trl.errors import InputError
from negotiation_trl.evaluation.compare import compare
from negotiation_trl.games.logs import to_record
from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.storage.files import append_json_lines, write_json
from negotiation_trl.training.callbacks.diagnostics import sampled_indices
from negotiation_trl.ui.report.episodes import show, tree_of
from negotiation_trl.ui.report.page import Report
from negotiation_trl.ui.report.run import curves


def runs_in(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text())[1])["runs"]


def test_a_run_ends_with_a_report_of_its_gain_its_baselines_and_its_credit(make_trainer, catalog, capsys, tmp_path):
    trainer = make_trainer(
        eval_dataset=catalog["validation"], eval_on_start=True, opponent="scripted", num_iterations=2, max_steps=2
    )
    trainer.train()
    assert f"The report is {tmp_path / 'run-0/report.html'}" in capsys.readouterr().out
    trainer.evaluate()
    (run,) = runs_in(tmp_path / "run-0/report.html")
    (result,) = run["results"]
    before, after = (line["eval_reward"] for line in lines(tmp_path / "run-0/eval_metrics.jsonl"))
    assert [bar["label"] for bar in result["bars"]] == ["before", "after step 2", "scripted:linear", "scripted:naive"]
    assert [result["bars"][0]["mean"], result["gain"]["mean"]] == pytest.approx([before, after - before])
    assert run["status"] == {"state": "finished", "done": 2, "total": 2, "unit": "steps"}

    logged, episodes = lines(tmp_path / "run-0/credit.jsonl"), lines(tmp_path / "run-0/episodes.jsonl")
    rewards = [each["reward"] for each in episodes[:4]]
    assert sorted(rewards[each["index"]] for each in logged) == [min(rewards), max(rewards)]
    for each in logged:
        written = [turn["text"] for turn in episodes[each["index"]]["turns"] if turn["role"] == "buyer"]
        assert ["".join(turn).removesuffix("<|end|>") for turn in each["tokens"]] == written
        assert each["feedback"].startswith("Hindsight")
    assert sum(bool(each["credit"]) for group in run["groups"] for each in group["episodes"]) == 2


def test_the_logged_credit_is_the_gap_of_a_direct_computation(make_trainer):
    trainer, model = make_trainer(sdpo_clip=0.5), load_weights("tiny")
    trainer.train()

    def logprobs(turn):
        logits = model(torch.tensor([turn.context + turn.reply[:-1]])).logits[0, len(turn.context) - 1 :]
        return logits.log_softmax(-1)[range(len(turn.reply)), turn.reply]

    logged = lines(f"{trainer.args.output_dir}/credit.jsonl")[-1]
    episode = trainer._buffered_inputs[0]["experience"][logged["index"]]
    for credits, plain, informed in zip(logged["credits"], episode.turns, episode.teacher_turns, strict=True):
        assert credits == pytest.approx((logprobs(informed) - logprobs(plain)).clamp(-0.5, 0.5).tolist(), abs=1e-3)


@pytest.mark.parametrize("steps", [1, 25, 26, 10_000])
def test_the_credit_sample_is_bounded(steps):
    sampled = [step for step in range(1, steps + 1) if sampled_indices(step, steps, [0.5, None, 1.0, 0.0]) == {2, 3}]
    assert (sampled[0], sampled[-1], len(sampled) <= 26) == (1, steps, True)


def test_an_evaluation_ends_with_a_report_that_agrees_with_its_figures(tmp_path):
    reward = evaluate("scripted", "scripted", "demo", episodes=2, output_dir=tmp_path)["metrics"]["reward"]
    bars = {bar["label"]: bar for bar in runs_in(tmp_path / "report.html")[0]["results"][0]["bars"]}
    for label in ("evaluated", "scripted:linear"):  # which is the same buyer, on the same seeds
        assert {key: bars[label][key] for key in reward} == pytest.approx(reward)


def test_no_baseline_is_played_against_a_server(server, tmp_path, catalog):
    evaluate("scripted", server.url, catalog["validation"], episodes=1, max_turns=1, output_dir=tmp_path)
    assert len(server.bodies) == 4


def test_a_growing_log_is_followed_through_half_lines_and_a_resume(tmp_path):
    log = make_run(tmp_path / "run") / "episodes.jsonl"
    report, whole, line = Report([log.parent]), log.read_bytes(), json.dumps(group_at(3, 3)[0]).encode()

    def shown(content):
        log.write_bytes(content)
        (run,) = report.data()["runs"]
        return run["episodes"], run["groups"][0]["step"]

    assert shown(whole + line[:40]) == (6, 2)
    assert shown(whole + line + b"\n") == (7, 3)
    assert shown(whole + line.replace(b'"step": 3', b'"step": 4').replace(b"DEAL", b"deal") + b"\n") == (7, 4)
    assert shown(whole) == shown(whole.replace(b"\n", b"\r")) == shown(whole.replace(b"\n", b"\r\n")) == (6, 2)
    with pytest.raises(InputError, match=r"episodes.jsonl, byte \d+: not valid JSON"):
        shown(whole + line + b"\n" + line[:40] + b"\n")
    assert shown(whole + line + b"\n") == (7, 3)  # once it is mended


def test_a_run_that_was_killed_is_not_said_to_be_running(tmp_path):
    folder = make_run(tmp_path / "run")
    write_json(
        folder / "status.json", {"state": "running", "step": 2, "max_steps": 9, "time": 0, "seconds_per_step": 5}
    )
    assert Report([folder]).data()["runs"][0]["status"]["state"] == "silent"


@pytest.mark.parametrize(
    ("host", "pid", "state"),
    [(None, os.getpid(), "running"), (None, 2**22 + 1, "silent"), ("elsewhere", 2**22 + 1, "running")],
    ids=["alive", "gone", "on_another_machine"],
)
def test_one_missed_heartbeat_is_enough_once_the_process_is_gone(tmp_path, host, pid, state):
    set_status(folder := make_run(tmp_path / "run"), 2, ago=20, host=host or socket.gethostname(), pid=pid)
    assert Report([folder]).data()["runs"][0]["status"]["state"] == state


@pytest.mark.parametrize(
    ("role", "replies", "broke", "price"),
    [
        ("buyer", ["[BUY] $95"], "[BUY] $95 is over the budget of $80", 95),
        ("buyer", ["[BUY] $50", "[SELL] $90", "[DEAL] $90"], "[DEAL] $90 is over the budget of $80", 90),
        (
            "buyer",
            ["[BUY] $50", "[SELL] $70", "[DEAL] $60"],
            "[DEAL] $60 accepts what was not on the table",
            60,
        ),
        ("buyer", ["[SELL] $50"], "[SELL] $50 is the other side's move", 50),
        ("buyer", ["Hello"], "no action could be read", None),
        ("buyer", ["[BUY] $50", *["[SELL] $30"] * 6], "[SELL] $30 is below the cost of $40", 30),
        ("seller", ["[BUY] $20", "[SELL] $30"], "[SELL] $30 is below the cost of $40", 30),
        ("seller", ["[BUY] $50", "[DEAL] $60"], "[DEAL] $60 accepts what was not on the table", 60),
    ],
)
def test_an_invalid_reply_is_shown_with_the_rule_that_it_broke(role, replies, broke, price):
    last = show(to_record(negotiate(*replies, role=role)))["turns"][-1]
    assert (last["broke"], last.get("refused_price")) == (broke, price)


def test_a_persons_games_in_the_two_roles_are_not_averaged_together(tmp_path):
    episodes = [deal_at(50), negotiate("[BUY] $50", "[DEAL] $50", role="seller"), deal_at(60)]
    append_json_lines(tmp_path / "episodes.jsonl", map(to_record, episodes))
    (run,) = Report([tmp_path]).data()["runs"]
    means = {result["dataset"]: result["bars"][0]["mean"] for result in run["results"]}
    assert means == {"as the buyer": (0.75 + 0.5) / 2, "as the seller": 0.25}


def test_several_runs_are_compared_as_the_command_compares_them(tmp_path):
    folders = [*make_two_arms(tmp_path), make_seed(tmp_path / "other", 1, [0.5, 0.5])]
    _, fast, other = Report(folders).data()["comparison"]["results"]
    assert fast["difference"] == compare(folders[:6]).arms[1].difference
    assert other["difference"] is None
    assert other["obstacle"].startswith("their products differ")


def test_a_dead_run_names_the_checkpoint_that_it_has(tmp_path):
    set_status(folder := shutil.copytree(ROOT / "tests/data/format_2/run", tmp_path / "run"), 1, ago=900)
    assert Report([folder]).data()["runs"][0]["status"]["checkpoint"] == "checkpoint-1"
    (folder / "checkpoint-1/optimizer.pt").unlink()
    assert Report([folder]).data()["runs"][0]["status"]["checkpoint"] is None


def test_a_run_that_scores_both_roles_has_a_result_for_each(tmp_path):
    folder = make_seed(tmp_path / "run", 1, [0.5])
    sales = {
        step: negotiate(f"[BUY] ${price}", f"[DEAL] ${price}", role="seller") for step, price in [(0, 50), (9, 70)]
    }
    records = [to_record(each, step=step, dataset="eval", group=0) for step, each in sales.items()]
    append_json_lines(folder / "eval_episodes.jsonl", records)
    (run,) = Report([folder]).data()["runs"]
    means = {result["dataset"]: [bar["mean"] for bar in result["bars"]] for result in run["results"]}
    assert means == {"eval, as the buyer": [0, 0.5], "eval, as the seller": [0.25, 0.75]}
    assert len({group["id"] for group in run["groups"]}) == 4


def test_nothing_is_shown_of_a_teacher_that_was_not_run(tmp_path):
    idle = {"step": 2, "group": 1, "index": 0, "feedback": "", "tokens": [["a", "b"]], "credits": [[None, 0.0]]}
    append_json_lines((folder := make_run(tmp_path / "run")) / "credit.jsonl", [idle])
    (run,) = Report([folder]).data()["runs"]
    shown = [each["credit"]["credits"] for group in run["groups"] for each in group["episodes"] if each["credit"]]
    assert shown == [[[None, 0.5, -1.25], None]]
    logged = [{"step": step, "teacher/gap": gap, "teacher/credit_size": gap} for step, gap in [(1, 0.0), (2, 0.25)]]
    assert curves(logged)["teacher/gap"] == {"x": [2], "y": [0.25]}


def test_the_coachs_advice_is_in_the_unit_of_the_move_that_it_stands_beside():
    advice = "A better move here is to offer 75% of your budget: [BUY] $60"
    (episode := negotiate()).submit("Action: [BUY] $40", written="Action: [BUY] 50%")
    episode.submit("Action: [QUIT]")
    shown = show(to_record(episode) | {"coach": [{"regret": 0.1, "advice": advice}]}, {"feedback": advice})
    turn = shown["turns"][0]
    assert (turn["action"], turn["coach"]["advice"]) == ("[BUY] $40", "A better move here is [BUY] $60")
    assert (turn["written"], shown["credit"]["feedback"].rpartition(": ")[2]) == ("[BUY] 50%", "[BUY] 75%")


def outline(branches):
    return [(each["episodes"], each["from"], each["to"], outline(each["branches"])) for each in branches]


def test_a_group_is_a_tree_of_its_forks_whatever_the_log_says():
    def tree(records):
        return outline(tree_of([show(each) | {"index": at} for at, each in enumerate(records)]))

    later = [([1], 2, 3, []), ([2], 2, 3, [])]
    assert tree(forked_group(1, 0)) == [([0, 1, 2], 0, 1, [([0], 1, 2, []), ([1, 2], 1, 2, later)]), ([3], 0, 1, [])]
    messages = [{"role": role, "content": "x"} for role in ("user", "assistant", "user", "assistant")]
    forks = [{"of": 9, "at": 1}, {"of": 0, "at": 7}, {"of": 2, "at": 1}]  # of none, past its end, and of itself
    transcripts = [{"messages": messages, "opening": 1, "reward": None, "fork": fork} for fork in forks]
    assert tree(transcripts) == [([0, 1], 0, 2, [([0], 2, 2, []), ([1], 2, 2, [])]), ([2], 0, 2, [])]


def test_a_long_curve_keeps_its_mean():
    (points,) = curves([{"step": step, "reward": step % 2, "loss": 1} for step in range(1, 601)]).values()
    assert (len(points["x"]), set(points["y"])) == (300, {0.5})


def test_a_folder_with_no_run_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["report", str(tmp_path)])
    assert "holds no run or evaluation" in capsys.readouterr().err


@pytest.mark.slow
def test_a_hundred_thousand_episodes_give_a_small_report_in_little_memory():
    result = run_command(sys.executable, "benchmarks/report.py")
    measured = json.loads(result.stdout)
    assert measured["episodes"] == 100_000 > measured["shown"] > 500
    assert measured["file_mb"] <= 10
    assert measured["peak_memory_mb"] <= 500
