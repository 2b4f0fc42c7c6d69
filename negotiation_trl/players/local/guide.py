"""Keeps a reply within a grammar: which tokens may come next, and which ones the grammar forces."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from ...errors import InputError
from ...games.grammar import Frame, literal

if TYPE_CHECKING:  # the GPU check decodes where only torch and transformers are installed
    from llguidance import LLMatcher, LLTokenizer

    from .chat import ChatFormat

FEW = 512  # allowed tokens, up to which only their rows of the output head are computed


class Vocabulary:
    """A chat format's tokens as llguidance knows them."""

    def __init__(self, chat: ChatFormat) -> None:
        from llguidance import hf

        self._chat, self._options = chat, ""
        try:
            self.tokens = hf.from_tokenizer(chat.tokenizer, eos_token=chat.tokenizer.eos_token_id or chat.end_of_turn)
        except ValueError:  # its tokens are phrases, as the bundled models' are, so a part of one has no spelling
            self.tokens, self._options = self._by_pieces(), '"no_forcing": true'

    def _by_pieces(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        chat = self._chat
        pieces = [chat.piece(id_).encode() for id_ in range(len(chat.tokenizer))]
        special = [id_ for id_ in range(len(pieces)) if chat.is_marker(id_) or id_ == chat.tokenizer.unk_token_id]
        about = {"eos_token_id": chat.end_of_turn, "bos_token_id": None, "tokens": pieces, "special_token_ids": special}
        return LLTokenizer(TokenizerWrapper(_Encoder(**about)))

    def frame(self, thinks: bool = False, is_thinking: bool = False) -> Frame:
        """`is_thinking` is whether the chat template has opened the thinking itself."""
        chat, marks = self._chat, self._chat.thinking
        before = "" if is_thinking else marks.opening if thinks else marks.answer_opening
        opening, size = self._markup(before)
        # A grammar allows its own end-of-text token wherever it may end, and vLLM refuses one that spells it out.
        end = "" if chat.end_of_turn == self.tokens.eos_token else f"<[{chat.end_of_turn}]>"
        frame = Frame(opening, end=end, tokens=size + 1, options=self._options)
        if not (thinks or is_thinking):
            return frame
        closing, size = self._markup(marks.closing.lstrip())
        is_text = not chat.is_marker(chat.encode_markup(marks.closing.lstrip())[0])
        first = marks.closing.lstrip()[:1] * is_text
        return replace(frame, after_thinking=closing, tokens=frame.tokens + size, not_in_thinking=first)

    def _markup(self, text: str) -> tuple[str, int]:
        """As Lark, and the most tokens that it takes."""
        pieces, size = [], 0
        for is_marker, group in groupby(self._chat.encode_markup(text), self._chat.is_marker):
            ids = list(group)
            words = literal(self._chat.decode(ids))
            pieces += [f"<[{id_}]>" for id_ in ids] if is_marker else [f"/{words.regex}/"]
            size += len(ids) if is_marker else words.longest
        return " ".join(pieces), size

    def check(self, grammar: str) -> None:
        from llguidance import LLMatcher

        if error := LLMatcher.validate_grammar(grammar, self.tokens):
            raise InputError(
                f"llguidance cannot follow it ({' '.join(error.split())[:300]}). Use plain classes and groups."
            )

    def guide(self, grammar: str) -> Guide:
        return Guide(grammar, _matcher(self, grammar).deep_copy(), self._chat.end_of_turn)


class _Encoder(SimpleNamespace):
    def __call__(self, text: object) -> list[int]:
        """Only forcing would need it."""
        return []


@lru_cache(maxsize=4)
def vocabulary_of(chat: ChatFormat) -> Vocabulary:
    return Vocabulary(chat)


@lru_cache(maxsize=256)
def _matcher(vocabulary: Vocabulary, grammar: str) -> LLMatcher:
    from llguidance import LLMatcher

    return LLMatcher(vocabulary.tokens, grammar, log_level=0)


class Guide:
    """One reply's place in its grammar. It runs ahead to the next choice: `forced` comes first, and then `mask`."""

    def __init__(self, grammar: str, matcher: LLMatcher, end: int) -> None:
        self.grammar, self._matcher, self._end = grammar, matcher, end
        self.forced: deque[int] = deque()
        self.mask: bytes | None = None
        self._run_ahead()

    def take(self, id_: int) -> bytes | None:
        """Returns the mask under which it was drawn, or None if it was forced."""
        if self.forced:
            expected, mask = self.forced.popleft(), None
            fits = id_ == expected or self._matcher.is_error()
        else:
            mask, fits = self.mask, self._matcher.consume_token(id_)
            self._run_ahead()
        if not fits:
            raise InputError(
                "vLLM drew a token that the grammar does not allow. Start it with "
                "--structured-outputs-config.backend guidance, and with the tokenizer that is being trained."
            )
        return mask

    def _run_ahead(self) -> None:
        matcher = self._matcher
        while not matcher.is_stopped():
            self.mask = _shared(matcher.compute_bitmask())
            if len(allowed := allowed_ids(self.mask)) > 1:
                return
            if not len(allowed) or allowed[0] == self._end:
                break
            self.forced.append(int(allowed[0]))
            matcher.consume_token(self.forced[-1])
        self.forced.append(self._end)  # also where a small vocabulary has no way to go on


@lru_cache(maxsize=1024)
def _shared(mask: bytes) -> bytes:
    """Free text has the same few masks at every token, which so are held once."""
    return mask


@lru_cache(maxsize=128)
def allowed_ids(mask: bytes) -> NDArray[np.intp]:
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))


def is_narrow(mask: bytes | None) -> bool:
    return mask is not None and len(allowed_ids(mask)) <= FEW


@dataclass(frozen=True)
class Allowed:
    """What may be drawn at each of some positions."""

    ids: Tensor | None  # in order, all that any of them allows; None for the whole vocabulary
    barred: Tensor  # (positions, those ids)

    @classmethod
    def of(cls, masks: Sequence[bytes | None], size: int, device: torch.device, narrow: bool = True) -> Allowed:
        """A position with no mask allows all of the `size` tokens."""
        distinct = {mask: row for row, mask in enumerate(dict.fromkeys(masks))}
        ids = None
        if narrow and all(map(is_narrow, distinct)):
            ids = np.unique(np.concatenate([allowed_ids(mask) for mask in distinct]))
        barred = np.ones((len(distinct), size if ids is None else len(ids)), bool)
        for row, mask in zip(barred, distinct, strict=True):
            own = np.arange(size) if mask is None else allowed_ids(mask)
            row[own if ids is None else ids.searchsorted(own)] = False
        rows = torch.tensor([distinct[mask] for mask in masks], device=device)
        return cls(None if ids is None else torch.from_numpy(ids).to(device), torch.from_numpy(barred).to(device)[rows])

    def ids_at(self, columns: Tensor) -> Tensor:
        return columns if self.ids is None else self.ids[columns]


def can_narrow(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return type(head) is torch.nn.Linear and "forward" not in vars(head)


@contextmanager
def narrowed(model: PreTrainedModel, allowed: Allowed | None) -> Iterator[None]:
    """Inside, the model gives the logits of the allowed `ids` alone."""
    if allowed is None or (ids := allowed.ids) is None:
        yield
        return
    head = model.get_output_embeddings()
    weight, bias = head.weight[ids], None if head.bias is None else head.bias[ids]
    head.forward = lambda hidden: torch.nn.functional.linear(hidden, weight, bias)
    try:
        yield
    finally:
        del head.forward
