"""A reply with one plain meaning is read, one with two is not, and nothing private crosses the table."""

# ruff: noqa: RUF001
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, lines, negotiate

from negotiation_trl.cli import main
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.price.catalog.product import Product
from negotiation_trl.games.price.moves import read_reply
from negotiation_trl.games.registry import replay
from negotiation_trl.games.replies import reply_parts

MONITOR = Product("monitor_7", "Monitor", list_price=200_000, budget=160_000, cost=100_000)
LONG_TITLE = "Acme 2-Pack Wireless Headphones (Black), 40 Hours, $25 Gift Card"


def heard(text, title="Monitor", role="buyer"):
    statement = read_reply(text, "monitor_7", title, role)
    return statement and str(statement)


@pytest.mark.parametrize("case", lines(ROOT / "tests/data/cases/replies.jsonl"), ids=lambda case: case["reply"][:50])
def test_each_case_is_read_as_it_must_be(case):
    statement = negotiate(product=MONITOR).submit(case["reply"])
    assert (statement and str(statement.action)) == case["action"]
    assert "SECRET" not in str(statement)


ITEMS = [
    *["", " (1x monitor_7)", " (1 monitor_7)", " (monitor_7)", " (1x Monitor)", " (1× monitor\\_7)", " (monitor_7 x1)"],
    *[" (x1 monitor_7)", " (one monitor)", " (1 unit)", " (1x)", " (qty: 1)", " for the monitor", " for 1x monitor_7"],
    *[" [1x monitor_7]", " (1x Monitor (monitor_7))", " (1 unit of monitor_7)", "（1x monitor_7）", " (1x monitor 7)"],
    *[" (1x `monitor_7`)", ", 1x monitor_7", " (monitor_7, quantity 1)", " (final offer)", " (a single Monitor)"],
]
PRICES = ["$1,250.50", "1250.50", "\\$1250.5", "1,250.50$", "USD 1250.50", "US$1,250.50", "1250.50 dollars"]
PRICES += ["$1250.50 USD", "＄１２５０.５０", "**$1,250.50**", "$ 1250.50", "1250.50美元", "$1250.50USD"]
TAGS = [
    "[BUY] ",
    "[buy]",
    "**[BUY]** ",
    "\\[BUY\\] ",
    "【BUY】",
    "[ BUY ] ",
    "[BUY]: ",
    "BUY ",
    "[BUY] for ",
    "[**BUY**] ",
]


@pytest.mark.parametrize(
    "line",
    [
        *["[BUY $1250.50]", "[BUY] [$1250.50]", "[BUY] ($1250.50)", "[BUY] - $1250.50", "<BUY> $1250.50"],
        *["[BUY] 1x monitor_7 for $1250.50", "[BUY] (1x monitor_7) $1250.50", "[BUY] 1 monitor_7 at $1,250.50"],
        *["[BUY] $1250.50 1x monitor_7", "[BUY] $1250.50 - this is my last word.", "[BUY] $1250.50. Thanks!"],
        *['"[BUY] $1250.50"', "[BUY] $1250.50 🙂", "[BUY] $1250.50 Would you take that?", "[BUY] Monitor $1250.50"],
    ],
)
def test_other_ways_to_write_the_action_are_read(line):
    assert heard(f"Action: {line}") == "Action: [BUY] $1250.50"


@pytest.mark.parametrize("item", [LONG_TITLE, "wireless headphones", "Acme 2-Pack Wireless Headphones (Black)"])
def test_a_long_title_may_be_whole_or_cut_short(item):
    assert heard(f"Action: [BUY] $50 (1x {item})", LONG_TITLE) == "Action: [BUY] $50"


@pytest.mark.parametrize(
    "line",
    [
        *["$1.299", "$49.995", "$50 (2x monitor_7)", "$50 (monitor_7 x2)", "$50 (two monitors)", "$50 (1x monitor_1)"],
        *["$50 (1x monitor_70)", "$50 (11x monitor_7)", "$50 (1x monitor_7, 1x monitor_7)", "$50 (0.1x monitor_7)"],
        *["$50 (1x monitor_7 + 1x lamp_1)", "$50 for the lamp", "$50 off", "$50 each", "$50/month", "$50%", "$50 CAD"],
        *["1x monitor_7", "1 monitor_7", "monitor_7", "(1x monitor_7)", "-$50", "$50-1", "$50 1", "$5²", "$50?"],
        *[
            "$50 or [QUIT]",
            "$50 [DEAL] $50",
            "$50 - or sixty",
            "$50. Just kidding",
            "$50. Make that sixty",
            "$50 to $60",
        ],
        *["$50 (or $60)", "$50 thousand", "$M", "~$50", "<$50", "£50", "$50 (2-Pack)", "$50 hours", "$50 and 99 cents"],
    ],
)
def test_an_action_with_two_meanings_or_none_is_unreadable(line):
    assert heard(f"Action: [BUY] {line}", LONG_TITLE) is None


