"""Credit for each turn: step rewards, costs and the discount."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from losses import train
from models import direct_logprobs, gradient_of, log, relative_error

from negotiation_trl.game.environment import BargainingEnvironment
from negotiation_trl.players.loading import load_weights
from negotiation_trl.training.advantages import Credit, group_advantages, turn_advantages

GRPO = {"sdpo_lambda": 1, "sdpo_lambda_final": 1}


def test_a_return_is_the_discounted_sum_of_rewards_less_costs():
    credit = Credit(discount=0.5, turn_cost=0.2, turn_cost_growth=3, token_cost=0.01)
    first, second = 0.1 - 0.2 * math.log(1.75) / math.log(4) - 0.1, 0.9 - 0.2 * math.log(2.5) / math.log(4) - 0.2
    assert credit.returns(1.0, [(0.1, 10), (0.6, 20)], max_turns=4) == pytest.approx([first + second / 2, second])
    assert Credit(turn_cost=0.2).returns(0.0, [(0.0, 5)], max_turns=4) == pytest.approx([-0.05])


@given(
    st.lists(st.tuples(st.sampled_from([-1, 0, 0.25, 0.7, math.nan]), st.integers(0, 4)), min_size=6, max_size=6),
    st.sampled_from(["group", "batch", "none"]),
)
def test_with_no_costs_and_no_discount_every_turn_gets_its_episodes_advantage(episodes, scale):
    returns = [Credit().returns(float(reward), [(0.0, 9)] * turns, 4) for reward, turns in episodes]
    expected = group_advantages(torch.tensor([[float(reward)] for reward, _ in episodes]), torch.ones(1), 3, scale)
    assert torch.allclose(turn_advantages(returns, 3, scale), expected[:, None], atol=1e-3)


def test_the_gradient_with_step_rewards_costs_and_a_discount_equals_a_direct_computation(make_trainer, monkeypatch):
    step = BargainingEnvironment.step

    async def with_a_tip(self, reply):
        made = await step(self, reply)
        return made if made.done else replace(made, reward=len(reply.text) % 3 / 10)

    monkeypatch.setattr(BargainingEnvironment, "step", with_a_tip)
    costs = {"discount": 0.8, "turn_cost": 0.1, "turn_cost_growth": 2.0, "token_cost": 0.01}
    trainer, gradient = train(make_trainer, num_generations=8, max_turns=4, **GRPO, **costs)

    returns = []
    for episode in trainer.episodes:
        rewards = [len(reply.text) % 3 / 10 for reply in episode.replies[:-1]]
        rewards.append(episode.environment.result.reward - sum(rewards))
        for number, turn in enumerate(episode.turns):
            rewards[number] -= 0.1 * math.log(1 + 2 * (number + 1) / 4) / math.log(3) + 0.01 * len(turn.reply)
        returns.append([sum(0.8**n * r for n, r in enumerate(rewards[start:])) for start in range(len(rewards))])
    assert len(set(map(len, returns))) > 1
    model, losses = load_weights("tiny"), []
    spread = torch.tensor([each[0] for each in returns]).std() + 1e-4
    for episode, own in zip(trainer.episodes, returns, strict=True):
        for number, turn in enumerate(episode.turns):
            mean = sum(each[min(number, len(each) - 1)] for each in returns) / 8
            losses.append(-(own[number] - mean) / spread * direct_logprobs(model, turn))
    torch.cat(losses).mean().backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-4
    unshaped = sum(episode.environment.result.reward for episode in trainer.episodes) / 8
    assert log(trainer, "metrics")[0]["reward"] == pytest.approx(unshaped)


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
