"""Under a grammar, every log-prob in the loss is among the tokens that could have been drawn."""

import copy
import itertools
import random

import pytest
import torch
from datasets import Dataset
from losses import train
from models import byte_tokenizer, gradient_of, log, lora, random_model, relative_error, weights_of
from trl.trainer.utils import add_fused_lm_head

from negotiation_trl.games.grammar import regex_grammar
from negotiation_trl.players.folders import read_record
from negotiation_trl.players.local.chat import ChatFormat
from negotiation_trl.players.local.guide import vocabulary_of
from negotiation_trl.players.local.sampler import Draft
from negotiation_trl.protocols import Tokens
from negotiation_trl.training.loss import scoring as heads
from negotiation_trl.training.loss.objective import Objective
from negotiation_trl.training.loss.scoring import PlainRows, TokenTree, score
from negotiation_trl.tree.layers import enable_tree

TOKENIZER = byte_tokenizer()
REGEX = r"(BUY [1-3][05]?|NO)"
# Every reply that it matches, without asking the grammar.
REPLIES = [(*TOKENIZER.encode(text), TOKENIZER.eos_token_id) for text in ["NO"]] + [
    (*TOKENIZER.encode(f"BUY {tens}{ones}"), TOKENIZER.eos_token_id)
    for tens, ones in itertools.product("123", ["", "0", "5"])
]
PROMPTS = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in ("Well?", "And?")]})


def by_hand(model, context, reply, temperature=1.0):
    """The log-probs at the places where the replies part ways, each among the tokens that they go on with."""
    logits = model(torch.tensor([context + reply])).logits[0, len(context) - 1 :] / temperature
    choices = [sorted({each[at] for each in REPLIES if each[:at] == reply[:at]}) for at in range(len(reply))]
    picks = [logits[at, reply[at]] - logits[at, ids].logsumexp(0) for at, ids in enumerate(choices) if len(ids) > 1]
    return torch.stack(picks)


def as_drawn(context, reply):
    vocabulary = vocabulary_of(ChatFormat(TOKENIZER))
    draft = Draft(context, random.Random(0), 99, guide=vocabulary.guide(regex_grammar(REGEX, vocabulary.frame())))
    for id_ in reply:
        draft.add(id_, 0.0, [TOKENIZER.eos_token_id])
    return Tokens(context, reply, tuple(draft.logprobs), tuple(draft.masks))


@pytest.mark.parametrize("narrow", [True, False])
@pytest.mark.parametrize("tree", [True, False])
def test_the_chances_of_all_replies_add_up_to_one_and_have_the_exact_gradient(tree, narrow, monkeypatch):
    monkeypatch.setattr("negotiation_trl.players.local.guide.FEW", 512 if narrow else 2)
    monkeypatch.setattr(heads, "CHUNK", 7)
    model, plain, context = random_model("granite"), random_model("granite"), (5, 6, 7)
    add_fused_lm_head(model, 0.7)
    enable_tree(model)
    episodes = [[as_drawn(context, reply)] for reply in REPLIES]
    scores = score(model, model, episodes, TokenTree(episodes) if tree else PlainRows(), 5, masked_at=0.7)
    chances = torch.stack([each.sum() for each in scores.logprobs.split([len(t.trained) for (t,) in episodes])]).exp()
    expected = torch.stack([by_hand(plain, context, reply, 0.7).sum() for reply in REPLIES]).exp()
    assert chances.sum().item() == pytest.approx(1, abs=1e-5)
    assert torch.allclose(chances, expected, atol=1e-5)

    on_support = scores.support_logprobs  # which has room for every allowed token
    assert torch.allclose(on_support.exp().sum(1), torch.ones(len(on_support)), atol=1e-5)
    assert torch.allclose(scores.entropies, -(on_support.exp() * on_support).sum(1), atol=1e-5)
    rewards = torch.arange(len(REPLIES)).float()
    (chances @ rewards).backward()
    (expected @ rewards).backward()
    assert relative_error(gradient_of(model), gradient_of(plain)) < 1e-4


def length(completions, **_):
    return [len(each[0]["content"]) for each in completions]


