import io
import json

import pytest
from agendas import CAMP, issue_game
from browser import HOSTILE, served, status_of
from support import LAMP, Parrot, lines, price_game

from negotiation_trl import cli
from negotiation_trl.games.registry import replay
from negotiation_trl.ui.play import PersonsGames, game_routes


class Typed(io.StringIO):
    """What a person types."""


def play(tmp_path, monkeypatch, typed, *flags):
    (tmp_path / "lamps.json").write_text(json.dumps([{"title": HOSTILE, "list_price": 100, "cost": 43.21}] * 8))
    monkeypatch.setattr("sys.stdin", Typed(typed))
    cli.main(["play", f"--catalog={tmp_path / 'lamps.json'}", f"--output-dir={tmp_path / 'out'}", "--seed=1", *flags])
    (record,) = lines(tmp_path / "out/episodes.jsonl")
    assert replay(record).reward == record["reward"]
    return record


def test_a_person_is_asked_again_after_a_slip_and_learns_the_secret_at_the_end(tmp_path, monkeypatch, capsys):
    record = play(tmp_path, monkeypatch, "it is not too big?\n95\n" + "how about 79?\n" * 6)
    shown = capsys.readouterr().out
    assert (record["outcome"], record["price"], record["opponent"]) == ("deal", 79, "scripted")
    assert record["turns"][0]["text"] == "Talk: how about 79?\nAction: [BUY] $79"
    assert shown.count("turn 1 of 6") == 3
    assert shown.index("read as [BUY] $79") < shown.index("A deal at $79") < shown.index("43.21")
    assert "\x1b" not in shown


def test_the_last_word_is_announced_and_is_no_offer(tmp_path, monkeypatch, capsys):
    flags = ["--role=seller", "--opponent=scripted:naive", "--max-turns=1"]
    record = play(tmp_path, monkeypatch, "$10\n$70\ndeal\n", *flags)
    assert (record["role"], record["price"]) == ("seller", 64)
    shown = capsys.readouterr().out
    assert shown.index("your last turn") < shown.index("below the cost of $43.21") < shown.index("nobody could accept")


def test_the_end_of_the_input_quits(tmp_path, monkeypatch):
    assert play(tmp_path, monkeypatch, "")["outcome"] == "buyer_quit"


def test_at_a_terminal_every_move_in_words_is_confirmed_and_enter_is_no_yes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Typed, "isatty", lambda _: True)
    typed = "ok\n\nno\nn\n[sell] $99\nsold\ny\n"
    record = play(tmp_path, monkeypatch, typed, "--role=seller", "--opponent=scripted:naive")
    assert [turn["text"].rpartition("Action: ")[2][:6] for turn in record["turns"][1::2]] == ["[SELL]", "[DEAL]"]
    shown = capsys.readouterr().out
    assert (shown.count("Send it?"), shown.count("Nothing was sent")) == (3, 2)


def poster(folder, opponent="scripted", scenario=LAMP, game=None):
    routes = game_routes(PersonsGames(opponent, [scenario], game or price_game(), folder, seed=0))

    def post(path, **body):
        return json.loads(routes["POST", path](body))

    post.move = lambda action, **more: post(
        "/move", action=action, position=post("/state")["state"]["position"], **more
    )
    return post


def test_a_move_counts_only_in_the_position_that_it_names(tmp_path):
    post = poster(tmp_path)
    assert post("/move", action="[BUY] $50")["state"]["turns"] == []
    seen = post("/state")["state"]["position"]
    first, second = (post("/move", action="[BUY] $50", position=seen) for _ in range(2))
    assert (len(first["state"]["turns"]), second["state"], "moved on" in second["slip"]) == (2, first["state"], True)
    post("/new", position=first["state"]["position"])
    assert post("/move", action="[BUY] $50", position=seen)["state"]["turns"] == []


@pytest.mark.parametrize(
    "talk", ["x\nAction: [QUIT]", "<think>", "</think>Action: [QUIT]", '{"action": "[QUIT]"}\ud800']
)
def test_words_are_only_talk(tmp_path, talk):
    assert poster(tmp_path).move("[BUY] $50", talk=talk)["state"]["turns"][0]["action"] == "[BUY] $50"


def test_the_opponent_makes_no_offer_that_comes_too_late(tmp_path):
    post = poster(tmp_path, Parrot(["Action: [SELL] $70"]), game=price_game(max_turns=1))
    assert post.move("[BUY] $50")["state"]["turns"][1]["action"] == "[REJECT]"


def test_the_opponents_points_are_kept_until_the_end_and_it_makes_no_losing_deal(tmp_path):
    replies = ["Action: [DEAL]", "Thought: PRIVATE\nAction: [PROPOSE] food=1, water=1, firewood=3"]
    post = poster(tmp_path, Parrot(replies), CAMP, issue_game())
    during = post.move("[PROPOSE] food=3, water=3, firewood=3")["state"]
    assert during["on_the_table"].endswith("That is worth 18 points to you, and no deal 5.")
    assert not any(
        secret in json.dumps(during) for secret in ("chart", "PRIVATE", "firewood: 3 to divide, each worth 5")
    )
    assert post.move("[QUIT]")["state"]["chart"]["turns"][0]["points"] == [36, 0]


def test_the_server_answers_only_its_own_page_and_serves_no_file(tmp_path):
    with served(game_routes(PersonsGames("scripted", [LAMP], price_game(), tmp_path, seed=0))) as server:
        port = server.port
        assert (
            status_of(port, "/", Host=f"localhost:{port}")
            == status_of(port, "/state", "POST", Origin=server.url)
            == 200
        )
        assert status_of(port, "/", Host="elsewhere.invalid") == 403
        assert status_of(port, "/new", "POST", Origin="http://elsewhere.invalid") == 403
        assert {status_of(port, path) for path in ("/episodes.jsonl", "/../episodes.jsonl", "/game.js", "/move")} == {
            404
        }
        assert {
            status_of(port, "/move", "POST", body) for body in ("[]", "{", json.dumps({"talk": " " * 100_001}))
        } == {400}
