"""Training through the real launchers: several ranks, DeepSpeed, and a pretrained model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from disturbances import spoil_the_first_loss_of_rank_1, take_down_the_seller_of_rank_1
from launching import STEPS, free_port, launch, shares_launches, start
from models import byte_tokenizer, image_text_checkpoint, random_model, relative_error, weights_of
from support import lines, run_command

from negotiation_trl.players.local.loading import load_weights

pytestmark = [pytest.mark.slow, shares_launches]


def merged_weights(folder):
    model = load_weights(str(folder))
    return weights_of(model.merge_and_unload() if hasattr(model, "merge_and_unload") else model)


def assert_same_run(folder, expected, model="tiny"):
    for log in ("episodes.jsonl", "eval_episodes.jsonl"):
        assert lines(folder / log) == lines(expected / log)
    initial, wanted, actual = (merged_weights(each) for each in (model, expected, folder))
    assert relative_error(actual - initial, wanted - initial) < 1e-3


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return launch("cpu", 1, tmp_path_factory.mktemp("plain") / "run", STEPS)


@pytest.mark.parametrize(
    ("config", "ranks"),
    [
        ("multi_gpu", 2),
        ("zero2_offload_cpu", 2),
        ("zero3_offload", 2),
        pytest.param("zero2_offload_cpu", 1, marks=pytest.mark.release),
        pytest.param("zero3_offload", 1, marks=pytest.mark.release),
    ],
)
def test_every_launcher_plays_the_same_episodes_and_makes_the_same_update(one_process, tmp_path, config, ranks):
    assert_same_run(launch(config, ranks, tmp_path / "run", STEPS), one_process)


@pytest.mark.release
def test_two_machines_make_the_same_update_as_one_process(one_process, tmp_path):
    meeting = f"--main_process_ip 127.0.0.1 --main_process_port {free_port()}"

    def machine(rank):
        return launch(
            "multi_node", 2, tmp_path / "run", STEPS, launcher=f"{meeting} --machine_rank {rank}", shared=False
        )

    with ThreadPoolExecutor(2) as machines:
        folder, _ = machines.map(machine, range(2))
    assert_same_run(folder, one_process)


@pytest.mark.release
def test_machines_that_share_no_folder_are_told_so_before_a_step(tmp_path):
    meeting = f"--main_process_ip 127.0.0.1 --main_process_port {free_port()}"

    def machine(rank):
        return start(
            "multi_node", 2, tmp_path / f"run{rank}", STEPS, launcher=f"{meeting} --machine_rank {rank}", shared=False
        )

    with ThreadPoolExecutor(2) as machines:
        assert all(
            "Put `output_dir` on a shared file system" in each.stderr for each in machines.map(machine, range(2))
        )


def test_qwen3_5_under_zero3_makes_the_update_of_one_process_though_the_ranks_trees_differ(tmp_path):
    model = image_text_checkpoint(tmp_path / "qwen")
    flags = f"{STEPS} --model_name_or_path {model} --prompts brief --max_completion_length 6 --max_steps 1"
    flags += " --activation_checkpointing true --beta 0.1"
    expected = launch("cpu", 1, tmp_path / "plain", flags)
    assert_same_run(launch("zero3_offload", 2, tmp_path / "run", flags), expected, model)


@pytest.mark.parametrize(
    "flags",
    [
        "--teacher_model_kind trust_region --teacher_update_rate 0.5 --distillation_mode topk_logits --turn_cost 0.1",
        "--teacher_model_kind ema --teacher_update_rate 0.5 --use_peft --lora_target_modules all-linear",
        "--legal_moves true --max_completion_length 48 --distillation_mode topk_logits --beta 0.1",
    ],
    ids=["trust region and top-k", "ema of adapters", "a grammar"],
)
def test_the_teachers_variants_make_the_same_update_under_zero3(tmp_path, flags):
    expected = launch("cpu", 1, tmp_path / "plain", f"{STEPS} {flags}")
    assert_same_run(launch("zero3_offload", 2, tmp_path / "run", f"{STEPS} {flags}"), expected)


@pytest.mark.parametrize("config", ["multi_gpu", "zero3_offload"])
def test_a_rank_with_nothing_to_train_does_not_hang_the_other(tmp_path, config):
    folder = launch(
        config,
        2,
        tmp_path / "run",
        f"{STEPS} --opponent tiny --temperature 0.3",
        disturbance=take_down_the_seller_of_rank_1,
    )
    assert [episode["reward"] is None for episode in lines(folder / "episodes.jsonl")] == ([False] * 6 + [True] * 6) * 2
    assert not torch.equal(weights_of(load_weights(str(folder))), weights_of(load_weights("tiny")))


@pytest.mark.parametrize("config", ["zero2_offload_cpu", "zero3_offload"])
def test_lora_with_a_warm_start_a_reference_and_checkpointing_trains_on_two_deepspeed_ranks(tmp_path, config):
    flags = f"{STEPS} --warm_start_steps 2 --beta 0.1 --activation_checkpointing true"
    folder = launch(config, 2, tmp_path / "run", f"{flags} --use_peft --lora_target_modules all-linear")
    warmed, final = load_weights(str(folder / "warm_start")), load_weights(str(folder))
    assert 0 < relative_error(weights_of(warmed), weights_of(load_weights("tiny"))) < 0.01
    assert 0 < relative_error(weights_of(final.merge_and_unload()), weights_of(warmed)) < 0.01


def test_in_bf16_a_bad_loss_on_one_rank_is_skipped_and_a_weight_used_twice_gets_its_whole_gradient(tmp_path):
    model = random_model(tie_word_embeddings=True).bfloat16()
    for part in (model, byte_tokenizer()):
        part.save_pretrained(tmp_path / "tied")
    flags = f"{STEPS} --model_name_or_path {tmp_path / 'tied'} --prompts brief --max_completion_length 6"
    flags, norms = f"{flags} --bf16 true --dtype bfloat16", []
    others = {"disturbance": spoil_the_first_loss_of_rank_1, "launcher": "--mixed_precision bf16"}
    for config in ("zero2_offload_cpu", "zero3_offload"):
        folder = launch(config, 2, tmp_path / config, flags, **others)
        assert [(line["step"], line["signal"]) for line in lines(folder / "health.jsonl")] == [(1, "non_finite")]
        assert 0 < relative_error(merged_weights(folder).float(), weights_of(model).float()) < 0.05
        norms.append(lines(folder / "metrics.jsonl")[1]["grad_norm"])
    assert norms[0] == pytest.approx(norms[1], rel=0.02)


def test_the_health_callback_catches_the_live_teachers_collapse_and_saves(tmp_path):
    flags = "--max_steps 60 --validation_size 2 --opponent scripted --max_turns 4 --teacher_model_kind live"
    flags += " --sdpo_lambda 0.5 --sdpo_lambda_final 0.5 --learning_rate 5e-4 --lr_scheduler_type constant"
    flags += " --teacher_guard false"
    result = start("cpu", 1, tmp_path / "run", flags)
    assert "The run was stopped early" in result.stderr, result.stderr[-4000:]
    *warnings, stop = lines(tmp_path / "run" / "health.jsonl")
    rewards = [line["reward"] for line in lines(tmp_path / "run" / "metrics.jsonl")]
    assert (stop["level"], stop["step"]) == ("stop", len(rewards))
    assert warnings[0]["step"] < stop["step"] < 60
    assert rewards[-1] < max(rewards) - 0.15
    assert (tmp_path / "run" / f"checkpoint-{stop['step']}" / "checkpoint.json").is_file()


@pytest.mark.release
def test_the_9b_recipe_takes_a_step_with_its_own_hardware_file(tmp_path):
    model = image_text_checkpoint(tmp_path / "qwen")
    flags = f"--config recipes/qwen3_5_9b.yaml --model_name_or_path {model} --catalog demo --validation_size 1"
    flags += " --max_steps 1 --gradient_accumulation_steps 1 --generation_batch_size 8 --max_completion_length 4"
    flags += " --reward_funcs disturbances.reward_by_place"  # a random model breaks a rule in every episode
    folder = launch("zero2_offload", 1, tmp_path / "run", flags, launcher="--mixed_precision bf16", shared=False)
    assert lines(folder / "metrics.jsonl")[0]["grad_norm"] > 0


@pytest.mark.release
def test_a_pretrained_model_takes_a_warm_start_and_a_step_under_deepspeed(tmp_path):
    flags = "--config recipes/smollm2_cpu.yaml --catalog demo --warm_start_steps 2 --max_steps 1 --validation_size 1"
    flags += " --gradient_accumulation_steps 1"
    launch("zero2_offload_cpu", 1, tmp_path / "run", flags)
    warmed, final = (load_weights(str(tmp_path / name)) for name in ("run/warm_start", "run"))
    assert 0 < relative_error(weights_of(final.merge_and_unload()), weights_of(warmed)) < 0.01


EXITS = """
import os, sys, torch, torch.distributed as dist
from negotiation_trl.training.config import let_gloo_finish_at_exit

for attempt in range(8):
    ranks = []
    for rank in range(2):
        ranks.append(os.fork())
        if not ranks[-1]:
            dist.init_process_group("gloo", f"file://{sys.argv[1]}/{attempt}", rank=rank, world_size=2)
            let_gloo_finish_at_exit()
            kept = dist.group.WORLD  # as DeepSpeed does
            sys.setswitchinterval(100)  # no other thread gets the GIL until this one waits
            dist.all_reduce(torch.zeros(4))
            dist.destroy_process_group()
            sys.exit()
    assert [os.waitpid(each, 0)[1] for each in ranks] == [0, 0]
"""


def test_a_rank_that_exits_right_after_a_collective_does_not_abort(tmp_path):
    result = run_command("python", "-c", EXITS, tmp_path)
    assert result.returncode == 0, result.stderr[-4000:]
