"""The tree's log-probs and gradients, against one plain row a turn."""

import copy
import logging
import random
from dataclasses import replace

import pytest
import torch
from gpu_stand_ins import attend_as_on_a_gpu
from hypothesis import given
from hypothesis import strategies as st
from models import ARCHITECTURES, GradientSpy, count_tokens, direct_logprobs, gradient_of, random_model, relative_error
from peft import LoraConfig, get_peft_model
from trl.trainer.utils import add_fused_lm_head

from negotiation_trl.protocols import Tokens
from negotiation_trl.training.loss.scoring import PlainRows, TokenTree, score
from negotiation_trl.tree.layers import MODEL_TYPES, enable_tree
from negotiation_trl.tree.nodes import Node


def ragged_batch():
    """Two groups under one system prompt, with twins, forks, forced tokens and a history that gets rewritten."""
    rng = random.Random(0)

    def ids(low, high):
        return tuple(
            rng.randrange(3) if rng.random() < 0.5 else rng.randrange(200) for _ in range(rng.randint(low, high))
        )

    system, students, teachers = ids(9, 9), [], []
    for opening in (system + ids(70, 70), system + ids(5, 5)):
        for number in range(3):
            context, feedback, turns = opening, ids(4, 9), []
            for _ in range(number + 1):
                reply = ids(1, 8)
                turns.append(Tokens(context, reply, tuple(None if n == 2 else 0.0 for n in range(len(reply)))))
                context += (reply[2:] if number == 2 else reply) + ids(1, 6)
            students.append(turns)
            teachers.append([replace(turn, context=turn.context[:-1] + feedback + turn.context[-1:]) for turn in turns])
    return [*students, students[1], []], [*teachers, teachers[1], []]


def distinct(*views):
    rows = [turn.context + turn.reply[:-1] for view in views for turns in view for turn in turns]
    return len({row[:length] for row in rows for length in range(1, len(row) + 1)})


def plainly(model, episodes):
    return torch.cat([direct_logprobs(model, turn) for turns in episodes for turn in turns])


def check_against_plain_rows(model, lora=False, checkpointing=None, tree=True):
    students, teachers = ragged_batch()
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    oracle = copy.deepcopy(model)
    add_fused_lm_head(model.get_base_model() if lora else model)
    if checkpointing is not None:
        model.train().activation_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    assert not tree or enable_tree(model)
    counts, packing = count_tokens(model), TokenTree(students, teachers) if tree else PlainRows(8)

    student = score(model, model, students, packing).logprobs
    with torch.no_grad():
        teacher = score(model, model, teachers, packing).logprobs
    expected = plainly(oracle, students)
    credit = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    for logprobs in (student, expected):
        (logprobs * credit).sum().backward()

    assert torch.allclose(student, expected, atol=1e-4)
    assert torch.allclose(teacher, plainly(oracle, teachers), atol=1e-4)
    assert relative_error(gradient_of(model), gradient_of(oracle)) < 1e-4
    assert not tree or (counts[0], sum(counts)) == (distinct(students), distinct(students, teachers))


@pytest.fixture(autouse=True)
def _small_passes(monkeypatch):
    monkeypatch.setattr("negotiation_trl.training.loss.scoring.tokens_per_pass", lambda device: 30)
    monkeypatch.setattr("negotiation_trl.tree.branches.QUERY_BLOCK", 20)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_tree_is_exact_and_computes_each_token_once(model_type):
    model = random_model(model_type)
    assert model.config.model_type == model_type
    check_against_plain_rows(model)


@pytest.mark.parametrize("model_type", list(ARCHITECTURES)[:4])
@pytest.mark.parametrize(("lora", "checkpointing"), [(False, "plain"), (False, "reentrant"), (True, "plain")])
def test_it_holds_with_checkpointing_and_lora(model_type, lora, checkpointing):
    check_against_plain_rows(random_model(model_type), lora, checkpointing)


@pytest.mark.parametrize("model_type", ["granite", "gemma3_text", "qwen3_5_text"])
def test_one_attention_call_for_a_whole_pass_is_exact(monkeypatch, model_type):
    attend_as_on_a_gpu(monkeypatch)
    check_against_plain_rows(random_model(model_type), checkpointing="plain")


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_a_model_with_the_tree_enabled_still_takes_ordinary_calls(model_type):
    model = random_model(model_type)
    inputs = {"input_ids": torch.arange(12).view(2, 6), "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])}
    before = model(**inputs).logits
    enable_tree(model)
    assert torch.equal(model(**inputs).logits, before)
    assert torch.equal(copy.deepcopy(model)(**inputs).logits, before)


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("GPT2Config", {}, "not known to be exact for gpt2"),
        ("llama", {"attn_implementation": "eager"}, "not eager"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "longest sequence"),
        ("smollm3", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 12}, "sets and turns off"),
    ],
)
def test_other_models_fall_back_to_plain_rows_and_say_so_once(caplog, architecture, settings, reason):
    model = random_model(architecture, **settings)
    with caplog.at_level(logging.WARNING):
        assert not enable_tree(model)
        assert not enable_tree(model)
    assert caplog.text.count(reason) == 1
    check_against_plain_rows(model, tree=False)


@given(st.lists(st.lists(st.integers(0, 2), max_size=8).map(tuple), max_size=8))
def test_the_tree_holds_each_sequence_and_each_prefix_once(sequences):
    root = Node()
    ends = [root.insert(ids) for ids in sequences]
    assert [sum((node.ids for node in end.path()), ()) for end in ends] == sequences
    assert [end.end for end in ends] == list(map(len, sequences))
    prefixes = {ids[:length] for ids in sequences for length in range(1, len(ids) + 1)}
    assert sum(len(node.ids) for node in root.descendants()) == len(prefixes)


def test_a_group_with_no_advantage_is_skipped_and_the_gradient_stays(make_trainer):
    def level_the_first_group(episodes, **kwargs):
        return [-episode["reward"] * (episode["group"] == 0) for episode in episodes]

    def run(**settings):
        spy = GradientSpy()
        grpo = {"sdpo_lambda": 1, "sdpo_lambda_final": 1, "max_grad_norm": 0, "per_device_train_batch_size": 16}
        trainer = make_trainer(reward_funcs=level_the_first_group, callbacks=[spy], **grpo, **settings)
        counts = count_tokens(trainer.model)
        trainer.train()
        return counts[-1], spy.steps[0]

    (fewer, gradient), (every, expected) = run(), run(entropy_coef=1e-12)  # with any bonus, every token matters
    assert fewer < every
    assert relative_error(gradient, expected) < 1e-4


@pytest.mark.parametrize("resetter", ["kernels", "by hand"])
def test_recurrent_layers_follow_the_tree_after_their_forward_is_reset(resetter):
    model = random_model("qwen3_5_text")
    assert enable_tree(model)
    model(torch.arange(5)[None])
    if resetter == "kernels":
        pytest.importorskip("kernels")
        model.use_kernels = True
        model.train().eval()
    else:
        for module in model.modules():
            vars(module).pop("forward", None)
    check_against_plain_rows(model)
