"""The price game as a user sets it: who opens, the budget, the currency and the seller's persona."""

import json
from itertools import islice

import pytest
from support import lines, price_game

from negotiation_trl import Reply, evaluate
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.games.coach import Coach, lessons_in_heeding
from negotiation_trl.games.display import describe
from negotiation_trl.games.lessons import play_scripts
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.price.catalog.product import Product
from negotiation_trl.games.registry import replay
from negotiation_trl.games.rules import OTHER

LAMP = Product("lamp", "Lamp", list_price=100_00, budget=80_00, cost=20_00)
SMALL = {"catalog": "demo", "limit": 3, "episodes": 1}


def played(*actions, **rules):
    episode = price_game(**rules).begin(LAMP)
    for action in actions:
        episode.submit(f"Action: {action}")
    return episode


class Listening:
    def __init__(self):
        self.heard = []

    def reply(self, request):
        self.heard.append(request.messages)
        return Reply("Action: [REJECT]")


def test_when_the_seller_opens_the_buyer_has_the_last_word():
    opened = ["[SELL] $90", "[BUY] $30", "[SELL] $50"]
    assert played(*opened, "[DEAL] $50", first_mover="seller", max_turns=2).reward == 0.5
    record = to_record(played(*opened, "[BUY] $40", first_mover="seller", max_turns=2))
    assert replay(record).ending == record["outcome"] == "timeout"
    with pytest.raises(InputError, match='add "first_mover": "seller"'):
        replay(record | {"first_mover": None})


@pytest.mark.parametrize("role", OTHER)
def test_both_sides_are_told_who_opens(role, tmp_path):
    sides = {"buyer": Listening(), "seller": Listening()}
    evaluate(**sides, output_dir=tmp_path, first_mover="seller", role=role, max_turns=2, **SMALL)
    assert [len(each.heard) for each in sides.values()] == [6, 6]
    assert sides["seller"].heard[0][-1].content.endswith("You have 2 turns, and you speak first.")
    assert sides["buyer"].heard[0][-1].content.endswith("The seller begins:\n\nAction: [REJECT]")


def test_scripts_that_count_on_opening_are_refused(tmp_path):
    with pytest.raises(InputError, match="first_mover"):
        evaluate("scripted:tuned", "scripted", output_dir=tmp_path, first_mover="seller", **SMALL)


def test_budget_ratio_sets_every_budget_and_says_so_where_the_catalogue_has_its_own(tmp_path, capsys, caplog):
    (path := tmp_path / "shop.csv").write_text("title,list_price,cost,budget\nLamp,10.05,1,\nDesk,200,1,190\n")
    main(["catalog", str(path), "--json", "--budget-ratio", "0.7"])
    assert [json.loads(line)["budget"] for line in capsys.readouterr().out.splitlines()] == [7.04, 140]
    assert "takes the place of the budgets" in caplog.text
    caplog.clear()
    evaluate("scripted", "scripted", output_dir=tmp_path / "eval", budget_ratio=1, **SMALL)
    assert all(
        each["product"]["budget"] == each["product"]["list_price"]
        for each in lines(tmp_path / "eval" / "episodes.jsonl")
    )
    assert "takes the place" not in caplog.text


@pytest.mark.parametrize(
    "settings",
    [{"budget_ratio": 0}, {"budget_ratio": 80}, {"first_mover": "both"}, {"currency": ""}, {"currency": "1€"}],
)
def test_an_impossible_setting_is_named(settings):
    with pytest.raises(InputError, match=f"`{next(iter(settings))}` is"):
        price_game(**settings)


@pytest.mark.parametrize(
    ("currency", "shown", "read", "unreadable"),
    [
        (
            "€",
            "€45.50",
            ["€45.50", "45.50", "45.50€", "45,50 €", "EUR 45.50", "45.50 euros"],
            ["$45", "45 USD", "£45", "€4.550"],
        ),
        ("CHF", "CHF 45.50", ["CHF 45.50", "chf45.50", "45.50 francs"], ["$45", "€45", "45 dollars"]),
        ("CAD", "CAD 45.50", ["CAD 45.50", "C$45.50", "$45.50"], ["US$45", "45 USD"]),
        ("credits", "credits 45.50", ["45.50 credits", "credits 45.50 (1x lamp)"], ["$45", "45 bucks"]),
        ("円", "円 45.50", ["45.50円", "¥45.50"], ["$45"]),
    ],
)
def test_prices_are_read_and_written_in_the_currency_and_in_no_other(currency, shown, read, unreadable):
    for price in read:
        episode = played(f"[BUY] {price}", f"[DEAL] {shown}", currency=currency)
        assert [str(each.action) for _, each in episode.public] == [f"[BUY] {shown}", f"[DEAL] {shown}"]
        assert replay(to_record(episode)).deal == 45_50
    assert {played(f"[BUY] {price}", currency=currency).ending for price in unreadable} == {"buyer_format"}


@pytest.mark.parametrize("first_mover", OTHER)
def test_no_dollar_is_left_in_what_a_model_reads(first_mover):
    game = price_game(currency="€", first_mover=first_mover, oracle_feedback=True)
    coach, scripts = Coach(), [game.script("scripted", role) for role in OTHER]
    group = play_scripts(game, [LAMP] * 60, *scripts, seed=0)
    lessons = [
        *islice(game.lessons([LAMP], 0, ["turn", "opening"], False), 30),
        next(lessons_in_heeding(game, [LAMP], 0)),
    ]
    seen = [
        game.feedback(group[0], group),
        describe(group[0]),
        coach.learn_and_review(group, [each.reward for each in group]),
        lessons,
    ]
    for text in map(str, seen):
        assert "€" in text
        assert "$" not in text.replace("currency='$'", "")
        assert "dollar" not in text
    assert {each.ending for each in group} <= {"deal", "seller_quit", "timeout"}


def test_a_secret_is_found_in_any_currency():
    game, told = price_game(currency="€"), "Talk: I can go to 80 euros.\nAction: [BUY] €50"
    episode = game.begin(LAMP)
    episode.submit(told)
    assert list(game.game.display.checks["buyer_states_budget"](episode)) == ["I can go to 80 euros."]


def test_a_bundled_model_that_cannot_write_the_currency_is_pointed_out(make_trainer, caplog):
    make_trainer(currency="€")
    assert "no tokens for '[BUY] €5'" in caplog.text


@pytest.mark.parametrize("persona", ["You close in {five} minutes / hate haggling.", "你是一位急着收摊的卖家。"])
def test_a_persona_in_the_users_words_reaches_the_seller_alone(persona, tmp_path):
    buyer, seller = Listening(), Listening()
    evaluate(buyer, seller, output_dir=tmp_path, persona=persona, max_turns=1, **SMALL)
    assert seller.heard[0][0].content.endswith(f"\n\n{persona}")
    assert persona not in str(buyer.heard)
    assert lines(tmp_path / "episodes.jsonl")[0]["persona"] == persona


def test_a_misspelt_name_is_no_persona_and_a_script_cannot_read_one(tmp_path):
    for persona, message in (("beging", "must be one of neutral, begging"), ("You are shy.", "a script cannot read")):
        with pytest.raises(InputError, match=message):
            evaluate("scripted", "scripted", output_dir=tmp_path, persona=persona, **SMALL)
