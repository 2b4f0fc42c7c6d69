"""What people write is taken for the move that it plainly is, and for no other."""

# ruff: noqa: RUF001
from contextlib import suppress
from dataclasses import replace

import pytest
from agendas import bargain
from support import LAMP, ROOT, lines, negotiate

from negotiation_trl.errors import InputError
from negotiation_trl.games.phrases import withdraws
from negotiation_trl.ui.house import read_words

ANY_PRICE = replace(LAMP, budget=10**9, cost=1)


def heard(message, writer="seller", product=ANY_PRICE, **settings):
    """A seller has been offered half of the list price, and a buyer has been asked for 90% of it."""
    sign, price = settings.get("currency", "$"), product.list_price // 100
    before = [f"[BUY] {sign}{price // 2}"] if writer == "seller" else ["[REJECT]", f"[SELL] {sign}{price * 9 // 10}"]
    with suppress(InputError):
        return str(read_words(negotiate(*before, product=product, role=writer, **settings), message).action)


def each(text):
    return [message.strip() for line in text.strip().splitlines() for message in line.split("|")]


def misheard(text, action, writer="seller", **settings):
    found = {message: heard(message, writer, **settings) for message in each(text)}
    return {message: read for message, read in found.items() if read != action}


def test_each_stored_message_is_heard_as_it_must_be():
    cases = lines(ROOT / "tests/data/cases/messages.jsonl")
    assert [case for case in cases if heard(case["message"]) not in case["heard"]] == []


def test_a_sellers_offer_is_heard():
    offers = """
    70 | $70 | 70$ | 70 bucks | USD 70 | ７０ | 70? | $70.00, firm | No, 70 | ok 70 | 70 obo | make it 70 | seventy
    Let's say 70. | I'll take 70 | I'd accept $70 for it | Would you do 70? | can u do 70 | [sell] 70
    How about we meet at 70? | Can you come up to 70? | 70 and it's yours | 70, take it or leave it
    70 is my final offer | My best price is 70 | The lowest I can go is $70. | I can't go below 70
    I won't take less than $70 | No less than 70. | I need at least 70 | I'm asking 70 | Would 70 work?
    50 is too low, 70 | 50 is too low. I can do 70. | I paid 120 for it, but I'll let it go for 70
    70 works for me | It's 2 years old and works well. I want $70. | I could do 70, no lower
    I can do 70 if you pick it up today | Thanks for the offer! Could you do $70 instead? | Meet me halfway at 70
    Give me 70 and we have a deal | 70 or I walk | Is 70 ok? | How does $70 sound? | I could drop the price to 70
    Not 50, 70 | I can't do 50 but I can do 70 | 70 then :) | Sorry, 70 is the lowest I can go
    I'll sell it to you for 70 dollars. | Deal at 70 | I'd be happy with 70 | 70 not 50 | You can have it for $70
    I could do 70. It comes with 2 bulbs. | I can do 70, it's barely used and not scratched
    I can do 70, 50 is too low | Any chance you could do 70? | I'm not going under 70 | $70 with free shipping
    Best I can do is 70 | I was hoping for closer to $70 | For you, 70 | I'd part with the lamp for 70
    """
    assert misheard(offers, "[SELL] $70") == {}


def test_a_buyers_offer_is_heard():
    offers = """
    I'll give you 60 | Would you take $60? | I can pay 60 cash | 60 is all I have | I only have 60 | My budget is 60
    I'd like to offer $60 for the lamp | Will you accept sixty dollars? | I can't pay more than 60 | offer: 60
    Hi, is it still available? Would you take 60? | How about 60 and I pick it up tonight? | I was thinking 60
    Could you let it go for 60? | Can I have it for 60? | Could I get it for $60? | I'll buy it for 60 today
    If you can do 60, I'll take it | I'll take it for 60 | What if I pay 60?
    90 is too much, 60 bucks | You want 90? I say 60 | It is 3 years old, so $60 | It has a scratch, so 60?
    The most I can spend is 60 | I could stretch to 60 | I can go up to 60 | Would you come down to 60?
    Let's split the difference at 60 | I'm willing to pay $60 | 60 cash, I can collect at 5pm | 60 tops
    I saw one for 55 elsewhere, but I can do 60 | Would you take 60? I saw one for 55 elsewhere. | 60 final
    Do 60 and it's a deal | I can offer 60 if that works for you | Are you open to 60? Let me know. I can offer 60.
    I've got 60 in cash right now | Is there any way you could do 60? | I can't afford more than $60 | Take 60?
    I'd rather pay 60 | What would you say to 60? | Any chance of 60? | I’ll pay $60 now via PayPal
    That's too steep for me. How does 60 sound? | Not bad, but I'd pay 60 | Sorry, I can only afford $60
    """
    assert misheard(offers, "[BUY] $60", "buyer") == {}


