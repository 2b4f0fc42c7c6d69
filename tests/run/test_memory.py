"""The shipped recipes against the cards that they are meant for, by the dry run's estimate at its worst."""

from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml
from peft import LoraConfig
from support import ROOT

from negotiation_trl import NegotiationConfig
from negotiation_trl.run.memory import Shape, estimate
from negotiation_trl.training.weights.frozen import Copies

MODELS = {
    "Qwen/Qwen3.5-9B": (transformers.Qwen3_5TextConfig, {"hidden_size": 4096, "num_hidden_layers": 32}),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": (transformers.Qwen3MoeConfig, {"num_hidden_layers": 48, "head_dim": 128}),
}


def needs(name, **changes):
    recipe = yaml.safe_load((ROOT / "recipes" / f"{name}.yaml").read_text()) | changes
    args = NegotiationConfig(
        **{each.name: recipe[each.name] for each in fields(NegotiationConfig) if each.name in recipe}
    )
    args.use_cpu, config_class, sizes = False, *MODELS[recipe["model_name_or_path"]]
    lora = recipe.get("use_peft") and LoraConfig(r=recipe["lora_r"], target_modules=recipe["lora_target_modules"])
    shape = Shape.of(config_class(**sizes), torch.bfloat16, 4 if recipe.get("load_in_4bit") else None, lora)
    copies = Copies(args, [each.spec for each in args.pool], lora, bool(lora))
    result = estimate(copies, shape, [], 900, args.max_context_length + 400)
    offloaded = 0 if lora else result.kept["gradients and optimizer"]
    return SimpleNamespace(parameters=shape.parameters, at_worst=result.at_worst - offloaded)


@pytest.mark.parametrize(
    ("name", "card", "billions"),
    [
        ("qwen3_5_9b", 80, 9),
        ("qwen3_5_9b_8gpu", 80, 9),
        ("qwen3_5_9b_lora", 80, 9),
        ("qwen3_5_9b_qlora", 32, 9),
        ("paper", 80, 30.5),
    ],
)
def test_each_recipe_fits_the_card_that_it_names(name, card, billions):
    assert f"{card} GB" in (ROOT / "recipes" / f"{name}.yaml").read_text().partition("\nmodel_name")[0]
    estimated = needs(name)
    assert estimated.parameters == pytest.approx(billions * 1e9, rel=0.01)
    assert estimated.at_worst < card * 1e9


def test_the_papers_whole_step_at_once_would_not():
    assert needs("paper", steps_per_generation=8).at_worst > 80e9
