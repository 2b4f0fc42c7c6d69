"""The GPU check passes sound code, and fails once any fast path is broken."""

import json
import os
import sys
import time
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from gpu_stand_ins import attend_as_on_a_gpu, decode_as_on_a_gpu, recur_as_on_a_gpu
from packaging.requirements import Requirement
from support import ROOT, run_command

from negotiation_trl.cli import main
from negotiation_trl.players.local import drawing, guide
from negotiation_trl.run import gpu_check
from negotiation_trl.run.gpu_check import comparisons, steps
from negotiation_trl.training.vllm.generation import Adapter
from negotiation_trl.tree import branches, decoding, nodes, prefixes, recurrent

TOY = comparisons.Size(toy=True)
IN_BF16 = comparisons.Size(toy=True, dtype="bfloat16")  # whose rounding widens what is allowed


def wrap(owner, name, change):
    """A breakage: `change` is called in place of a function, with that function first."""

    def apply(monkeypatch):
        sound = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(sound, *args, **kwargs))

    return apply


def column_stays(step, decoder, *args):
    logits = step(decoder, *args)
    decoder._columns -= decoder._lanes
    return logits


def position_is_replaced(step, decoder, *args):
    """Right when run eagerly, but a graph goes on reading the tensor that it was captured with."""
    decoder._position = decoder._position.clone()
    return step(decoder, *args)


def sees_the_future(attend, query, key, value, mask=None, is_causal=False, **options):
    return attend(query, key, value, **options)


def one_key_ahead(attend, *args, window_size, **options):
    return attend(*args, window_size=(window_size[0], 1), **options)


def forgetful(stack, states):
    return nodes.State((state := stack(states)).recent, 0 * state.memory)


def without_history(stack, states):
    return nodes.State(0 * (state := stack(states)).recent, state.memory)


def clock_stays(step, bursts):
    step(bursts)
    bursts._clock.zero_()


def detached(attend, runs, layer, query, key, *rest):
    return attend(runs, layer, query, key.detach() + 0 * key, *rest)


def rows_swapped(restore, states, *args):
    states._nodes.reverse()
    restore(states, *args)


def join_loses_keys(join, chain):
    join(chain)
    for pair in chain[-1].keys_values.values():
        pair[0] = pair[0].roll(1, 2)


def in_one_call(breakage):
    return lambda monkeypatch: (attend_as_on_a_gpu(monkeypatch), recur_as_on_a_gpu(monkeypatch), breakage(monkeypatch))


def liger_without_its_offset(monkeypatch):
    def apply(model, **options):
        model.model.layers[1].input_layernorm.weight.data -= 0.5

    monkeypatch.setattr(comparisons, "is_gpu", lambda device: True)
    for name in ("liger_kernel", "liger_kernel.transformers"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(_apply_liger_kernel_to_instance=apply))


