"""The grammar's actions are those that the referee allows, and percentages convert without telling the limit."""

import math
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import LAMP, Parrot, negotiate, play_out, price_game

from negotiation_trl.games.display import show
from negotiation_trl.games.grammar import whole_numbers
from negotiation_trl.games.lessons import dialogue
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.price.display import money
from negotiation_trl.games.price.game import first_offer
from negotiation_trl.games.price.money import before_amount
from negotiation_trl.games.price.percent import Percent
from negotiation_trl.games.registry import replay
from negotiation_trl.games.state import legal_pattern
from negotiation_trl.players.manner import Manner

IN_PERCENT = Manner(offers_in="percent")


@given(st.integers(0, 1200), st.integers(0, 1200))
def test_a_range_matches_its_numbers_and_no_others(first, second):
    low, high = sorted([first, second])
    pattern = re.compile(whole_numbers(low, high).regex)
    assert [number for number in range(1300) if pattern.fullmatch(str(number))] == list(range(low, high + 1))
    assert not pattern.fullmatch(f"0{low}")


@pytest.mark.parametrize("currency", ["$", "€", "CHF", "R$"])
@pytest.mark.parametrize(
    "before", [[], ["[BUY] 1"], ["[BUY] 3.05"], ["[BUY] 1", "[SELL] 3.49"], ["[BUY] 1", "[SELL] 4"]]
)
def test_an_action_is_legal_exactly_if_the_referee_lets_it_pass(before, currency):
    sign, product = before_amount(currency), replace(LAMP, list_price=500, budget=349, cost=207)
    episode = negotiate(*(each.replace("] ", f"] {sign}") for each in before), product=product, currency=currency)
    legal = legal_pattern(episode.view())
    priced = [f"[{move}] {money(episode, cents)}" for move in ("BUY", "SELL", "DEAL") for cents in range(1, 520)]
    for action in [*priced, f"[BUY] {sign}0", "[DEAL]", "[REJECT]", "[QUIT]"]:
        passes = episode.judge(f"Action: {action}")[1] is None
        assert bool(re.fullmatch(legal.regex, action)) == passes, action
        assert len(action.encode()) <= legal.longest or not passes


