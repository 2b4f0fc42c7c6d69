import csv
import re
import shutil
from math import hypot
from statistics import fmean

import pytest
from made_up_runs import make_seed, make_two_arms, set_status
from support import lines

from negotiation_trl import evaluate
from negotiation_trl.cli import main
from negotiation_trl.environments.hosted import Transcript
from negotiation_trl.errors import InputError
from negotiation_trl.evaluation.compare import compare
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.scripts import SUITE
from negotiation_trl.players.folders import weights_digest
from negotiation_trl.storage.files import append_json_lines, write_json
from negotiation_trl.storage.formats import EVALUATION

PRODUCTS = [product.to_row() for product in demo_products(30)]


@pytest.fixture
def evaluated(tmp_path):
    def run(name, **settings):
        defaults = {"buyer": "scripted", "seller": "scripted", "catalog": PRODUCTS[:3], "episodes": 1}
        evaluate(**defaults | settings, output_dir=tmp_path / name)
        return tmp_path / name

    return run


def test_differences_are_paired(evaluated):
    many = {"catalog": [product.to_row() for product in demo_products(128)]}
    first = evaluated("a", **many)
    copy = shutil.copytree(first, first.with_name("b"))
    linear, twin, reseeded = compare([first, copy, evaluated("c", seed=1, **many)]).evaluations
    difference, alone = reseeded.difference["reward"], reseeded.metrics["reward"]
    assert twin.difference["reward"] == {"mean": 0, "low": 0, "high": 0}
    assert difference["mean"] == pytest.approx(alone["mean"] - linear.metrics["reward"]["mean"])
    assert 0 < difference["high"] - difference["low"] < alone["high"] - alone["low"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_turns": 3}, "games differ: game.max_turns is 6 in one and 3 in the other"),
        ({"persona": "begging"}, "seller.persona is 'neutral' in one and 'begging'"),
        ({"catalog": PRODUCTS[1:3]}, "products differ: products.count is 3 in one and 2"),
        ({"catalog": [PRODUCTS[0] | {"cost": 1}, *PRODUCTS[1:3]]}, "products differ: products.digest differs"),
    ],
)
def test_other_games_or_products_are_refused_with_the_reason(evaluated, settings, reason):
    with pytest.raises(InputError, match=reason):
        compare([evaluated("a"), evaluated("b", **settings)])


def test_a_folder_without_a_whole_evaluation_is_refused(evaluated, tmp_path):
    first, second = evaluated("a"), evaluated("b")
    with pytest.raises(InputError, match=r"has no eval\.json"):
        compare([first, tmp_path])
    (second / "episodes.jsonl").write_text("")
    with pytest.raises(InputError, match="logs 0 of its 3 episodes"):
        compare([first, second])


def test_each_format_holds_the_same_difference_and_keeps_names_as_text(evaluated, capsys):
    folders = [evaluated("base", catalog=PRODUCTS), evaluated("=a|<b>", buyer="scripted:naive", catalog=PRODUCTS)]
    difference = compare(folders).evaluations[1].difference["reward"]
    printed = {}
    for style in ("table", "markdown", "csv"):
        main(["compare", *map(str, folders), "--format", style])
        printed[style] = capsys.readouterr().out
    cell = "{mean:+.3f} [{low:+.3f}, {high:+.3f}]".format(**difference)
    assert f"{cell} *" in printed["table"]
    assert cell in printed["markdown"]
    assert r"| =a\|\<b\> |" in printed["markdown"]
    row = list(csv.DictReader(printed["csv"].splitlines()))[1]
    assert (row["evaluation"], float(row["difference_low"])) == ("'=a|<b>", difference["low"])


