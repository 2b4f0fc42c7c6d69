from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from models import random_model
from transformers.models.llama import modeling_llama

from negotiation_trl.errors import InputError
from negotiation_trl.training import kernels


@pytest.mark.parametrize(
    ("capability", "triton", "installed", "refused"),
    [
        (9, "3.4.0", ["fla"], True),
        (9, "3.7.0", ["fla"], True),
        (9, "3.7.1", ["fla"], False),
        (9, "3.3.1", ["fla"], False),
        (9, "3.6.0", ["fla", "tilelang"], False),
        (9, "3.6.0", [], False),
        (8, "3.6.0", ["fla"], False),
    ],
)
def test_a_triton_with_which_fla_would_raise_is_refused_from_the_config(
    monkeypatch, capability, triton, installed, refused
):
    configs, plan = [random_model(name).config for name in ("llama", "qwen3_5_text")], SimpleNamespace(use_cpu=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (capability, 0))
    monkeypatch.setattr(kernels, "version", lambda name: triton)
    monkeypatch.setattr(kernels, "find_spec", lambda name: name in installed or None)
    kernels.check_recurrent_kernels(configs[0], plan)
    with pytest.raises(InputError, match=f"Triton {triton}. Install torch") if refused else nullcontext():
        kernels.check_recurrent_kernels(configs[1], plan)


@pytest.mark.parametrize("opponent", [{"device": "cpu"}, "scripted"])
def test_ligers_kernels_reach_no_model_on_the_cpu_during_a_run_or_after_it(make_trainer, monkeypatch, opponent):
    rotate, norm, patched = modeling_llama.apply_rotary_pos_emb, modeling_llama.LlamaRMSNorm, []

    def apply(model, options):
        """What Liger does to the module."""
        patched.append(options.get("rope", True))
        monkeypatch.setattr(modeling_llama, "LlamaRMSNorm", None)
        if patched[0]:
            monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *args: rotate(*args))

    monkeypatch.setattr("transformers.trainer.apply_liger_kernel", apply)
    trainer = make_trainer(opponent=opponent, max_turns=1)
    trainer.args.use_liger_kernel = True  # as on a GPU
    trainer.train()
    assert patched == [opponent == "scripted"]
    assert (modeling_llama.apply_rotary_pos_emb, modeling_llama.LlamaRMSNorm) == (rotate, norm)
