"""The tree and its decoder through Liger's, fla's and TRL's kernels. test_real.py gives these a process."""

from unittest.mock import patch

import pytest
from gpu import interpreter

interpreter.start()
interpreter.treat_as_gpu("cpu")

import torch  # noqa: E402
from models import direct_logprobs, random_model  # noqa: E402
from trl.trainer.utils import add_fused_lm_head  # noqa: E402

from negotiation_trl.protocols import Tokens  # noqa: E402
from negotiation_trl.run.gpu_check import comparisons  # noqa: E402
from negotiation_trl.training.loss.scoring import TokenTree, score  # noqa: E402
from negotiation_trl.tree.layers import enable_tree  # noqa: E402

TOY = comparisons.Size(toy=True)


@pytest.fixture(autouse=True)
def _plain_passes_take_no_kernels(monkeypatch):
    """Here the CPU counts as a GPU. transformers takes its own PyTorch code for a model that is being exported."""

    def row_by_row(*args, plainly=comparisons._row_by_row):
        with patch("transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True):
            return plainly(*args)

    monkeypatch.setattr(comparisons, "_row_by_row", row_by_row)
    monkeypatch.setattr(comparisons.Size, "models", lambda size: [size.model(size.hybrid())])
    interpreter.launches.clear()


def launches_of(name):
    return sum(count for kernel, count in interpreter.launches.items() if name in kernel)


def test_eager_and_static_decoding_give_the_outputs_of_plain_pytorch():
    result = comparisons.graphs(TOY)
    assert result["status"] == "passed", result
    assert launches_of("fused_recurrent_gated_delta_rule")


@torch.no_grad()
def test_trls_head_gives_the_log_probs_of_whole_logits():
    model, turns = random_model(), [Tokens((5, 6, 7), (8, 9 + row, 3), (0.0,) * 3) for row in range(2)]
    expected = torch.cat([direct_logprobs(model, turn) for turn in turns])
    add_fused_lm_head(model)
    enable_tree(model)
    assert torch.allclose(score(model, model, [turns], TokenTree([turns])).logprobs, expected, atol=1e-5)
    assert interpreter.launches


def test_the_update_gives_the_gradient_of_plain_pytorch_with_one_recurrence_a_level():
    """Last, since Liger patches transformers for the whole process."""
    result = comparisons.liger(TOY)
    assert result["status"] == "passed", result
    assert launches_of("rms_norm")
    # The opening and the single row's start; three branches and the rest of that row; the ends of two branches.
    assert launches_of("bwd_kernel_dhu") == 3