def test_runs_that_differ_only_in_their_seed_are_one_arm(tmp_path, capsys):
    folders = make_two_arms(tmp_path)
    slow, fast = compare(folders[::3] + folders[1::3] + folders[2::3]).arms
    assert [slow.name, list(fast.members)] == ["slow (3 seeds)", ["fast-1", "fast-2", "fast-3"]]
    assert [slow.metrics["reward"]["mean"], fast.metrics["reward"]["mean"]] == pytest.approx([0.3, 0.7])
    # The products cancel, which leaves a t interval of 4 degrees of freedom, with a deviation of 0.1 in each arm.
    margin = 2.7764 * 0.1 * (2 / 3) ** 0.5
    assert list(fast.difference["reward"].values()) == pytest.approx([0.4, 0.4 - margin, 0.4 + margin], abs=1e-4)

    main(["compare", *map(str, folders)])
    printed = " ".join(capsys.readouterr().out.split())
    for words in ("+0.400 [+0.173, +0.627] *", "learning_rate 0.001 0.01", "slow pools slow-1, slow-2, slow-3,"):
        assert words in printed
    assert "output_dir" not in printed


def test_one_recipe_alone_gets_its_interval(tmp_path, capsys):
    main(["compare", *map(str, make_two_arms(tmp_path)[:3]), "--format", "markdown"])
    ((low, high),) = re.findall(r"\| reward \| slow \(3 seeds\) \| 0.300 \[(.+), (.+)\] \|\n", capsys.readouterr().out)
    margin = hypot(1.96 * 0.0816 / 129**0.5, 4.303 * 0.1 / 3**0.5)  # of the products, and of the seeds
    assert [float(low), float(high)] == pytest.approx([0.3 - margin, 0.3 + margin], abs=1e-3)


def test_an_arms_gain_is_paired_within_each_seed(tmp_path):
    folders = [make_seed(tmp_path / f"a{seed}", seed, [seed / 10 + 0.25] * 128, start=seed / 10) for seed in (1, 2, 3)]
    (arm,) = compare(folders).arms
    assert list(arm.metrics["reward/gain"].values()) == pytest.approx([0.25] * 3)
    assert arm.metrics["reward"]["high"] > 0.45 + 0.2


def test_a_seed_is_not_counted_twice(tmp_path):
    first, second, *_ = make_two_arms(tmp_path)
    comparison = compare([first, second, shutil.copytree(first, tmp_path / "copy")])
    assert [arm.name for arm in comparison.arms] == ["slow (2 seeds)", "copy (1 seed)"]
    assert "copy has the recorded settings and the seed of slow-1, so they are not pooled." in comparison.notes


def test_a_seed_that_is_behind_is_left_out_unless_it_was_stopped_for_its_health(tmp_path):
    folders = [make_seed(tmp_path / "a1", 1, [0.5, 0.5]), make_seed(tmp_path / "a2", 2, [0.1, 0.1], 3, "running")]
    comparison = compare(folders)
    assert comparison.arms[0].metrics["reward"]["mean"] == pytest.approx(0.5)
    assert "a2 has not finished and is behind the other seeds, so it is left out." in comparison.notes
    set_status(folders[1], 3, "stopped", cause="health")
    comparison = compare(folders)
    assert comparison.arms[0].metrics["reward"]["mean"] == pytest.approx(0.3)
    assert "The result of a2 is that of step 3." in comparison.notes


@pytest.mark.parametrize(
    ("rewards", "config", "reason"),
    [([0.5] * 3, {}, "products differ: products.count is 2"), ([0.5] * 2, {"opponent": "tiny"}, "their sellers")],
)
def test_runs_with_other_products_or_opponents_are_refused(tmp_path, rewards, config, reason):
    with pytest.raises(InputError, match=f"{reason}.*compare the evaluations"):
        compare([make_seed(tmp_path / "a", 1, [0.5] * 2), make_seed(tmp_path / "b", 2, rewards, **config)])


def test_a_run_needs_a_held_out_result_and_another_run(tmp_path, evaluated):
    first, second, *_ = make_two_arms(tmp_path)
    with pytest.raises(InputError, match=r"slow-1 is a training run and .*script an evaluation"):
        compare([evaluated("script"), first])
    (second / "eval_episodes.jsonl").unlink()
    with pytest.raises(InputError, match="slow-2 has played no held-out episodes"):
        compare([first, second])


