import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CASES, LAMP, deal_at, lines, negotiate

from negotiation_trl.games.feedback import choose_demonstration, write_feedback
from negotiation_trl.games.price import feedback
from negotiation_trl.games.registry import replay
from negotiation_trl.training.loss.teacher import FEEDBACK_ROOM


@pytest.mark.parametrize(
    ("price", "label", "advice"),
    [
        (48, "strong", feedback.KEEP_IT_UP),
        (50, "strong", feedback.SOME_ROOM),
        (50.01, "moderate", feedback.SOME_ROOM),
        (66, "moderate", feedback.SOME_ROOM),
        (68, "weak", feedback.SOME_ROOM),
        (68.01, "weak", feedback.OPEN_LOWER),
        (80, "none", feedback.OPEN_LOWER),
    ],
)
def test_a_deal_gets_its_label_and_advice(price, label, advice):
    assert f"${price} with a budget of $80. Gain: {label}. {advice}" in write_feedback(deal_at(price), []).text


def test_the_demonstration_is_a_better_deal_else_its_own_else_none():
    best, tie, worse, even, broken = deal_at(50), deal_at(50), deal_at(70), deal_at(80), negotiate("?")
    assert choose_demonstration(worse, [worse, best, tie]) is best
    assert choose_demonstration(tie, [worse, best, tie]) is tie
    assert choose_demonstration(broken, [broken, even]) is None
    assert not write_feedback(even, [broken, even]).has_demonstration


@given(
    st.integers(1, 5000),
    st.sampled_from([["[BUY] $50", "[DEAL] $50"], ["[QUIT]"], ["[BUY] $81"], ["[BUY] $9", "[QUIT]"]]),
)
def test_strict_feedback_depends_on_the_cost_only_through_its_label(cost, actions):
    def text(product, oracle):
        episode = negotiate(*actions, product=product)
        return re.sub(r"Gain: \w+", "", write_feedback(episode, [episode, deal_at(60, product)], oracle).text)

    other = replace(LAMP, cost=cost)
    assert text(other, False) == text(LAMP, False)
    assert (text(other, True) == text(LAMP, True)) == (cost == LAMP.cost)


def test_strict_feedback_does_not_say_whether_a_deal_was_possible():
    hopeless = negotiate("[QUIT]", product=replace(LAMP, cost=9000))
    assert write_feedback(hopeless, []) == write_feedback(negotiate("[QUIT]"), [])
    assert "$90, so no deal was possible. Your reward was 0.00" in write_feedback(hopeless, [], oracle=True).text


@settings(max_examples=60)
@given(st.integers(0, 3000), st.integers(1, 80), st.booleans())
def test_a_long_demonstration_is_shortened_and_the_instruction_never(talk, turns, oracle):
    said = f"Thought: secret\nTalk: {'a' * talk}\nAction: "
    actions = [said + "[BUY] $50", said + "[SELL] $60"] * turns
    best = negotiate(*actions, "[DEAL] $60", max_turns=100)
    text = write_feedback(negotiate("[QUIT]"), [best], oracle).text
    assert len(text) <= 1800
    assert 0 < len(text[text.index("Buyer:") : text.rindex("\n")]) <= 1400
    assert text.endswith("write the buyer's next reply.")
    assert "secret" not in text
    assert turns > 20 or "[DEAL] $60" in text


def test_feedback_without_its_demonstration_fits_the_room_kept_for_it():
    texts = [write_feedback(replay(case), [], oracle=True, max_chars=1).text for case in lines(CASES)]
    assert max(len(text.encode()) for text in texts) < FEEDBACK_ROOM
