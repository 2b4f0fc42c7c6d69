"""Starts vLLM, and gets the policy's current weights into it: all of them, or only an adapter."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file
from trl.generation import vllm_generation
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer.utils import ensure_master_addr_port

from ...errors import InputError
from ...storage.formats import Record
from ..weights.sharding import gathered

BATCHED_TOKENS = 4096  # with its default, vLLM's profiler would find too little memory beside the trainer


class Generation(VLLMGeneration):
    """TRL's backend, with what TRL has no argument for: an engine's options, and the names of the weights."""

    def __init__(self, *args: Any, engine_options: Record, renames: bool, **kwargs: Any) -> None:
        """`engine_options` are for a colocated `LLM`. With `renames`, weights go by an image-text model's names."""
        self._engine_options, self._renames = engine_options, renames
        super().__init__(*args, **kwargs)

    def _init_vllm(self) -> None:
        if self.mode != "colocate":
            super()._init_vllm()
            return
        ranks, size = self.accelerator, self.tensor_parallel_size
        if ranks.num_processes % size:
            raise InputError(f"`vllm_tensor_parallel_size` must divide the {ranks.num_processes} processes.")
        if getattr(self.model, "is_loaded_in_8bit", False):
            raise InputError("vLLM cannot take 8-bit weights. Use `load_in_4bit`, or no quantization.")
        if size > 1:
            self.tp_group, _ = torch.distributed.new_subgroups(size)
        # vLLM joins the launcher's processes, and looks for them here even if there is only one.
        os.environ["RANK"], os.environ["WORLD_SIZE"] = str(ranks.process_index), str(ranks.num_processes)
        os.environ["LOCAL_RANK"] = str(ranks.local_process_index)
        ensure_master_addr_port()
        same = ["tensor_parallel_size", "gpu_memory_utilization", "max_num_seqs", "model_impl", "trust_remote_code"]
        self.llm = vllm_generation.LLM(
            model=self.model.name_or_path,
            max_model_len=self.max_model_length,
            max_num_batched_tokens=min(BATCHED_TOKENS, self.max_num_seqs * (self.max_model_length or BATCHED_TOKENS)),
            distributed_executor_backend="external_launcher",
            seed=ranks.process_index // size,  # the ranks of one engine must draw alike
            logprobs_mode="processed_logprobs",  # after the temperature, as the trainer's are
            enable_extensible_kv_cache=False,  # it would cap the trainer's memory too
            **{name: getattr(self, name) for name in same},
            **self._engine_options,
        )
        self._llm_weights_sleeping = self.enable_sleep_mode
        if self.enable_sleep_mode:
            self.llm.sleep(level=2)
        ranks.wait_for_everyone()

    def _fix_param_name_to_vllm(self, name: str, extra_prefixes: list[str] | None = None) -> str:
        name = super()._fix_param_name_to_vllm(name, extra_prefixes)
        return in_image_text(name) if self._renames else name


def in_image_text(name: str) -> str:
    """What an image-text checkpoint calls a weight of its text model."""
    return f"model.language_model.{name.removeprefix('model.')}" if name.startswith("model.") else name


class WholeWeights:
    def __init__(self, generation: VLLMGeneration) -> None:
        self.generation = generation
        self.step: int | None = None  # of the weights that vLLM has

    @contextmanager
    def current(self, step: int) -> Iterator[Any]:
        """Every rank enters this together. The weights are sent once, however many turns follow."""
        generation = self.generation
        sleeps = generation.mode == "colocate" and generation.enable_sleep_mode
        if sleeps or step != self.step:  # sleep discards the weights
            generation.sync_weights()
            self.step = step
        if sleeps:
            generation.llm.wake_up(tags=["kv_cache"])
            generation.enable_sleep_mode = False  # or it would sleep, and need the weights again, after each turn
        try:
            yield None
        finally:
            if sleeps:
                generation.enable_sleep_mode = True
                generation.llm.sleep(level=2)


class Adapter:
    """The engine's own weights stay the initial ones, for the seller. The buyer's requests name its adapter."""

    def __init__(self, llm: Any, policy: PeftModel, is_image_text: bool, sleeps: bool) -> None:
        self._llm, self._sleeps = llm, sleeps
        self._policy, self._is_image_text = policy, is_image_text
        self._folder = TemporaryDirectory()
        self._request: Any = None
        self.step: int | None = None
        if sleeps:
            llm.sleep(level=1)  # which moves the weights to the host

    @contextmanager
    def current(self, step: int) -> Iterator[Any]:
        """Gives the `LoRARequest`. Every rank enters this together."""
        if self._sleeps:
            self._llm.wake_up()
        try:
            if step != self.step:
                self._replace()
                self.step = step
            yield self._request
        finally:
            if self._sleeps:
                self._llm.sleep(level=1)

    def _replace(self) -> None:
        """Each version has a name of its own, under which vLLM caches its prefixes."""
        from vllm.lora.request import LoRARequest

        trained = {name: each for name, each in self._policy.named_parameters() if ".default." in name}
        with gathered(trained.values()):
            tensors = get_peft_model_state_dict(self._policy, trained, save_embedding_layers=False)
            tensors = {self._name(name): each.detach().cpu().contiguous() for name, each in tensors.items()}
            save_file(tensors, Path(self._folder.name, "adapter_model.safetensors"))
        self._policy.peft_config["default"].save_pretrained(self._folder.name)
        number = self._request.lora_int_id if self._request else 0
        if number:
            self._llm.llm_engine.remove_lora(number)
        self._request = LoRARequest(f"policy-{number + 1}", number + 1, self._folder.name)
        self._llm.llm_engine.add_lora(self._request)

    def _name(self, name: str) -> str:
        wrapper = "base_model.model."
        return wrapper + in_image_text(name.removeprefix(wrapper)) if self._is_image_text else name
