"""Forks and redraws: the estimator, and what they do to a run."""

import math
import random
from itertools import product
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from losses import train
from models import log, weights_of

from negotiation_trl import Reply, Step
from negotiation_trl.errors import InputError
from negotiation_trl.rollout.forks import Forks, writer_of
from negotiation_trl.training.loss.advantages import turn_advantages

ALONE = {"sdpo_lambda": 1, "sdpo_lambda_final": 1}
FORKS = {"turn_credit": "forks", "max_turns": 4, "per_device_train_batch_size": 16, "num_generations": 8}

# A game of at most three choices of 0 or 1, which a first 0 and a second 1 end early.
REWARDS = {(0, 1): 0.3, (0, 0, 0): 0.0, (0, 0, 1): 1.0, (1, 0, 0): 0.2, (1, 0, 1): 0.9, (1, 1, 0): -1.0, (1, 1, 1): 0.6}
CHANCE_OF_1 = {(): 0.6, (0,): 0.3, (1,): 0.5, (0, 0): 0.8, (1, 0): 0.4, (1, 1): 0.7}


def chance(path, since=0):
    return math.prod(
        CHANCE_OF_1[path[:at]] if path[at] else 1 - CHANCE_OF_1[path[:at]] for at in range(since, len(path))
    )


def value(node):
    return sum(chance(path, len(node)) * reward for path, reward in REWARDS.items() if path[: len(node)] == node)


@pytest.mark.parametrize("plan", [(0, 1, 0, 2), (0, 2, 1, 0)])
def test_over_all_that_a_group_can_play_the_advantages_give_the_exact_gradient_and_the_mean_the_exact_value(plan):
    groups, chances = [], []
    for paths in product(REWARDS, repeat=4):
        if all(paths[index][:at] == paths[index - 1][:at] for index, at in enumerate(plan)):
            groups.append(paths)
            chances.append(math.prod(map(chance, paths, plan)))
    returns = [[REWARDS[path]] * len(path) for paths in groups for path in paths]
    shared = [min(at, len(path)) for paths in groups for at, path in zip(plan, paths, strict=True)]
    advantages = turn_advantages(returns, 4, "none", shared).view(len(groups), 4, -1).tolist()

    assert sum(chances) == pytest.approx(1)
    assert fmean([fmean(map(REWARDS.get, paths)) for paths in groups], chances) == pytest.approx(value(()))
    for node, ones in CHANCE_OF_1.items():  # by that node's logit. GRPO's own factor is 1 - 1/4
        turn = len(node)
        estimates = [
            sum(own[turn] * (path[turn] - ones) for path, own in zip(*group, strict=True) if path[:turn] == node) / 3
            for group in zip(groups, advantages, strict=True)
        ]
        exact = chance(node) * ones * (1 - ones) * (value((*node, 1)) - value((*node, 0)))
        assert fmean(estimates, chances) == pytest.approx(exact, abs=1e-6)


def test_a_turn_is_set_against_those_that_parted_from_it_and_an_unscored_episode_counts_nowhere():
    returns = [[1.0] * 2, [0.0] * 2, [0.2] * 2, [math.nan] * 2]
    expected = torch.tensor([[0.5 - 0.2, 1 - (0 + 0.1) / 2], [0.5 - 0.2, 0 - (1 + 0.6) / 2], [-0.3, -0.3], [0, 0]])
    assert torch.allclose(turn_advantages(returns, 4, "none", [0, 1, 0, 1]), expected * 2 / 3)


@pytest.mark.parametrize(("size", "trees"), [(3, 2), (4, 2), (8, 2), (16, 4)])
def test_a_group_forks_within_the_lengths_that_episodes_have_had(size, trees):
    plans = [Forks([3]).of_group(size, seed) for seed in range(20)]
    assert {len({writer_of(plan, index, 0) for index in range(size)}) for plan in plans} == {trees}
    assert {at for plan in plans for at in plan} == {0, 1, 2}
    assert not any(Forks([0, 1]).of_group(size, 0))


def said(record):
    return [turn["text"] for turn in record["turns"]] if "turns" in record else record["messages"]


def assert_forked(trainer, before_a_turn=lambda at: 2 * at):
    records, size = log(trainer, "episodes"), trainer.args.num_generations
    forks = [(each, records[at - at % size + each["fork"]["of"]]) for at, each in enumerate(records) if "fork" in each]
    for fork, parent in forks:
        at = fork["fork"]["at"]
        assert said(fork)[: before_a_turn(at)] == said(parent)[: before_a_turn(at)]
        assert fork["turn_advantages"][:at] == parent["turn_advantages"][:at]
    assert any(said(fork) != said(parent) for fork, parent in forks)
    return records


def test_forks_repeat_their_parents_whose_turns_nobody_is_asked_for_twice(make_trainer, caplog):
    class Whimsical:
        asked = 0

        def reply(self, request):
            self.asked += 1
            return Reply(f"Action: [SELL] ${(request.view.list_price + self.asked) / 100:.2f}")

    trainer, _ = train(make_trainer, **FORKS, **ALONE, opponent=(seller := Whimsical()))
    records = assert_forked(trainer)
    assert seller.asked == len({text for each in records for text in said(each)[1::2]})
    drawn = {id(reply.tokens) for episode in trainer.episodes for reply in episode.replies}
    replies = sum(len(each["turn_advantages"]) for each in records)
    assert log(trainer, "metrics")[0]["forks/shared_turns"] == pytest.approx(1 - len(drawn) / replies)
    assert "other answers" not in caplog.text