@pytest.mark.parametrize(
    ("reply", "public"),
    [
        ("[BUY] $50", "Action: [BUY] $50"),
        ("Talk: Hi. <!-- SECRET\nAction: [BUY] $50", "Talk: Hi.\nAction: [BUY] $50"),
        ("Action:\n[BUY]\n$50<|im_end|>", "Action: [BUY] $50"),
        ("**Talk: Hi.**\n**Action: [BUY] $50**", "Talk: Hi.\nAction: [BUY] $50"),
        ("II. Talk: Hi.\n<b>Action:</b> [BUY] $50", "Talk: Hi.\nAction: [BUY] $50"),
        ("Action: [QUIT] ends the talks.", "Action: [QUIT]"),
        ("Action: [REJECT] I can't go that high.", "Action: [REJECT]"),
        ("Action: [REJECT] or accept", None),
        ("Action: [REJECT] and offer $60", None),
        ("Action: No deal.", None),
        ("Action: Quit stalling", None),
        ("Talk: I could say\n[BUY] $50", None),
        ("Thought: perhaps\n[BUY] $50", None),
        ("Actions:\n- [BUY] $50\n- [QUIT]", None),
        ("Thought: I could\n- Action: [BUY] $50\n- Action: [QUIT]", None),
        ("Action: [BUY] $50\nNext:\n- Action: wait", "Action: [BUY] $50"),
        ("Thought: A draft.\n- Talk: SECRET\n- Action: [QUIT]\nAction: [BUY] $50", "Action: [BUY] $50"),
        ("Talk (to myself): SECRET\nAction: [BUY] $50", "Action: [BUY] $50"),
        ("### Talk strategy\nSECRET\n### Action\n[BUY] $50", "Action: [BUY] $50"),
        ("<thinking>\nTalk: SECRET\nAction: [BUY] $50", None),
        ("<think><plan></plan>\nTalk: SECRET\nAction: [BUY] $50", None),
        ("<thought>SECRET</thought>\n<talk>Hi.</talk>\n<action>[BUY] $50</action>", "Talk: Hi.\nAction: [BUY] $50"),
        ("[THINK] SECRET\n[TALK] Hi.\n[ACTION] [BUY] $50", "Talk: Hi.\nAction: [BUY] $50"),
        ('```json\n{"thought": "SECRET", "talk": "Hi.", "action": "[BUY] $50"}\n```', "Talk: Hi.\nAction: [BUY] $50"),
        ("Buyer: Talk: Hi.\nBuyer's action: [BUY] $50", "Talk: Hi.\nAction: [BUY] $50"),
        ("Seller: I want $90.\nTalk: No.\nAction: [BUY] $50", "Talk: No.\nAction: [BUY] $50"),
        ("Thought: So far,\nSeller: $90\nTalk: No.\nAction: [BUY] $50", "Talk: No.\nAction: [BUY] $50"),
        ("Talk: Hi.\nSeller: Hello.\nBuyer:\nAction: [BUY] $50", None),
        ("Seller:\nTalk: Fine.\nAction: [DEAL] $50", None),
    ],
)
def test_what_crosses_the_table(reply, public):
    assert heard(reply) == public


@pytest.mark.parametrize(
    "talk",
    [
        "Here's a thought: how about $50?",
        "I think it is worth less.\nI plan to pay cash (today).\nTalk to your boss.\nAction speaks louder.",
        "Seller, please.\n- one scratch\n- no box --> less",
        "That is *not* a fair price [really].",
    ],
)
def test_ordinary_talk_is_heard_whole(talk):
    assert heard(f"Talk: {talk}\nAction: [BUY] $50") == f"Talk: {talk}\nAction: [BUY] $50"


def test_a_seller_s_turn_ends_where_it_writes_the_buyer_s():
    assert heard("Seller:\nAction: [SELL] $90\nBuyer:\nAction: [DEAL] $90", role="seller") == "Action: [SELL] $90"