def test_evaluations_are_pooled_by_the_runs_of_their_models_and_keep_their_own_rows(tmp_path, evaluated, capsys):
    def of_model(run, name, **settings):
        """A script plays in its place."""
        (run / "model.safetensors").write_text(run.name)
        stored = EVALUATION.read(folder := evaluated(name, **settings))
        stored["settings"]["buyer"] = {"name": run.name, "weights_digest": weights_digest(str(run))}
        write_json(folder / "eval.json", stored)
        return folder

    runs = make_two_arms(tmp_path)
    folders = [
        of_model(runs[0], "e1"),
        of_model(runs[1], "e2"),
        of_model(runs[1], "e3", seed=1),
        of_model(runs[3], "f"),
    ]
    comparison = compare(folders)
    e1, e2, e3, _ = (each.metrics["reward"]["mean"] for each in comparison.evaluations)
    assert comparison.arms[0].metrics["reward"]["mean"] == pytest.approx((e1 + (e2 + e3) / 2) / 2)
    assert ["learning_rate", "0.001", "0.01"] in comparison.settings

    capsys.readouterr()
    main(["compare", *map(str, folders), "--format", "csv"])
    rows = [row for row in csv.DictReader(capsys.readouterr().out.splitlines()) if row["metric"] == "reward"]
    assert [row["evaluation"] for row in rows] == ["e1", "e2", "e3", "f", "e (2 seeds)", "f (1 seed)"]

    (runs[0] / "model.safetensors").write_text("trained again")
    assert "e1 (1 seed)" in [arm.name for arm in compare(folders).arms]


def test_the_suite_is_compared_by_opponent_and_by_each_arms_worst_case(evaluated):
    common = {"seller": "scripted:suite", "catalog": PRODUCTS[:5]}
    folders = [evaluated(f"linear-{seed}", seed=seed, **common) for seed in (1, 2)]
    folders.append(evaluated("naive", buyer="scripted:naive", **common))

    def worst(folders):
        records = [each for folder in folders for each in lines(folder / "episodes.jsonl")]
        return min(fmean(each["reward"] for each in records if each["opponent"] == name) for name in SUITE)

    comparison = compare(folders)
    linear, naive = comparison.arms
    assert linear.metrics["reward/worst_case"]["mean"] == pytest.approx(worst(folders[:2]))
    assert naive.difference["reward/worst_case"]["mean"] == pytest.approx(worst(folders[2:]) - worst(folders[:2]))
    for name, part in EVALUATION.read(folders[2])["by_opponent"].items():
        assert comparison.evaluations[2].metrics[f"reward/{name}"] == pytest.approx(part["metrics"]["reward"])


def test_rewards_from_a_function_that_was_edited_are_refused(evaluated):
    folders = [
        evaluated(name, game_reward=reward)
        for name, reward in {"a": lambda episode: 0.5, "b": lambda episode: 1.0}.items()
    ]
    with pytest.raises(InputError, match="their reward functions differ"):
        compare(folders)


def test_runs_on_a_task_of_ones_own_are_compared_on_the_same_prompts_only(tmp_path):
    def run(name, seed, reward, prompts=("One", "Two")):
        (log := make_seed(tmp_path / name, seed, [0]) / "eval_episodes.jsonl").unlink()
        for group, prompt in enumerate(prompts):
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "Hm."}]
            append_json_lines(log, [Transcript(0, messages, 1, [reward], reward).record(step=9, group=group)])
        return log.parent

    first = run("a1", 1, 0.25)
    (arm,) = compare([first, run("a2", 2, 0.75)]).arms
    assert (arm.seeds, arm.metrics["reward"]["mean"], arm.metrics["reward/gain"]["mean"]) == (2, 0.5, None)
    with pytest.raises(InputError, match="their rows differ"):
        compare([first, run("b", 3, 0.5, prompts=("One", "Three"))])
