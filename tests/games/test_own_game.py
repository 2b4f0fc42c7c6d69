"""A user's game: what it gets for five methods and for `legal`, and what its author is told of a mistake."""

import io
import json
import pickle
import re
from statistics import fmean

import pytest
import yaml
from lease import ROWS, Lease, ListedLease
from models import log
from serving import serving
from stand_in import completion
from support import ROOT, error_of, lines

from negotiation_trl import Action, Form, Game, OpenEnvClient, Reply, evaluate, load_catalog
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.registry import make_game, replay
from negotiation_trl.games.splits import Reading
from negotiation_trl.ui.report.page import Report

CSV = "most,least\n" + "".join(f"{row['most']},{row['least']}\n" for row in ROWS)


@pytest.fixture
def rows(tmp_path):
    (path := tmp_path / "leases.csv").write_text(CSV)
    return str(path)


def changed(base=Lease, **methods):
    return type("Changed", (base,), methods | {"__module__": __name__})


def played(game, *actions):
    setup = make_game(game)
    episode = setup.begin(setup.scenario(ROWS[0]))
    for action in actions:
        episode.submit(f"Action: {action}")
    return episode


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace(",", " ; ").replace("0\n", "0,0\r\n") + ";\r\n"),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("a.yaml", yaml.safe_dump(ROWS)),
    ],
    ids=["csv", "european", "jsonl", "yaml"],
)
def test_a_row_is_one_scenario_from_any_file_and_through_a_dataset(name, text, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    game = make_game(Lease)
    read = game.catalog.read(tmp_path / name, Reading())
    assert [each.value for each in read] == ROWS
    loaded = [game.scenario(row) for split in load_catalog(tmp_path / name, game=Lease).values() for row in split]
    assert ({*loaded}, len(loaded)) == ({*read}, len(ROWS))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('"1,400",5', "thousands or a fraction"),
        ("Total,5", "totals"),
        ("inf,5", "Out of range"),
        ("1,2,3", "more cells"),
    ],
)
def test_a_row_that_could_be_misread_is_refused(row, message, tmp_path):
    (tmp_path / "a.csv").write_text(CSV + row)
    with pytest.raises(InputError, match=f"row 13: .*{message}"):
        load_catalog(tmp_path / "a.csv", game=Lease)


def test_terms_that_do_not_print_as_they_are_read_are_heard_as_written():
    episode = played(Lease, "**[propose]:** rent 70, pets yes", "[DEAL]")
    assert str(episode.public[0][1]) == "Action: [PROPOSE] rent 70, pets yes"
    assert (episode.deal, episode.reward) == ((70, True), 0.35)
    assert pickle.loads(pickle.dumps(episode)) == replay(json.loads(json.dumps(to_record(episode)))) == episode


@pytest.mark.parametrize(
    ("action", "outcome"),
    [
        ("[PROPOSE] 0", "deal"),
        ("[PROPOSE] {}", "deal"),
        ("[PROPOSE] -1", "buyer_broke_rule"),
        ("[PROPOSE] NaN", "buyer_broke_rule"),
        (f"[PROPOSE] {'9' * 400}", "buyer_broke_rule"),
        ('[PROPOSE] "dear"', "buyer_broke_rule"),
        (f"[PROPOSE] {'[' * 5000}", "buyer_format"),
        ("[PROPOSE] cheap", "buyer_format"),
    ],
    ids=lambda value: value[:16],
)
def test_terms_may_be_falsy_and_none_that_a_careless_game_reads_end_a_run(action, outcome):
    game = changed(
        read=lambda self, state, text: Action.parse(text, json.loads),
        slip=lambda self, state, action: None,
        worth=lambda self, state, deal, role: (deal or 0) + 1 / ((deal or 0) + 1),
    )
    episode = played(game, action, *["[DEAL]"] * (outcome == "deal"))
    record = to_record(episode)
    assert (record["outcome"], record["reward"]) == (outcome, 1 if outcome == "deal" else -1)
    assert (record["deal"] is not None) == (outcome == "deal")