def on_prompts(make_trainer, **settings):
    task = {"train_dataset": PROMPTS, "reward_funcs": length, "processing_class": byte_tokenizer(), "max_turns": None}
    return train(make_trainer, model=random_model(), **task, vllm_structured_outputs_regex=REGEX, **settings)


def test_the_teacher_the_reference_and_the_old_policy_are_renormalised_too(make_trainer, monkeypatch):
    seen, forward = [], Objective.forward

    def noting(objective, inputs, *rest):
        seen.append((inputs, copy.deepcopy(objective.scorer.policy.state_dict())))
        return forward(objective, inputs, *rest)

    monkeypatch.setattr(Objective, "forward", noting)
    hint = {"feedback_func": lambda **_: "Say more.", "teacher_model_kind": "base", "teacher_guard": False}
    on_prompts(make_trainer, beta=0.1, num_iterations=2, max_steps=3, learning_rate=1e-2, temperature=0.8, **hint)
    (inputs, state), initial, now = seen[2], random_model(), random_model()
    now.load_state_dict(state)
    assert relative_error(weights_of(now), weights_of(initial)) > 1e-3
    for row, episode in enumerate(inputs["experience"]):
        (turn,), (informed,) = episode.turns, episode.teacher_turns
        assert turn.reply in REPLIES
        assert informed.context != turn.context
        for found, model, context in [
            (torch.tensor([turn.logprobs[at] for at in turn.trained]), now, turn.context),
            (inputs["old_per_token_logps"][row, episode.columns], now, turn.context),
            (inputs["ref_per_token_logps"][row, episode.columns], initial, turn.context),
            (episode.teacher.logprobs, initial, informed.context),
        ]:
            assert torch.allclose(found, by_hand(model, context, turn.reply, 0.8), atol=1e-4)


def test_a_regex_gives_the_policy_gradient_over_its_choices_and_follows_the_model(make_trainer):
    trainer, gradient = on_prompts(make_trainer, sdpo_lambda=1, sdpo_lambda_final=1, scale_rewards="none")
    model, turns = random_model(), [each.turns[0] for each in trainer.episodes]
    rewards = torch.tensor([len(turn.reply) for turn in turns]).float().view(2, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    logprobs = [by_hand(model, turn.context, turn.reply) for turn in turns]
    (-torch.stack([each.sum() for each in logprobs]) @ advantages / sum(map(len, logprobs))).backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-4
    trainer.save_model()
    assert read_record(trainer.args.output_dir).manner.regex == REGEX


@pytest.mark.parametrize(
    "settings",
    [
        {"distillation_mode": "topk_logits", "distillation_alpha": 0.5},
        {"distillation_mode": "topk_logits", "teacher_model_kind": "trust_region", "peft_config": lora()},
    ],
)
def test_a_teacher_that_knows_nothing_more_does_not_differ_on_the_allowed_tokens(make_trainer, settings, monkeypatch):
    monkeypatch.setattr(
        "negotiation_trl.training.loss.teacher._with_feedback", lambda messages, *_: [messages[-1].tokens]
    )
    trainer, gradient = on_prompts(make_trainer, feedback_func=lambda **_: "Hm.", **settings)
    assert log(trainer, "metrics")[-1]["teacher/divergence"] == pytest.approx(0, abs=1e-5)
    assert gradient.isfinite().all()


@pytest.mark.parametrize("mode", ["server", "colocate", "shared by ranks"])
def test_vllm_gets_each_replys_own_grammar_and_its_log_probs_agree(make_trainer, engine, mode, monkeypatch):
    settings = {"vllm_mode": "server", "vllm_server_base_url": engine.url} if mode == "server" else {}
    if mode == "shared by ranks":
        monkeypatch.setattr("negotiation_trl.training.weights.frozen.Copies.has_own_engine", False)
    trainer = make_trainer(use_vllm=True, legal_moves=True, max_completion_length=40, opponent="scripted", **settings)
    trainer.train()
    (metrics,) = log(trainer, "metrics")
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-3
    assert metrics["buyer_error_rate"] == 0
