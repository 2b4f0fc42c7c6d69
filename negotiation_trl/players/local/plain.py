"""Decoding through transformers' own caches, for a model that the token tree cannot serve."""

from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import torch
import transformers
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel

from ...errors import InputError
from ...terminal import say_once
from ...tree.layers import MODEL_TYPES
from .sampler import Draft

_obstacles: WeakKeyDictionary[PreTrainedModel, str | None] = WeakKeyDictionary()


class _Padded:
    """Rows that share one cache."""

    def __init__(self, model: PreTrainedModel, sequences: Sequence[tuple[int, ...]]) -> None:
        self._model, self._config = model, model.config.get_text_config()
        # Equal contexts, such as a group's opening, go through the model once.
        distinct: dict[tuple[int, ...], int] = {}
        self._rows = [distinct.setdefault(ids, len(distinct)) for ids in sequences]
        self._prompts, self._mask = left_padded(list(distinct), model.device)
        self._cache: transformers.Cache = None

    def step(self, last: torch.Tensor) -> torch.Tensor:
        first = self._cache is None
        if not first:
            self._mask = torch.cat([self._mask, torch.ones_like(last)], 1)
        ids, cache = (self._prompts, first_cache(self._config)) if first else (last, self._cache)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]
        # A model with no attention would stretch one new token over the whole mask.
        mask = self._mask if first or hasattr(self._config, "num_attention_heads") else None
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "cache": cache}
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        self._cache = output.cache
        if first:
            self.keep(self._rows)
        return output.logits[self._rows if first else slice(None), -1]

    def keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, dtype=torch.long, device=self._mask.device)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]


class _Alone:
    """One row, which is read anew for every token."""

    def __init__(self, model: PreTrainedModel, sequence: tuple[int, ...]) -> None:
        self._model = model
        self._ids = torch.tensor([sequence[:-1]], dtype=torch.long, device=model.device)

    def step(self, last: torch.Tensor) -> torch.Tensor:
        self._ids = torch.cat([self._ids, last], 1)
        return self._model(input_ids=self._ids, use_cache=False, logits_to_keep=1).logits[:, -1]


def can_share_a_cache(model: PreTrainedModel) -> bool:
    """Tried once for each model. Some count padding among their positions, or let it into a recurrent state."""
    if model.config.model_type in MODEL_TYPES:
        return True
    if model not in _obstacles:
        _obstacles[model] = _try_a_padded_batch(model)
    if obstacle := _obstacles[model]:
        say_once(
            f"This {model.config.model_type} model writes one reply at a time with no cache, which is very slow. "
            f"In a padded batch with a cache, {obstacle}. Consider `use_vllm`."
        )
    return not obstacle


def _try_a_padded_batch(model: PreTrainedModel) -> str | None:
    def run(batch: _Padded | _Alone, rows: int) -> torch.Tensor:
        lasts = (torch.full((rows, 1), id_, device=model.device) for id_ in (5, 6, 7, 8, 9))
        logits = torch.stack([batch.step(last) for last in lasts], 1).float().nan_to_num(neginf=0)
        return logits - logits.mean(-1, keepdim=True)

    _check_is_causal(model)
    prompts = [(10, 5), (*range(20, 28), 5), (10, 5)]  # equal ones make it pick rows of the cache
    expected = torch.cat([run(_Alone(model, prompt), 1) for prompt in prompts])
    try:
        padded = run(_Padded(model, prompts), len(prompts))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        return f"it fails ({error!r})"
    errors = (padded - expected).norm(dim=-1) / expected.norm(dim=-1)
    # In 16 bits, rounding may send a token to another expert, so no single token decides.
    is_exact = model.dtype == torch.float32 and model.device.type == "cpu"
    agrees = errors.max() < 1e-4 if is_exact else errors.median(1).values.max() < 0.1
    return None if agrees else "it predicts otherwise than in a plain pass"


