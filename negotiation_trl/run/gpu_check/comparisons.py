"""The fast paths against plain passes. They need only torch and transformers.

A random model's logits hardly depend on its attention. So what is compared is each attention and recurrent layer's
own output, token by token, and the worst tokens decide.
"""

import asyncio
import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix
from typing import Any
from weakref import WeakSet

import torch
import transformers
from torch import Tensor

from ...players.local.drawing import TreeSampler
from ...players.local.guide import Allowed, narrowed
from ...players.local.sampler import Draft, Sampling, Weights
from ...tree.branches import Branches
from ...tree.decoding import Repeated, TreeDecoder, can_capture
from ...tree.layers import enable_tree, indices, is_gpu
from ...tree.nodes import Node, spans
from ...tree.prefixes import Ids, OffloadedStates, Prefix, PrefixCache

Result = dict[str, Any]
Values = dict[str, Tensor]  # by what they are, each with a row for each token

# A fast path may be so many times as far from plain fp32 as the plain path is in its precision, within these bounds.
SLACK, LEAST_ALLOWED, MOST_ALLOWED = 3, 1e-3, 0.2
WORST_TOKENS = 8
UNREAD = 4  # first tokens of a row, for which the last layer may skip attention
VOCABULARY = 512


def config_of_9b(layers: int = 32, **changes: Any) -> Any:
    """The text model of Qwen3.5-9B, in which every fourth layer attends and the others are recurrent."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12_288, "vocab_size": 248_320, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    return transformers.Qwen3_5TextConfig(**sizes | changes)


@dataclass(frozen=True)
class Size:
    toy: bool
    layers: int = 4  # of the model that is timed
    device: str = "cpu"
    dtype: str = "float32"

    def hybrid(self) -> Any:
        """The 9B model's heads, which decide what the kernels do, on so narrow a model that a CPU can run it too."""
        sizes = self._narrow() | {"layer_types": ["linear_attention", "full_attention"]}
        if self.toy:
            sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
            sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
            rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
            sizes |= {"rope_parameters": rope}
        return config_of_9b(2, **sizes)

    def windowed(self) -> Any:
        sizes = {"head_dim": 128, "num_hidden_layers": 2, "sliding_window": self.tokens(300)}
        return transformers.MistralConfig(**sizes | self._narrow())

    def _narrow(self) -> dict[str, Any]:
        width = 32 if self.toy else 1024
        sizes = {"hidden_size": width, "intermediate_size": width, "vocab_size": VOCABULARY}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32} if self.toy else {}
        return sizes | heads | {"initializer_range": width**-0.5}  # with less, attention would be an even average

    def model(self, config: Any) -> Any:
        torch.manual_seed(0)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, self.dtype))
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # as initialised, a state fades too fast for a wrong one to show
                parameter.data.fill_(-3)
        return model.eval()

    def models(self) -> list[Any]:
        return [self.model(self.hybrid()), self.model(self.windowed())]

    def tokens(self, count: int) -> int:
        return max(count // 12, 2) if self.toy else count

    def ids(self, count: int, seed: object) -> Ids:
        return tuple(random.Random(repr(seed)).choices(range(VOCABULARY), k=self.tokens(count)))


class Verdict:
    """Collects a stage's errors."""

    def __init__(self) -> None:
        self._errors: dict[str, dict[str, float]] = {}

    def add(self, fast: Values, plain: Values, exact: Values, against: Values | None = None, note: str = "") -> None:
        """`fast` is set against `exact`, unless there is something else to set it `against`."""
        for name, values in fast.items():
            allowed = min(max(SLACK * _error(plain[name], exact[name]), LEAST_ALLOWED), MOST_ALLOWED)
            self._errors[name + note] = {"error": _error(values, (against or exact)[name]), "allowed": allowed}

    def result(self) -> Result:
        name, worst = max(self._errors.items(), key=lambda pair: pair[1]["error"] / pair[1]["allowed"])
        return {
            "status": "passed" if worst["error"] <= worst["allowed"] else "failed",
            "reason": f"The worst is {name}: {worst['error']:.2g}, where {worst['allowed']:.2g} is allowed.",
            "errors": self._errors,
        }


def _error(values: Tensor, exact: Tensor) -> float:
    errors = ((values - exact).norm(dim=1) / exact.norm(dim=1)).nan_to_num(nan=1e9, posinf=1e9)
    return errors.topk(min(WORST_TOKENS, len(errors))).values.mean().item()


def update(size: Size, with_liger: bool = False) -> Result:
    """The tree's pass with its gradient, and the teacher's, which branches off what that left."""
    opening, alike = size.ids(950, "opening"), size.ids(30, "alike")
    students = [opening + alike[: len(alike) * (row % 2)] + size.ids(200 + 100 * row, row) for row in range(3)]
    students.append(size.ids(150, "alone"))
    teachers = [row[: -size.tokens(70)] + size.ids(170, "feedback") for row in students[1:]]
    verdict = Verdict()
    for model in size.models():
        plain, exact = (_update_plainly(twin, students, teachers) for twin in _twins(model))
        if with_liger:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)
        verdict.add(_update_in_a_tree(model, students, teachers), plain, exact)
    return verdict.result()


