"""The self-teacher's view of an episode: the same drawn tokens, after a context that also holds the feedback."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from ...errors import InputError
from ...games.environment import hear
from ...games.thinking import THINK_OPEN
from ...players.local.chat import ChatFormat, GivenContext
from ...protocols import Feedback, Message, Result, Tokens
from ...rollout.episodes import Episode
from ...terminal import say_once
from ..plan import RunPlan

# Tokens kept free for feedback in the model's window. Its fixed parts have fewer characters than this.
FEEDBACK_ROOM = 768
FULL_READINGS = 6  # a demonstration is read anew before each turn, so with more turns it is shortened in proportion
Reads = Callable[[Sequence[Message]], Sequence[Message]]
TEACHER_SETTINGS = [
    *["sdpo_clip", "feedback", "feedback_position", "teacher_model_kind", "teacher_update_rate"],
    *["distillation_mode", "distillation_topk", "distillation_alpha", "teacher_guard"],
]


def check_feedback_func(function: Callable[..., str] | None) -> None:
    if function is None:
        return
    try:
        inspect.signature(function).bind(episode=None, group=None, default=None)
    except TypeError:
        raise InputError(
            "`feedback_func` must be a function of `episode`, `group` and `default`, or **kwargs."
        ) from None


def notice_idle_teacher(plan: RunPlan, has_feedback_func: bool) -> None:
    """No refusal, since an ablation sets λ to 1 and leaves the rest of a recipe alone."""
    if plan.advises_by_turn and plan.feedback_position != "turn":
        say_once("Advice stands before the turn that it is about, so `feedback_position` has no effect.")
    idle = [name for name in TEACHER_SETTINGS if name in plan.given] + ["feedback_func"] * has_feedback_func
    if idle and plan.sdpo_lambda_final == 1 and (plan.sdpo_lambda == 1 or not plan.sdpo_lambda_steps):
        names = ", ".join(f"`{name}`" for name in idle)
        say_once(f"At λ = 1 the teacher is not run, so there is no effect from {names}. Lower `sdpo_lambda` to use it.")


def teacher_turns(
    episode: Episode,
    group: Sequence[Result],
    chat: ChatFormat,
    position: str,
    window: int,
    rewrite: Callable[[str], object] | None = None,
    feedback: Feedback | None = None,
    reads: Reads | None = None,
) -> tuple[list[Tokens], Feedback]:
    """The turns that have advice, and the feedback as it was used: what the window has no room for is cut.

    `feedback` takes the place of the environment's. `rewrite` is given its text, and returns the user's.
    `reads` turns a conversation into what the policy would be shown.
    """
    feedback = feedback or episode.environment.feedback(group)
    if position == "turn" and feedback.has_demonstration and (count := len(episode.replies)) > FULL_READINGS:
        feedback = episode.environment.feedback(group, max(len(feedback.text) * FULL_READINGS // count, FEEDBACK_ROOM))
    if rewrite:
        text = rewrite(feedback.text)
        if not isinstance(text, str):
            raise InputError(f"`feedback_func` returned a {type(text).__name__}. Return a string, which may be empty.")
        feedback = feedback if feedback.by_turn and text == feedback.text else Feedback(text)
    while True:
        turns = _with_feedback(episode.policy.messages, feedback, chat, position, reads)
        if all(len(turn.context) + len(turn.reply) <= window for turn in turns):
            return turns, feedback
        if feedback.has_demonstration:
            feedback = episode.environment.feedback(group, len(feedback.text) * 3 // 4)
        else:
            say_once("Some feedback does not fit in the model's window, so its middle is cut. Write shorter feedback.")
            by_turn = feedback.by_turn and tuple(replace(each, text=_cut(each.text)) for each in feedback.by_turn)
            feedback = Feedback(_cut(feedback.text), by_turn=by_turn)


def token_parts(turn: Tokens, chat: ChatFormat, parts_of: Callable[[str], Sequence[str]]) -> list[str]:
    """The part of the reply that each trained token ends in. `parts_of` names one for each character."""
    pieces = [THINK_OPEN * chat.opens_thinking(turn.context), *map(chat.piece, turn.reply)]
    if turn.reply[-1] == chat.end_of_turn:
        pieces[-1] = "\n"  # so that it is no part of the last line
    parts, ends = parts_of("".join(pieces) + "\n"), list(accumulate(map(len, pieces)))
    return [parts[max(ends[index + 1] - 1, 0)] for index in turn.trained]


def _with_feedback(
    messages: Sequence[Message], feedback: Feedback, chat: ChatFormat, position: str, reads: Reads | None
) -> list[Tokens]:
    turns = {index: message.tokens for index, message in enumerate(messages) if message.tokens}
    if isinstance(messages[0], GivenContext):  # where its later messages end is not known
        position = "opening"

    @cache
    def context_at(index: int, text: str) -> tuple[int, ...]:
        if reads is None:
            return chat.with_feedback(messages[:index], text)
        hear(informed := list(messages[:index]), text)
        return chat.context(reads(informed))

    advised = []
    for (index, turn), advice in zip(turns.items(), feedback.for_turns(len(turns)), strict=True):
        if advice:
            at = index if position == "turn" else min(turns)
            advised.append(replace(turn, context=context_at(at, advice.text) + turn.context[len(turns[at].context) :]))
    return advised


def _cut(text: str) -> str:
    kept = len(text) * 3 // 8
    return text[:kept] + text[len(text) - kept :]
