"""Shaping for each turn: step rewards, costs and the discount."""

import math

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from losses import train
from models import direct_logprobs, gradient_of, log, relative_error

from negotiation_trl import Step
from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.training.loss.advantages import Shaping, group_advantages, turn_advantages

GRPO = {"sdpo_lambda": 1, "sdpo_lambda_final": 1}


def test_a_return_is_the_discounted_sum_of_rewards_less_costs():
    credit = Shaping(discount=0.5, turn_cost=0.2, turn_cost_growth=3, token_cost=0.01)
    # The second turn earns 0.9 less 0.1322 and 0.2, and the first 0.1 less 0.0807 and 0.1, and half of the second.
    assert credit.returns(1.0, [(0.1, 10), (0.6, 20)], max_turns=4) == pytest.approx([0.2032, 0.5678], abs=1e-4)
    assert Shaping(turn_cost=0.2).returns(0.0, [(0.0, 5)], max_turns=4) == pytest.approx([-0.05])


@given(
    st.lists(st.tuples(st.sampled_from([-1, 0, 0.25, 0.7, math.nan]), st.integers(0, 4)), min_size=6, max_size=6),
    st.sampled_from(["group", "batch", "none"]),
)
def test_with_no_costs_and_no_discount_every_turn_gets_its_episodes_advantage(episodes, scale):
    returns = [Shaping().returns(float(reward), [(0.0, 9)] * turns, 4) for reward, turns in episodes]
    expected = group_advantages(torch.tensor([[float(reward)] for reward, _ in episodes]), torch.ones(1), 3, scale)
    assert torch.allclose(turn_advantages(returns, 3, scale), expected[:, None], atol=1e-3)


@pytest.mark.parametrize("scale", ["group", "batch"])
def test_equal_totals_that_are_paid_at_different_turns_get_ordinary_advantages(scale):
    # The returns are (1, 0) and (1, 1). The second turn's are 0.5 from their mean, with a deviation of √0.5.
    early, late = (Shaping().returns(1.0, [(first, 9), (1 - first, 9)], 2) for first in (1.0, 0.0))
    expected = torch.tensor([[0, -0.707], [0, 0.707]])
    assert torch.allclose(turn_advantages([early, late], 2, scale), expected, atol=1e-3)


@given(st.lists(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=4), min_size=4, max_size=4))
def test_no_turns_advantage_passes_what_a_group_of_its_size_allows(returns):
    assert turn_advantages(returns, 4, "group").abs().max() <= 1.5 * 1.2  # (n - 1) / √n, and fp32's rounding


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
@pytest.mark.parametrize("size", [0.35, 95.3, 1000.1, 3e6 + 0.7])
def test_rewards_that_differ_by_rounding_alone_give_no_advantage(size, aggregation, scale):
    rewards = torch.full((16, 1), size)
    rewards[9], rewards[10] = rewards[9].nextafter(torch.tensor(math.inf)), math.nan
    assert not group_advantages(rewards, torch.ones(1), 8, scale, aggregation).any()


def test_terms_that_cancel_and_step_rewards_that_add_up_alike_give_no_advantage():
    assert not group_advantages(torch.tensor([[1000.1, -1000.0], [0.1, 0.0]]), torch.ones(2), 2).any()
    total = torch.tensor(1000.3).item()
    returns = [Shaping().returns(each, [(1000.1, 1), (0.2, 1)], 2) for each in (total, 1000.3)]
    assert not turn_advantages(returns, 2, "group").any()


def test_a_small_real_difference_keeps_its_advantage():
    advantages = group_advantages(torch.tensor([[1000.0], [1000.01], [1e-6], [3e-6]]), torch.ones(1), 2, "none")
    assert advantages.tolist() == pytest.approx([-0.005, 0.005, -1e-6, 1e-6], rel=0.01)


def test_a_step_on_tied_groups_has_no_gradient_and_counts_them(make_trainer):
    dataset = Dataset.from_dict({"prompt": ["a", "b"], "pay": [1000.1, 95.3]})
    sizes = {"num_generations": 8, "per_device_train_batch_size": 16, "max_turns": None, "max_completion_length": 4}
    trainer, gradient = train(make_trainer, train_dataset=dataset, reward_funcs=lambda pay, **_: pay, **sizes)
    assert not gradient.any()
    assert log(trainer, "metrics")[0]["frac_reward_zero_std"] == 1


def test_the_gradient_with_step_rewards_costs_and_a_discount_has_advantages_worked_out_by_hand(make_trainer):
    pays = [[1.0, 0.0], [0.0, 1.0], [0.0], [0.0, 0.0]]

    class Paying:
        def __init__(self, row, seed):
            self.left = None

        def reset(self):
            return Step("You buy.")

        def step(self, reply):
            self.left = self.left or pays.pop(0)
            return Step("More.", self.left.pop(0), done=not self.left)

    settings = {"discount": 0.5, "turn_cost": 0.2, "max_turns": 2, "per_device_train_batch_size": 4}
    trainer, gradient = train(make_trainer, environment=Paying, **GRPO, **settings)
    # Turns cost 0.1 and 0.2, so the returns are (0.8, -0.2), (0.3, 0.8), (-0.1) and (-0.2, -0.2). Their means are
    # 0.2 and 0.075, and the second turn's deviation, 0.4856, is the larger.
    centred = {(1, 0): [0.6, -0.275], (0, 1): [0.1, 0.725], (0,): [-0.3], (0, 0): [-0.4, -0.275]}
    model, losses = load_weights("tiny"), []
    for episode in trainer.episodes:
        for turn, advantage in zip(episode.turns, centred[tuple(episode.step_rewards)], strict=True):
            losses.append(-advantage / 0.4857 * direct_logprobs(model, turn))
    torch.cat(losses).mean().backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-3
    assert log(trainer, "metrics")[0]["reward"] == 0.5  # without the costs


def test_a_token_cost_favours_the_shorter_of_two_equal_replies():
    returns = [Shaping(token_cost=0.01).returns(1.0, [(0.0, tokens)], 1) for tokens in (10, 30)]
    assert turn_advantages(returns, 2, "none").flatten().tolist() == pytest.approx([0.1, -0.1], abs=1e-6)


def test_the_entropy_bonus_covers_the_drawn_tokens_of_every_turn(make_trainer):
    _, without = train(make_trainer)
    trainer, gradient = train(make_trainer, entropy_coef=0.5)
    model, entropies = load_weights("tiny"), []
    for turn in (turn for episode in trainer.episodes for turn in episode.turns):
        logits = model(torch.tensor([turn.context + turn.reply])).logits[0, len(turn.context) - 1 : -1]
        entropies.append(torch.distributions.Categorical(logits=logits).entropy())
    (-0.5 * torch.cat(entropies).mean()).backward()
    assert relative_error(gradient - without, gradient_of(model)) < 1e-3
    assert log(trainer, "metrics")[0]["entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-4)
