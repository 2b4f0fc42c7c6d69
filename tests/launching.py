"""Starts the recipe script as users do, with a few lines in front of it that watch or disturb the run."""

from serving import free_port
from support import ROOT, run_command

# Three groups of four over two ranks, so the middle group has episodes on both. A large epsilon keeps Adam from
# blowing rounding up into whole steps.
STEPS = "--max_steps 2 --num_generations 4 --per_device_train_batch_size 3 --warmup_steps 0 --validation_size 3"
STEPS += " --max_turns 4 --scale_rewards group --num_generations_eval 1"
STEPS += " --adam_epsilon 1e-3 --learning_rate 1e-3 --teacher_model_kind live"
SCRIPT = """
import os, runpy, signal, torch
from negotiation_trl import NegotiationTrainer

train = NegotiationTrainer.train

def watched(self):
    {before}
    train(self)
    zero = getattr(self.model_wrapped, "optimizer", None)
    kinds = [type(each).__name__ for each in (self.model_wrapped, zero, getattr(zero, "optimizer", None)) if each]
    os.write(1, " ".join(["ran on", str(self.args.world_size), *kinds]).encode())  # whole, among the ranks' output

NegotiationTrainer.train = watched
runpy.run_path("recipes/sdpo.py", run_name="__main__")
"""
ENGINES = {
    "cpu": "",
    "multi_gpu": "DistributedDataParallel",
    "zero2_offload_cpu": "DeepSpeedEngine DeepSpeedZeroOptimizer DeepSpeedCPUAdam",
    "zero3_offload": "DeepSpeedEngine DeepSpeedZeroOptimizer_Stage3 DeepSpeedCPUAdam",
}


def start(config, ranks, folder, flags, before="", launcher=""):
    """`before` is code that runs with the trainer as `self`, just before it trains."""
    script = folder.with_name(f"script{free_port()}.py")
    script.write_text(SCRIPT.format(before=before.strip().replace("\n", "\n    ")))
    hardware = ["--config_file", ROOT / "accelerate_configs" / f"{config}.yaml", "--num_processes", ranks]
    hardware += ["--mixed_precision", "no", "--main_process_port", free_port(), *launcher.split()]
    step = ["--gradient_accumulation_steps", 4 // ranks]
    return run_command("accelerate", "launch", *hardware, script, "--output_dir", folder, *step, *flags.split())


def launch(config, ranks, folder, flags, **others):
    result = start(config, ranks, folder, flags, **others)
    assert result.returncode == 0, result.stderr[-4000:]
    assert f"ran on {ranks} {ENGINES.get(config, '')}" in result.stdout
    return folder