def listing(*offers):
    return {"legal": lambda self, state: offers}


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"worth": Game.worth}, "lacks worth"),
        ({"read": lambda self, text: None}, r"Write `def read\(self, state, text\)`"),
        ({"__init__": lambda self: None}, r"def __init__\(self, rules, options\)"),
        ({"scenario": lambda self, row: None}, "row 1: .*scenario gave None"),
        ({"scenario": lambda self, row: row["rent"]}, "needs 'rent', and the row has values for most, least"),
        ({"scenario": lambda self, row: row | {"then": lambda: 0}}, "cannot be sent between processes"),
        ({"load": lambda self, source: None}, "load gave None"),
        ({"opening": lambda self, scenario, role: {"limit": 5}}, "`opening` gave the buyer"),
        ({"read": lambda self, state, text: text}, "Return an Action or None"),
        ({"read": lambda self, state, text: None}, r"finds no action in \[QUIT\]"),
        ({"read": lambda self, state, text: Action.parse(text, lambda terms: object())}, "so that equal ones are"),
        ({"slip": lambda self, state, action: True}, "`slip` gave True"),
        ({"slip": lambda self, state, action: self.budget}, r"raised AttributeError .* test_own_game\.py, line \d+"),
        ({"worth": lambda self, state, deal, role: None}, "`worth` gave None"),
        ({"no_deal": lambda self, state, role: "0"}, "`no_deal` gave '0'"),
        ({"feedback": lambda self, state: None}, "`feedback` gave None"),
        ({"metrics": lambda self, state: {"rent": state.deal[0]}}, "raised TypeError"),
        ({"metrics": lambda self, state: {"rent": 1} if state.deal else {}}, "other names for another ending"),
        ({"metrics": lambda self, state: {"reward": 1}}, "every game has already"),
        ({"scripts": lambda self, role: {"tough": print}}, "`scripts` must map"),
        (listing(), "neither side an offer"),
        (listing(50), "`legal` has 50"),
        (listing("rent 5, pets no"), "finds no offer"),
        (listing("[PROPOSE] rent 500, pets no"), "by `slip` is too dear"),
        ({"legal": lambda self, state: Form("[PROPOSE] {rent}", rent=5)}, "Give it a range or a list"),
    ],
)
def test_an_authors_mistake_is_named_before_any_model_loads(methods, message, rows, tmp_path):
    with pytest.raises(InputError, match=message):
        evaluate("lease.agree", "lease.agree", rows, game=changed(**methods), output_dir=tmp_path / "eval")
    assert not (tmp_path / "eval").exists()


