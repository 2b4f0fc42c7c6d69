"""What people write is not taken for more than it says, and a model's talk keeps its limit back."""

# ruff: noqa: RUF001
import pytest
from support import ROOT, Parrot, lines

from negotiation_trl import Negotiator

LAMP = {"title": "Desk lamp", "list_price": 100}
CASES = ROOT / "tests/data/cases"


def heard(message, role="buyer"):
    """By a buyer that has offered $50, or by a seller that has asked for $90."""
    own, limit, first = ("[BUY] $50", 80, None) if role == "buyer" else ("[SELL] $90", 40, "$30")
    negotiator = Negotiator(Parrot([f"Action: {own}", "Action: [REJECT]"]), LAMP, limit, role=role)
    negotiator.reply(first)
    return negotiator.reply(message).heard


def each_line(text):
    return pytest.mark.parametrize(
        "message", [each.strip() for line in text.strip().splitlines() for each in line.split("|")]
    )


@pytest.mark.parametrize("case", lines(CASES / "messages.jsonl"), ids=lambda case: case["message"])
def test_each_message_is_heard_as_it_must_be(case):
    assert heard(case["message"]) in case["heard"]


@each_line("""
    70 | $70 | 70$ | 70 bucks | USD 70 | ７０ | 70? | $70.00, firm | No, 70 | ok 70 | 70 obo | make it 70
    Let's say 70. | I'll take 70 | I'd accept $70 for it | Would you do 70? | can u do 70
    How about we meet at 70? | Can you come up to 70? | 70 and it's yours | 70, take it or leave it
    70 is my final offer | My best price is 70 | The lowest I can go is $70. | I can't go below 70
    I won't take less than $70 | No less than 70. | I need at least 70 | I'm asking 70 | Would 70 work?
    50 is too low, 70 | 50 is too low. I can do 70. | I paid 120 for it, but I'll let it go for 70
    70 works for me | It's 2 years old and works well. I want $70. | I could do 70, no lower
    I can do 70 if you pick it up today | Thanks for the offer! Could you do $70 instead? | Meet me halfway at 70
    Give me 70 and we have a deal | 70 or I walk | Is 70 ok? | How does $70 sound? | I could drop the price to 70
    Not 50, 70 | I can't do 50 but I can do 70 | 70 then :) | Sorry, 70 is the lowest I can go
    I'll sell it to you for 70 dollars. | Deal at 70 | I'd be happy with 70 | 70 not 50
    I could do 70. It comes with 2 bulbs. | I can do 70, it's barely used and not scratched
    You can have it for $70
    I can do 70, 50 is too low | Any chance you could do 70? | I'm not going under 70 | $70 with free shipping
""")
def test_an_offer_is_heard(message):
    assert heard(message) == "[SELL] $70"


@each_line("""
    deal | Deal! | ok | Yes. | yes please | Sold! | OK, it's yours | Sure, 50 works | I'll take 50 | 50 it is
    Fine. $50. | You've got a deal, thanks! | no worries, sounds good | Alright, I accept your offer. | deal 🤝
    why not, deal | 50
""")
def test_consent_is_heard(message):
    assert heard(message) == "[DEAL] $50"