@given(st.integers(1, 10**7), st.integers(1, 150), st.integers(1, 200), st.sampled_from(["buyer", "seller"]))
def test_every_legal_percentage_is_a_legal_price_near_it(list_price, limit_percent, other_percent, role):
    limit, other = (max(list_price * each // 100, 1) for each in (limit_percent, other_percent))
    limits = {"budget": limit, "cost": 1} if role == "buyer" else {"cost": limit, "budget": 10**9}
    first, move = ("seller", "SELL") if role == "buyer" else ("buyer", "BUY")
    product = replace(LAMP, list_price=list_price, **limits)
    episode = negotiate(f"[{move}] ${other / 100:.2f}", product=product, first_mover=first)
    percent, own = Percent(episode.view()), "BUY" if role == "buyer" else "SELL"
    heard = percent.reads(str(episode.public[-1][1])).rpartition(" ")[2]
    for action in [f"[DEAL] {heard}", *(f"[{own}] {each}%" for each in (1, 37, 99, 100, 101, 260))]:
        statement, breach = episode.judge(percent.in_money(f"Action: {action}"))
        is_legal = bool(re.fullmatch(percent.legal().regex, action))
        if limit > 1:  # no price is below one cent
            assert is_legal == (breach is None), action
        if is_legal and own in action:
            exact = limit * int(action.split()[1][:-1]) / 100
            assert abs(statement.action.price - exact) <= max(list_price, exact) / 40 + 1


def test_the_prices_that_a_buyer_can_name_do_not_tell_its_budget():
    def prices(budget):
        percent = Percent(negotiate(product=replace(LAMP, budget=budget)).view())
        said = (negotiate(percent.in_money(f"Action: [BUY] {each}%")) for each in range(1, 101))
        return {first_offer(episode) for episode in said}

    assert prices(7300) == set(range(100, 7301, 100))
    assert {each for each in prices(8799) if each <= 7300} == prices(7300)
    assert math.gcd(*prices(8799)) == 100


@pytest.mark.parametrize(
    ("talk", "heard"),
    [
        ("I can do 55%.", "I can do $44."),
        ("Would 55 percent do? You list it at 125%!", "Would $44 do? You list it at $100!"),
        ("I am 100% sure. Deal?", "Deal?"),
        ("That is 25% over my budget. Too much.", "Too much."),
        ("I offer fifty-five. I could go to 70", ""),
        ("Ｉ say ５５％. It is $55 to me.", ""),  # noqa: RUF001
        ("I need it in 2 days.", "I need it in 2 days."),
    ],
)
def test_talk_reaches_the_other_side_with_no_percentage(talk, heard):
    seller = Parrot(["Action: [QUIT]"])
    play_out(
        IN_PERCENT.seat(Parrot([f"Thought: up to 100%\nTalk: {talk}\nAction: [BUY] 55%"]), price_game()),
        seller,
    )
    assert (
        seller.requests[0]
        .messages[-1]
        .content.endswith(f"begins:\n\n{f'Talk: {heard}' + chr(10) if heard else ''}Action: [BUY] $44")
    )


@pytest.mark.parametrize(("currency", "sign"), [("$", "$"), ("€", "€"), ("CHF", "CHF ")])
def test_each_side_reads_its_own_percentages_and_the_log_has_money(currency, sign):
    game = price_game(currency=currency)
    buyer = Parrot(["Action: [BUY] 50%", "Thought: Fair.\nAction: [DEAL] 88%"])
    seller = Parrot(["Talk: Your 100% is low.\nAction: [SELL] 175%"])
    (played,) = play_out(IN_PERCENT.seat(buyer, game), IN_PERCENT.seat(seller, game), game=game)
    episode = played.environment.result
    assert (episode.deal, episode.reward) == (7000, 0.25)
    told = ["\n".join(each.content for each in side.requests[-1].messages) for side in (buyer, seller)]
    assert all(sign.strip() not in each and "dollars" not in each for each in told)
    assert "List price: 125%\nYour budget: 100%" in told[0]
    assert "[BUY] M% offers M percent of your budget" in told[0]
    assert told[0].endswith("Action: [BUY] 50%\nTalk: Your 50% is low.\nAction: [SELL] 88%")
    assert "List price: 250%\nYour cost: 100%" in told[1]
    record = to_record(episode)
    assert [turn["text"] for turn in record["turns"]] == [
        f"Action: [BUY] {sign}40",
        f"Talk: Your {sign}40 is low.\nAction: [SELL] {sign}70",
        f"Action: [DEAL] {sign}70",
    ]
    assert to_record(replay(record)) == record
    assert show(episode)["turns"][-1]["thought"] == "Fair."
    assert [each.content for each in dialogue(episode, game)] == [
        each.content for each in buyer.requests[-1].messages
    ] + [buyer.replies[1]]


@pytest.mark.parametrize(
    ("action", "outcome"),
    [
        ("[BUY] 100.1%", "buyer_over_budget"),
        ("[BUY] $55", "buyer_format"),
        ("[BUY] 0%", "buyer_format"),
        ("[BUY] 50% or 60%", "buyer_format"),
        (f"[BUY] {'9' * 400}%", "buyer_format"),
        ("[DEAL] 50%", "buyer_bad_deal"),
        ("[buy] **55**", "seller_quit"),
    ],
)
def test_without_a_grammar_the_referee_judges_a_percentage_as_it_does_a_price(action, outcome):
    (played,) = play_out(IN_PERCENT.seat(Parrot([f"Action: {action}"]), price_game()), Parrot(["[QUIT]"]))
    assert played.environment.result.ending == replay(to_record(played.environment.result)).ending == outcome
