"""An issue that is a number in a range."""

import json
import re
from itertools import islice

import pytest
from agendas import bargain, issue_game

from negotiation_trl import Reply, evaluate, load_catalog
from negotiation_trl.errors import InputError
from negotiation_trl.games.coach import Coach, lessons_in_heeding
from negotiation_trl.games.lessons import play_scripts
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.multi_issue.rows import from_row
from negotiation_trl.games.multi_issue.scripts import Mediocre
from negotiation_trl.games.registry import replay
from negotiation_trl.games.scripts import SUITE
from negotiation_trl.games.state import legal_pattern

FILE = """\
issues:
  rent: {range: [800, 1200], step: 50, unit: $, buyer: [8, 0], seller: [0, 16]}
  rise: {range: [-1, 2], step: 0.25, unit: "%", buyer: [6, 0], seller: [0, 3]}
  notice: {range: [0, 90], step: 30, unit: days, buyer: [0, 3], seller: [3, 0]}
  keys: {units: 2, buyer: 1, seller: 1}
no_deal: 2
"""
GAME = issue_game()


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    (path := tmp_path_factory.mktemp("ranges") / "flat.yaml").write_text(FILE)
    return GAME.scenario(load_catalog(path, game="multi_issue")["train"][0])


@pytest.mark.parametrize(
    "terms",
    [
        "rent=1050, rise=-0.5, notice=30, keys=2",
        "rent=$1,050, rise=-0.50%, notice=30 days, keys=2",
        "Rent: 1,050.00 dollars; rise: \N{MINUS SIGN}.5 %; notice of 30 days; 2 keys",
        "$1,050 rent, -0.5% rise, 30-day notice and 2 keys",
        '{"rent": "USD 1050", "rise": -0.5, "notice": 30, "keys": 2}',
    ],
)
def test_a_number_is_read_however_it_is_written_and_points_run_evenly_between_the_ends(terms, flat):
    episode = bargain(f"[PROPOSE] {terms}", "[DEAL]", agenda=flat)
    assert str(episode.public[0][1].action) == "[PROPOSE] rent=1050, rise=-0.5, notice=30, keys=2"
    record = json.loads(json.dumps(to_record(episode)))
    assert record["deal"] == {"rent": 1050, "rise": -0.5, "notice": 30, "keys": 2}
    assert record["points"] == [3 + 5 + 1 + 2, 10 + 0.5 + 2 + 0]
    assert replay(record) == episode
    assert replay(record, only_to_measure=True).deal == episode.deal


@pytest.mark.parametrize("rent", ["1025", "1250", "-1050", "-$1050", "1.050", "1,05", "€1050", "900-1000", "1050 days"])
def test_one_off_its_steps_or_with_two_meanings_is_unreadable(rent, flat):
    assert bargain(f"[PROPOSE] rent={rent}, rise=0, notice=0, keys=1", agenda=flat).ending == "buyer_format"


def one(**issue):
    return from_row({"issues": {"x": {"buyer": [1, 0], "seller": [0, 1]} | issue}, "no_deal": 0})


def test_with_no_step_it_has_the_finest_round_one_that_makes_at_most_a_hundred():
    ends = [[800, 1200], [1, 10], [0.5, 2.5], [50_000, 90_000]]
    assert [one(range=each).issues[0].span.step for each in ends] == [5, 1, 0.02, 500]


@pytest.mark.parametrize(
    ("issue", "message"),
    [
        ({"range": [5, 1]}, "`range` is 1"),
        ({"range": "1-5"}, "its lowest and its highest"),
        ({"range": [0, 10], "step": 3}, "leads from 0 to 10"),
        ({"range": [0, 10], "buyer": 1}, "two numbers"),
        ({"units": 3, "step": 1}, "belong to a `range`"),
    ],
)
def test_a_mistake_is_named(issue, message):
    with pytest.raises(InputError, match=message):
        one(**issue)


def test_scripts_lessons_and_the_coach_keep_to_the_grammar(flat):
    coach, seller = Coach(), GAME.script("scripted", "seller")
    episodes = play_scripts(GAME, [flat] * 50, Mediocre(), seller, 0)
    coach.learn_and_review(episodes, [each.reward for each in episodes])
    for buyer in [
        *coach.players.values(),
        *(GAME.script(name, "buyer") for name in ["scripted:even", "scripted:random", *SUITE]),
    ]:
        episodes += play_scripts(GAME, [flat], buyer, seller, 0)
    assert all(turn.statement for episode in episodes for turn in episode.turns)
    legal = re.compile(legal_pattern(GAME.begin(flat).view()).regex)
    lessons = [*islice(GAME.lessons([flat], 0, ["turn"]), 5), next(lessons_in_heeding(GAME, [flat], 0))]
    texts = [turn.text for episode in episodes for turn in episode.turns]
    texts += [each.content for lesson in lessons for each in lesson.messages if each.role == "assistant"]
    offers = re.findall(r"\[PROPOSE\].*", "\n".join(texts))
    assert len(offers) > 100
    assert all(map(legal.fullmatch, offers))
    assert not legal.fullmatch("[PROPOSE] rent=1025, rise=0, notice=0, keys=1")


def test_a_player_finds_its_best_deal_in_its_view(flat, tmp_path):
    class Greedy:
        def reply(self, request):
            best = tuple(each.index(max(each)) for each in request.view.interests.worth)
            return Reply(f"Action: {request.view.accept or request.view.propose(best)}")

    result = evaluate(Greedy(), Greedy(), [flat.to_row()], game="multi_issue", episodes=1, output_dir=tmp_path)
    assert result["metrics"]["points"]["mean"] == 8 + 6 + 3 + 2
