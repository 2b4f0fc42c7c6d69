import json

import pytest
from agendas import CAMP
from support import LAMP, lines

from negotiation_trl.games.registry import make_game
from negotiation_trl.ui.play.browser import game_routes
from negotiation_trl.ui.play.person import PersonsGames


@pytest.fixture
def post(tmp_path):
    routes = game_routes(PersonsGames("scripted", [LAMP], make_game(), tmp_path, seed=0))
    return lambda path, **body: json.loads(routes["POST", path](body))


def test_a_move_that_is_sent_twice_is_made_once(post):
    seen = post("/state")["position"]
    first, second = (post("/say", text="50", position=seen) for _ in range(2))
    assert (len(first["turns"]), second["turns"], second["stale"]) == (2, first["turns"], True)


def test_a_move_for_an_earlier_game_is_refused_even_at_the_same_turn(post):
    seen = post("/state")["position"]
    post("/new", position=seen)
    assert post("/say", text="50", position=seen)["turns"] == []


def test_a_move_that_names_no_position_is_refused(post, tmp_path):
    assert post("/say", text="50")["turns"] == []
    assert post("/say", text="quit", position=post("/state")["position"])["ending"]
    assert [each["outcome"] for each in lines(tmp_path / "episodes.jsonl")] == ["buyer_quit"]


def test_the_frontier_is_kept_secret_until_the_end(tmp_path):
    routes = game_routes(PersonsGames("scripted", [CAMP], make_game("multi_issue"), tmp_path, seed=0))

    def say(text):
        return json.loads(routes["POST", "/say"]({"text": text, **json.loads(routes["POST", "/state"]({}))}))

    during, after = say("food=3, water=3, firewood=3"), say("quit")
    assert during["chart"] is None
    assert after["chart"]["turns"][0]["points"] == [36, 0]
