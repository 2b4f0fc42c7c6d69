"""The stages of the GPU check. A fast path passes if it is about as close to plain fp32 as the plain path is."""

import asyncio
import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any, cast
from unittest.mock import patch

import arms
import torch
import transformers
import workload
from datasets import Dataset
from peft import LoraConfig
from probe import now
from trl.trainer.utils import add_fused_lm_head

from negotiation_trl import NegotiationConfig, NegotiationTrainer
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.players.local.drawing import TreeSampler
from negotiation_trl.players.local.sampler import Draft, Sampling, Weights
from negotiation_trl.protocols import Tokens
from negotiation_trl.training.loss.scoring import TokenTree, score
from negotiation_trl.tree import decoding as capturing
from negotiation_trl.tree.layers import enable_tree, has_varlen_recurrence, is_gpu

Result = dict[str, Any]
Episodes = list[list[Tokens]]
DEVICE = torch.device("cuda" if arms.GPU else "cpu")
DTYPE = torch.bfloat16 if arms.GPU else torch.float32
SLACK, EXACT = 3, 1e-4  # the error allowed is so many times the plain path's, plus this
_TOY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_TOY_RECURRENCE = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_TOY_RECURRENCE |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


@dataclass(frozen=True)
class Size:
    toy: bool
    layers: int  # of the model that is timed. Those that are compared have 4, which is each kind of layer

    def model(self, layers: int = 4) -> Any:
        """Qwen3.5-9B's layers. The vocabulary shrinks with their number, so that the head keeps its share."""
        config = workload.config_of_9b(layers)
        config.vocab_size = config.vocab_size * layers // 32
        if self.toy:
            rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
            kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
            others = {"vocab_size": 512, "initializer_range": 0.2, "rope_parameters": rope}
            config = transformers.Qwen3_5TextConfig(**_TOY, **_TOY_RECURRENCE, **kinds, **others)
        config.pad_token_id, config.eos_token_id = 0, 1
        torch.manual_seed(0)
        with DEVICE:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # as initialised, a state fades too fast for a wrong one to show
                parameter.data.fill_(-3)
        return model.eval()

    def ids(self, count: int, source: random.Random) -> tuple[int, ...]:
        return tuple(source.choices(range(10, 500), k=max(count // 14, 2) if self.toy else count))


def update(size: Size, with_liger: bool = False) -> Result:
    """The token tree with its variable-length kernels, and the teacher branching off it."""
    model, (students, teachers) = size.model(), _group(size)
    credit = torch.randn(sum(len(turn.reply) for turns in students for turn in turns), device=DEVICE)

    def outcome(model: Any, student: torch.Tensor, teacher: torch.Tensor) -> Sequence[torch.Tensor]:
        (student * credit).sum().backward()
        gradient = torch.cat([each.grad.flatten()[:: 1 + each.numel() // 10**6] for each in model.parameters()])
        return student.detach(), teacher, gradient.float()

    def plainly(dtype: torch.dtype) -> Sequence[torch.Tensor]:
        twin = copy.deepcopy(model).to(dtype).train()
        twin.activation_checkpointing_enable({"use_reentrant": False})
        with _without_kernels():
            with torch.no_grad():
                teacher = _row_by_row(twin, teachers)
            return outcome(twin, _row_by_row(twin, students), teacher)

    exact, plain = plainly(torch.float32), plainly(DTYPE)
    if with_liger:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)
    add_fused_lm_head(model)
    enable_tree(model)
    model.train().activation_checkpointing_enable({"use_reentrant": False})
    tree = TokenTree(students, teachers)
    student = score(model, model, students, tree).logprobs
    with torch.no_grad():
        teacher = score(model, model, teachers, tree).logprobs
    fast = outcome(model, student, teacher)
    compared = dict(zip(["student", "teacher", "gradient"], zip(fast, plain, exact, strict=True), strict=True))
    return _judge(compared) | {"with_fla": has_varlen_recurrence(DEVICE)}


def liger(size: Size) -> Result:
    if not (is_gpu(DEVICE) and find_spec("liger_kernel")):
        return {"status": "skipped", "reason": "It needs a GPU and the `liger` extra."}
    return update(size, with_liger=True)


def decoding(size: Size, static: bool = False) -> Result:
    """Two turns of two groups, with ragged ends and forced tokens."""
    model, source, stop_ids = size.model(), random.Random(0), range(0, 500, 50)
    enable_tree(model)
    sampler, openings = TreeSampler(Weights(model), Sampling(1.0), static), [size.ids(900, source) for _ in range(2)]
    turns: list[Tokens] = []

    def draft_of(context: tuple[int, ...], row: int, known: int = 0) -> Draft:
        def force() -> None:
            draft.ids += [7, 8]
            draft.logprobs += [None, None]
            draft.limit += 4

        limit = len(size.ids(40, source)) + row % 3
        draft = Draft(context, random.Random(row), limit, known=known, conversation=row, finish=force, spare=4)
        return draft

    async def converse() -> None:
        drafts = [draft_of(openings[row % 2], row) for row in range(3 if size.toy else 16)]
        for _ in range(2):
            sampler.extend(drafts, () if size.toy else stop_ids)
            turns.extend(Tokens(each.context, tuple(each.ids), tuple(each.logprobs)) for each in drafts)
            heard = size.ids(60, source)
            drafts = [draft_of(each.sequence + heard, row, each.known) for row, each in enumerate(drafts)]

    with patch.object(capturing, "capture", wraps=capturing.capture) as capture:
        asyncio.run(converse())
    drawn = torch.tensor([turn.logprobs[at] for turn in turns for at in turn.trained], device=DEVICE)
    with _without_kernels(), torch.no_grad():
        plain, exact = (_row_by_row(copy.deepcopy(model).to(dtype), [turns]) for dtype in (DTYPE, torch.float32))
    result = _judge({"logprobs": (drawn, plain, exact)}) | {"graphs": capture.call_count}
    if static and capturing.can_capture(DEVICE) and not capture.call_count:
        return result | {"status": "failed", "reason": "No CUDA graph was captured."}
    return result if size.toy else result | {"ms_per_step_of_128_rows": _time_decoding(size, static)}


def graphs(size: Size) -> Result:
    return decoding(size, static=True)


def _time_decoding(size: Size, static: bool, steps: int = 128) -> float:
    model, source = size.model(size.layers), random.Random(0)
    enable_tree(model)
    sampler, openings = TreeSampler(Weights(model), Sampling(1.0), static), [size.ids(900, source) for _ in range(16)]

    async def seconds(limit: int) -> float:
        started = now()
        sampler.extend([Draft(openings[row // 8], random.Random(row), limit) for row in range(128)], ())
        return now() - started

    _, short, long = (asyncio.run(seconds(limit)) for limit in (8, 8, 8 + steps))
    return 1000 * (long - short) / steps


def step(size: Size) -> Result:
    """The arms of step.py."""
    model = size.model(size.layers)
    setting = arms.Setting(model, workload.build_tokenizer(model.config.vocab_size), 1, checkpointing=True)
    static = {"cache_implementation": "static"}
    ways = {
        "plain": lambda: arms.plain_loop(setting),
        "trl": lambda: arms.stock_trl(setting),
        "ours": lambda: arms.this_trainer(setting, **static),
        "ours_grpo": lambda: arms.this_trainer(setting, sdpo_lambda=1.0, sdpo_lambda_final=1.0, **static),
    }
    with _short_episodes():  # kernels are compiled and tuned on first use
        results = {name: way() for name, way in ways.items()}
    if not size.toy:
        results = {name: way() for name, way in ways.items()}
    seconds = {name: each["seconds"] for name, each in results.items()}
    ratios = {
        "speedup_vs_plain": seconds["plain"] / seconds["ours"],
        "speedup_vs_trl": seconds["trl"] / seconds["ours_grpo"],
    }
    return {"status": "passed", **ratios, "arms": results}


def vllm(size: Size) -> Result:
    """One engine plays both sides of a LoRA run. After an update, its log-probs must still be the trainer's."""
    if not find_spec("vllm"):
        return {"status": "skipped", "reason": "It needs the `vllm` extra."}
    model = size.model()
    with TemporaryDirectory() as stored, TemporaryDirectory() as folder, _short_episodes():
        model.save_pretrained(stored)
        (tokenizer := workload.build_tokenizer(model.config.vocab_size)).save_pretrained(stored)
        settings = arms.Setting(model, tokenizer, 1, False).trainer_arguments(folder, workload.GROUP)
        settings |= {"max_steps": 2, "learning_rate": 0.03 if size.toy else 1e-3, "model_init_kwargs": {"dtype": DTYPE}}
        args = NegotiationConfig(**settings, use_vllm=True, vllm_mode="colocate", max_context_length=4096)
        dataset = Dataset.from_list([product.to_row() for product in demo_products(1)])
        trainer = NegotiationTrainer(stored, None, args, dataset, peft_config=LoraConfig(target_modules="all-linear"))
        seller = cast(Any, trainer._setup.task).pool.opponents[0].player
        workload.take_over(trainer._setup.task, seller)
        trainer.train()
        players = {"buyer": (trainer._rollouts.policy, 1.0), "seller": (seller, 0.7)}
        drafts = {
            side: [Draft(size.ids(200, random.Random(0)), random.Random(n), 16) for n in range(8)] for side in players
        }
        with trainer._rollouts.together():
            for side, (player, _) in players.items():
                player.sampler.extend(drafts[side], ())

    # Each side must be much closer to its own weights than to the other's.
    errors, models = {}, {"buyer": trainer.model.eval(), "seller": model}
    for side, (_, temperature) in players.items():
        turns = [Tokens(each.context, tuple(each.ids), tuple(each.logprobs)) for each in drafts[side]]
        drawn = torch.tensor([logprob for turn in turns for logprob in turn.logprobs], device=DEVICE)
        for name, weights in models.items():
            with torch.no_grad():
                errors[f"{side}_from_{name}"] = (drawn - _row_by_row(weights, [turns], temperature)).abs().mean().item()
    passed = SLACK * errors["buyer_from_buyer"] < errors["buyer_from_seller"]
    passed = passed and SLACK * errors["seller_from_seller"] < errors["seller_from_buyer"]
    return {"status": "passed" if passed else "failed", **errors}


def _group(size: Size) -> tuple[Episodes, Episodes]:
    """Three episodes of one opening, as the student and the teacher see them. Two begin with the same token."""
    source = random.Random(0)
    opening, students, teachers = size.ids(950, source), [], []
    for first, count in [(7, 2), (7, 1), (8, 1)]:
        context, feedback, turns = opening, size.ids(100, source), []
        for _ in range(count):
            reply = (first, *size.ids(70, source))
            turns.append(Tokens(context, reply, (0.0,) * len(reply)))
            context += reply + size.ids(60, source)
        students.append(turns)
        teachers.append([replace(turn, context=turn.context[:-1] + feedback + turn.context[-1:]) for turn in turns])
    return students, teachers


def _row_by_row(model: Any, episodes: Episodes, temperature: float = 1.0) -> torch.Tensor:
    scores = []
    for turn in (turn for turns in episodes for turn in turns):
        ids = torch.tensor([turn.context + turn.reply], device=DEVICE)
        logits = model(ids, use_cache=False, logits_to_keep=len(turn.reply) + 1).logits[0, :-1].float() / temperature
        scores.append(logits.log_softmax(-1).gather(1, ids[0, len(turn.context) :, None])[turn.trained, 0])
    return torch.cat(scores)


def _judge(compared: Mapping[str, Sequence[torch.Tensor]]) -> Result:
    """Each value is the fast path's, the plain path's and plain fp32's."""
    result: Result = {"status": "passed"}
    for name, (fast, plain, exact) in compared.items():
        error, plain_error = (((each - exact).norm() / exact.norm()).item() for each in (fast, plain))
        result |= {f"{name}_error": error, f"plain_{name}_error": plain_error}
        if not error <= SLACK * plain_error + EXACT:
            result["status"] = "failed"
    return result


@contextmanager
def _without_kernels() -> Iterator[None]:
    """transformers' own PyTorch code in place of fla and causal-conv1d, as it chooses when a model is exported."""
    with patch("transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True):
        yield


@contextmanager
def _short_episodes() -> Iterator[None]:
    with (
        patch.multiple(workload, SYSTEM=30, PRODUCT=60, FEEDBACK=40, TURNS=2),
        patch.multiple(arms, BUYER=6, SELLER=5, TURNS=2),
    ):
        yield
