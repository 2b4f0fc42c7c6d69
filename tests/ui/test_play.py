import io
import json

import pytest
from browser import HOSTILE
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Parrot, lines

from negotiation_trl import Negotiator, Unavailable, cli
from negotiation_trl.errors import InputError
from negotiation_trl.games.price.moves import read_reply
from negotiation_trl.games.price.words import read_message
from negotiation_trl.games.registry import replay

LAMP = {"title": "Desk lamp", "list_price": 100}


@pytest.mark.parametrize(
    ("text", "action"),
    [
        ("how about 45?", "[BUY] $45"),
        ("I can do $1,299.50.", "[BUY] $1299.50"),
        ("90 is too much, 45 bucks", "[BUY] $45"),
        ("You want 90? I say 50", "[BUY] $50"),
        ("No, 45", "[BUY] $45"),
        ("I can't pay more than 60", "[BUY] $60"),
        ("It is 3 years old, so $40", "[BUY] $40"),
        ("ok 85", "[BUY] $85"),
        ("[buy] 45", "[BUY] $45"),
        ("Thought: x\nAction: [BUY] $5", "[BUY] $5"),
        ("Deal!", "[DEAL] $90"),
        ("OK, I\u2019ll take it for $90", "[DEAL] $90"),
        ("90", "[DEAL] $90"),
        ("no deal", "[REJECT]"),
        ("I can't do 60", "[REJECT]"),
        ("I won't quit", "[REJECT]"),
        ("Too much. Goodbye!", "[QUIT]"),
    ],
)
def test_everyday_words_are_read(text, action):
    assert str(read_message(text, "buyer", 9000).action) == action


@pytest.mark.parametrize(
    "text",
    [
        "",
        "hello",
        "40 or 50",
        "40-50",
        "2k",
        "10% off",
        "$10 less",
        "5 dollars off",
        "-5",
        "0",
        "1.299",
        "45,50",
        "deal?",
        "90 is a lot",
        "ok if you ship it",
        "what a terrible deal",
        "9" * 3000,
    ],
    ids=lambda text: text[:20],
)
def test_what_is_in_doubt_is_not_guessed(text):
    with pytest.raises(InputError):
        read_message(text, "buyer", 9000)


