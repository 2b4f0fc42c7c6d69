"""The shipped recipes against the cards that they are meant for, by the dry run's estimate at its worst."""

import json
from dataclasses import fields
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers
import yaml
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from launching import shared_launch, shares_launches
from peft import LoraConfig
from support import ON_TINY, ROOT

from negotiation_trl import NegotiationConfig
from negotiation_trl.run.gpu_check.comparisons import config_of_9b
from negotiation_trl.run.memory import Shape, estimate
from negotiation_trl.training.plan import resolve
from negotiation_trl.training.weights import offload
from negotiation_trl.training.weights.frozen import Copies

MODELS = {
    "Qwen/Qwen3.5-9B": config_of_9b(),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128),
}


def needs(name, **changes):
    recipe = yaml.safe_load((ROOT / "recipes" / f"{name}.yaml").read_text()) | changes
    args = NegotiationConfig(
        **{each.name: recipe[each.name] for each in fields(NegotiationConfig) if each.name in recipe}
    )
    lora = recipe.get("use_peft") and LoraConfig(r=recipe["lora_r"], target_modules=recipe["lora_target_modules"])
    args.use_cpu = False
    if not lora:  # as zero2_offload.yaml makes it
        zero = HfDeepSpeedConfig({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}})
        args.deepspeed_plugin = SimpleNamespace(zero_stage=2, hf_ds_config=zero)
    plan, bits = resolve(args), 4 if recipe.get("load_in_4bit") else None
    shape = Shape.of(MODELS[recipe["model_name_or_path"]], torch.bfloat16, bits, lora)
    copies = Copies(plan, [each.spec for each in plan.pool], lora, bool(lora))
    return shape, estimate(copies, shape, [], 900, plan.max_context_length + 400, plan.max_turns)


@pytest.mark.parametrize(
    ("name", "card", "billions"),
    [
        ("qwen3_5_9b", 80, 9),
        ("qwen3_5_9b_8gpu", 80, 9),
        ("qwen3_5_9b_lora", 80, 9),
        ("qwen3_5_9b_qlora", 24, 9),
        ("paper", 80, 30.5),
    ],
)
def test_each_recipe_fits_the_card_that_it_names(name, card, billions):
    shape, estimated = needs(name)
    assert shape.parameters == pytest.approx(billions * 1e9, rel=0.01)
    assert estimated.at_worst < card * 1e9


def test_the_papers_whole_step_at_once_would_not():
    assert needs("paper", steps_per_generation=8)[1].at_worst > 80e9


@pytest.mark.parametrize(("there", "needed"), [(200, 185), (350, 185), (400, 320)])
def test_full_fine_tuning_pins_its_buffers_only_where_they_fit(monkeypatch, there, needed):
    """20 bytes a parameter, 2 GB for one gradient and 4 for the process. Pinned: 208 GB, and 107 read to resume."""
    monkeypatch.setattr(offload, "host_memory", lambda: there * 1e9)
    assert needs("qwen3_5_9b")[1].host == pytest.approx(needed * 1e9, rel=0.005)


@pytest.mark.parametrize(
    ("listing", "files", "limit"),
    [
        ("0::/", {"memory.max": "5000"}, 5000),  # a container
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": "3000"}, 3000),
        ("4:memory:/docker/1\n2:cpu,cpuacct:/\n0::/", {"memory/memory.limit_in_bytes": "4000"}, 4000),
        ("4:memory:/user", {"memory/user/memory.limit_in_bytes": str(2**63 - 4096)}, 9000),
        (None, {}, 9000),
    ],
)
def test_a_cgroups_limit_counts_as_the_machines_memory(tmp_path, monkeypatch, listing, files, limit):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=9000))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing} if listing else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert offload.host_memory(tmp_path) == limit


def test_a_released_gradient_takes_no_memory_until_the_next_step_and_its_views_stay_valid():
    layer = torch.nn.Linear(5000, 5000, bias=False)  # 100 MB
    layer.weight.grad = torch.ones_like(layer.weight)
    zero = HfDeepSpeedConfig({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}})
    args = NegotiationConfig()
    args.deepspeed_plugin = SimpleNamespace(zero_stage=2, hf_ds_config=zero, deepspeed_config=zero.config)
    room, view = offload.HostRoom(resolve(args), layer), layer.weight.grad[7]
    optimizer, before = SimpleNamespace(param_groups=[{"params": [layer.weight]}]), psutil.Process().memory_info().rss
    room.release_gradient(optimizer)
    assert before - psutil.Process().memory_info().rss > 80e6
    room.on_step_begin()
    view += 2
    assert layer.weight.grad.sum() == 2 * 5000


@pytest.mark.slow
@shares_launches
@pytest.mark.parametrize(
    ("config", "bf16", "pinned"),
    [
        ("zero2_offload_cpu", True, False),
        pytest.param("zero2_offload_cpu", False, True, marks=pytest.mark.release),
        pytest.param("zero3_offload", True, True, marks=pytest.mark.release),
    ],
)
def test_the_host_estimate_is_what_deepspeed_allocates(tmp_path, config, bf16, pinned):
    flags = "--max_steps 1 --num_generations 2 --per_device_train_batch_size 1 --gradient_accumulation_steps 2"
    flags += f" --max_turns 1 --max_completion_length 2 --bf16 {bf16}"
    flags += " --validation_size 1 --num_generations_eval 1 --per_device_eval_batch_size 1"
    script = ["tests/run/host_allocations.py", 1e12 if pinned else 1, *ON_TINY, "--output_dir", tmp_path / "run"]
    result = shared_launch(config, 2).run(*script, *flags.split())
    assert result.returncode == 0, result.stderr[-4000:]
    found = json.loads((tmp_path / "run.json").read_text())
    assert bool(found["pinned"]) == pinned
    assert found["held"] == pytest.approx(found["estimated"], rel=0.03)