def test_a_seller_with_its_own_reward_forks_against_a_model_and_resumes_exactly(make_trainer):
    settings = FORKS | {"role": "seller", "game_reward": lambda episode: len(episode["turns"]) % 3, "max_redraws": 1}
    settings |= {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "num_generations": 4}
    whole, resumed = make_trainer(**settings), make_trainer(**settings)
    whole.train()
    resumed.train(f"{whole.args.output_dir}/checkpoint-1")
    assert log(resumed, "episodes") == assert_forked(whole)
    assert torch.equal(weights_of(resumed.model), weights_of(whole.model))


class Dice:
    """Pays for long replies."""

    def __init__(self, row, seed):
        self.rng, self.left = random.Random(seed), 3

    def reset(self):
        return Step(str(self.rng.randrange(10**6)))

    def step(self, reply):
        self.left -= 1
        return Step(str(self.rng.randrange(10**6)), reward=len(reply.text) / 100, done=not self.left)


IN_DICE = {"train_dataset": Dataset.from_dict({"row": range(8)}), "max_completion_length": 6}


def test_in_an_environment_the_teacher_hears_the_reply_that_earned_more_at_that_very_turn(make_trainer):
    trainer, _ = train(make_trainer, **FORKS | IN_DICE, environment=Dice)
    records, (inputs,), advised = assert_forked(trainer), trainer._buffered_inputs, 0
    for record, experience in zip(records, inputs["experience"], strict=True):
        for turn, weight in enumerate(experience.hindsight.weights):
            rivals = [each for each in records if said(each)[: 2 * turn + 1] == said(record)[: 2 * turn + 1]]
            replies = [said(each)[2 * turn + 1]["content"] for each in rivals]
            values = {
                reply: fmean(each["reward"] for each, own in zip(rivals, replies, strict=True) if own == reply)
                for reply in replies
            }
            assert (weight > 0) == (max(values.values()) > values[said(record)[2 * turn + 1]["content"]] + 1e-6)
            advised += turn > 0 and weight > 0
    assert advised
    assert any("Another reply earned more here" in each["feedback"] for each in log(trainer, "credit"))


def test_an_environment_that_does_not_replay_is_refused_or_else_its_forks_part_early(make_trainer, caplog):
    class Loose(Dice):
        def step(self, reply):
            self.rng = random.Random(next(seeds))
            return super().step(reply)

    seeds = iter(range(1000))
    with pytest.raises(InputError, match="opened in two ways with one seed"):
        make_trainer(**FORKS | IN_DICE, environment=lambda row, seed: Dice(row, next(seeds)))
    trainer, _ = train(make_trainer, **FORKS | IN_DICE | ALONE, environment=Loose)
    assert {each["fork"]["at"] for each in log(trainer, "episodes") if "fork" in each} == {1}
    assert "part from it early" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"feedback": "forks"}, "needs `turn_credit: forks`"),
        ({"turn_credit": "forks", "num_generations": 2}, "3 or more"),
        (IN_DICE | {"turn_credit": "coach", "environment": Dice}, "`turn_credit: coach` has no effect"),
    ],
)
def test_credit_that_cannot_be_given_is_refused(make_trainer, settings, message):
    with pytest.raises(InputError, match=message):
        make_trainer(**settings)


@pytest.mark.parametrize("limit", [1, 3])
def test_a_tied_group_gives_way_to_a_new_one_within_the_limit_and_metrics_are_of_the_first(make_trainer, limit):
    def reward(prompts, pays, **_):
        return [at % 4 * each for at, each in enumerate(pays)]

    rows = Dataset.from_dict({"prompt": list("12345678"), "pays": [0, 0, 0, 0, 0, 1, 1, 1]})
    settings = {"train_dataset": rows, "reward_funcs": reward, "shuffle_dataset": False, "max_turns": None}
    settings |= {"per_device_train_batch_size": 24, "max_completion_length": 2, "scale_rewards": "none"}
    trainer, _ = train(make_trainer, **settings | ALONE, max_redraws=limit)
    records, (metrics,) = log(trainer, "episodes"), log(trainer, "metrics")
    assert [each["group"] for each in records] == [at // 4 for at in range(len(records))]
    draws = [[each for each in records[3::4] if each.get("redraw", 0) == number] for number in range(limit + 2)]
    tied = [sum(not each["reward"] for each in draw) for draw in draws]
    assert list(map(len, draws)) == [6, *tied[:limit], 0]
    assert (metrics["reward"], metrics["frac_reward_zero_std"]) == pytest.approx((1.5 / 6, 5 / 6))
    assert metrics["redraws/per_group"] == pytest.approx(sum(tied[:limit]) / 6)
    assert metrics["redraws/still_tied"] == pytest.approx(tied[limit] / 6)
    trained = trainer._buffered_inputs[0]["advantages"].view(6, 4).tolist()
    assert trained.count([-1.5, -0.5, 0.5, 1.5]) == 6 - tied[limit] > 1
