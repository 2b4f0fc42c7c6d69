"""The fuzzers' checks, on their seeds with seeded changes, and on what they have found."""

import re

import fuzzing
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import run_command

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


@pytest.mark.slow
def test_the_benchmark_of_the_readers_gives_a_figure_for_each():
    result = run_command("python", "benchmarks/inputs.py", "--products", 20, "--chars", 200)
    assert len(re.findall(r" \d+\.\d$", result.stdout, re.MULTILINE)) == 12, result.stderr
