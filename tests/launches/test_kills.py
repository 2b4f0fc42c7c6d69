"""Runs that are killed by real signals, and resumed through the real launchers."""

import signal

import pytest
from disturbances import (
    interrupt_both_ranks_in_step_3,
    kill_while_saving_step_4,
    let_time_pass_on_rank_0_in_step_2_and_kill_in_step_3,
    terminate_rank_1_in_step_3,
)
from launching import STEPS, launch, shares_launches, start
from models import relative_error, weights_of
from support import lines

from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.run.export.model import export_model

pytestmark = [pytest.mark.slow, shares_launches]
# Two steps an epoch, so that the run is resumed in its second.
RUN = (
    f"{STEPS} --max_steps 5 --max_turns 3 --adam_epsilon 1e-8 --save_strategy steps --save_steps 1 --save_total_limit 1"
)
POOL = '--opponent [null,"scripted",{"name":"snapshot","every":2}] --opponent_selection learned'


def assert_identical(folder, unbroken):
    (weights,) = (path.name for path in unbroken.glob("*model.safetensors"))
    assert (folder / weights).read_bytes() == (unbroken / weights).read_bytes()
    for log in ("episodes.jsonl", "eval_episodes.jsonl"):
        assert lines(folder / log) == lines(unbroken / log)
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == [1, 2, 3, 4, 5]


@pytest.fixture
def run(tmp_path):
    rows = [f"Lamp,{100 + 10 * number},{40 + number}" for number in range(11)]
    (tmp_path / "lamps.csv").write_text("\n".join(["title,list_price,cost", *rows]))
    return f"{RUN} --catalog {tmp_path / 'lamps.csv'}"


@pytest.mark.parametrize(
    ("config", "ranks", "flags"),
    [
        ("cpu", 1, ""),
        ("cpu", 1, "--use_peft --lora_target_modules all-linear"),
        ("zero2_offload_cpu", 2, "--teacher_model_kind ema --distillation_mode reweight"),
        ("zero3_offload", 2, f"--beta 0.1 --sync_ref_model --ref_model_sync_steps 1 --teacher_model_kind ema {POOL}"),
    ],
    ids=["plain", "lora", "zero2", "zero3"],
)
def test_a_run_killed_while_saving_and_resumed_is_identical_to_one_never_killed(run, tmp_path, config, ranks, flags):
    unbroken, folder = launch(config, ranks, tmp_path / "unbroken", f"{run} {flags}"), tmp_path / "killed"
    assert -signal.SIGKILL in start(config, ranks, folder, f"{run} {flags}", kill_while_saving_step_4).exit_codes
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]
    resume = f"{run} {flags} --resume_from_checkpoint true"
    # Forks share their hash seed, so the plain run resumes in a new interpreter.
    assert_identical(launch(config, ranks, folder, resume, shared=bool(flags)), unbroken)


@pytest.mark.parametrize(
    ("config", "disturbance", "code"),
    [("multi_gpu", terminate_rank_1_in_step_3, 143), ("zero2_offload_cpu", interrupt_both_ranks_in_step_3, 130)],
)
def test_sigterm_or_ctrl_c_makes_all_ranks_finish_the_step_save_and_exit(run, tmp_path, config, disturbance, code):
    flags = f"{run} --save_strategy no --num_iterations 2"
    unbroken, folder = launch(config, 2, tmp_path / "unbroken", flags), tmp_path / "stopped"
    stopped = start(config, 2, folder, flags, disturbance)
    assert stopped.exit_codes == [code, code], stopped.stderr[-4000:]
    assert "Step 3 is saved" in stopped.stderr
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-3"]
    assert_identical(launch(config, 2, folder, f"{flags} --resume_from_checkpoint true"), unbroken)


def test_the_ranks_save_by_one_clock_and_a_sharded_base_that_no_name_loads_is_exported(run, tmp_path):
    flags = f"{run} --save_strategy no --max_steps 3 --max_turns 2 --use_peft --lora_target_modules all-linear"
    flags, folder = flags + ' --model_init_kwargs {"rms_norm_eps":0.001}', tmp_path / "run"
    killed = start("zero3_offload", 2, folder, flags, let_time_pass_on_rank_0_in_step_2_and_kill_in_step_3)
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-2"], killed.stderr[-4000:]
    launch("zero3_offload", 2, folder, f"{flags} --resume_from_checkpoint true")
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == [1, 2, 3]
    export_model(folder, tmp_path / "out", merge=True)  # which checks the logits that the shards gave
    assert load_weights(str(tmp_path / "out")).config.rms_norm_eps == 0.001


@pytest.mark.parametrize("config", ["zero2_offload_cpu", "zero3_offload"])
def test_under_zero_a_learning_rate_and_a_clip_that_change_on_resume_apply(run, tmp_path, config):
    # With no momentum and an epsilon far above any gradient, Adam is SGD: a clipped step's length is rate times clip.
    flags, folder = f"{run} --adam_beta1 0 --adam_epsilon 1 --lr_scheduler_type constant", tmp_path / "run"
    initial = weights_of(load_weights("tiny"))
    launch(config, 2, folder, f"{flags} --max_steps 1 --learning_rate 0.5 --max_grad_norm 0.01")
    first = weights_of(load_weights(str(folder)))
    changed = "--max_steps 2 --learning_rate 0.2 --max_grad_norm 0.004 --resume_from_checkpoint true"
    second = weights_of(load_weights(str(launch(config, 2, folder, f"{flags} {changed}"))))
    assert [(first - initial).norm().item(), (second - first).norm().item()] == pytest.approx([5e-3, 8e-4], rel=0.01)


def test_a_run_of_two_plain_ranks_carries_on_with_one(run, tmp_path):
    flags = f"{run} --teacher_model_kind ema --save_total_limit 5 --adam_epsilon 1e-3"
    two = launch("multi_gpu", 2, tmp_path / "two", flags)
    one = launch("cpu", 1, tmp_path / "one", f"{flags} --resume_from_checkpoint {two / 'checkpoint-3'}")
    assert lines(one / "episodes.jsonl") == lines(two / "episodes.jsonl")
    saved, expected, actual = (weights_of(load_weights(str(each))) for each in (two / "checkpoint-3", two, one))
    assert relative_error(actual - saved, expected - saved) < 1e-3
