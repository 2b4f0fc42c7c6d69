"""Saves the policy so that its folder loads as the model that was trained, with a fingerprint to show it."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from ...errors import InputError
from ...players.folders import base_of
from ...players.local.loading import load_config, load_weights, sample_logits
from ...players.local.sampler import Weights
from ...storage import ownership
from ...storage.files import as_stored, write_json
from ...storage.formats import FINGERPRINT, OWN_BASE, Record
from ...storage.reading import read_json
from ...terminal import say_once
from ..plan import RunPlan
from ..weights.adapters import adapter_config, base_weights, causal_lm, moves_base, trained_adapter, trains_base
from ..weights.sharding import gathered, is_sharded, outside_zero3

# Of the logits' spread. In 16 bits, SmolLM2's typically move by 0.02 with the kernel alone, and in 8 bits by 0.09.
EXACT, ROUNDED, IN_8_BITS = 1e-3, 0.1, 0.3
_SPREAD_IDS, _LAST_IDS = 24, 8  # tokens that were added come last
_REPEATABLE_INITS = ("pissa", "olora")  # which PEFT applies again as it loads, with the same result
_NO_PART_OF_THE_MODEL = {
    *["_name_or_path", "architectures", "transformers_version", "dtype", "quantization_config", "use_cache"],
    *["bos_token_id", "eos_token_id", "pad_token_id", "pretraining_tp", "output_router_logits", "model_type"],
}


class Saver:
    """All ranks build it together, once the policy has its adapters and while it has the precision it came in."""

    def __init__(self, model: PreTrainedModel, plan: RunPlan, is_named: bool) -> None:
        """`is_named` is whether the weights under the adapter were loaded by their name just now."""
        self._model, self._plan, self._name = model, plan, trained_adapter(model)
        self._config = copy.deepcopy(causal_lm(model).config)
        self._loading: Record = {}
        self._has_own_base = False
        self._written: Path | None = None  # the latest copy of that base
        if adapter := adapter_config(model):
            self._source: str = adapter.base_model_name_or_path or causal_lm(model).name_or_path
            self._loading = {"source": self._source, "dtype": _name_of(min(_dtypes(model), key=_size))}
            with outside_zero3():
                loads = all(gather_object([self._loads_by_name(getattr(adapter, "revision", None), is_named)]))
            self._has_own_base = not loads or (trains_base(model) and getattr(adapter, "bias", "none") == "none")
            if self._has_own_base:
                say_once(f"No name loads the model under the adapter, so it is saved with it, in {OWN_BASE}/.")

    def _loads_by_name(self, revision: str | None, is_named: bool) -> bool:
        model, loading = self._model, {"revision": revision, "trust_remote_code": self._plan.trust_remote_code}
        init = getattr(adapter_config(model), "init_lora_weights", None)
        quantization = getattr(self._config, "quantization_config", None)
        if not self._source or (moves_base(init) and (quantization or init not in _REPEATABLE_INITS)):
            return False
        try:
            if base_of(self._source, revision):
                return False
            config = load_config(self._source, **loading)
        except (InputError, OSError):
            return False
        if quantization and not hasattr(config, "quantization_config"):
            self._loading["quantization"] = as_stored(quantization.to_dict())
        if not same_settings(config, self._config):
            return False
        if is_named or (quantization and not _is_bitsandbytes(model)):
            return True
        stored, whole = {}, self._config.model_type == "gemma3"
        if self._plan.should_save:
            with suppress(OSError):  # a folder with a config alone
                stored = load_weights(self._source, whole, dtype="auto", **loading).state_dict()
        return _same_weights(model, stored, moves_base(init)) and bool(stored or not self._plan.should_save)

    # Saving. Under ZeRO-3, all ranks take part.

    def save_adapter(self, folder: Path, state_dict: Record | None) -> None:
        """The trained one alone, at the top of the folder. PEFT puts any but "default" into a folder of its name."""
        self._model.save_pretrained(folder, selected_adapters=[self._name], state_dict=state_dict)
        if self._name != "default":
            for path in list((folder / str(self._name)).iterdir()):
                path.replace(folder / path.name)
            (folder / str(self._name)).rmdir()

    def complete(self, draft: Path, folder: Path, wrapped: Module, tokens: int) -> None:
        """Call once the weights are in `draft`, whose files will move to `folder`. `tokens` counts the tokenizer's."""
        loading = self._loading
        if self._name and (self._has_own_base or Path(self._source).resolve() == folder.resolve()):
            self._save_base(draft, folder)
            loading = {"source": self._source if self._has_own_base else None}
        fingerprint = self._fingerprint(wrapped, min(tokens, self._config.get_text_config().vocab_size))
        if self._plan.should_save:
            files = ownership.named(draft, ownership.WHOLE_MODEL, ownership.ADAPTER, ownership.TOKENIZER)
            FINGERPRINT.write(
                draft, loading | fingerprint | {"files": [str(each.relative_to(draft)) for each in files]}
            )

    def _save_base(self, draft: Path, folder: Path) -> None:
        earlier = ownership.named(self._written, ownership.WHOLE_MODEL) if self._written else []
        weights = self._plain_weights() if is_sharded(self._model) or not earlier else {}
        if not self._plan.should_save:
            return
        for path in earlier:
            ownership.link(path, draft / OWN_BASE / path.name)
        if not earlier:
            widest = max((each.dtype for each in weights.values() if each.is_floating_point()), key=_size)
            self._skeleton().to(widest).save_pretrained(draft / OWN_BASE, state_dict=weights)
        self._written = None if trains_base(self._model) else folder / OWN_BASE
        config = read_json(draft / "adapter_config.json")
        config |= {"base_model_name_or_path": str(folder.resolve() / OWN_BASE), "revision": None}
        config |= {"init_lora_weights": True} if moves_base(config.get("init_lora_weights")) else {}
        write_json(draft / "adapter_config.json", config)

    def _skeleton(self) -> PreTrainedModel:
        config, base = copy.deepcopy(self._config), causal_lm(self._model)
        vars(config).pop("quantization_config", None)
        config._attn_implementation = "eager"
        with torch.device("meta"):
            skeleton = type(base)(config)
        skeleton.generation_config = base.generation_config
        return skeleton

    def _plain_weights(self) -> dict[str, Tensor]:
        named, base, copies = base_weights(self._model), causal_lm(self._model), {}
        weights = {key: named[key] for key in self._skeleton().state_dict() if key in named}
        for key, each in weights.items():
            with gathered([each]):
                if id(each) not in copies and self._plan.should_save:  # tied weights stay one
                    value = each
                    if _is_quantized(each):
                        layer = base.get_submodule(key.removesuffix(".weight"))
                        value = dequantize_module_weight(getattr(layer, "base_layer", layer))
                    copies[id(each)] = value.detach().to("cpu", copy=hasattr(each, "ds_id"))
        return {key: copies.get(id(each), each) for key, each in weights.items()}

    def _fingerprint(self, wrapped: Module, tokens: int) -> Record:
        model, plan = self._model, self._plan
        if not (plan.should_save or is_sharded(model)):
            return {}
        if "quantization" in self._loading and not _is_bitsandbytes(model):  # nothing can load those weights again
            return {"ids": []}
        ids = [*torch.linspace(0, tokens - 1, _SPREAD_IDS).long().tolist(), *range(tokens)[-_LAST_IDS:]]
        with Weights(wrapped if is_sharded(model) else model).in_use() as running:
            logits = sample_logits(running, ids)
        is_mixed = plan.bf16 or plan.fp16 or torch.get_float32_matmul_precision() != "highest"
        is_exact = _dtypes(model, buffers=True) == {torch.float32} and not (is_mixed or _is_bitsandbytes(model))
        rows = [" ".join(f"{each:.6g}" for each in row) for row in logits.tolist()]
        inexact = IN_8_BITS if getattr(model, "is_loaded_in_8bit", False) else ROUNDED  # it rounds activations too
        return {"ids": ids, "logits": rows, "tolerance": EXACT if is_exact else inexact}

    # Loading

    def load_adapter(self, checkpoint: str) -> None:
        """With the base that it was saved on, part of which may be trained, or drawn by chance as new tokens are."""
        if Path(checkpoint, OWN_BASE).is_dir() and not _is_bitsandbytes(self._model):
            loading = {"dtype": "auto", "trust_remote_code": self._plan.trust_remote_code}
            own = base_weights(self._model)
            for key, saved in load_weights(str(Path(checkpoint, OWN_BASE)), True, **loading).state_dict().items():
                own[key].data.copy_(saved)
        self._model.load_adapter(checkpoint, self._name, is_trainable=True)