PIECES = [
    "Talk: ",
    "Thought: ",
    "\nAction: ",
    "\n",
    "<think>",
    "</think>",
    "*",
    "`",
    " ",
    "ok",
    "$45",
    "[DEAL] $9",
    "<thi<think></think>nk>",
    "\x85",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_what_was_read_is_what_the_referee_reads(text):
    try:
        statement = read_message(text, "seller", 900)
    except InputError:
        return
    assert read_reply(str(statement), "").action == statement.action


ACTIONS = st.builds(
    "Action: [{}] ${}".format, st.sampled_from(["BUY", "SELL", "DEAL"]), st.sampled_from([30, 50, 50.01, 49.99, 70])
)
THINKING = [
    "Thought: plan zebra\n",
    "<think>plan zebra</think>",
    "<think>\nTalk: plan zebra\n",
    "Talk: Hi. Thought: plan zebra\n",
]
THINKING += [
    "Thought: plan zebra\nTalk: So, plan zebra.\n",
    "Talk: <thinking>plan zebra</thinking>\n",
    "Talk: Hi.\n",
    "plan zebra</think>",
]


@settings(max_examples=60)
@given(
    st.sampled_from(["buyer", "seller"]),
    st.lists(st.builds("{}{}".format, st.sampled_from(THINKING), ACTIONS), min_size=1, max_size=8),
    st.lists(
        st.sampled_from(["30", "70", "50.01", "49.99", "deal", "no", "Action: [DEAL] $70", "?"]), min_size=7, max_size=7
    ),
)
def test_it_never_passes_its_limit_or_shows_its_thought(role, replies, messages):
    negotiator = Negotiator(Parrot(replies), LAMP, 50, role=role)
    for message in [None] * (role == "buyer") + messages:
        answer = negotiator.reply(message)
        assert "zebra" not in answer.talk
        assert answer.price is None or (answer.price <= 50 if role == "buyer" else answer.price >= 50)
        if answer.done:
            break
    assert answer.done


@pytest.mark.parametrize(
    ("talk", "kept"),
    [("How about $40? It is 2 years old.", True), ("I could go to $60.", False), ("My budget is 50.", False)],
)
def test_talk_that_tells_or_passes_the_limit_is_dropped(talk, kept):
    answer = Negotiator(Parrot([f"Talk: {talk}\nAction: [BUY] $40"]), LAMP, 50).reply()
    assert (answer.talk, answer.action, answer.price) == (talk * kept, "BUY", 40)


def test_a_failed_reply_can_be_asked_for_again():
    player = Parrot([Unavailable()])
    negotiator = Negotiator(player, LAMP, 50, role="seller")
    with pytest.raises(Unavailable):
        negotiator.reply("60?")
    player.replies = ["Action: [DEAL] $60"]
    answer = negotiator.reply("60?")
    assert (answer.heard, answer.price, answer.done) == ("[BUY] $60", 60, True)
    assert player.requests[0] == player.requests[1]
    with pytest.raises(InputError, match="is over"):
        negotiator.reply("Thanks.")
    assert negotiator.another(LAMP, 70).reply("60?").action == "REJECT"


class Typed(io.StringIO):
    """What a person types."""


def play(tmp_path, monkeypatch, typed, *flags):
    (tmp_path / "lamps.json").write_text(json.dumps([{"title": HOSTILE, "list_price": 100, "cost": 43.21}] * 8))
    monkeypatch.setattr("sys.stdin", Typed(typed))
    cli.main(
        [
            "play",
            "--catalog",
            str(tmp_path / "lamps.json"),
            "--output-dir",
            str(tmp_path / "out"),
            "--seed",
            "1",
            *flags,
        ]
    )
    (record,) = lines(tmp_path / "out/episodes.jsonl")
    assert replay(record).reward == record["reward"]
    return record


def test_a_person_is_asked_again_after_a_slip_and_learns_the_secret_at_the_end(tmp_path, monkeypatch, capsys):
    record = play(tmp_path, monkeypatch, "hello\n95\n" + "how about 79?\n" * 6)
    shown = capsys.readouterr().out
    assert (record["outcome"], record["price"], record["turns"][0]["text"]) == (
        "deal",
        79,
        "Talk: how about 79?\nAction: [BUY] $79",
    )
    assert shown.count("turn 1 of 6") == 3
    assert shown.index("read as [BUY] $79") < shown.index("A deal at $79") < shown.index("43.21")
    assert "\x1b" not in shown


def test_a_person_may_sell(tmp_path, monkeypatch, capsys):
    record = play(tmp_path, monkeypatch, "10\ndeal\n", "--role", "seller", "--opponent", "scripted:naive")
    assert (record["role"], record["price"]) == ("seller", 64)
    assert "below your cost of $43.21" in capsys.readouterr().out


def test_the_end_of_the_input_quits(tmp_path, monkeypatch):
    assert play(tmp_path, monkeypatch, "")["outcome"] == "buyer_quit"


def test_at_a_terminal_nothing_binds_until_its_reading_is_confirmed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Typed, "isatty", lambda _: True)
    record = play(
        tmp_path, monkeypatch, "ok\nn\n[sell] $99\nsold\n\n", "--role", "seller", "--opponent", "scripted:naive"
    )
    assert [turn["text"].rpartition("Action: ")[2][:6] for turn in record["turns"][1::2]] == ["[SELL]", "[DEAL]"]
    shown = capsys.readouterr().out
    assert shown.index("read as [DEAL] $64") < shown.index("Send it?") < shown.index("Nothing was sent")
    assert shown.count("Send it?") == 2
