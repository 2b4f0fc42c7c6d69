"""Sampling from kept caches, against sampling that reads every prompt anew."""

import asyncio
import copy
import gc
import random
from dataclasses import replace

import pytest
import torch
from gpu_stand_ins import decode_as_on_a_gpu
from models import byte_tokenizer, count_tokens, direct_logprobs, local_player, log, random_model, weights_of

from negotiation_trl.players.local.drawing import PlainSampler
from negotiation_trl.players.local.sampler import Draft, Sampling
from negotiation_trl.protocols import Conversation, Message, Step
from negotiation_trl.rollout.episodes import Episode, play
from negotiation_trl.tree import decoding, prefixes
from negotiation_trl.tree.decoding import choose_slots
from negotiation_trl.tree.layers import MODEL_TYPES
from negotiation_trl.tree.nodes import Node


def converse(player, turns=3):
    """Two groups whose episodes end at different times, and in which one reply a turn is drawn again."""

    async def talk_on():
        talks = [
            Conversation(player, seed, [Message("system", "Be brief."), Message("user", "Hi" * (1 + 20 * (seed % 2)))])
            for seed in range(5)
        ]
        replies = []
        for turn in range(turns):
            live = talks[turn:]
            drawn = await asyncio.gather(*(talk.ask(None) for talk in live))
            replies += drawn
            drawn[0] = await live[0].ask(None)
            replies.append(drawn[0])
            for talk, reply in zip(live, drawn, strict=True):
                talk.keep(reply)
                talk.messages.append(Message("user", "No" * talk.seed))
        return [reply.tokens for reply in replies]

    return asyncio.run(talk_on())


def talker(model_type, **settings):
    model = random_model(model_type)
    model.generation_config.eos_token_id = list(range(0, 250, 9))  # so that replies are of ragged lengths
    return local_player(model, byte_tokenizer("qwen3_5_think"), **{"max_tokens": 12} | settings)


def plain_twin(player):
    return replace(player, sampler=PlainSampler(copy.deepcopy(player.sampler.weights), player.sampler.sampling))


def assert_same_turns(turns, expected):
    assert [(turn.context, turn.reply) for turn in turns] == [(turn.context, turn.reply) for turn in expected]
    for turn, other in zip(turns, expected, strict=True):
        assert turn.logprobs == pytest.approx(other.logprobs, abs=1e-4)


@pytest.fixture(autouse=True)
def _small_buffers(monkeypatch):
    monkeypatch.setattr("negotiation_trl.tree.prefixes.tokens_per_pass", lambda device: 30)
    monkeypatch.setattr("negotiation_trl.players.local.drawing.MOST_STEPS", {False: 9, True: 9})
    monkeypatch.setattr("negotiation_trl.players.local.drawing.SHRINK_AFTER", {False: 4, True: 6})
    for name, value in {"STRIDE": 8, "REPLY_TOKENS": 0, "LANE_COST": 0.05}.items():  # so that short openings share
        monkeypatch.setattr(f"negotiation_trl.tree.decoding.{name}", value)


