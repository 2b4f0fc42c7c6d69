"""A model in this process as a player. Requests that wait together are answered in one batch."""

import random
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import partial

from transformers import PreTrainedModel

from ...games.grammar import ANSWER_TOKENS, least_tokens, regex_grammar, reply_grammar
from ...games.thinking import THINK_CLOSE, THINK_OPEN
from ...protocols import ContextFull, Pattern, Reply, Request, TokenBudget, Tokens, derive_seed
from ...rollout.batching import Batcher, at_episode_end, current_episode
from .chat import ChatFormat
from .guide import vocabulary_of
from .sampler import Draft, Sampler
from .thinking import END_THINKING

FORCED_FINISH = f"{END_THINKING}Talk:"


@dataclass
class LocalPlayer:
    sampler: Sampler
    chat: ChatFormat
    stop_ids: Collection[int]
    window: int  # the most tokens that the model takes
    max_tokens: int
    max_context_length: int
    native_thinking: bool = False
    train_thinking: bool = True
    forced_finish: str = FORCED_FINISH
    regex: str | None = None  # that every reply matches

    def __post_init__(self) -> None:
        self._batcher: Batcher[Draft] = Batcher(lambda drafts: self.sampler.advance(drafts, self.stop_ids))
        self._conversations: set[Hashable] = set()

    def _release(self, conversation: Hashable) -> None:
        self._conversations.remove(conversation)
        self.sampler.release(conversation)

    async def reply(self, request: Request) -> Reply:
        budget = request.view if isinstance(request.view, TokenBudget) else None
        context = budget.context if budget else self.chat.context(request.messages)
        room = min(self.window, self.sampler.window) - len(context)
        if len(context) > self.max_context_length or room < 1:
            raise ContextFull
        if budget:
            room = min(room, budget.tokens)
        draft = Draft(context, random.Random(derive_seed(request.seed, request.draw)), min(self.max_tokens, room))
        if earlier := next((message.tokens for message in reversed(request.messages) if message.tokens), None):
            draft.known = len(earlier.context) + len(earlier.reply) - 1
        draft.conversation = conversation = request.seed, current_episode()  # forks share their seeds
        if current_episode() and conversation not in self._conversations:
            self._conversations.add(conversation)
            at_episode_end(partial(self._release, conversation))
        opened = THINK_OPEN if self.chat.opens_thinking(context) else ""
        if request.legal or self.regex:
            self._guide(draft, request.legal, bool(opened), room)
        elif self.native_thinking:
            draft.finish = partial(self._finish_thinking, draft, opened, room)
            draft.spare = len(self.chat.encode_markup(self.forced_finish)) + ANSWER_TOKENS
        await self._batcher.finish(draft)
        # With the template's opening tag restored, thinking that never closes cannot pass for speech.
        text = self.chat.thinking.in_common_tags(
            opened + self.chat.decode(draft.ids[:-1] if draft.ended else draft.ids)
        )
        if draft.guide:
            self._leave_out_thinking(draft, text)
        tokens = Tokens(context, tuple(draft.ids), tuple(draft.logprobs), tuple(draft.masks))
        return Reply(text, truncated=not draft.ended, token_count=len(draft.ids), tokens=tokens)

    def _guide(self, draft: Draft, legal: Pattern | None, is_thinking: bool, room: int) -> None:
        vocabulary = vocabulary_of(self.chat)
        frame = vocabulary.frame(self.native_thinking, is_thinking)
        if not legal:
            draft.guide = vocabulary.guide(regex_grammar(str(self.regex), frame))
            return
        if (least := least_tokens(legal, frame)) > room:
            raise ContextFull
        draft.limit = max(min(self.max_tokens + ANSWER_TOKENS * self.native_thinking, room), least)
        draft.guide = vocabulary.guide(reply_grammar(legal, draft.limit, frame))

    def _leave_out_thinking(self, draft: Draft, text: str) -> None:
        if not self.train_thinking:
            thought = self._thought_length(draft.ids, text)
            draft.logprobs[:thought] = [None] * thought

    def _finish_thinking(self, draft: Draft, opened: str, room: int) -> None:
        """Close thinking that ran out of tokens, and give the answer a few more."""
        text = self.chat.thinking.in_common_tags(opened + self.chat.decode(draft.ids))
        self._leave_out_thinking(draft, text)
        if THINK_OPEN in text and THINK_CLOSE not in text and not draft.ended:
            forced = self.chat.encode_markup(self.forced_finish)
            if len(draft.ids) + len(forced) < room:
                draft.ids += forced
                draft.logprobs += [None] * len(forced)
        draft.limit = min(len(draft.ids) + ANSWER_TOKENS, room)

    def _thought_length(self, ids: list[int], text: str) -> int:
        if THINK_CLOSE in text:
            mark = self.chat.thinking.last_mark
            return next((n for n in range(len(ids) + 1) if mark in self.chat.decode(ids[:n][-len(mark) :])), len(ids))
        return len(ids) if THINK_OPEN in text else 0


def stop_ids_of(model: PreTrainedModel, chat: ChatFormat) -> set[int]:
    declared = model.generation_config.eos_token_id
    ids = [chat.end_of_turn, chat.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return {id_ for id_ in ids if id_ is not None}
