"""A subclass that overrides TRL's usual methods sees what it would see in GRPOTrainer, and what it changes counts."""

import pytest
import torch
from drop_in import by_ids
from models import GradientSpy, Recording, log, relative_error, weights_of
from trl import GRPOTrainer
from trl.trainer.utils import shuffle_sequence_dict

GRPO = {"sdpo_lambda": 1, "sdpo_lambda_final": 1}
pytestmark = pytest.mark.slow


def changing(change):
    class Changing(Recording):
        def _generate_and_score_completions(self, inputs):
            self.inputs = change(super()._generate_and_score_completions(inputs))
            return self.inputs

    return Changing


class PlainLoss(Recording):
    """TRL's own loss and forward pass, on the dict as it stands."""

    def compute_loss(self, model, inputs, **kwargs):
        return GRPOTrainer.compute_loss(self, model, inputs)


def run(make_trainer, kind=Recording, **settings):
    spy = GradientSpy()
    trainer = make_trainer(trainer_class=kind, callbacks=[spy], max_grad_norm=0, opponent="scripted", **settings)
    trainer.train()
    return trainer, spy.steps[-1]


def test_the_dict_has_the_ids_that_were_played_a_mask_of_the_buyers_tokens_and_the_groups_advantages(make_trainer):
    trainer, _ = run(make_trainer, changing(dict), loss_type="turn", scale_rewards="none")
    inputs, tokenizer = trainer.inputs, trainer.processing_class
    mask = inputs["completion_mask"] * inputs["tool_mask"]
    assert mask.unique().tolist() == [0, 1]
    for row, record in enumerate(log(trainer, "episodes")):
        buyers = [turn["text"] for turn in record["turns"] if turn["role"] == "buyer"]
        drawn = tokenizer.decode(inputs["completion_ids"][row][mask[row] == 1], skip_special_tokens=True)
        assert drawn == "".join(buyers)
        assert inputs["loss_weights"][row].sum() == pytest.approx(len(buyers))
        assert "You buy" in tokenizer.decode(inputs["prompt_ids"][row][inputs["prompt_mask"][row] == 1])
    assert "[SELL]" in tokenizer.decode(inputs["completion_ids"][inputs["completion_mask"] > mask])
    rewards = torch.tensor([record["reward"] for record in log(trainer, "episodes")]).view(2, 4)
    assert torch.allclose(inputs["advantages"], (rewards - rewards.mean(1, keepdim=True)).flatten())


@pytest.mark.parametrize("loss_type", ["dapo", "bnpo", "luspo"])
def test_trls_own_compute_loss_gets_the_same_gradient_from_the_dict(make_trainer, loss_type):
    settings = GRPO | {"loss_type": loss_type, "max_turns": 2, "per_device_train_batch_size": 4}
    settings["reward_funcs"] = by_ids  # so that a group's rewards differ
    if loss_type == "dapo":
        settings |= {"beta": 0.5, "num_iterations": 2, "max_steps": 2, "optim": "sgd", "learning_rate": 0.01}
    assert relative_error(run(make_trainer, **settings)[1], run(make_trainer, PlainLoss, **settings)[1]) < 1e-4


def test_changed_advantages_change_the_update_and_leave_the_teachers_share(make_trainer):
    def scaled(factor, sdpo_lambda):
        kind = changing(lambda inputs: inputs | {"advantages": factor * inputs["advantages"]})
        return run(make_trainer, kind, sdpo_lambda=sdpo_lambda, sdpo_lambda_final=sdpo_lambda)[1]

    grpo, teacher = run(make_trainer, **GRPO)[1], run(make_trainer, sdpo_lambda=0)[1]
    assert relative_error(scaled(-2, 1), -2 * grpo) < 1e-5
    assert relative_error(scaled(-2, 0.5), -grpo + teacher / 2) < 1e-4


def drop_the_first_row_and_token(inputs):
    inputs["completion_mask"][0] = 0
    inputs["tool_mask"][:, 0] = 0
    return inputs


def reward_a_tied_group(inputs):
    return inputs | {"advantages": torch.ones_like(inputs["advantages"])}


def only_trls_keys_in_another_order(inputs):
    return shuffle_sequence_dict({key: each for key, each in inputs.items() if key != "experience"})


def train_the_sellers_tokens_too(inputs):
    return {key: each for key, each in inputs.items() if key != "tool_mask"}


def rewrite_an_id(inputs):
    inputs["completion_ids"][:, 1] = 7
    return inputs


@pytest.mark.parametrize(
    "change",
    [
        *[drop_the_first_row_and_token, reward_a_tied_group, only_trls_keys_in_another_order],
        *[train_the_sellers_tokens_too, rewrite_an_id],
    ],
)
def test_whatever_is_changed_in_the_dict_counts_as_it_would_in_trl(make_trainer, change):
    settings = GRPO | {"max_turns": 2, "per_device_train_batch_size": 4} | {"reward_funcs": by_ids}
    if change is reward_a_tied_group:
        settings["reward_funcs"] = lambda episodes, **_: [-each["reward"] for each in episodes]

    class Plain(changing(change), PlainLoss):
        pass

    gradient = run(make_trainer, changing(change), **settings)[1]
    assert relative_error(gradient, run(make_trainer, Plain, **settings)[1]) < 1e-4


def test_a_loss_of_ones_own_gets_the_whole_rows_and_true_log_probs_for_any_ids(make_trainer):
    class Own(Recording):
        def _compute_loss(self, model, inputs):
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            seen = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            mask, arguments = inputs["completion_mask"] * inputs["tool_mask"], (ids, seen, inputs["tool_mask"].size(1))
            with torch.no_grad():
                plain = self._get_per_token_logps_and_entropies(model, *arguments)[0]
            logprobs = self._get_per_token_logps_and_entropies(model, *arguments)[0]
            assert torch.allclose(logprobs * mask, plain * mask, atol=1e-4)
            assert (plain * (inputs["completion_mask"] - mask)).any()
            return -(logprobs * mask).sum()

    assert run(make_trainer, Own, **GRPO)[1].any()


def test_a_batch_in_mid_use_resumes_with_what_the_subclass_changed_and_added(make_trainer):
    class Doubling(changing(lambda inputs: inputs | {"factor": torch.arange(8.0)})):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs | {"advantages": inputs["advantages"] + inputs["factor"]})

    settings = {"max_steps": 2, "max_turns": 1, "num_iterations": 2, "save_strategy": "steps", "save_steps": 1}
    unbroken, resumed = (make_trainer(trainer_class=Doubling, **settings) for _ in range(2))
    unbroken.train()
    resumed.train(f"{unbroken.args.output_dir}/checkpoint-1")
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
