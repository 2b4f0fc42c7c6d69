"""A setting that changes on resume is either applied or refused by name."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import transformers
from models import log, lora, weights_of
from peft import LoraConfig

from negotiation_trl import NegotiationConfig, NegotiationTrainer
from negotiation_trl.errors import InputError
from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.run.recipe import RecipeConfig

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
# The checkpoint's identity holds them too, but a test would need another catalogue, pool, reference or launcher.
IN_THE_IDENTITY = """game show_price_history opponent_selection sync_ref_model deepspeed model_init_kwargs
    legal_moves offers_in announce_last_turn vllm_structured_outputs_regex"""
# The checkpoint holds their old values, which the trainer replaces. The tests below show each.
REAPPLIED = """learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon warmup_steps lr_scheduler_kwargs max_steps
    lr_scheduler_type num_train_epochs max_grad_norm logging_steps eval_steps save_steps"""
# No checkpoint holds them: they are read as the run goes, or when the trainer is built.
READ_AFRESH = """output_dir average_tokens_across_devices label_smoothing_factor bf16 fp16 bf16_full_eval fp16_full_eval
    tf32 activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs
    torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config use_cache
    neftune_noise_alpha torch_empty_cache_steps auto_find_batch_size logging_strategy logging_first_step
    log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica disable_tqdm
    report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_delay
    per_device_eval_batch_size prediction_loss_only eval_on_start eval_do_concat_batches eval_use_gather_object
    eval_accumulation_steps include_for_metrics batch_eval_metrics save_only_model save_strategy save_on_each_node
    save_total_limit save_minutes enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id hub_strategy
    hub_always_push hub_revision load_best_model_at_end ignore_data_skip restore_callback_states_from_checkpoint
    full_determinism data_seed use_cpu accelerator_config parallelism_config dataloader_drop_last dataloader_num_workers
    dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
    dataloader_in_order remove_unused_columns label_names train_sampling_strategy length_column_name
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp
    fsdp_config debug skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint local_rank
    trust_remote_code router_aux_loss_coef disable_dropout cast_lm_head_to_fp32 num_generations_eval
    ds3_gather_for_generation pad_to_multiple_of top_p top_k min_p generation_kwargs chat_template_kwargs
    repetition_penalty cache_implementation use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode
    vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout
    vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size epsilon delta
    epsilon_high sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
    importance_sampling_level reward_weights multi_objective_aggregation scale_rewards mask_truncated_completions
    ref_model_mixup_alpha ref_model_sync_steps entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
    max_tool_calling_iterations vllm_importance_sampling_correction vllm_importance_sampling_mode
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_cap
    off_policy_mask_threshold use_bias_correction_kl log_completions log_multimodal num_completions_to_print
    log_unique_prompts log_completions_hub_repo use_transformers_continuous_batching use_transformers_paged
    transformers_continuous_batching_config selector_learning_rate train_thinking sdpo_lambda sdpo_lambda_final
    sdpo_lambda_steps sdpo_clip feedback feedback_position teacher_update_rate distillation_topk distillation_alpha
    discount turn_cost turn_cost_growth token_cost token_tree health_patience health_limits overwrite_output_dir
    teacher_guard"""
# They choose the rows or the warm start, each of which is compared, or name functions, which apply.
OF_A_RECIPE = """catalog columns decimal skip_incomplete list_price test_split validation_size
    warm_start_steps warm_start_episodes warm_start_deadline warm_start_learning_rate warm_start_batch_size dry_run
    dataset_name dataset_config dataset_train_split dataset_test_split dataset_streaming
    reward_funcs reward_model_name_or_path environment feedback_func"""


def test_each_setting_has_been_given_its_fate_on_resume():
    listed = [*REFUSED, *REFUSED_IN_MID_BATCH, *f"{IN_THE_IDENTITY} {REAPPLIED} {READ_AFRESH} {OF_A_RECIPE}".split()]
    assert sorted(listed) == sorted(each.name for kind in (NegotiationConfig, RecipeConfig) for each in fields(kind))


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