def logits_error(model: PreTrainedModel, fingerprint: Record) -> float:
    """As a share of their spread: at the worst position in fp32, and else at the median, as rounding has outliers."""
    expected = torch.tensor([list(map(float, row.split())) for row in fingerprint["logits"]])
    errors = (sample_logits(model.eval(), fingerprint["ids"]) - expected).std(1) / expected.std(1).clamp(min=1e-6)
    return (errors.max() if fingerprint["tolerance"] == EXACT else errors.median()).item()


def same_settings(one: PreTrainedConfig, other: PreTrainedConfig) -> bool:
    first, second = (as_stored(each.get_text_config().to_dict()) for each in (one, other))
    known = (first.keys() & second.keys()) - _NO_PART_OF_THE_MODEL
    return all(first[key] == second[key] for key in known)


def _same_weights(model: PeftModel, stored: dict[str, Tensor], moved: bool) -> bool:
    """All ranks call this, and one has the `stored` weights. A part that was `moved` into the adapter counts."""
    own, same = base_weights(model), True
    layers: dict[str, Any] = {
        key: each for key, each in causal_lm(model).named_modules() if isinstance(each, LoraLayer)
    }
    for key, each in own.items():
        layer = layers.get(key.removesuffix(".weight")) if moved else None
        with gathered(layer.parameters() if layer else [each]), torch.no_grad():
            if not (same and key in stored) or _is_quantized(each):
                continue
            expected = stored[key].to(each.device, each.dtype)
            if layer and each.shape == expected.shape:
                error = (each + layer.get_delta_weight(model.active_adapter) - expected).float().norm()
                same = bool(error <= 4 * torch.finfo(each.dtype).eps * expected.float().norm())
            else:
                same = torch.equal(each, expected)
    return same and stored.keys() <= own.keys()


def _is_bitsandbytes(model: PreTrainedModel) -> bool:
    return getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False)


def _is_quantized(weight: Tensor) -> bool:
    return type(weight).__name__ in ("Params4bit", "Int8Params")


def _dtypes(model: PreTrainedModel, buffers: bool = False) -> set[torch.dtype]:
    tensors = [*model.parameters(), *(model.buffers() if buffers else ())]
    return {each.dtype for each in tensors if each.is_floating_point() and not _is_quantized(each)}


def _size(dtype: torch.dtype) -> int:
    return dtype.itemsize


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