@pytest.mark.parametrize(
    ("message", "list_price", "action"),
    [
        ("I can do $1,299.50.", 2000, "[BUY] $1299.50"),
        ("would you take 1.5k", 2000, "[BUY] $1500"),
        ("I'll give you a thousand two hundred and fifty", 2000, "[BUY] $1250"),
        ("can you do 15?", 20, "[BUY] $15"),
        ("I'll pay 12 today", 20, "[BUY] $12"),
        ("Would you take 5?", 100, "[BUY] $5"),
        ("Can we meet at 15?", 20, None),
        ("Can you do 10 tomorrow?", 20, None),
        ("Would 10.30 work?", 20, None),
        ("I'll take 12", 20, None),
        ("I can come at 1530 tomorrow", 2000, None),
        ("I need it by June 20, 2025", 2500, None),
    ],
)
def test_a_number_is_judged_beside_the_list_price(message, list_price, action):
    assert heard(message, "buyer", replace(ANY_PRICE, list_price=100 * list_price)) == action


def test_a_price_is_read_in_the_games_currency_alone():
    assert misheard("How about 45 quid? | £45 | 45", "[BUY] £45", "buyer", currency="£") == {}
    assert misheard("How about $46? | 5 or 6 pounds", None, "buyer", currency="£") == {}
    assert heard("5,50 €", "buyer", currency="€") == "[BUY] €5.50"


def test_consent_a_refusal_and_leaving_are_heard():
    consent = """
    deal | Deal! | ok | Yes. | yes please | Sold! | OK, it's yours | Sure, 50 works | I'll take 50 | 50 it is | 50
    Fine. $50. | You've got a deal, thanks! | no worries, sounds good | Alright, I accept your offer. | deal 🤝
    why not, deal | Deal! When can you pick it up? | Go on then, it's a deal | Works for me, see you at 5
    """
    refusals = "no | No thanks | no deal | Nope, too low. | 50 is too low | I can't accept 50 | Sorry, I can't do that"
    leaving = "quit | bye | Too low. Goodbye! | No thanks, bye | I'm no longer interested | Forget it, I'm out"
    assert misheard(consent, "[DEAL] $50") | misheard(refusals, "[REJECT]") | misheard(leaving, "[QUIT]") == {}


@pytest.mark.parametrize("writer", ["buyer", "seller"])
def test_a_time_a_date_a_count_or_a_negated_question_is_no_move(writer):
    talk = """
    Can you do 5? | How about 6? | Can we meet at 7? | Would 6:30 work? | I can do 5pm | How about 10 tomorrow?
    Can you do Saturday at 11? | Let's say 4 o'clock | I could come at 17.45 | Call me at 5 | How about five thirty?
    Is 9 ok? I finish work late | Can I collect around 18? | I'll be there in 45 | Give me 30 minutes | Say 1900 hours
    How about the 25th? | How about the 25? | Can you do May 28? | Would 12/03 work? | 28 June works | 2025-06-28
    I'll take 2 | I need 3 | Do you have 40? Or just one? | I'll take two | It comes with 2 bulbs | I have 3 | 3
    Couldn't you do 70? | Won't you take 70? | Can't you go to $70? | You wouldn't take 70, would you? | No deal?
    Isn't that too much? | Don't you want to sell? | Wouldn't 70 be fair? | Can you not do better? | Not 70?
    """
    assert misheard(talk, None, writer) == {}


