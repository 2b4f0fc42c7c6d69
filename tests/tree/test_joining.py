"""Long conversations, whose nodes are joined, against sampling that reads every prompt anew."""

import asyncio
import copy
import json
import runpy
import sys
from dataclasses import replace

import pytest
from models import byte_tokenizer, local_player, random_model
from support import ROOT

from negotiation_trl.players.local.drawing import PlainSampler
from negotiation_trl.protocols import Conversation, Message
from negotiation_trl.tree.decoding import TreeDecoder


async def converse(player):
    """Siblings of one opening. One sits out every other turn, and one has each reply drawn twice."""
    talks = [Conversation(player, seed, [Message("user", "Hello there")]) for seed in range(3)]
    turns = []
    for turn in range(8):
        live = talks[: 2 + turn % 2]
        drawn = await asyncio.gather(*(talk.ask(None) for talk in live))
        drawn[0] = await live[0].ask(None)
        for talk, reply in zip(live, drawn, strict=True):
            talk.keep(reply)
            talk.messages.append(Message("user", "No"))
            turns.append(reply.tokens)
    return turns


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_a_path_stays_short_however_many_turns_it_has_and_the_replies_are_the_same(monkeypatch, model_type):
    lengths, build = [], TreeDecoder.__init__

    def watched(decoder, *args, **kwargs):
        build(decoder, *args, **kwargs)
        lengths.extend(len(end.path()) for end in decoder._ends)

    monkeypatch.setattr(TreeDecoder, "__init__", watched)
    monkeypatch.setattr("negotiation_trl.tree.prefixes.LONGEST_CHAIN", 3)
    player = local_player(random_model(model_type), byte_tokenizer(), max_tokens=3)
    plain = replace(player, sampler=PlainSampler(copy.deepcopy(player.sampler.weights), player.sampler.sampling))
    turns, expected = asyncio.run(converse(player)), asyncio.run(converse(plain))
    assert [turn.reply for turn in turns] == [turn.reply for turn in expected]
    for turn, other in zip(turns, expected, strict=True):
        assert turn.logprobs == pytest.approx(other.logprobs, abs=1e-4)
    assert max(lengths) <= 6  # the opening and a chain, where 8 turns leave 15 nodes


@pytest.mark.slow
def test_the_benchmark_counts_tokens_that_grow_with_the_turns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["turns.py", "--turns", "2", "--arms", "opening", "--json"])
    runpy.run_path(str(ROOT / "benchmarks" / "turns.py"), run_name="__main__")
    assert 5 < json.loads(capsys.readouterr().out.splitlines()[-1])["opening"]["tokens"] < 20
