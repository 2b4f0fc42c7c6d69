"""Each loss type with each of TRL's settings that reads the completion mask."""

import pytest
import torch
from datasets import Dataset
from losses import train
from models import GradientSpy, Recording, direct_logprobs, gradient_of, log, relative_error
from trl import GRPOConfig, GRPOTrainer

from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.training.config import LOSS_TYPES

GRPO = {"sdpo_lambda": 1, "sdpo_lambda_final": 1, "scale_rewards": "none"}
VLLM = {"use_vllm": True, "vllm_importance_sampling_clip_max": 1.2}
pytestmark = pytest.mark.slow


def turn_loss(model, episodes, args):
    """The `turn` loss as the docs state it, with the mask's readers as TRL's docs state them."""
    rewards = torch.tensor([episode.environment.result.reward for episode in episodes]).view(-1, 4)
    entropies = {}
    for turn in (turn for episode in episodes for turn in episode.turns):
        logits = model(torch.tensor([turn.context + turn.reply])).logits[0, len(turn.context) - 1 : -1]
        entropies[id(turn)] = torch.distributions.Categorical(logits=logits).entropy()
    every_entropy = torch.cat(list(entropies.values()))
    lowest, loss = every_entropy.quantile(1 - args.top_entropy_quantile), 0
    for episode, advantage in zip(episodes, (rewards - rewards.mean(1, keepdim=True)).flatten(), strict=True):
        logprobs = [direct_logprobs(model, turn) for turn in episode.turns]
        gaps = [own.detach() - torch.tensor(turn.logprobs) for own, turn in zip(logprobs, episode.turns, strict=True)]
        if (
            args.off_policy_mask_threshold
            and advantage < 0
            and -torch.cat(gaps).mean() > args.off_policy_mask_threshold
        ):
            continue
        for turn, own, gap in zip(episode.turns, logprobs, gaps, strict=True):
            gap = torch.cat(gaps).sum() if args.vllm_importance_sampling_mode.startswith("sequence") else gap
            ratio = gap.exp().clamp(max=1.2) if args.use_vllm else 1
            own = torch.cat(logprobs).mean() if args.importance_sampling_level == "sequence" else own
            loss = loss - (advantage * ratio * own * (entropies[id(turn)] >= lowest)).mean() / len(rewards)
    return loss - args.entropy_coef * every_entropy.mean()


@pytest.mark.parametrize(
    "settings",
    [
        VLLM,
        VLLM | {"vllm_importance_sampling_mode": "sequence_truncate"},
        VLLM | {"off_policy_mask_threshold": 0.005},
        {"top_entropy_quantile": 0.3},
        {"importance_sampling_level": "sequence"},
        {"entropy_coef": 0.5},
    ],
    ids=lambda settings: list(settings)[-1],
)
def test_the_turn_loss_weighs_tokens_apart_from_the_mask(make_trainer, engine, settings):
    engine.skew = 1.3
    trainer, gradient = train(make_trainer, loss_type="turn", opponent="scripted", **GRPO, **settings)
    model = load_weights("tiny")
    turn_loss(model, trainer.episodes, trainer.args).backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-3


@pytest.mark.parametrize("corrected", [False, True])
def test_the_turn_loss_averages_the_kl_term_over_each_turn(make_trainer, corrected):
    settings = {"loss_type": "turn", "beta": 2.0, "use_bias_correction_kl": corrected, "max_grad_norm": 0, **GRPO}
    spy, reference, model = GradientSpy(), load_weights("tiny"), load_weights("tiny")
    trainer = make_trainer(trainer_class=Recording, callbacks=[spy], opponent="scripted", **settings)
    for each in (trainer.model, model):
        each.model.norm.weight.data *= 0.8
    trainer.train()
    loss, every_kl = turn_loss(model, trainer.episodes, trainer.args), []
    for turn in (turn for episode in trainer.episodes for turn in episode.turns):
        own = direct_logprobs(model, turn)
        ratio = (direct_logprobs(reference, turn).detach() - own).exp()
        every_kl.append((ratio - ratio.log() - 1) * ((own - own.detach()).exp() if corrected else 1))
        loss = loss + 2.0 * every_kl[-1].mean() / 2
    loss.backward()
    assert relative_error(spy.steps[0], gradient_of(model)) < 1e-3
    assert log(trainer, "metrics")[0]["kl"] == pytest.approx(torch.cat(every_kl).mean().item(), rel=1e-3)


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.parametrize("loss_type", [name for name in LOSS_TYPES if name != "turn"])
def test_over_several_turns_with_all_the_masks_readers_the_gradient_is_stock_trls(
    make_trainer, engine, tmp_path, loss_type
):
    engine.skew = 1.3
    common = VLLM | {"loss_type": loss_type, "vllm_importance_sampling_mode": "token_truncate", "entropy_coef": 0.1}
    common |= {"off_policy_mask_threshold": 0.005, "top_entropy_quantile": 0.5, "max_completion_length": 24}
    common |= {"importance_sampling_level": "sequence" if loss_type in ("grpo", "luspo") else "token"}
    ours, gradient = train(make_trainer, opponent="scripted", sdpo_lambda=1, sdpo_lambda_final=1, **common)

    played = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "logprobs": []}
    for turns in (episode.turns for episode in ours.episodes):
        row, start = turns[-1].context + turns[-1].reply, len(turns[0].context)
        drawn = {len(turn.context) + at: logprob for turn in turns for at, logprob in enumerate(turn.logprobs)}
        played["prompt_ids"].append(list(row[:start]))
        played["completion_ids"].append(list(row[start:]))
        played["env_mask"].append([int(at in drawn) for at in range(start, len(row))])
        played["logprobs"].append([drawn.get(at, 0.0) for at in range(start, len(row))])

    def game(**kwargs):
        return [episode.environment.result.reward for episode in ours.episodes]

    spy, quiet = GradientSpy(), {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    args = GRPOConfig(str(tmp_path / "stock"), max_steps=1, num_generations=4, max_grad_norm=0, **quiet, **common)
    dataset = Dataset.from_dict({"prompt": ["?"] * 8})
    GRPOTrainer(load_weights("tiny"), game, args, dataset, callbacks=[spy], rollout_func=lambda *_: played).train()
    assert relative_error(gradient, spy.steps[0]) < 1e-3