def liger(size: Size) -> Result:
    if not is_gpu(torch.device(size.device)):
        return {"status": "skipped", "reason": "It needs a GPU."}
    return update(size, with_liger=True)


def _update_plainly(model: Any, students: Sequence[Ids], teachers: Sequence[Ids]) -> Values:
    with torch.no_grad():
        taught = _row_by_row(model, teachers, [range(len(row) - _own(row, students), len(row)) for row in teachers])
    return _with_gradient(model, _row_by_row(model, students, [range(UNREAD, len(row)) for row in students]), taught)


def _update_in_a_tree(model: Any, students: Sequence[Ids], teachers: Sequence[Ids]) -> Values:
    def run(ends: Sequence[Node], nodes: Sequence[Node]) -> Values:
        columns = spans(nodes)
        read = [
            column
            for end in ends
            for node in end.path()
            for position, column in enumerate(columns.get(node, ()), node.start)
            if position >= UNREAD
        ]
        with _watching(model) as outputs:
            model(**Branches(nodes, read, keep=set(nodes)).inputs(model.device), logits_to_keep=1)
        return {name: output[0, read] for name, output in outputs.items()}

    enable_tree(model)
    root = Node()
    student_ends, teacher_ends = ([root.insert(row) for row in rows] for rows in (students, teachers))
    first = {node for end in student_ends for node in end.path()}
    # A rented machine's own transformers may be from before the method was renamed.
    enable = getattr(model.train(), "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    learned = run(student_ends, [node for node in root.descendants() if node in first])
    with torch.no_grad():
        taught = run(teacher_ends, [node for node in root.descendants() if node not in first])
    return _with_gradient(model, learned, taught)


def _own(row: Ids, others: Sequence[Ids]) -> int:
    """How many of its last tokens it shares with none of the others."""
    return len(row) - max(len(commonprefix([row, other])) for other in others)  # noqa: RUF071


def _with_gradient(model: Any, learned: Values, taught: Values) -> Values:
    source = torch.Generator().manual_seed(0)
    credit = (torch.randn(each.shape, generator=source).to(each.device) * each for each in learned.values())
    torch.stack([each.sum() for each in credit]).sum().backward()
    gradients = {
        f"{name}, gradient": torch.cat([each.grad.flatten() for each in layer.parameters()])[None]
        for name, layer in _mixers(model).items()
    }
    return _on_host(learned | gradients | {f"{name}, teacher": values for name, values in taught.items()})


def decoding(size: Size, with_graphs: bool = False) -> Result:
    """Given tokens through the decoder, a step at a time: two groups and a single row, over a long talk."""
    turns = [(0, size.tokens(300)), *[(size.tokens(12), 5)] * 9]  # tokens that are heard, and the most steps
    openings = [size.ids(length, length) for length in (950, 950, 950, 830, 830, 30)]
    talks = [opening + size.ids(1200, row) for row, opening in enumerate(openings)]
    rounds, ends = [], [len(opening) + 1 for opening in openings]
    for heard, steps in turns:
        rounds.append([range(end + heard, end + heard + steps - row % 3) for row, end in enumerate(ends)])
        ends = [each.stop for each in rounds[-1]]
    drawn = [[position for each in rounds for position in each[row]] for row in range(len(talks))]

    verdict = Verdict()
    for model in size.models():
        with torch.no_grad():
            rows = [talk[:end] for talk, end in zip(talks, ends, strict=True)]
            plain, exact = (_on_host(_row_by_row(twin, rows, drawn)) for twin in _twins(model))
        enable_tree(model)
        eager = _decode(model, talks, rounds, static=False)
        if with_graphs:
            replayed = _decode(model, talks, rounds, static=True)
            verdict.add(replayed, plain, exact)
            verdict.add(replayed, plain, exact, eager, ", against eager decoding")
        else:
            verdict.add(eager, plain, exact)
    return verdict.result()


def graphs(size: Size) -> Result:
    return decoding(size, with_graphs=True)


@torch.inference_mode()
def _decode(model: Any, talks: Sequence[Ids], rounds: Sequence[Sequence[range]], static: bool) -> Values:
    """Each round has the positions that each row decodes. What lies between two rounds is prefilled."""
    cache, known = PrefixCache(model.device, WeakSet()), [0] * len(talks)
    found: list[list[Values]] = [[] for _ in talks]
    for positions in rounds:
        prefixes = [Prefix(row, talks[row][: own.start], known[row], True) for row, own in enumerate(positions)]
        decoder = TreeDecoder(model, cache, prefixes, steps := max(map(len, positions)), static)
        known, live, repeated = [own.stop for own in positions], list(range(len(talks))), Repeated(model.device)
        last = indices([[0]] * len(talks), model.device)
        active = torch.ones(len(talks), dtype=torch.bool, device=model.device)
        with _watching(model) as outputs:  # a replay runs no hook, but writes to the tensors that the hooks last saw
            for step in range(steps):
                done = {n: talks[row][: known[row]] for n, row in enumerate(live) if step >= len(positions[row])}
                if done and not static:
                    decoder.drop(done)
                    live = [row for n, row in enumerate(live) if n not in done]
                    last, active = last[: len(live)], active[: len(live)]
                last.copy_(torch.tensor([[talks[row][positions[row].start + step]] for row in live]))
                active.copy_(torch.tensor([step < len(positions[row]) for row in live]))
                take: Any = partial(decoder.step, last, active)
                repeated(take) if static else take()
                now = _on_host(outputs)
                for n, row in enumerate(live):
                    if step < len(positions[row]):
                        found[row].append({name: output[n] for name, output in now.items()})
        if static and can_capture(model.device) and not repeated.replays:
            raise RuntimeError("No CUDA graph was captured.")
        decoder.close([talks[row][: known[row]] for row in live])
        OffloadedStates(cache.ends()).restore(set(cache.ends()), model.device)
    return {name: torch.cat([token[name] for row in found for token in row]) for name in found[0][0]}


def sampling(size: Size) -> Result:
    """What the sampler reports of its draws, with ragged ends and forced tokens; and the head under a grammar."""
    model, verdict = size.model(size.hybrid()), Verdict()
    twins = _twins(model)
    enable_tree(model)

    def draft_of(row: int) -> Draft:
        def force() -> None:
            draft.ids += [7, 8]
            draft.logprobs += [None, None]
            draft.limit += 6

        draft = Draft(size.ids(400, row % 2), random.Random(row), size.tokens(150) + row, finish=force, spare=6)
        return draft

    async def draw(static: bool) -> list[Draft]:
        TreeSampler(Weights(model), Sampling(1.0), static).extend(drafts := list(map(draft_of, range(6))), {0, 1, 2})
        return drafts

    def scores(twin: Any, draft: Draft) -> list[float]:
        logits = twin(indices([draft.sequence], twin.device), use_cache=False).logits[0, len(draft.context) - 1 :]
        return logits.float().log_softmax(1)[range(len(draft.ids)), draft.ids].tolist()

    with torch.no_grad():
        for name, static in {"eager log-probs": False, "static log-probs": True}.items():
            drafts = asyncio.run(draw(static))
            columns = [(draft.logprobs, *(scores(twin, draft) for twin in twins)) for draft in drafts]
            drawn = torch.tensor([row for each in columns for row in zip(*each, strict=True) if row[0] is not None])
            fast, plain, exact = ({name: column} for column in drawn.split(1, 1))
            verdict.add(fast, plain, exact)

        allowed, ids = Allowed.of([b"\x00\x05\x81"], VOCABULARY, model.device), [8, 10, 16, 23]
        with narrowed(model, allowed):
            logits = [model(indices([size.ids(50, 0)], model.device)).logits[0]]
        logits += [twin(indices([size.ids(50, 0)], twin.device)).logits[0, :, ids] for twin in twins]
        fast, plain, exact = (_on_host({"allowed logits": each.flatten()[None]}) for each in logits)
        verdict.add(fast, plain, exact)
    return verdict.result()


def _twins(model: Any) -> list[Any]:
    """For the plain path as it would run here, and in fp32 on the CPU, where no GPU kernel can have a part in it."""
    return [copy.deepcopy(model), copy.deepcopy(model).to("cpu", torch.float32)]


def _row_by_row(model: Any, rows: Sequence[Ids], positions: Sequence[Sequence[int]]) -> Values:
    found = []
    for row, own in zip(rows, positions, strict=True):
        with _watching(model) as outputs:
            model(indices([row], model.device), use_cache=False, logits_to_keep=1)
        found.append({name: output[0, list(own)] for name, output in outputs.items()})
    return {name: torch.cat([each[name] for each in found]) for name in found[0]}


def _mixers(model: Any) -> dict[str, Any]:
    return {
        f"{model.config.model_type} {name.removeprefix('model.')}": layer
        for name, layer in model.named_modules()
        if name.endswith((".self_attn", ".linear_attn"))
    }


@contextmanager
def _watching(model: Any) -> Iterator[Values]:
    """Gives the latest output of each attention and recurrent layer, as (rows, tokens, width)."""
    outputs: Values = {}

    def keep(name: str, layer: object, inputs: object, output: Any) -> None:
        outputs[name] = output[0] if isinstance(output, tuple) else output

    with ExitStack() as hooks:
        for name, layer in _mixers(model).items():
            hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        yield outputs


def _on_host(values: Values) -> Values:
    return {name: each.detach().to("cpu", torch.float32, copy=True) for name, each in values.items()}
