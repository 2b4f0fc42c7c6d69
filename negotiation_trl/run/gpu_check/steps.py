"""The stages that train: a few steps of LoRA on a model with random weights and the bundled tokenizer."""

import random
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from ...games.catalogs import load_catalog
from ...players.local.loading import load_tokenizer
from ...training.config import NegotiationConfig
from ...training.trainer import NegotiationTrainer
from .comparisons import SLACK, Result, Size, config_of_9b

GROUP, GROUPS, OPENING, REPLY = 8, 4, 900, 300


def step(size: Size) -> Result:
    """GRPO alone, on prompts, which stock TRL can do too."""
    settings = {"cache_implementation": "static", "sdpo_lambda": 1.0, "sdpo_lambda_final": 1.0}
    return _time(size, NegotiationTrainer, NegotiationConfig, settings)


def trl_step(size: Size) -> Result:
    """The same step by `GRPOTrainer`, with vLLM if that is installed."""
    return _time(size, GRPOTrainer, GRPOConfig, {"use_vllm": bool(find_spec("vllm")), "vllm_mode": "colocate"})


def vllm(size: Size) -> Result:
    """The adapter begins at zero, so the first step shows the rounding. Later ones must be about as close."""
    settings = {"use_vllm": True, "vllm_mode": "colocate", "prompts": "brief", "max_turns": 2, "max_steps": 3}
    settings |= {"max_completion_length": 8, "learning_rate": 0.03 if size.toy else 3e-3}
    config = size.hybrid()
    config.vocab_size = len(load_tokenizer("tiny"))
    log = _train(size, config, NegotiationTrainer, NegotiationConfig, load_catalog("demo")["train"], settings)
    first, *later = (line[name] for line in log if (name := "sampling/sampling_logp_difference/mean") in line)
    allowed = min(max(SLACK * first, 0.02), 0.1)
    return {
        "status": "passed" if all(each <= allowed for each in (first, *later)) else "failed",
        "reason": f"After an update its log-probs are {max(later):.2g} off, where {allowed:.2g} is allowed.",
        "differences": [first, *later],
    }


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def _time(size: Size, trainer: Callable[..., Any], arguments: Callable[..., Any], settings: dict[str, Any]) -> Result:
    """The second step, since the first compiles and tunes the kernels."""
    # The vocabulary shrinks with the number of layers, so that the output head keeps its share of the work.
    config = size.hybrid() if size.toy else config_of_9b(size.layers, vocab_size=248_320 * size.layers // 32)
    groups, clock, source = 1 if size.toy else GROUPS, _Clock(), random.Random(0)
    prompts = ["".join(source.choices("bcdfgjkqvxz", k=size.tokens(OPENING))) for _ in range(groups)]  # a token each
    length = size.tokens(REPLY)
    own = {"max_steps": 2, "gradient_accumulation_steps": groups, "max_completion_length": length}
    own |= {"vllm_max_model_length": size.tokens(OPENING) + length + 16}
    _train(size, config, trainer, arguments, Dataset.from_dict({"prompt": prompts}), settings | own, [clock])
    seconds, how = clock.ends[1] - clock.ends[0], ", with vLLM" if settings.get("use_vllm") else ""
    reason = f"{seconds:.3g} s for {groups * GROUP} replies of up to {length} tokens{how}."
    return {"status": "timed", "reason": reason, "step_seconds": seconds}


def _train(
    size: Size,
    config: Any,
    trainer: Callable[..., Any],
    arguments: Callable[..., Any],
    dataset: Dataset,
    settings: dict[str, Any],
    callbacks: Sequence[TrainerCallback] = (),
) -> list[dict[str, float]]:
    """Returns the log."""

    def luck(prompts: Sequence[object], **others: object) -> list[float]:
        return [random.random() for _ in prompts]

    tokenizer, on_gpu = load_tokenizer("tiny"), size.device != "cpu"
    config.pad_token_id, config.eos_token_id = tokenizer.pad_token_id, tokenizer.eos_token_id
    shared: dict[str, Any] = {"num_generations": GROUP, "per_device_train_batch_size": GROUP}
    shared |= {"bf16": on_gpu, "use_cpu": not on_gpu}
    shared |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "lr_scheduler_type": "constant"}
    with TemporaryDirectory() as stored, TemporaryDirectory() as folder:
        size.model(config).save_pretrained(stored)
        tokenizer.save_pretrained(stored)
        args = arguments(folder, model_init_kwargs={"dtype": size.dtype}, **shared | settings)
        lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        run = trainer(stored, luck, args, dataset, None, tokenizer, callbacks=list(callbacks), peft_config=lora)
        run.remove_callback(PrinterCallback)
        run.train()
    return run.state.log_history
