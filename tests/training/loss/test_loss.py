"""The trainer's loss and gradient, against slow direct computations and against stock TRL."""

import statistics

import pytest
import torch
from datasets import Dataset
from losses import Snapshot, informed_context, last_loss, train
from models import GradientSpy, Recording, direct_logprobs, gradient_of, relative_error
from peft import LoraConfig
from support import lines
from trl import GRPOConfig, GRPOTrainer

from negotiation_trl.games.feedback import write_feedback
from negotiation_trl.players.local.loading import load_tokenizer, load_weights
from negotiation_trl.protocols import Unavailable
from negotiation_trl.training.config import LOSS_TYPES
from negotiation_trl.training.loss.scoring import TokenTree, score

GROUP = 4


def direct_loss(model, teacher, episodes, args, weight):
    """The method as the docs state it, one turn at a time. Returns the advantages' loss and the one to derive."""
    tokenizer, value, loss, tokens = load_tokenizer("tiny"), 0.0, 0.0, 0
    groups = [episodes[start : start + GROUP] for start in range(0, len(episodes), GROUP)]
    for group in groups:
        results = [episode.environment.result for episode in group]
        rewards = [result.reward for result in results if result.reward is not None]
        for episode, result in zip(group, results, strict=True):
            if result.reward is None:
                continue
            spread = statistics.stdev(rewards) if len(rewards) > 1 else 0
            group_advantage = (result.reward - statistics.mean(rewards)) / (spread + 1e-4)
            feedback = write_feedback(result, results, args.feedback == "oracle").text
            for number, turn in enumerate(episode.turns):
                student = direct_logprobs(model, turn, args.temperature)
                context = informed_context(tokenizer, episode, number, feedback, args.feedback_position)
                gap = (direct_logprobs(teacher, turn, args.temperature, context) - student).detach()
                advantage = weight * group_advantage + (1 - weight) * gap.clamp(-args.sdpo_clip, args.sdpo_clip)
                reduce = torch.mean if args.loss_type == "turn" else torch.sum
                value, loss = value + reduce(-advantage), loss + reduce(-advantage * student)
                tokens += len(student)
    denominator = len(groups) if args.loss_type == "turn" else tokens
    return value.item() / denominator, loss / denominator


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"token_tree": False},
        {"loss_type": "turn", "temperature": 0.8, "sdpo_clip": 0.5},
        {"feedback_position": "opening", "feedback": "oracle", "activation_checkpointing": True},
        {"teacher_model_kind": "base", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    ],
    ids=str,
)
def test_the_loss_and_its_gradient_equal_a_direct_computation(make_trainer, settings):
    # On the second step, λ has moved and the live weights are no longer the initial ones.
    snapshot = Snapshot()
    settings = settings | {"max_steps": 2, "sdpo_lambda_steps": 2, "teacher_guard": False}
    trainer, gradient = train(make_trainer, callbacks=[snapshot], **settings)
    model = load_weights("tiny")
    model.load_state_dict(snapshot.state)
    teacher = load_weights("tiny") if trainer.run_plan.teacher_model_kind == "base" else model
    value, loss = direct_loss(model, teacher, trainer.episodes, trainer.run_plan, weight=0.7)
    loss.backward()
    assert max(len(episode.turns) for episode in trainer.episodes) > 1
    assert relative_error(gradient, gradient_of(model)) < 1e-4
    assert last_loss(trainer) == pytest.approx(value, abs=1e-4)


def test_an_unscored_episode_is_left_out_of_its_groups_mean_and_of_the_loss(make_trainer):
    spy = GradientSpy()
    trainer = make_trainer(trainer_class=Recording, callbacks=[spy], max_grad_norm=0, per_device_train_batch_size=16)
    seller = trainer._setup.task.pool.opponents[0].player

    class Flaky:
        async def reply(self, request):
            if request.seed % 3 == 0:
                raise Unavailable
            return await seller.reply(request)

    trainer._setup.task.pool.opponents[0].player = Flaky()
    trainer.train()
    model = load_weights("tiny")
    direct_loss(model, model, trainer.episodes, trainer.run_plan, weight=0.9)[1].backward()
    assert 0 < lines(f"{trainer.args.output_dir}/metrics.jsonl")[0]["outcome/unscored"] < 1
    assert relative_error(spy.steps[0], gradient_of(model)) < 1e-4