@pytest.mark.parametrize(
    ("model_type", "native"), [*((name, False) for name in MODEL_TYPES), ("llama", True), ("qwen3_5_text", True)]
)
def test_cached_sampling_equals_uncached(model_type, native):
    cached = talker(model_type, native_thinking=native, max_tokens=5 if native else 12)
    plain = plain_twin(cached)
    turns = converse(cached)
    assert [(turn.context, turn.reply) for turn in turns] == [(turn.context, turn.reply) for turn in converse(plain)]
    assert len({len(turn.reply) for turn in turns}) > 2
    for turn in turns[-3:]:
        sampled = [logprob for logprob in turn.logprobs if logprob is not None]
        assert sampled == pytest.approx(direct_logprobs(plain.sampler.weights.model, turn).tolist(), abs=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_an_opening_is_read_once_and_no_turn_twice(model_type):
    player = talker(model_type)
    counts = count_tokens(player.sampler.weights.model)
    turns = converse(player)
    rows = [turn.context + turn.reply[:-1] for turn in turns]
    distinct = len({row[:length] for row in rows for length in range(1, len(row) + 1)})
    assert distinct <= sum(counts) <= distinct + len(turns)  # each reply starts from its prompt's last token


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("sharing", ["alone", "together", "unevenly"])
def test_how_rows_share_slots_changes_no_token(monkeypatch, model_type, sharing):
    def choose(sequences, paths, device):
        count = {"alone": len(paths), "together": 1, "unevenly": min(2, len(paths))}[sharing]
        return [list(range(first, len(paths), count)) for first in range(count)]

    monkeypatch.setattr("negotiation_trl.tree.decoding.choose_slots", choose)
    cached, plain = (converse(talker(model_type, token_tree=on)) for on in (True, False))
    assert [turn.reply for turn in cached] == [turn.reply for turn in plain]


def test_a_group_shares_a_slot_unless_it_has_little_in_common():
    def slots(shared, own):
        sequences = [(0,) * 16 + (1 + row % 2,) * shared + (3 + row,) * own for row in range(8)]
        root = Node()
        return choose_slots(
            sequences, [end.path() for end in [root.insert(ids) for ids in sequences]], torch.device("cpu")
        )

    assert slots(shared=900, own=100) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert slots(shared=20, own=900) == [[row] for row in range(8)]


def test_no_cache_outlives_a_rollout_to_meet_new_weights():
    player = talker("llama")
    converse(player, turns=1)
    with torch.no_grad():
        player.sampler.weights.model.model.layers[0].self_attn.v_proj.weight.mul_(2)
    turn = converse(player, turns=1)[0]
    assert list(turn.logprobs) == pytest.approx(direct_logprobs(player.sampler.weights.model, turn).tolist(), abs=1e-4)


@pytest.fixture
def tapes(monkeypatch):
    monkeypatch.setattr("negotiation_trl.players.local.player.ANSWER_TOKENS", 7)
    return decode_as_on_a_gpu(monkeypatch)


@pytest.mark.parametrize("static", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize(
    ("model_type", "sampling"),
    [
        ("llama", Sampling(0.8, top_k=50, top_p=0.95, min_p=0.01, repetition_penalty=3.0)),
        ("gemma3_text", Sampling(1.0)),
        ("qwen3_5_text", Sampling(1.0)),
    ],
)
def test_bursts_and_replayed_steps_draw_the_plain_tokens(tapes, model_type, sampling, static):
    player = talker(model_type, native_thinking=True, max_tokens=6)
    player.sampler.sampling, player.sampler.static = sampling, static
    turns = converse(player)
    assert_same_turns(turns, converse(plain_twin(player)))
    assert {None in turn.logprobs for turn in turns} == {False, True}  # some had to be closed by force
    assert (sum(tape.replays - 1 for tape in tapes) > 10) == static


@pytest.mark.slow
def test_a_static_step_compiles_to_one_graph(tapes, monkeypatch):
    monkeypatch.setattr(decoding, "capture", lambda step, _: torch.compile(step, backend="eager", fullgraph=True))
    player = talker("qwen3_5_text", max_tokens=5)
    player.sampler.static, player.stop_ids = True, {1}
    assert_same_turns(play_talks(player, [1, 1]), play_talks(plain_twin(player), [1, 1]))


def test_the_trainer_takes_the_same_step_with_a_static_cache(make_trainer):
    eager, static = (make_trainer(cache_implementation=kind) for kind in (None, "static"))
    for trainer in (eager, static):
        trainer.train()
    assert static._rollouts.policy.sampler.static
    assert static._setup.task.pool.opponents[0].player.sampler.static
    assert log(static, "episodes") == log(eager, "episodes")
    assert torch.equal(weights_of(static.model), weights_of(eager.model))


def test_forced_tokens_need_no_second_prefill(monkeypatch):
    monkeypatch.setattr("negotiation_trl.players.local.drawing.MOST_STEPS", {False: 200})
    player = talker("qwen3_5_text", native_thinking=True, max_tokens=3)
    player.stop_ids = set()
    monkeypatch.setattr("negotiation_trl.players.local.player.ANSWER_TOKENS", 4)
    counts = count_tokens(player.sampler.weights.model)
    (turn,) = play_talks(player, [1])
    assert None in turn.logprobs
    assert counts == [len(turn.context) - 1] + [1] * len(turn.reply)


def test_a_reply_drawn_again_without_its_prompts_state_is_the_same(monkeypatch):
    monkeypatch.setattr(prefixes, "PROMPT_STATE_BYTES", 0)
    player = talker("qwen3_5_text")
    assert_same_turns(converse(player), converse(plain_twin(player)))


class Talk:
    waits = False

    def __init__(self, turns, watch):
        self.left, self.watch = turns, watch

    async def reset(self):
        return Step("Hi" * 20)

    async def step(self, reply):
        self.left -= 1
        self.watch()
        return Step("No.", done=not self.left)

    async def close(self, cause):
        pass


def play_talks(player, turns, watch=lambda: None):
    episodes = [Episode(Talk(count, watch), Conversation(player, seed)) for seed, count in enumerate(turns)]
    play(episodes)
    return [turn for episode in episodes for turn in episode.turns]


def test_a_finished_episodes_cache_is_freed():
    player, held = talker("qwen3_5_text"), []

    def watch():
        nodes = {node for end in player.sampler._cache.ends() for node in end.path()}
        tensors = [each for node in nodes for pair in node.keys_values.values() for each in pair]
        tensors += [state.memory for node in nodes for state in node.states.values()]
        held.append(
            sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())
        )

    play_talks(player, [2], watch)
    alone = held[-1]
    play_talks(player, [2] + [1] * 7, watch)
    assert held[-1] == alone < held[-2]


def test_on_a_crowded_device_only_the_side_that_draws_holds_recurrent_states_and_no_token_changes(monkeypatch):
    def haggle():
        sides, holders = [talker("qwen3_5_text"), talker("qwen3_5_text")], []

        async def episode(seed):
            talks = [Conversation(side, seed, [Message("user", "Hi" * 20)]) for side in sides]
            for talk in talks * (1 + seed):
                talk.keep(await talk.ask(None))
                talk.messages.append(Message("user", "No."))
                caches = [side.sampler._cache for side in sides if side.sampler._cache]
                holders.append(sum(any(end.states for end in cache.ends()) for cache in caches))
            for side in sides:
                side.sampler.release(seed)
            return [message.tokens for talk in talks for message in talk.messages if message.tokens]

        async def episodes():
            return await asyncio.gather(*map(episode, range(3)))

        return [turn for each in asyncio.run(episodes()) for turn in each], max(holders)

    roomy, both = haggle()
    monkeypatch.setattr("negotiation_trl.tree.prefixes.memory_of", lambda device: (61e9, 80e9))
    crowded, one = haggle()
    assert (both, one) == (2, 1)
    assert crowded == roomy


def test_nothing_waits_for_the_garbage_collector():
    player = talker("qwen3_5_text")
    gc.collect()
    gc.disable()
    try:
        play_talks(player, [2, 1, 3])
        assert not [each for each in gc.get_objects() if type(each) is Node and each.keys_values]
    finally:
        gc.enable()


@pytest.mark.parametrize("static", [False, True])
def test_a_long_reply_is_paused_and_goes_on_beside_later_ones(monkeypatch, static):
    monkeypatch.setattr("negotiation_trl.players.local.sampler.LEAST_STEPS", 0)
    player = talker("qwen3_5_text")
    player.sampler.static = static

    def drafts():
        return [Draft((1, 2, 3, seed), random.Random(seed), limit) for seed, limit in enumerate([4, 4, 5, 20, 9])]

    async def in_two_calls(drafts):
        player.sampler.advance(drafts[:4], ())
        assert [len(draft.ids) for draft in drafts] == [4, 4, 5, 8, 0]
        player.sampler.advance(drafts[3:], ())

    asyncio.run(in_two_calls(paused := drafts()))
    plain_twin(player).sampler.extend(whole := drafts(), ())
    assert [draft.ids for draft in paused] == [draft.ids for draft in whole]
