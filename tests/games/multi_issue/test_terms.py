"""A proposal with one plain meaning is read, and one with two is not."""

import itertools
import re

import pytest
from agendas import CAMP, CONTRACT, bargain, issue_game
from hypothesis import given, settings
from hypothesis import strategies as st

from negotiation_trl.games.display import describe, show
from negotiation_trl.games.logs import to_record, verdict
from negotiation_trl.games.moves import pattern_of
from negotiation_trl.games.multi_issue.agenda import Issue
from negotiation_trl.games.multi_issue.moves import legal_offers, proposal
from negotiation_trl.games.multi_issue.rows import from_row
from negotiation_trl.games.registry import replay
from negotiation_trl.games.state import legal_pattern

GAME = issue_game()


def action_of(line, agenda=CAMP, role="buyer"):
    statement, _ = bargain(agenda=agenda, first_mover=role).judge(f"Talk: Hi.\nAction: {line}")
    return statement and statement.action


def read(line):
    return (action := action_of(line)) and str(action)


@pytest.mark.parametrize(
    "terms",
    [
        "food=2, water=1, firewood=0",
        "food 2, water 1, firewood 0",
        "Food: 2; Water: 1; Firewood: 0.",
        "2 food, 1 water, 0 firewood",
        "2 food 1 water 0 firewood",
        "firewood=0 food=2 water=1",
        "2x food, 1x water and no firewood",
        "two packages of food, one water, zero firewood",
        '{"food": 2, "water": 1, "firewood": 0}',
        "(food = 2/3, water = 1/3, firewood = 0/3)",
        "**food=2**, `water=1`, _firewood=0_",
        "food＝２，water＝１，firewood＝０",  # noqa: RUF001
        "I get 2 food, 1 water, 0 firewood; you get 1 food, 2 water, 3 firewood",
        "I'll take 2 food and 1 water, you get all the firewood",
        "you get 1 food, 2 water and all 3 firewood",
        "2 food, 1 water, 0 firewood for me",
        "for you: 1 food, 2 water, 3 firewood",
        "I get 2 food, 1 water, 0 firewood, you get the rest",
        "buyer: food=2, water=1, firewood=0; seller: food=1, water=2, firewood=3",
        "food=2, water=1, firewood=0. Hope that works for you!",
    ],
)
def test_one_meaning_is_read(terms):
    assert read(f"[PROPOSE] {terms}") == "[PROPOSE] food=2, water=1, firewood=0"


@pytest.mark.parametrize(
    "terms",
    [
        "",
        "food=2, water=1",
        "food=4, water=1, firewood=0",
        "food=-1, water=1, firewood=0",
        "food -1, water=1, firewood=0",
        "food=1.5, water=1, firewood=0",
        "food=1,5, water=1, firewood=0",
        "food=1-2, water=1, firewood=0",
        "food=2 or 3, water=1, firewood=0",
        "food=2, food=3, water=1, firewood=0",
        "food=2, water=1, firewood=0, tents=1",
        "food=half, water=1, firewood=0",
        "food=2/4, water=1, firewood=0",
        "food=50%, water=1, firewood=0",
        "2, 1, 0",
        "food, water, firewood",
        "I give 2 food, 1 water, 0 firewood",
        "not 2 food, 1 water, 0 firewood",
        "I get 2 food, 1 water, 0 firewood; you get 2 food",
        "I get 2 food, 1 water for you, 0 firewood",
        "2 food for you, 1 water, 0 firewood",
        "food=2, water=1, firewood=0 [QUIT]",
        "food=2, water=1, firewood=0. Or else all the water",
        f"food={'9' * 5000}, water=1, firewood=0",
    ],
)
def test_a_missing_issue_an_impossible_count_or_a_second_meaning_is_unreadable(terms):
    assert read(f"[PROPOSE] {terms}") is None


@pytest.mark.parametrize(
    "terms",
    [
        "crates=1, delivery=14 days, warranty=no",
        "1 crate, 14-day delivery, no warranty",
        "crates: 1, delivery in 14 days, warranty: No",
        "crates 1, delivery 14, warranty no",
        "14 days, 1 crate, warranty=no",
    ],
)
def test_options_are_the_same_to_both_sides_and_counts_are_the_speakers(terms):
    for role, deal in (("buyer", (1, 1, 1)), ("seller", (3, 1, 1))):
        action = action_of(f"[PROPOSE] {terms}", CONTRACT, role)
        assert (str(action), action.terms) == ("[PROPOSE] crates=1, delivery=14 days, warranty=no", deal)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("price", ["$1,000", "$1,000.50", "$100"]),
        ("discount", ["2%", "2.5%", "25%"]),
        ("warranty", ["warranty", "no warranty"]),
        ("terms and conditions", ["ours", "yours, amended", "you get none"]),
        ("lead_time", ["7-10 days", "7 days", 10]),
        ("配送", ["七天", "十四天"]),
        ("notes", ["A", "B", "a + b"]),
        ("Größe", ["groß", "klein"]),
    ],
)
def test_any_plain_names_will_do(name, options):
    issue = {"name": name, "options": options, "buyer": list(range(len(options))), "seller": [1] * len(options)}
    agenda = from_row({"issues": [issue, {"name": "boxes", "units": 10, "buyer": 1, "seller": 1}], "no_deal": 0})
    for at, option in enumerate(options):
        assert action_of(f"[PROPOSE] boxes=10, {name}={option}", agenda).terms == (at, 10)


def test_other_moves_and_the_other_games_are_told_apart():
    assert [read(each) for each in ("[deal]", "**[REJECT]** Not enough.", "QUIT")] == ["[DEAL]", "[REJECT]", "[QUIT]"]
    assert [read(each) for each in ("[BUY] $5", "[DEAL] $5", "[DEAL] if you insist", "[DEAL] or [QUIT]")] == [None] * 4


WORDS = re.split(" ", "food water firewood 0 1 3 4 = , ; all the you I get for me no and [ ] . - / x \n \ud83d \uff19")


@settings(max_examples=150)
@given(st.lists(st.sampled_from(WORDS), max_size=16).map(" ".join), st.sampled_from(["PROPOSE", "DEAL", "QUIT"]))
def test_nothing_that_is_written_can_crash_an_episode_or_what_follows_it(text, move):
    episode = bargain(f"Talk: {text}\nAction: [{move}] {text}", max_turns=1)
    if episode.ending is None:
        episode.submit("Action: [DEAL]" if episode.view().other_offers else "Action: [QUIT]")
    again = replay(to_record(episode))
    assert verdict(again) == verdict(episode)
    assert describe(episode)
    assert show(episode)["turns"]
    assert GAME.feedback(episode, [episode]).text
    assert all(list(check(episode)) is not None for check in GAME.game.display.checks.values())


def test_the_legal_actions_are_every_deal_and_accepting_once_there_is_one():
    issues = (Issue("c++ books", units=11), Issue("start", options=("8:30", "9.50 (flex)", "1/2")))
    legal, deals = pattern_of([legal_offers(issues)], []), list(itertools.product(range(12), range(3)))
    for action in (str(proposal(issues, "seller", deal)) for deal in deals):
        assert re.fullmatch(legal.regex, action)
        assert len(action) <= legal.longest
    for action in ["[DEAL]", "[PROPOSE] c++ books=12, start=8:30", "[PROPOSE] c++ books=1, start=9x50 (flex)"]:
        assert not re.fullmatch(legal.regex, action)
    for before in ([], ["[PROPOSE] food=1, water=1, firewood=1"]):
        assert bool(re.fullmatch(legal_pattern(bargain(*before).view()).regex, "[DEAL]")) == bool(before)
