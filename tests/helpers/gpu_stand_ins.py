"""What a GPU does by itself, in plain PyTorch: CUDA graphs and the variable-length kernels."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.qwen3_5 import modeling_qwen3_5

from negotiation_trl.tree import decoding


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats the recorded kernels on the same memory, and none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "nonzero")
        assert name != "lift_fresh" or not args[0].dim()  # it would be copied from the host
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls if self.replays > 1 else []:  # recording took the first step
            again = operator(*args, **kwargs)
            for kept, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():  # neither a view nor in place
                    kept.copy_(new)


def decode_as_on_a_gpu(monkeypatch):
    """In bursts, and with a static decoder's steps replayed. Returns a list that gains each tape."""
    made = []

    def capture(step, device):
        with Tape() as tape:
            step()
        made.append(tape)
        return tape.replay

    monkeypatch.setattr("negotiation_trl.players.local.drawing.is_gpu", lambda device: True)
    monkeypatch.setattr("negotiation_trl.players.local.drawing.BURST", 4)
    monkeypatch.setattr(decoding, "can_capture", lambda device: True)
    monkeypatch.setattr(decoding, "runs_without_waiting", lambda step: (step(), True)[1])
    monkeypatch.setattr(decoding, "capture", capture)
    return made


def attention_as_documented(query, key, value, query_bounds, key_bounds, *longest, scale, window_size, enable_gqa):
    """What PyTorch's `varlen_attn` computes on a GPU: a sequence's queries stand at the end of its keys."""
    assert longest == (query_bounds.diff().max(), key_bounds.diff().max())
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    outputs, (left, right) = [], window_size
    queries, keys, values = (
        each.transpose(0, 1).split(bounds.diff().tolist(), 1)
        for each, bounds in ((query, query_bounds), (key, key_bounds), (value, key_bounds))
    )
    for q, k, v in zip(queries, keys, values, strict=True):
        ahead = torch.arange(k.size(1)) - torch.arange(k.size(1))[-q.size(1) :, None]
        mask = (ahead <= right) & ((ahead >= -left) | (left < 0))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


def attend_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("negotiation_trl.tree.branches.has_varlen_attention", lambda *_: True)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", attention_as_documented)


def recur_as_on_a_gpu(monkeypatch):
    """As fla does, given the bounds of several sequences in one row."""
    plain = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def packed(*inputs, initial_state, cu_seqlens=None, **options):
        if cu_seqlens is None:
            return plain(*inputs, initial_state=initial_state, **options)
        rows = zip(initial_state.split(1), *(each.split(cu_seqlens.diff().tolist(), 1) for each in inputs), strict=True)
        outputs, states = zip(*(plain(*parts, initial_state=state, **options) for state, *parts in rows), strict=True)
        return torch.cat(outputs, 1), torch.cat(states)

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", packed)
    monkeypatch.setattr("negotiation_trl.tree.recurrent.has_varlen_recurrence", lambda device: True)
    monkeypatch.setattr(
        "negotiation_trl.tree.recurrent._packing", lambda sizes, _: {"cu_seqlens": torch.tensor([0, *sizes]).cumsum(0)}
    )
