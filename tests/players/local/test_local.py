import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from models import byte_tokenizer, direct_logprobs, local_player, random_model
from support import LAMP, play_out, price_game

from negotiation_trl.games.grammar import ANSWER_TOKENS
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.rules import Outcome
from negotiation_trl.players.folders import read_record
from negotiation_trl.players.local.drawing import extend
from negotiation_trl.players.local.player import FORCED_FINISH
from negotiation_trl.players.local.sampler import Draft, Sampling
from negotiation_trl.protocols import Message, Request, Tokens

GAME = price_game(prompts=read_record("tiny").prompts)


def ask(player, seed=0):
    return asyncio.run(player.reply(Request((Message("user", "Hello."),), seed, 0)))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5_text", "GPT2Config"])
def test_a_ragged_batch_draws_with_the_log_probs_of_plain_rows(architecture):
    model = random_model(architecture)
    contexts = [tuple(range(1, 30)), (5, 6, 7), (5, 6, 7), tuple(range(40, 55))]
    drafts = [Draft(context, random.Random(seed), limit=3 + 5 * seed) for seed, context in enumerate(contexts)]
    extend(model, drafts, Sampling(0.7), stop_ids=[])
    assert [len(draft.ids) for draft in drafts] == [3, 8, 13, 18]
    for draft in drafts:
        expected = direct_logprobs(model, Tokens(draft.context, tuple(draft.ids), tuple(draft.logprobs)), 0.7)
        assert draft.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("top_k", [0, 2])
def test_draws_follow_the_models_distribution(top_k):
    model = random_model(vocab_size=6)
    drafts = [Draft((1, 2), random.Random(seed), limit=1) for seed in range(4000)]
    extend(model, drafts, Sampling(1.5, top_k=top_k), stop_ids=[])
    expected = (model(torch.tensor([[1, 2]])).logits[0, -1] / 1.5).softmax(0)
    expected = expected * (expected >= expected.topk(top_k or 6).values[-1])
    counts = Counter(draft.ids[0] for draft in drafts)
    assert [counts[id_] / 4000 for id_ in range(6)] == pytest.approx((expected / expected.sum()).tolist(), abs=0.025)


def test_a_checkpoints_sampling_defaults_are_ignored_and_temperature_zero_is_greedy():
    player = local_player(random_model(), byte_tokenizer())
    before = ask(player)
    player.sampler.weights.model.generation_config.update(
        do_sample=True, top_k=1, temperature=0.1, repetition_penalty=2.0
    )
    assert ask(player) == before != ask(player, seed=1)
    greedy = replace(player, sampler=replace(player.sampler, sampling=Sampling(0)))
    assert ask(greedy) == ask(greedy, seed=1)


def test_an_episode_does_not_depend_on_the_batch_and_a_round_is_one_batch():
    buyer, seller, products = local_player(), local_player(), demo_products(6)
    calls = []
    buyer.sampler.weights.model.register_forward_hook(lambda *_: calls.append(1))
    together = play_out(buyer, seller, products, GAME)
    rounds = max(len(episode.turns) for episode in together)
    assert len(calls) <= rounds * (1 + max(len(turn.reply) for episode in together for turn in episode.turns))
    for seed, (product, episode) in enumerate(zip(products, together, strict=True)):
        assert (
            play_out(buyer, seller, [product], GAME, seeds=[seed])[0].environment.result == episode.environment.result
        )


def test_episodes_can_be_played_inside_a_running_event_loop():
    async def notebook_cell():
        return play_out(local_player(), local_player(), game=GAME)[0].environment.result

    assert asyncio.run(notebook_cell()) == play_out(local_player(), local_player(), game=GAME)[0].environment.result


def test_limits_end_an_episode_and_cut_nothing():
    def outcome(**limits):
        episode = play_out(local_player(temperature=0, **limits), local_player(temperature=0), [LAMP], GAME)[0]
        return episode.environment.result.outcome, len(episode.turns)

    assert outcome(max_tokens=2) == (Outcome.BUYER_TRUNCATED, 1)
    assert outcome(max_context_length=20) == (Outcome.CONTEXT_FULL, 1)


def dictated(text, **settings):
    """A player on Qwen3.5's real template, whose model writes `text` and then dots."""
    model, tokenizer = random_model(), byte_tokenizer("qwen3_5_think")
    script = iter(tokenizer.encode(text + "." * 500))
    model.lm_head.register_forward_hook(lambda _, __, out: out.index_fill(-1, torch.tensor(next(script)), 1e4))
    settings["token_tree"] = False  # with it, reading the prompt is a pass of its own and would use up the script
    return local_player(model, tokenizer, native_thinking=True, **settings)


@pytest.mark.parametrize("train_thinking", [True, False])
def test_unfinished_thinking_is_closed_by_force_and_forced_tokens_are_not_trained(train_thinking):
    player = dictated("hmmmm Hi\nAction: [QUIT]<|im_end|>", max_tokens=5, train_thinking=train_thinking)
    reply = ask(player)
    assert (reply.text, reply.truncated) == (f"<think>hmmmm{FORCED_FINISH} Hi\nAction: [QUIT]", False)
    trained = player.chat.decode([reply.tokens.reply[index] for index in reply.tokens.trained])
    assert trained == "hmmmm" * train_thinking + " Hi\nAction: [QUIT]<|im_end|>"


def test_thinking_that_closes_itself_gets_no_forced_tokens_and_a_bounded_finish():
    reply = ask(dictated("hm</think>Talk", max_tokens=5, train_thinking=False))
    assert reply.truncated
    assert reply.tokens.trained == list(range(3, 5 + ANSWER_TOKENS))


def test_a_turn_that_ends_inside_the_thinking_keeps_its_opening_tag():
    assert ask(dictated("Action: [QUIT]<|im_end|>", max_tokens=50)).text == "<think>Action: [QUIT]"