Decoder = decoding.TreeDecoder
BREAKAGES = {
    "the KV column never advances": ("decoding", wrap(Decoder, "step", column_stays)),
    "there is no mask": ("decoding", wrap(Decoder, "_mask", lambda mask, *args: torch.zeros_like(mask(*args)))),
    "attention sees the future": ("update", wrap(branches, "scaled_dot_product_attention", sees_the_future)),
    "decoding ignores the window": ("decoding", wrap(Decoder, "_mask", lambda f, d, window, *rest: f(d, None, *rest))),
    "keys get no gradient": ("update", wrap(branches.Runs, "attend", detached)),
    "the teacher's branch has no state": ("update", wrap(nodes.State, "stack", forgetful)),
    "the convolution has no history": ("update", wrap(nodes.State, "stack", without_history)),
    "varlen attention sees one key ahead": (
        "update",
        in_one_call(lambda patch: wrap(torch.nn.attention.varlen, "varlen_attn", one_key_ahead)(patch)),
    ),
    "varlen recurrence has wrong bounds": (
        "update",
        in_one_call(wrap(recurrent, "_packing", lambda packing, sizes, device: packing(sizes[::-1], device))),
    ),
    "a norm of Liger's is wrong": ("liger", liger_without_its_offset),
    "a finished row's state goes on": (
        "graphs",
        wrap(decoding, "advance", lambda advance, *args: advance(*args[:3], torch.ones_like(args[3]))),
    ),
    "a graph reads a stale tensor": ("graphs", wrap(Decoder, "step", position_is_replaced)),
    "offloaded states return to other rows": ("decoding", wrap(prefixes.OffloadedStates, "restore", rows_swapped)),
    "joining shifts the keys": ("decoding", wrap(prefixes, "_join", join_loses_keys)),
    "a burst's clock stands still": ("sampling", wrap(drawing.Bursts, "_step", clock_stays)),
    "the narrow head takes other rows": ("sampling", wrap(guide, "allowed_ids", lambda ids, mask: ids(mask) + 1)),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_fast_path_fails_even_in_bf16(monkeypatch, name):
    stage, breakage = BREAKAGES[name]
    kind = "windowed" if "window" in name else "hybrid"
    monkeypatch.setattr(comparisons.Size, "models", lambda size: [size.model(getattr(size, kind)())])
    decode_as_on_a_gpu(monkeypatch)
    breakage(monkeypatch)
    result = getattr(comparisons, stage)(IN_BF16)
    assert result["status"] == "failed", result["reason"]


@pytest.mark.parametrize("stage", ["update", "graphs", "sampling"])
def test_sound_code_passes_in_bf16_with_the_paths_of_a_gpu(monkeypatch, stage):
    for as_on_a_gpu in (attend_as_on_a_gpu, recur_as_on_a_gpu, decode_as_on_a_gpu):
        as_on_a_gpu(monkeypatch)
    result = getattr(comparisons, stage)(IN_BF16)
    assert result["status"] == "passed", result["reason"]


def test_a_step_that_cannot_be_captured_fails(monkeypatch):
    monkeypatch.setattr(comparisons, "can_capture", lambda device: True)
    with pytest.raises(RuntimeError, match="No CUDA graph"):
        comparisons.graphs(TOY)


@pytest.mark.parametrize("is_stale", [False, True])
def test_vllm_passes_only_if_it_gets_the_new_adapter(monkeypatch, engine, is_stale):
    def start(model, **options):
        engine.model = comparisons.transformers.AutoModelForCausalLM.from_pretrained(model)
        return engine

    monkeypatch.setattr("trl.generation.vllm_generation.LLM", start)
    monkeypatch.setattr(steps, "GROUP", 2)
    if is_stale:
        wrap(Adapter, "_replace", lambda replace, adapter: adapter._request or replace(adapter))(monkeypatch)
    result = steps.vllm(TOY)
    assert result["status"] == ("failed" if is_stale else "passed"), result


def test_a_broken_a_dead_and_a_stuck_stage_hide_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    ways = {"update": lambda _: 1 / 0, "decoding": lambda _: os._exit(9), "graphs": lambda _: time.sleep(600)}
    ways["sampling"] = lambda _: {"status": "passed", "reason": "It did."}
    for name, way in ways.items():
        monkeypatch.setattr(comparisons, name, way)
        monkeypatch.setitem(gpu_check.STAGES, name, gpu_check.Stage("comparisons", 1 if name == "graphs" else 1000))
    with pytest.raises(SystemExit, match="1"):
        main(["gpu-check", "--toy", "--stages", *ways, "--output", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())["stages"]
    assert [each["status"] for each in results.values()] == ["failed", "crashed", "out of time", "passed"]
    assert "ZeroDivisionError" in results["update"]["reason"]


@pytest.mark.parametrize("stage", ["step", "trl_step"])
def test_a_step_is_timed(stage):
    assert getattr(steps, stage)(TOY)["step_seconds"] > 0


def installed_with(*names):
    """These distributions, and all that they require without any extra."""
    needed = [Requirement(line) for name in names for line in metadata.requires(name) or []]
    needed = [each.name for each in needed if not each.marker or each.marker.evaluate({"extra": ""})]
    return {metadata.distribution(name).name for name in names} | (installed_with(*needed) if needed else set())


@pytest.mark.slow
def test_the_comparisons_run_from_a_checkout_with_only_torch_and_transformers(tmp_path):
    there = installed_with("torch", "transformers") | {"negotiation-trl"}
    absent = [module for module, owners in metadata.packages_distributions().items() if there.isdisjoint(owners)]
    assert {"trl", "psutil"} < set(absent)
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    command = ["python", "-m", "negotiation_trl.run.gpu_check", "--toy", "--output", tmp_path / "out.json"]
    result = run_command(*command, env={"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT]))})
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]
    stages = json.loads((tmp_path / "out.json").read_text())["stages"]
    passed = [name for name, each in stages.items() if each["status"] == "passed"]
    assert passed == ["update", "decoding", "graphs", "sampling"]