def noise(completion_ids, **kwargs):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.parametrize(
    "settings",
    [{"loss_type": name} for name in LOSS_TYPES if name != "turn"]
    + [{"scale_rewards": "none"}, {"scale_rewards": "batch"}, {"multi_objective_aggregation": "normalize_then_sum"}]
    + [{"beta": 0.5, "num_iterations": 3, "max_steps": 3, "epsilon": 0.01}, {"entropy_coef": 0.1}],
    ids=str,
)
def test_at_lambda_one_on_one_turn_the_gradient_is_stock_trls(make_trainer, tmp_path, settings):
    common = {"max_steps": 1, "learning_rate": 1e-2, "optim": "sgd", "temperature": 0.9, **settings}
    ours, gradient = train(
        make_trainer,
        max_turns=1,
        sdpo_lambda=1,
        sdpo_lambda_final=1,
        reward_funcs=noise,
        reward_weights=[0.3],
        **common,
    )
    turns = [episode.turns[0] for episode in ours.episodes]

    def rollout(prompts, trainer):
        ids = {"prompt_ids": [list(turn.context) for turn in turns], "completion_ids": [list(t.reply) for t in turns]}
        return {**ids, "logprobs": None}

    def game(**kwargs):
        return [episode.environment.result.reward for episode in ours.episodes]

    spy = GradientSpy()
    args = GRPOConfig(
        str(tmp_path / "stock"),
        num_generations=GROUP,
        max_completion_length=ours.args.max_completion_length,
        reward_weights=[1.0, 0.3],
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        disable_tqdm=True,
        **common,
    )
    dataset = Dataset.from_dict({"prompt": ["?"] * 8})
    GRPOTrainer(load_weights("tiny"), [game, noise], args, dataset, callbacks=[spy], rollout_func=rollout).train()
    assert relative_error(gradient, spy.steps[-1]) < 1e-4
    assert not any(key.startswith("teacher/") for key in lines(f"{ours.args.output_dir}/metrics.jsonl")[0])


@pytest.mark.parametrize("loss_type", ["dapo", "turn"])
def test_the_gradient_does_not_depend_on_the_micro_batch_size(make_trainer, loss_type):
    whole, *split = (
        train(
            make_trainer, loss_type=loss_type, per_device_train_batch_size=size, gradient_accumulation_steps=12 // size
        )
        for size in (12, 3, 1)
    )
    for trainer, gradient in split:
        assert relative_error(gradient, whole[1]) < 1e-4
        assert last_loss(trainer) == pytest.approx(last_loss(whole[0]), abs=1e-5)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_every_loss_type_takes_the_teachers_credit(make_trainer, loss_type):
    _, gradient = train(make_trainer, loss_type=loss_type, sdpo_lambda=0.0, max_turns=2)
    assert 0 < gradient.norm() < float("inf")


@pytest.mark.parametrize(
    "peft_config", [None, LoraConfig(target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False)]
)
def test_log_probs_at_training_time_equal_the_samplers(make_trainer, peft_config):
    trainer, _ = train(make_trainer, temperature=0.7, learning_rate=0.0, peft_config=peft_config)
    episodes = [episode.turns for episode in trainer.episodes]
    scores = score(trainer.model.train(), trainer.model, episodes, TokenTree(episodes))
    sampled = [logprob for turns in episodes for turn in turns for logprob in turn.logprobs]
    assert scores.logprobs.tolist() == pytest.approx(sampled, abs=1e-4)
