"""Loads a local model's config, tokenizer and weights, from a checkpoint or a LoRA adapter."""

import hashlib
import sys
from collections.abc import Iterable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ...errors import InputError, require
from ...storage.formats import FINGERPRINT, Record
from ...storage.reading import read_json
from ..folders import base_of, base_revision, find_file, locate

_GEMMAS_TEXT = {r"^language_model\.model\.": "model.", r"^language_model\.lm_head\.": "lm_head."}


def load_config(model: str, revision: str | None = None, trust_remote_code: bool = False) -> PreTrainedConfig:
    if base := base_of(model, revision):
        return load_config(base, base_revision(model, revision), trust_remote_code)
    if not find_file(model, "config.json", revision):
        raise InputError(
            f"No config.json was found for the model {model!r}. Pass a model's folder, or a name on the hub and a "
            "connection to it."
        )
    return AutoConfig.from_pretrained(locate(model), revision=revision, trust_remote_code=trust_remote_code)


def check_can_sample(config: PreTrainedConfig) -> None:
    text, ahead = config.get_text_config(), "what it predicts at a token depends on the tokens after it"
    is_masked = type(text) in MODEL_FOR_MASKED_LM_MAPPING
    causes = {
        "it is an encoder-decoder, and only its decoder would be loaded": config.is_encoder_decoder,
        f"by its config's `is_causal`, {ahead}": not getattr(text, "is_causal", True),
        f"by its config's `is_decoder`, {ahead}": is_masked and not getattr(text, "is_decoder", True),
        f"by its config's `use_bidirectional_attention`, {ahead}": (
            getattr(text, "use_bidirectional_attention", None) in (True, "all")
        ),
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        raise InputError(
            f"This {config.model_type} model cannot be sampled rightly: {cause}. Use a decoder-only, causal model."
        )


def load_tokenizer(model: str, revision: str | None = None, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    if not find_file(model, "tokenizer_config.json", revision):
        if base := base_of(model, revision):
            return load_tokenizer(base, base_revision(model, revision), trust_remote_code)
        if not find_file(model, "tokenizer.json", revision):
            raise InputError(f"No tokenizer was found for the model {model!r}. Save one into its folder.")
    # Mistral's own tokenizer class, which is chosen wherever its package is installed, applies no Jinja template.
    loading = {"revision": revision, "trust_remote_code": trust_remote_code, "mistral_format": False}
    return AutoTokenizer.from_pretrained(locate(model), **loading)


def load_weights(model: str, with_vision: bool = False, **kwargs: Any) -> PreTrainedModel:
    """`kwargs` are `from_pretrained`'s. An image-text checkpoint gives its text model, unless `with_vision`."""
    if base := base_of(model, kwargs.get("revision")):
        from peft import PeftModel

        revision = kwargs.pop("revision", None)
        found = find_file(model, FINGERPRINT.name, revision)
        how, kwargs["revision"] = FINGERPRINT.read(found.parent) if found else {}, base_revision(model, revision)
        under = load_as_trained(base, how, has_gemmas_vision(model, revision), **kwargs)
        return PeftModel.from_pretrained(under, model, is_trainable=True, revision=revision)
    # With the `kernels` package installed, transformers would fetch kernels from the Hub unasked.
    kwargs = {"use_kernels": False} | kwargs
    if not with_vision and has_gemmas_vision(model, kwargs.get("revision")):
        config = load_config(model, kwargs.get("revision")).get_text_config()
        text = AutoModelForCausalLM.from_pretrained(locate(model), config=config, key_mapping=_GEMMAS_TEXT, **kwargs)
        text._weight_conversions = []  # or it would be saved under names that a text model cannot load
        return text
    return AutoModelForCausalLM.from_pretrained(locate(model), **kwargs)


def load_as_trained(base: str, fingerprint: Record, with_vision: bool, **kwargs: Any) -> PreTrainedModel:
    """The values that lay under an adapter, rounded and quantized as they were, in the `dtype` that is asked for."""
    if kwargs.get("quantization_config"):
        return load_weights(base, with_vision, **kwargs)
    widens = kwargs.get("dtype") in (torch.float32, "float32")
    kwargs |= {"dtype": fingerprint["dtype"]} if widens and "dtype" in fingerprint else {}
    if (quantization := fingerprint.get("quantization") or {}).get("quant_method") == "bitsandbytes":
        require("bitsandbytes", "an adapter that was trained on a quantized model", "quantization")
        kwargs = {"device_map": "cpu"} | kwargs | {"quantization_config": BitsAndBytesConfig.from_dict(quantization)}
        model = load_weights(base, with_vision, **kwargs).dequantize()
    else:
        model = load_weights(base, with_vision, **kwargs)
    return model.float() if widens and not getattr(model, "is_quantized", False) else model


def has_gemmas_vision(model: str, revision: str | None = None) -> bool:
    """Whether this is Gemma 3 with its vision tower, which transformers takes for a causal model, or its adapter."""
    if adapter := find_file(model, "adapter_model.safetensors", revision):
        with safe_open(adapter, "pt") as file:
            names = file.keys()
        return any(".language_model." in name for name in names)
    config = find_file(model, "config.json", revision)
    return config is not None and read_json(config).get("model_type") == "gemma3"


def context_window(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def sample_digest(parameters: Iterable[Tensor]) -> str:
    """Tells one loaded model from another, by the first values of each of its parameters."""
    samples = (each.detach().flatten()[:256].float().cpu().numpy().tobytes() for each in parameters)
    return hashlib.sha256(b"".join(samples)).hexdigest()


@torch.no_grad()
def sample_logits(model: PreTrainedModel, ids: list[int]) -> Tensor:
    """Those of the same `ids`, after each of them."""
    logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits
    return logits[0][:, ids].float().cpu().nan_to_num(0, 0, 0)