def _check_is_causal(model: PreTrainedModel) -> None:
    ids = torch.tensor([[5, 6, 7, 8], [5, 9, 10, 11]], device=model.device)
    one, other = model(input_ids=ids, use_cache=False).logits[:, 0].float().nan_to_num(neginf=0)
    if (one - other).norm() > 0.05 * one.norm():
        raise InputError(
            f"This {model.config.model_type} model cannot be sampled rightly: what it predicts at a token depends on "
            "the tokens after it. Use a decoder-only, causal model."
        )


class PlainDecoder:
    """Its cache is filled anew for each reply."""

    def __init__(self, model: PreTrainedModel, drafts: Sequence[Draft]) -> None:
        self._model, self._config = model, model.config.get_text_config()
        self._shares = can_share_a_cache(model)
        self._drafts, self._live = drafts, list(range(len(drafts)))
        self._width = max(len(draft.sequence) for draft in drafts)
        self._keys: dict[int, Hashable] = {}
        self._batches: dict[_Padded | _Alone, list[int]] = {}  # nearly always one, with all of the rows

    def step(self, last: torch.Tensor) -> torch.Tensor:
        self._regroup()
        self._width += 1
        if len(self._batches) == 1:
            return next(iter(self._batches)).step(last)
        logits: dict[int, torch.Tensor] = {}
        for batch, rows in self._batches.items():
            logits.update(zip(rows, batch.step(last[[self._live.index(row) for row in rows]]), strict=True))
        return torch.stack([logits[row] for row in self._live])

    def keep(self, kept: list[int]) -> None:
        self._live = [self._live[index] for index in kept]

    def _regroup(self) -> None:
        keys = {row: self._key(row) for row in self._live}
        staying = {row for row, key in keys.items() if self._keys.get(row) == key}
        for batch, rows in list(self._batches.items()):
            if not (indices := [index for index, row in enumerate(rows) if row in staying]):
                del self._batches[batch]
            elif isinstance(batch, _Padded) and len(indices) < len(rows):
                batch.keep(indices)
                self._batches[batch] = [rows[index] for index in indices]
        self._keys, moving = keys, [row for row in keys if row not in staying]
        for key in dict.fromkeys(keys[row] for row in moving):
            rows = [row for row in moving if keys[row] == key]
            sequences = [self._drafts[row].sequence for row in rows]
            if self._shares:
                self._batches[_Padded(self._model, sequences)] = rows
            else:
                self._batches[_Alone(self._model, sequences[0])] = rows

    def _key(self, row: int) -> Hashable:
        draft = self._drafts[row]
        key = batch_key(self._config, row, len(draft.context) + len(draft.ids), self._width)
        return key if self._shares else row


def left_padded(sequences: Sequence[tuple[int, ...]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and their mask. Padding repeats the first id, so that a repetition penalty sees no foreign token."""
    width = max(map(len, sequences))
    ids = [each[:1] * (width - len(each)) + each for each in sequences]
    mask = [[0] * (width - len(each)) + [1] * len(each) for each in sequences]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def first_cache(config: PreTrainedConfig) -> Cache | None:
    """None lets the model choose. It would go by any `sliding_window`, even one that it does not apply."""
    built_in = type(config).__module__.startswith("transformers.")
    applied = hasattr(type(config), "sliding_window")
    has_window = vars(config).get("sliding_window") and not getattr(config, "layer_types", None)
    return DynamicCache() if built_in and has_window and not applied else None


def batch_key(config: PreTrainedConfig, row: int, length: int, width: int) -> Hashable:
    """Rows may share a batch while their keys are equal. A row whose key changes is read anew."""
    # From there on, these scale their queries by the column, padding included.
    floor = getattr(config, "floor_scale", None) or getattr(config, "log_scaling_n_floor", None)
    if floor and width >= floor:
        return "row", row
    # LongRoPE turns all rows and all earlier tokens by other angles, once the longest is past this length.
    rope = getattr(config, "rope_parameters", None) or {}
    switches = rope.get("rope_type") == "longrope"
    return switches and length > rope["original_max_position_embeddings"]
