"""Training through the real launchers: the demo, two ranks, DeepSpeed, and a pretrained model."""

import json

import pytest
from models import relative_error, weights_of
from support import ROOT, lines, run_command

from negotiation_trl.players.loading import load_weights

pytestmark = pytest.mark.slow
ZERO2 = ["accelerate", "launch", "--config_file", ROOT / "accelerate_configs" / "zero2_offload_cpu.yaml"]
# Three groups of four over two ranks, so the middle group has episodes on both. A large epsilon keeps Adam from
# blowing rounding up into whole steps.
STEPS = "--max_steps 2 --num_generations 4 --per_device_train_batch_size 3 --warmup_steps 0 --validation_size 3"
STEPS += " --max_turns 4 --scale_rewards group --num_generations_eval 1"
STEPS += " --adam_epsilon 1e-3 --learning_rate 1e-3 --teacher_model_kind live"
REPORTING = """
import runpy, transformers
from negotiation_trl import NegotiationTrainer

train = NegotiationTrainer.train

def report(self):
    train(self)
    inner = getattr(getattr(self.model_wrapped, "optimizer", None), "optimizer", None)
    print("ran on", self.args.world_size, type(self.model_wrapped).__name__, type(inner).__name__, flush=True)

NegotiationTrainer.train = report
runpy.run_path("recipes/sdpo.py", run_name="__main__")
"""


def launch(launcher, folder, flags):
    script = folder.with_suffix(".py")
    script.write_text(REPORTING)
    result = run_command(*launcher, script, "--output_dir", folder, *flags.split())
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "run"
    launcher = ["accelerate", "launch", "--config_file", ROOT / "accelerate_configs" / "cpu.yaml"]
    launch(launcher, folder, f"{STEPS} --gradient_accumulation_steps 4")
    return folder


@pytest.mark.parametrize(
    ("launcher", "ranks", "engine"),
    [
        (
            ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc_per_node", 2],
            2,
            "DistributedDataParallel",
        ),
        (ZERO2, 1, "DeepSpeedEngine DeepSpeedCPUAdam"),
        ([*ZERO2, "--num_processes", 2], 2, "DeepSpeedEngine DeepSpeedCPUAdam"),
    ],
    ids=["two ranks", "zero2", "zero2 on two ranks"],
)
def test_every_launcher_plays_the_same_episodes_and_makes_the_same_update(
    one_process, tmp_path, launcher, ranks, engine
):
    folder = tmp_path / "run"
    assert f"ran on {ranks} {engine}" in launch(launcher, folder, f"{STEPS} --gradient_accumulation_steps {4 // ranks}")
    for log in ("episodes.jsonl", "eval_episodes.jsonl"):
        assert lines(folder / log) == lines(one_process / log)
    initial, expected, actual = (weights_of(load_weights(str(each))) for each in ("tiny", one_process, folder))
    assert relative_error(actual - initial, expected - initial) < 1e-3


def test_lora_with_a_warm_start_a_reference_and_checkpointing_trains_on_two_deepspeed_ranks(tmp_path):
    flags = f"{STEPS} --gradient_accumulation_steps 2 --warm_start_steps 2 --beta 0.1 --activation_checkpointing true"
    flags += " --use_peft --lora_target_modules all-linear"
    assert "ran on 2 DeepSpeedEngine" in launch([*ZERO2, "--num_processes", 2], tmp_path / "run", flags)
    warmed, final = load_weights(str(tmp_path / "run" / "warm_start")), load_weights(str(tmp_path / "run"))
    assert 0 < relative_error(weights_of(final.merge_and_unload()), weights_of(warmed)) < 0.01


def test_a_pretrained_model_takes_a_warm_start_and_a_step_under_deepspeed(tmp_path):
    flags = "--config recipes/smollm2_cpu.yaml --catalog demo --warm_start_steps 2 --max_steps 1 --validation_size 1"
    flags += " --gradient_accumulation_steps 1 --max_completion_length 16"
    assert "DeepSpeedCPUAdam" in launch(ZERO2, tmp_path / "run", flags)
    warmed, final = (weights_of(load_weights(str(tmp_path / name))) for name in ("run/warm_start", "run"))
    assert 0 < relative_error(final, warmed) < 0.01


def test_the_demo_raises_the_held_out_reward_and_not_by_quitting(tmp_path):
    script = ROOT / "recipes" / "sdpo.py"
    result = run_command("accelerate", "launch", script, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr[-4000:]
    before, after = lines(tmp_path / "runs" / "quickstart" / "eval_metrics.jsonl")
    assert after["eval_reward"] >= before["eval_reward"] + 0.08
    assert after["eval_outcome/buyer_quit"] <= before["eval_outcome/buyer_quit"] + 0.02


def test_the_quick_benchmark_reports_its_ratios_and_no_token_is_computed_twice():
    result = run_command("python", "benchmarks/step.py", "--quick", "--json")
    assert result.returncode == 0, result.stderr[-4000:]
    figures = json.loads(result.stdout.splitlines()[-1])
    plain, ours = figures["arms"]["plain"], figures["arms"]["ours"]
    assert figures["speedup_vs_plain"] == plain["seconds"] / ours["seconds"]
    assert "speedup_vs_trl" in figures
    assert figures["token_overhead"] == 1
    assert ours["distinct_tokens"] == pytest.approx(plain["distinct_tokens"], rel=0.01)  # both did the same work
