"""What a warm start teaches: a script's conversations, a log's episodes, or exported dialogues."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import cast

from datasets import Dataset

from ..errors import InputError, located
from ..games.coach import lessons_in_heeding
from ..games.grammar import has_room_for_talk
from ..games.lessons import Lesson, lesson_from
from ..games.registry import logs_in, read_log
from ..games.replies import talk_and_action
from ..games.rules import BOTH, OTHER
from ..games.setup import GameSetup
from ..players.manner import Manner
from ..protocols import as_messages, derive_seed
from ..storage.reading import read_json_lines
from ..training.checks.preflight import Setup
from ..training.plan import RunPlan
from ..training.tasks.bargaining import Bargaining
from .recipe import RecipeConfig
from .warm_start import Example, encode_lesson, length_of


def warm_start_examples(config: RecipeConfig, plan: RunPlan, setup: Setup, dataset: Dataset) -> list[Example]:
    task = cast(Bargaining, setup.task)
    # Lessons cover both roles in the policy's own prompts.
    game = replace(task.pool.opponents[0].game, prompts=task.game.prompts, own_reward=None)
    if config.warm_start_episodes:
        lessons: Iterable[Lesson] = _from_files(Path(config.warm_start_episodes).expanduser(), game, task, plan)
    else:
        lessons = _scripted(game, dataset, task, plan, config.warm_start_deadline)
    wanted = islice(lessons, config.warm_start_steps * config.warm_start_batch_size * plan.world_size)
    examples = [encode_lesson(_in_manner(each, game, task.manner, plan.reply_limit), setup.chat) for each in wanted]
    if (longest := max(map(length_of, examples))) > setup.window:
        raise InputError(f"A warm-start conversation has {longest} tokens, and the model takes {setup.window}.")
    return examples


def _of_use(lessons: Iterable[Lesson], plan: RunPlan) -> Iterator[Lesson]:
    """The other side's part is worth its time only where the model plays that too."""
    both = plan.role == BOTH or any(member.spec.is_policy for member in plan.pool)
    return (each for each in lessons if both or each.role in (None, plan.role))


def _scripted(game: GameSetup, dataset: Dataset, task: Bargaining, plan: RunPlan, deadline: bool) -> Iterator[Lesson]:
    scenarios = [game.scenario(row) for row in dataset]
    positions = [plan.feedback_position] if plan.uses_teacher and not plan.advises_by_turn else []
    scripts = [game.lessons(scenarios, plan.seed, positions, deadline)]
    # Few long games reach their last turn. In short ones the model learns sooner what its announcement means.
    for turns in range(2, min(plan.max_turns, 4)) if task.manner.announce_last_turn else []:
        short = game.under(max_turns=turns)
        scripts.append(short.lessons(scenarios, derive_seed(plan.seed, turns), positions, deadline))
    scripted = chain.from_iterable(zip(*(_of_use(each, plan) for each in scripts), strict=True))
    if plan.uses_teacher and plan.advises_by_turn:  # one lesson in three is on following advice
        return chain.from_iterable(zip(scripted, scripted, lessons_in_heeding(game, scenarios, plan.seed), strict=True))
    return scripted


def _from_files(path: Path, game: GameSetup, task: Bargaining, plan: RunPlan) -> list[Lesson]:
    exported = path / "train.jsonl"  # and not the held-out dialogues beside it
    files = [exported] if exported.is_file() else logs_in(path)
    lessons: list[Lesson] = []
    for file in files:
        _, first = next(read_json_lines(file), ("", None))
        if isinstance(first, dict) and "messages" in first:
            lessons += _dialogues(file, task)
        else:
            episodes = [episode for _, episode in read_log(file, game=game.name)]
            task.note_imitated(game.catalog.identity(each.case) for each in episodes)
            lessons += filter(None, (lesson_from(each, role, game) for each in episodes for role in OTHER))
    if not (lessons := list(_of_use(lessons, plan))):
        raise InputError(
            f"{path} holds no valid reply of a {plan.role} to learn from. Pass another `warm_start_episodes`."
        )
    random.Random(plan.seed).shuffle(lessons)
    return lessons


def _dialogues(file: Path, task: Bargaining) -> Iterator[Lesson]:
    """They are taught as they stand, their prompts too."""
    for place, row in read_json_lines(file):
        with located(place):
            if not isinstance(row, dict) or not isinstance(row.get("messages"), list):
                raise InputError("a dialogue needs a list of `messages`, as the file's first has.")
            messages = as_messages(row["messages"])
            replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
            if not replies or not replies[0]:
                raise InputError("a dialogue needs a prompt, and then a message of the `assistant`.")
            for at in replies:
                _check_units(talk_and_action(messages[at].content)[1], task.manner.offers_in)
        task.note_imitated([row["scenario"]] if isinstance(row.get("scenario"), str) else [])
        yield Lesson(tuple(messages[: replies[-1] + 1]), role=row.get("role"))


def _check_units(action: str, offers_in: str) -> None:
    written_in = "percent" if "%" in action else "money"
    if action.upper().startswith(("[BUY]", "[SELL]")) and written_in != offers_in:
        raise InputError(
            f"{action[:40]!r} is in {written_in}, and `offers_in` is {offers_in}. Change that, or pass the episodes "
            "that the dialogues were exported from, which can be converted."
        )


def _in_manner(lesson: Lesson, game: GameSetup, manner: Manner, max_tokens: int) -> Lesson:
    """As the model will read it, and without words that its grammar will have no room for."""
    messages = list(lesson.messages)
    if lesson.view is None:
        return lesson
    if manner.legal_moves and not has_room_for_talk(manner.legal(game, lesson.view), max_tokens):
        messages = [
            replace(each, content=f"Action: {talk_and_action(each.content)[1]}") if each.role == "assistant" else each
            for each in messages
        ]
    return replace(lesson, messages=tuple(manner.as_read(messages, game, lesson.view)))