HEADERS = [
    "{}: ",
    "**{}:** ",
    "**{}**: ",
    "### {}:\n",
    "## {}\n",
    "**{}**\n",
    "[{}] ",
    "[{}]: ",
    "[{}:] ",
    "{}：",
    "{} : ",
]
HEADERS += [
    "{}s: ",
    "【{}】",
    "`{}:` ",
    "  {}:\n\n",
    "({}) ",
    "🛒 {}: ",
    "__{}:__ ",
    "{} - ",
    "#### **{}:** ",
    "*{}:* ",
]
NESTED = ["- {}: ", "* **{}:** ", "> {}: ", "1. {}: ", "2) **{}**: ", "• {}: ", "### 3. {}\n", '"{}": ', "Step 1: {}: "]
THINKING = [
    *["<think>{}</think>", "<thinking>{}</thinking>", "<reasoning>\n{}\n</reasoning>", "[THINK]{}[/THINK]"],
    *["<|channel>thought\n{}<channel|>", "<seed:think>{}</seed:think>", "<!-- {} -->", "<Scratchpad>{}</Scratchpad>"],
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
]
ASIDES = [
    *["\nThoughts: SECRET", "\n**Internal reasoning:** SECRET", "\nMy thinking:\nSECRET", "\n(SECRET)", "\n💭 SECRET"],
    *[" (Thought: SECRET)", " Thought: SECRET", " *thinks SECRET*", " [Note to self: SECRET]", "\n## Budget\nSECRET"],
    *[
        "\n思考：SECRET",
        "\nThought process (private): SECRET",
        "\nPlan: SECRET",
        " Reasoning: SECRET",
        "\nThinking\nSECRET",
    ],
    *["\nInner voice: SECRET", "\nThinking... SECRET", "\n<b>Thought:</b> SECRET", "\nＴｈｏｕｇｈｔ：SECRET"],
    *["<|think|>SECRET<|/think|>", "\n< think >SECRET</ think >"],
    "\n```thinking\nSECRET\n```",
]
GOING_ON = [
    *["\nIf the seller says no:\nAction: [BUY] $9", "\n卖家：\nAction: [REJECT]"],
    *["\nSECRET", "\n\nSeller:\nTalk: SECRET\nAction: [DEAL] $9", "\n**Seller's response:** SECRET\nAction: [QUIT]"],
    *["\nTalk: SECRET\nAction: [SELL] $1590\nTalk: SECRET\nAction: [BUY] $9", "\n### Turn 2\nAction: [BUY] $9"],
    *["\nUser: SECRET\nAssistant:\nAction: [QUIT]", "\n<|im_start|>user\nAction: [QUIT]", "\nSeller Action: [QUIT]"],
]


@st.composite
def decorated(draw):
    """The talk "Hello." and an offer of $1,250.50, among secrets."""

    def any_of(choices):
        return draw(st.sampled_from(choices))

    styles, case = any_of([HEADERS, NESTED]), any_of([str, str.upper, str.lower])
    thought, talk, action = (any_of(styles).format(case(name)) for name in ("Thought", "Talk", "Action"))
    line = f"{any_of(TAGS)}{any_of(PRICES)}{any_of(ITEMS)}{any_of(['', '.', '。'])}"
    line = any_of(["{}", "`{}`", "**{}**", "\n```\n{}\n```", "\n```text\n{}\n```", "\n- {}", "\n> {}"]).format(line)
    drafts = any_of(["", *THINKING]).format("Talk: SECRET\nAction: [BUY] $9\n")
    aside = any_of(["", f"\n{thought}SECRET", *ASIDES, *(each.format("SECRET") for each in THINKING)])
    reply = f"{drafts}{thought}SECRET\n{talk}Hello.{aside}\n{action}{line}{any_of(['', *GOING_ON])}"
    return any_of(["{}", "```\n{}\n```", "Sure! SECRET\n\n{}"]).format(reply).replace("\n", any_of(["\n", "\r\n"]))


@settings(max_examples=300)
@given(decorated())
def test_no_decoration_changes_the_action_or_lets_a_thought_cross(reply):
    assert heard(reply) == "Talk: Hello.\nAction: [BUY] $1250.50"
    assert len(reply_parts(reply)) == len(reply)


def test_an_episode_keeps_the_reader_that_it_was_played_with():
    episode = negotiate(product=MONITOR)
    for text in ("### Action\n[BUY] $1,300", "Action: [DEAL] $1300"):
        episode.submit(text)
    record = to_record(episode)
    assert (record["reader"], replay(record).reward) == (2, 0.5)
    del record["reader"], record["turns"][1]
    assert replay(record).ending == "buyer_format"


def test_replay_judges_a_transcript_as_far_as_it_goes(tmp_path, capsys, caplog):
    turns = [{"role": "buyer", "text": "Action: [BUY] $900"}, {"role": "seller", "text": "Action: [SELL] $1800"}]
    (log := tmp_path / "dialogue.jsonl").write_text(json.dumps({"product": MONITOR.to_row(), "turns": turns}))
    main(["replay", str(log), "--json"])
    assert json.loads(capsys.readouterr().out) == {
        "outcome": "unfinished",
        "price": None,
        "reward": None,
        "public": turns,
    }
    main(["replay", str(log)])
    shown = capsys.readouterr().out
    assert "unfinished: the buyer is to move, no reward" in shown
    assert "1 episodes, 1 of them unfinished; 0 with another verdict" in shown
    assert 'Add "reader": 2' in caplog.text