def test_all_else_is_no_move():
    sellers = """
    I paid 70 for it | It cost me $70 | It was 70 last week | Someone offered me 70 | They go for 70 on eBay
    It weighs 70 | How old? 30 | It's a 2019 model | My number is 555 0170 | It's 70 cm tall | Add 10 | 10 more
    Can you go up 10? | I can knock off 10 | I'll take 10 off | I can do 10% off | Go up by $15 | +10 | 70? No way.
    70? You must be joking | 70, are you serious? | I can't do 70 | I wouldn't take 70 | Not even for 70
    I don't think I can do 70 | No way I can do 70 | I wish I could do 70 | If I take 70, I lose money
    I need more than 70 | I could do 70. Just kidding! | I could do 70, but I won't | 70 plus shipping | 70 each
    I can do 70, shipping is $5 extra | I'd do 70 for two | If you take both, I can do 70 | Between 60 and 70
    60, maybe 70 | €70 | 70 euros | Shipping? $5 | Delivery: $60 | Why would I take 70? | You think I'd take 70?
    70 would be an insult | 70 is too low | I'm fine, thanks | I'm good | I'm done | We're done | ok thanks
    ok bye then maybe | yeah right | sure sure | It's sold | Already sold | Sold out | deal with it | big deal
    Some deal | deal? | is it a deal | Do we have a deal | That's not a deal | ok, let me think | deal 🙄 | "deal"
    Yes, it works | yes it is | Deal, if you pay shipping | I accept cash | take it or leave it | 50? | 50 lol
    Only 50 | maybe 50 | You offered 50 | 50 is your offer | would you take 50 | I might take 50 | Sorry, sold
    I'll take it elsewhere | no, 50 | I'll leave it at the door | Should I quit? | Pay more, or I'm leaving
    [BUY] $70 | <thinking>70 | Thought: 70 | I have 30 | It has no scratches | It is not new | I like it too
    """
    buyers = """
    hello | 40 or 50 | 40-50 | 2k | $10 less | 5 dollars off | -5 | 0 | 1.299 | 45,50 | 90 is a lot | 2019 | 95
    ok if you ship it | what a terrible deal | It has to be under 60 | I saw it for 60 elsewhere | I won't quit
    can you come down 10? | I can get it for 60 | Is it still $100? | Is 90 the best you can do? | I'll take 40
    Do you want $100 for it? | Are you asking 100? | Is it too big for a desk? | No rush, does it work? | no problem
    I'm not sure yet | Do I pay $20 for shipping? | $20 for the bulbs? | Can you knock $10?
    Deal, but only for $60 cash | Does it go up to 60? | My friend would pay 60 | Can I give you $20 to hold it?
    Can I pay $20 now and the rest later? | Is $90 firm? | I live at 60 Elm Street | Can you hold it for 2 days?
    """
    assert misheard(sellers, None) | misheard(buyers, None, "buyer") == {}


def test_a_withdrawal_is_heard():
    assert all(map(withdraws, each("I withdraw my offer. | Sorry, I take that back | Actually I'm retracting my bid")))
    assert not any(
        map(withdraws, each("Can I withdraw my offer? | I won't withdraw my offer | I take back pain pills"))
    )


@pytest.mark.parametrize(
    ("text", "action"),
    [
        ("Hi! I'll take 2 food, 1 water and no firewood. Thanks!", "[PROPOSE] food=2, water=1, firewood=0"),
        ("No, I get all the food, you get all the water and 2 firewood?", "[PROPOSE] food=3, water=0, firewood=1"),
        ("Could I have two food, one water and one firewood?", "[PROPOSE] food=2, water=1, firewood=1"),
        ("[PROPOSE] food=1, water=1, firewood=1", "[PROPOSE] food=1, water=1, firewood=1"),
        ("I get everything!", "[PROPOSE] food=3, water=3, firewood=3"),
        ("I take 2 food, 2 water and 2 firewood", "[DEAL]"),
        ("ok, deal", "[DEAL]"),
        ("no way", "[REJECT]"),
        ("quit", "[QUIT]"),
    ],
)
def test_a_proposal_on_several_issues_is_heard(text, action):
    episode = bargain("[PROPOSE] food=1, water=1, firewood=1", first_mover="seller")
    assert str(read_words(episode, text).action) == action


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2 food and 1 water", "leaves out firewood"),
        ("4 food, 1 water, 1 firewood", "from 0 to 3"),
        ("I take 2 food, 1 water, 0 firewood. Just kidding.", "may change"),
        ("I will never accept 1 food, 1 water, 1 firewood", "no issue here"),
        ("Can't I have 1 food, 1 water, 1 firewood?", "no issue here"),
        ("Do you need firewood?", "no issue here"),
        ("What do you need most?", "no plain move"),
        ("deal", "no offer to accept yet"),
    ],
)
def test_a_person_is_told_why_their_words_are_no_proposal(text, cause):
    with pytest.raises(InputError, match=cause):
        read_words(bargain(), text)