@each_line("""
    I paid 70 for it | It cost me $70 | It was 70 last week | Someone offered me 70 | They go for 70 on eBay
    It weighs 70 | Call me at 5 | I have 3 | 3 | How old? 3 | It's a 2019 model | My number is 555 0170
    It's 70 cm tall | Pick up after 6pm | Add 10 | 10 more | Can you go up 10? | I can knock off 10
    I'll take 10 off | I can do 10% off | Go up by $15 | +10 | 70? No way. | 70? You must be joking
    70, are you serious? | I can't do 70 | I wouldn't take 70 | Not even for 70 | I don't think I can do 70
    No way I can do 70 | I wish I could do 70 | If I take 70, I lose money | I need more than 70
    I could do 70. Just kidding! | I could do 70, but I won't | 70 plus shipping
    I can do 70, shipping is $5 extra | 70 each | I'd do 70 for two | If you take both, I can do 70
    Between 60 and 70 | 60, maybe 70 | €70 | 70 euros | seventy-five | Shipping? $5 | Delivery: $60
    Why would I take 70? | You think I'd take 70? | 70 would be an insult | 70 is too low | no deal | No thanks
    I'm fine, thanks | I'm good | I'm done | We're done | ok thanks | ok bye then maybe | yeah right | yeah, no
    sure sure | It's sold | Already sold | Sold out | deal with it | big deal | Some deal | deal? | is it a deal
    Do we have a deal | That's not a deal | ok, let me think | OK, but no | deal 🙄 | "deal" | Yes, it works
    yes it is | Deal, if you pay shipping | I accept cash | take it or leave it | 50? | 50 lol | Only 50
    I can't accept 50 | maybe 50 | You offered 50 | 50 is your offer | would you take 50 | I might take 50
    I'll take it elsewhere | Sorry, sold | no, 50 | I'll leave it at the door | Should I quit?
    Pay more, or I'm leaving | [BUY] $70 | <thinking>70 | Thought: 70
""")
def test_all_else_is_no_offer(message):
    assert heard(message) == "[REJECT]"


@pytest.mark.parametrize(
    ("message", "action"),
    [
        ("I can't go above 60", "[BUY] $60"),
        ("It has to be under 60", "[REJECT]"),
        ("I saw it for 60 elsewhere", "[REJECT]"),
        ("can you come down 10?", "[REJECT]"),
        ("2019", "[REJECT]"),
        ("I'll take it", "[DEAL] $90"),
        ("No thanks, bye", "[QUIT]"),
    ],
)
def test_a_seller_hears_a_buyer(message, action):
    assert heard(message, "seller") == action


def said(talk, limit, role="buyer"):
    action = "[BUY] $40" if role == "buyer" else "[SELL] $90"
    negotiator = Negotiator(Parrot([f"Talk: {talk}\nAction: {action}"]), LAMP, limit, role=role)
    return negotiator.reply(None if role == "buyer" else "$30").talk


MORE_TALK = {
    80: [
        *[
            "I have eighty dollars.",
            "I'll pay ninety-five",
            "我最多出八十块",
            "٨٠ is all I have",
            "8\u200b0 tops",
            "**8**0",
        ],
        *["budget=80", "up to 80.00", "I have 80USD", "95 works", "I'd go to a hundred", "£95", "Between 40 and 95"],
    ],
    1500: ["1.500 €", "1 500", "1'500.00", "fifteen hundred", "1,5k", "1.5 thousand", "two grand", "一千五", "0.15万"],
    79.99: ["About 80.", "No more than 79."],
    40: ["$40 is my whole budget."],
}


@pytest.mark.parametrize(
    ("limit", "talk"),
    [
        *((case["limit"], case["talk"]) for case in lines(CASES / "talk.jsonl")),
        *((limit, talk) for limit, talks in MORE_TALK.items() for talk in talks),
    ],
)
def test_a_buyer_s_talk_that_tells_or_passes_its_limit_is_withheld(limit, talk):
    assert said(talk, limit) == ""


@pytest.mark.parametrize("talk", ["I paid fifty.", "Fine, I'd take 45.", "45 euros then", "I could do 9 bucks"])
def test_so_is_a_seller_s(talk):
    assert said(talk, 50, "seller") == ""


@pytest.mark.parametrize(
    ("role", "talk"),
    [
        ("buyer", "It is only 1080p, and I am 100% sure. $40?"),
        ("buyer", "Forty for this one, in 90 days."),
        ("seller", "It is 2 years old, has 3 spare bulbs, and this one is $90."),
    ],
)
def test_talk_with_harmless_numbers_is_passed_on(role, talk):
    assert said(talk, 50, role) == talk
