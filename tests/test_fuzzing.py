"""The fuzzers' checks, on their seeds with seeded changes, and on what they have found."""

import fuzzing
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

SEEDS = fuzzing.seeds()
FOUND = [(fuzzing.settings_and_logs, b"a: !!int :3")]
PIECES = st.binary(max_size=3) | st.text('0123456789.,;$€"-\n []{}<>:', max_size=3).map(str.encode)


@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
@settings(max_examples=100)
@given(data=st.data())
def test_a_reader_gives_a_sound_result_or_a_message(target, data):
    text = data.draw(st.sampled_from(SEEDS[target]))
    for at, cut, piece in data.draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 3), PIECES), max_size=3)
    ):
        text = text[:at] + piece + text[at + cut :]
    target(text)


@pytest.mark.parametrize(("target", "data"), FOUND)
def test_what_was_found_stays_mended(target, data):
    target(data)
