"""A setting that changes on resume is either applied or refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from models import log, lora, weights_of
from peft import LoraConfig

from negotiation_trl import NegotiationConfig, NegotiationTrainer
from negotiation_trl.errors import InputError
from negotiation_trl.players.local.loading import load_weights

RUN = {"max_steps": 2, "num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 24}
RUN |= {"max_turns": 2, "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1, "disable_tqdm": True}
RUN |= {"use_cpu": True}

# Each with a value that differs from the checkpoint's.
REFUSED = {
    **{"seed": 1, "shuffle_dataset": False, "num_generations": 2, "num_iterations": 3, "steps_per_generation": 2},
    **{"generation_batch_size": 8, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2},
    **{"max_context_length": 999, "max_completion_length": 9, "max_turns": 1, "seller_attempts": 2, "role": "seller"},
    **{"below_cost": "lift", "prompts": "brief", "reasoning": "native", "opponent": "scripted"},
    **{"optim": "sgd", "optim_args": "momentum=0.1", "optim_target_modules": ["mlp"], "teacher_model_kind": "ema"},
    **{"metric_for_best_model": "deal_rate", "greater_is_better": False},
    **{"first_mover": "seller", "budget_ratio": 0.7, "currency": "€", "game_reward": "builtins.len"},
}
REFUSED_IN_MID_BATCH = {"loss_type": "turn", "beta": 0.1, "temperature": 0.5, "distillation_mode": "reweight"}
REFUSED_IN_MID_BATCH |= {"entropy_coef": 0.1, "use_adaptive_entropy": True, "top_entropy_quantile": 0.5}


def saved(folder, catalog, **settings):
    args = NegotiationConfig(str(folder), **RUN | settings)
    NegotiationTrainer("tiny", None, args, catalog["train"], catalog["validation"]).train()
    return str(folder / "checkpoint-1")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, catalog):
    return saved(tmp_path_factory.mktemp("run"), catalog, metric_for_best_model="reward")


@pytest.fixture(scope="module")
def in_mid_batch(tmp_path_factory, catalog):
    return saved(tmp_path_factory.mktemp("run"), catalog, num_iterations=2)


@pytest.fixture
def refusal(make_trainer, monkeypatch):
    def message(checkpoint, **settings):
        with monkeypatch.context() as patch, pytest.raises(InputError, match="and this run differ") as error:  # noqa: PT012
            patch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
            make_trainer(**RUN | settings, resume_from_checkpoint=checkpoint)
        return str(error.value).partition("differ: ")[2]

    return message


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_applied_is_refused_by_name_before_any_weights_load(refusal, checkpoint, name):
    assert name in refusal(checkpoint, **{"metric_for_best_model": "reward", name: REFUSED[name]})


@pytest.mark.parametrize("name", REFUSED_IN_MID_BATCH)
def test_what_a_half_used_batch_depends_on_is_refused_by_name(refusal, in_mid_batch, name):
    assert f"{name} is" in refusal(in_mid_batch, num_iterations=2, **{name: REFUSED_IN_MID_BATCH[name]})


def test_a_schedule_with_a_state_of_its_own_cannot_be_begun_midway(refusal, checkpoint, catalog):
    evaluating = {"eval_strategy": "steps", "eval_dataset": catalog["validation"], "metric_for_best_model": "reward"}
    assert "lr_scheduler_type is" in refusal(checkpoint, lr_scheduler_type="greedy", **evaluating)


def test_other_held_out_products_are_refused_and_none_at_all_is_not(refusal, make_trainer, checkpoint, catalog):
    assert "`eval_dataset`" in refusal(checkpoint, eval_dataset=catalog["test"].select(range(4)))
    make_trainer(**RUN).train(checkpoint)


def test_other_adapters_are_refused_by_name(refusal, make_trainer, checkpoint):
    assert "`peft_config`" in refusal(checkpoint, peft_config=lora())
    first = make_trainer(**RUN | {"max_steps": 1}, peft_config=lora())
    first.train()
    adapted = f"{first.args.output_dir}/checkpoint-1"
    assert "lora_alpha is 8 in one and 32" in refusal(adapted, peft_config=lora(lora_alpha=32))
    assert "lora_r is 8 in one and 2" in refusal(adapted, peft_config=lora(r=2))
    assert "lora_target_modules" in refusal(adapted, peft_config=LoraConfig(target_modules=["q_proj"]))


def test_the_optimizers_new_settings_make_the_step_that_adams_formula_gives(make_trainer, checkpoint):
    settings = {"learning_rate": 0.01, "weight_decay": 0.5, "adam_beta1": 0.5, "adam_beta2": 0.75, "adam_epsilon": 0.01}
    trainer = make_trainer(
        **RUN | settings | {"max_steps": 5, "save_strategy": "no"}, callbacks=[spy := StopAfterOne()]
    )
    trainer.train(checkpoint)
    before, moments = load_weights(checkpoint), torch.load(f"{checkpoint}/optimizer.pt")["state"][0]
    weight, gradient = next(before.parameters()), spy.gradient
    mean = (0.5 * moments["exp_avg"] + 0.5 * gradient) / (1 - 0.5**2)
    square = (0.75 * moments["exp_avg_sq"] + 0.25 * gradient**2) / (1 - 0.75**2)
    rate = 0.008  # four fifths of the way down, as the second of five steps
    expected = weight * (1 - rate * 0.5) - rate * mean / (square.sqrt() + 0.01)
    assert torch.allclose(next(trainer.model.parameters()), expected, atol=1e-6)


class StopAfterOne(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradient, control.should_training_stop = next(model.parameters()).grad.clone(), True


def test_a_new_schedule_and_new_intervals_apply_from_the_first_step(make_trainer, checkpoint, catalog):
    settings = {"max_steps": 4, "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 10, "max_turns": 2}
    settings |= {"logging_steps": 2, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 4}
    trainer = make_trainer(**RUN | settings, eval_dataset=catalog["validation"], num_generations_eval=1)
    trainer.train(checkpoint)
    rates = {line["step"]: line["learning_rate"] for line in log(trainer, "metrics")}
    assert rates == pytest.approx({1: 1e-3, 2: 1e-4, 4: 3e-4})
    assert [line["step"] for line in log(trainer, "eval_metrics")] == [4]
    assert sorted(path.name[-1] for path in Path(trainer.args.output_dir).glob("checkpoint-*")) == ["3", "4"]


def test_a_finished_run_that_is_given_more_steps_learns_in_the_first(make_trainer, checkpoint):
    trainer, last = make_trainer(**RUN | {"max_steps": 3}), checkpoint.replace("checkpoint-1", "checkpoint-2")
    trainer.train(last)
    assert not torch.equal(weights_of(trainer.model), weights_of(load_weights(last)))


def test_a_checkpoint_of_the_first_release_is_compared_with_its_run_json(refusal, checkpoint, tmp_path):
    seal = shutil.copytree(Path(checkpoint).parent, tmp_path / "old") / "checkpoint-1" / "checkpoint.json"
    seal.write_text(
        json.dumps({key: value for key, value in json.loads(seal.read_text()).items() if key != "settings"})
    )
    assert "optim is" in refusal(str(seal.parent), optim="sgd")


@pytest.mark.parametrize("named_to", ["the config", "train"])
def test_a_bf16_run_of_the_first_release_goes_on_in_bf16(make_trainer, monkeypatch, named_to):
    settings = RUN | {"model_init_kwargs": {"dtype": "bfloat16"}, "teacher_guard": False, "max_turns": 1}
    with monkeypatch.context() as first_release:
        first_release.setattr("negotiation_trl.training.trainer.keep_updates", lambda *_: {})
        unbroken = make_trainer(**settings)
        unbroken.train()
    path = Path(unbroken.args.output_dir, "checkpoint-1", "checkpoint.json")
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in ("settings", "widens")})
    )

    resumed = make_trainer(**settings, resume_from_checkpoint=str(path.parent) if named_to == "the config" else None)
    resumed.train(str(path.parent) if named_to == "train" else None)
    assert resumed.model.dtype == torch.bfloat16
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
    assert not make_trainer(
        **settings, resume_from_checkpoint=f"{resumed.args.output_dir}/checkpoint-2"
    ).run_plan.widens
