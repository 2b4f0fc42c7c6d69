import json
from collections import Counter

import numpy as np
import pytest
import torch
from peft import LoraConfig
from support import lines
from transformers import TrainerCallback

from negotiation_trl import NegotiationConfig, Reply
from negotiation_trl.errors import InputError
from negotiation_trl.players.selector import Choice, Selector

pytestmark = pytest.mark.slow


class Quitter:
    def __init__(self):
        self.unfit_to_pickle = lambda: None

    def reply(self, request):
        return Reply("Action: [QUIT]")


def log(trainer, name):
    return lines(f"{trainer.args.output_dir}/{name}.jsonl")


def test_the_selector_comes_to_prefer_the_seller_that_has_something_to_teach(make_trainer):
    settings = {"opponent": [Quitter(), "scripted"], "opponent_selection": "learned", "selector_learning_rate": 4.0}
    settings |= {"per_device_train_batch_size": 32, "sdpo_lambda": 1, "sdpo_lambda_final": 1, "temperature": 0.7}
    trainer = make_trainer(max_steps=12, max_turns=6, learning_rate=0.0, **settings)
    trainer.train()
    trainer.save_model()
    shares = [line["opponent/scripted/share"] for line in log(trainer, "metrics")]
    assert np.mean(shares[-4:]) > 0.7
    assert np.exp(trainer._setup.task.pool.selector.log_chances([1, 0, 0.3, 0]))[1] > 0.7


def test_each_group_meets_one_opponent_and_each_has_its_metrics(make_trainer, server):
    pool = [{"name": "scripted:begging", "weight": 2}, None, "tiny", "snapshot", f"{server.url}#org/remote"]
    trainer = make_trainer(opponent=json.dumps(pool), per_device_train_batch_size=48, num_generations=2)
    trainer.train()
    episodes, (metrics,) = log(trainer, "episodes"), log(trainer, "metrics")
    assert len({(each["group"], each["opponent"]) for each in episodes}) == 24
    counts = Counter(each["opponent"] for each in episodes)
    assert set(counts) == {"scripted:begging", "initial", "tiny", "snapshot:10", "remote"}
    for label, count in counts.items():
        rewards = [each["reward"] for each in episodes if each["opponent"] == label]
        assert metrics[f"opponent/{label}/share"] == count / 48
        assert metrics[f"opponent/{label}/reward"] == pytest.approx(np.mean(rewards))
    assert {each["opponent"] for each in episodes if each.get("persona") == "begging"} == {"scripted:begging"}


def logits(weights):
    with weights.in_use() as model, torch.no_grad():
        return model(torch.arange(5, 15)[None]).logits


@pytest.mark.parametrize("adapted", [False, True])
def test_a_snapshot_is_the_policy_as_it_stood_and_all_of_it_resumes_exactly(make_trainer, adapted):
    seen = []

    class Watch(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            seen.append([logits(each) for each in (whole._frozen.live, whole._frozen.snapshots[2])])

    def make(**more):
        pool = [{"name": "snapshot", "every": 2}, {"name": "scripted", "cost": 0.1}]
        more["peft_config"] = LoraConfig(r=2, target_modules="all-linear") if adapted else None
        settings = {"opponent_selection": "learned", "selector_learning_rate": 20.0, "learning_rate": 1e-3}
        settings |= {"num_generations": 2, "max_turns": 6, "sdpo_lambda": 1, "sdpo_lambda_final": 1}
        return make_trainer(opponent=pool, max_steps=5, save_strategy="steps", save_steps=3, **settings, **more)

    whole = make(callbacks=[Watch()])
    whole.train()
    for step, (live, snapshot) in enumerate(seen):
        assert torch.equal(snapshot, seen[step - step % 2][0])
        assert torch.equal(snapshot, live) == (step % 2 == 0)

    resumed = make()
    resumed.train(f"{whole.args.output_dir}/checkpoint-3")
    assert log(resumed, "episodes") == log(whole, "episodes")
    assert resumed._setup.task.state_dict() == whole._setup.task.state_dict()
    assert np.any(whole._setup.task.state_dict()["selector"]["matrix"])
    assert torch.equal(logits(resumed._frozen.live), logits(whole._frozen.live))


def test_fixed_weights_are_the_chances():
    selector = Selector([3, 1], 1, 1.0, 0, 0)
    assert np.mean([selector.choose(None, seed) for seed in range(4000)]) == pytest.approx(0.25, abs=0.02)


def test_the_selectors_step_is_the_gradient_of_its_objective():
    prior, start = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64), np.random.default_rng(0).normal(size=(3, 2))
    selector = Selector(prior.tolist(), 2, 0.5, 0.1, 0.2)
    selector.load_state_dict({"matrix": start.tolist(), "baseline": 0.3})
    choices = [Choice([1.0, -0.5], 0, 0.9), Choice([1.0, 2.0], 2, 0.1)]
    selector.learn(choices)

    matrix = torch.tensor(start, requires_grad=True)
    for choice in choices:
        logs = (prior.log() + matrix @ matrix.new_tensor(choice.features)).log_softmax(0)
        entropy, divergence = -logs.exp() @ logs, logs.exp() @ (logs - prior.log())
        (((choice.reward - 0.3) * logs[choice.member] + 0.1 * entropy - 0.2 * divergence) / 2).backward()
    assert np.allclose(selector.state_dict()["matrix"], start + 0.5 * matrix.grad.numpy())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"opponent": []}, "list is empty"),
        ({"opponent": ["scripted", "scripted"]}, "`label` of its own"),
        ({"opponent": ["tiny", {"name": "scripted", "weight": 0}]}, "entry 2: `weight`"),
        ({"opponent": ["tiny", {"name": "scripted", "cost": 1}]}, "needs `opponent_selection: .*learned`"),
        ({"opponent": {"name": "scripted", "every": 2}}, "`every` has no effect"),
        ({"opponent": "scripted", "opponent_selection": "learned"}, "needs several"),
        ({"selector_learning_rate": 2.0}, "needs `opponent_selection: .*learned`"),
        ({"role": "seller", "below_cost": "lift"}, "opponent is the buyer"),
    ],
)
def test_a_wrong_pool_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        NegotiationConfig(**settings)