def test_five_methods_are_enough_for_the_commands(rows, server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    server.answer = lambda body: completion("Action: [PROPOSE] rent 90, pets no")
    game = ["--game", "lease.Lease", "--catalog", rows]

    def run(*words):
        main(list(words))
        return capsys.readouterr().out

    first = json.loads(run("catalog", rows, *game[:2], "--json").splitlines()[0])
    for name, buyer in [("class", "lease.Agreeable"), ("object", "lease.agreeable"), ("hosted", server.url)]:
        run("eval", *game, "--buyer", buyer, "--seller", "lease.agree", "--episodes", "1", "--output-dir", name)
    assert "Write [PROPOSE] rent 50" in server.bodies[0]["messages"][-1]["content"]
    assert [each["reward"] for each in lines("class/episodes.jsonl")] == [
        (each["scenario"]["most"] - 55) / 100 for each in lines("object/episodes.jsonl")
    ]
    assert "-0.350" in run("compare", "class", "hosted")
    assert "; 0 with another verdict" in run("replay", "hosted")
    (report,) = Report([tmp_path / "hosted"]).data()["runs"]
    assert report["groups"][0]["episodes"][0]["turns"][0]["action"] == "[PROPOSE] rent 90, pets no"
    run("export", "hosted", "--dialogues", "--output-dir", "dialogues")
    assert lines("dialogues/train.jsonl")[0]["messages"][-1]["content"].endswith("rent 90, pets no")

    monkeypatch.setattr("sys.stdin", io.StringIO("rent 70, pets no\n"))
    run("play", *game, "--opponent", "lease.agree", "--product", first["codename"], "--output-dir", "mine")
    assert [each["reward"] for each in lines("mine/episodes.jsonl")] == [0.3]
    assert "a method `legal`, or name a model" in error_of("play", *game)


def test_five_methods_are_enough_to_train_the_seller_against_any_opponent_and_to_resume(rows, server, make_trainer):
    pool = [{}, "snapshot", "tiny", server.url, "lease.agree"]
    settings = {"game": "lease.Lease", "train_dataset": load_catalog(rows, game=Lease)["train"], "prompts": "brief"}
    settings |= {"role": "seller", "opponent": pool, "seller_attempts": 1, "max_steps": 2}
    settings |= {"num_generations": 2, "per_device_train_batch_size": 18, "max_completion_length": 6}
    whole = make_trainer("tiny-trader", save_strategy="steps", save_steps=1, **settings)
    whole.train()
    episodes = log(whole, "episodes")
    assert {each["opponent"] for each in episodes} >= {"initial", "lease.agree"}
    assert [replay(each).reward for each in episodes] == [each["reward"] for each in episodes]
    resumed = make_trainer("tiny-trader", **settings)
    resumed.train(f"{whole.args.output_dir}/checkpoint-1")
    assert log(resumed, "episodes")[-18:] == episodes[-18:]


def test_legal_brings_scripts_a_warm_start_and_a_grammar_and_options_follow_the_model(rows, recipe):
    flags = f"--model_name_or_path tiny-trader --game lease.ListedLease --catalog {rows} --prompts brief"
    flags += ' --game_options {"step":25} --legal_moves true --max_completion_length 40 --opponent scripted'
    flags += " --max_turns 2 --num_generations 2 --per_device_train_batch_size 8 --gradient_accumulation_steps 1"
    flags += " --max_steps 1 --warm_start_steps 1 --validation_size 2 --num_generations_eval 1 --output_dir run"
    with pytest.raises(SystemExit, match=r"^0$"):
        recipe(f"{flags} --dry_run")
    recipe(flags)
    main(["export", "run", "--output-dir", "model"])
    result = evaluate("model", "scripted:conceder", output_dir="eval", episodes=2)
    episodes = [*lines("run/episodes.jsonl"), *lines("eval/episodes.jsonl")]
    assert all(each["game_options"] == {"step": 25} and each["reward"] > -1 for each in episodes)
    rents = re.findall(r"\[PROPOSE\] rent (\d+)", str([each["turns"] for each in episodes]))
    assert {"0", "25", "50", "75", "100"} >= {*rents} != set()
    assert {each["player"] for each in lines("eval/baselines.jsonl")} == {"scripted:random", "scripted:linear"}
    assert result["metrics"]["buyer_error_rate"]["mean"] == 0


def test_an_option_may_be_called_what_a_setting_of_the_price_game_is():
    assert make_game(ListedLease, {"currency": "$"}).game.options.currency == "€"
    setup = make_game(ListedLease, {"game_options": {"currency": "£"}})
    episode = setup.begin(setup.scenario(ROWS[0]))
    episode.submit("Action: [QUIT]")
    assert replay(to_record(episode)).game.options.currency == "£"


def test_a_script_concedes_by_what_the_game_says_an_offer_is_worth(tmp_path):
    class Stubborn:
        def reply(self, request):
            return Reply("Action: [REJECT]")

    settings = {"game": ListedLease, "max_turns": 3, "episodes": 1, "output_dir": tmp_path}
    evaluate(Stubborn(), "scripted:linear", [{"most": 100, "least": 20}], **settings)
    (episode,) = lines(tmp_path / "episodes.jsonl")
    assert re.findall(r"rent (\d+)", str(episode["turns"])) == ["100", "60", "20"]


@pytest.mark.slow
def test_it_is_served_and_a_client_sends_the_rows_of_its_dataset(rows, tmp_path):
    pytest.importorskip("openenv")
    words = ["-m", "negotiation_trl", "serve", "--game", "lease.Lease", "--catalog", rows, "--seller", "lease.agree"]

    class Offers:
        def reply(self, request):
            return Reply("Action: [PROPOSE] rent 70, pets no")

    test = load_catalog(rows, game=Lease)["test"]
    with serving(*words, cwd=ROOT / "tests/helpers") as server:
        client = OpenEnvClient(server.url, to_action=lambda reply: {"text": reply})
        result = evaluate(Offers(), catalog=test, environment=client, episodes=1, output_dir=tmp_path / "eval")
    assert result["metrics"]["reward"]["mean"] == pytest.approx(fmean(test["most"]) / 100 - 0.7)


@pytest.mark.parametrize(("decimal", "cells"), [("point", '"1,400",5.5'), ("comma", '1.400,"5,5"')])
def test_decimal_settles_what_a_number_means(decimal, cells, tmp_path):
    (tmp_path / "a.csv").write_text(f"most,least\n{cells}\n")
    (scenario,) = make_game(Lease).catalog.read(tmp_path / "a.csv", Reading(decimal=decimal))
    assert (scenario.value["most"], scenario.value["least"]) == (1400, 5.5)


def test_a_program_may_offer_terms_that_do_not_print_as_they_are_read():
    episode = played(ListedLease)
    assert episode.game.words.from_data(episode, (70, True)) == "[PROPOSE] rent 70, pets yes"
