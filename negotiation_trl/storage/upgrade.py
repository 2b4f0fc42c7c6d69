"""Reads what earlier releases stored as if this one had. No other code knows an older format or an older default."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..protocols import MOST_REPLY_CHARS, strip_thinking
from .files import library_versions
from .formats import RUN, Record

# Runs and their checkpoints

EARLIER_SPLIT: Record = {"split_by": "position"}  # what `load_catalog` needs to split as releases up to 0.1 did


def upgraded_seal(seal: Record, checkpoint: Path) -> Record:
    """checkpoint.json. The first release kept its settings in run.json, had no guard, and stepped 16-bit weights."""
    run = checkpoint.resolve().parent
    settings = seal.get("settings") or (RUN.read(run) if RUN.is_in(run) else {})
    config = {"teacher_guard": False, **settings.get("config", {})}
    return {"widens": "settings" in seal, **seal, "settings": {"config": config, "recipe": settings.get("recipe", {})}}


def comparable_rows(rows: Record, other: Record) -> Record:
    """A dataset's fingerprint, as far as the other goes. Earlier releases took the digest of a sample alone."""
    return rows if rows.get("whole_digest") and other.get("whole_digest") else rows | {"whole_digest": None}


def first_version(run: Record) -> str | None:
    """Of this package, with which the run of that run.json began."""
    return run.get("began_with") or run.get("versions", {}).get("negotiation-trl")


def earlier_recipe(folder: Path) -> Record | None:
    """Of a run that an earlier version began. The shipped recipe that it named may be another by now."""
    run = RUN.read(folder) if RUN.is_in(folder) else {}
    if "model_name_or_path" not in run.get("recipe", {}) or first_version(run) == library_versions()["negotiation-trl"]:
        return None
    of_a_launch = ["output_dir", "resume_from_checkpoint", "overwrite_output_dir", "local_rank", "hub_token"]
    return {name: value for name, value in run["recipe"].items() if value is not None and name not in of_a_launch}


def warm_start_left_behind(seal: Record) -> Path:
    """The first release did not bring a run's warm start along when it resumed into another folder."""
    return Path(seal["identity"]["initial_model"]["name"])


def upgraded_progress(stored: Record, pack: Callable[[list[Record], int, Record], Record]) -> Record:
    """progress_RANK.pt. `pack` makes a micro-batch of episodes, its count of items, and log-probs by trained token."""
    stored = dict(stored)
    if "task" in stored:  # a run keeps the reader that it began with
        stored["task"] = {"reader": 1, **stored["task"]}
    if guard := stored.get("guard"):  # some have no count. Earlier guards ran every batch, and judged whole episodes
        pairs = 0.0 if guard["accuracy"] is None else 200
        stored["guard"] = {"pairs": pairs, "sample_every": 1, "judges_turns": False, **guard}
    if "turns" in (coach := stored.get("task", {}).get("coach", {})):
        stored["task"]["coach"] = upgraded_coach_memory(coach["turns"])
    if stored["format_version"] == 1:
        stored["buffer"] = [pack(*_first_micro_batch(each)) for each in stored["buffer"]]
    return stored


def _first_micro_batch(stored: Record) -> tuple[list[Record], int, Record]:
    """It had λ as its `weight`, and its tensors a column for each trained token alone."""
    episodes, counts = [], []
    for each in stored["episodes"]:
        weights = [float(bool(each["informed"]))] * len(each["turns"])
        episodes.append(each | {"trained": True, "sdpo_lambda": stored["weight"], "feedback_weights": weights})
        counts.append(sum(logprob is not None for turn in each["turns"] for logprob in turn[2]))

    def unpadded(name: str) -> list[Any]:
        return [row[:count] for row, count in zip(stored[name], counts, strict=True)]

    def split(name: str) -> list[Any]:
        return [None] * len(counts) if stored[name] is None else stored[name].split(counts)

    if stored["teacher"] is not None:
        teachers = zip(unpadded("teacher"), split("teacher_on_support"), split("support"), strict=True)
        episodes = [each | {"teacher": [*own, None]} for each, own in zip(episodes, teachers, strict=True)]
    names = {"old": "old_per_token_logps", "reference": "ref_per_token_logps"}
    logprobs = {new: unpadded(old) for old, new in names.items() if stored[old] is not None}
    return episodes, int(stored["denominator"]), logprobs


def unrecorded_inputs(run: Record) -> tuple[str, ...]:
    """Of a run.json with no `inputs`. Only a recipe that names no file or code of the user's says all that it used."""
    recipe = run.get("recipe", {})
    own = ["dataset_name", "environment", "reward_funcs", "game_reward", "feedback_func", "warm_start_episodes"]
    is_shipped = recipe.get("catalog", "demo") in ("demo", "amazon", "casino", "item_pools")
    says_all = is_shipped and "model_name_or_path" in recipe and not any(map(recipe.get, own))
    return () if says_all else ("dataset, adapter and functions",)


# The coaches that each served one game. The price game's counted in shares of the budget, and advised a buyer


def upgraded_coach_memory(turns: list[Any]) -> Record:
    """By role. The multi-issue coach kept no role, and no offer of the other side's that was worse than no deal."""
    if not turns or len(turns[0]) == 5:

        def situation(left: float, asked: float, ask: float) -> list[float]:
            return [left, asked, 2 * (1 - ask), 1.0]

        moves = [
            [situation(*now), 2 * (1 - price), accepts, reward is not None, after and situation(*after), reward or 0.0]
            for now, price, accepts, reward, after in turns
        ]
        return {"buyer": moves}
    first, moves = max(each[0] for each in turns), []
    seen = [
        [options[0][3], float(left < first), on_offer if left < first else 1.0, 1.0]
        for left, on_offer, options, *_ in turns
    ]
    for (_, on_offer, _, proposed, taken, went_on), now, after in zip(turns, seen, [*seen[1:], None], strict=True):
        if proposed or taken:
            utility = proposed[0] if proposed else on_offer
            moves.append([now, utility, not proposed, taken, after if went_on else None, utility * taken])
    return dict.fromkeys(["buyer", "seller"], moves)


def upgraded_coach(fitted: Record) -> Record:
    """What a coach had fitted, by role. The price coach's values carry over, and the multi-issue one's roughly."""
    if "taken" not in fitted:
        return fitted
    scale = {"no_deal": 0.0, "bounds": [0.0, 1.0]}
    if "offers" in fitted:
        offers = sorted(round(2 * (1 - share), 1) for share in fitted["offers"])
        return {"buyer": fitted | scale | {"offers": offers, "worth": [*fitted["worth"], 0.0, 0.0]}}
    # It guessed what terms are worth to the other side. Here they gain what this side gives up, and a quarter by trade.
    one, own, others, short_of = (fitted["taken"][at : at + 3] for at in range(0, 12, 3))
    slopes = [a - b for a, b in zip(own, others, strict=True)]
    taken = [
        *(*(a + 5 * b for a, b in zip(one, others, strict=True)), 0.0),
        *(*(0.8 * (a - b) for a, b in zip(slopes, short_of, strict=True)), 0.0),
        *(*(-2 * a for a in slopes), 0.0),
    ]
    later = fitted["later"][1:] or [0.0]
    values = scale | {"offers": [step / 10 for step in range(1, 11)], "taken": taken, "stays": [10.0] + [0.0] * 5}
    values |= {"worth": [0.5] + [0.0] * 10, "later": [later[0], later[-1] - later[0]] + [0.0] * 12}
    return dict.fromkeys(["buyer", "seller"], values)


# Models


def implied_fingerprint(config: Record) -> Record:
    """Of a model that was saved with none, from its run's config."""
    dtype = (config.get("model_init_kwargs") or {}).get("dtype") or "float32"
    return {"dtype": str(dtype).removeprefix("torch."), "ids": []}


def is_unsealed_card(text: str) -> bool:
    """A model card from before cards were sealed is known by its tag and its last line."""
    return bool(re.fullmatch(r"---\n.*\n- negotiation-trl\n.*\nWith negotiation-trl [^\n]*\n", text, re.DOTALL))


# Evaluations


def upgraded_evaluation(stored: Record) -> Record:
    """eval.json or eval.pending.json. The first releases had one reader, and knew a user's code only by its name."""
    settings = {"reader": 1, **stored["settings"]}
    players = {role: settings.get(role, {}) for role in ("buyer", "seller")}
    own = [role for role, player in players.items() if "prompt" in player and "temperature" not in player]
    own += [name for name in ("game_reward", "environment") if f"{name}_digest" in settings]
    return {"identities": dict.fromkeys(own), "models": {}, **stored, "settings": settings}


def implied_split(settings: Record) -> str | None:
    """The `split_by` of an evaluation that is older than that setting, which split a catalogue by position."""
    source = settings.get("products", {}).get("source", {})
    return "position" if source.get("catalog") and "split_by" not in source and "name" not in settings["game"] else None


# The first reader of replies, on which stored verdicts rest

_FLAGS = re.IGNORECASE | re.ASCII
_HEADER = re.compile(r"(?u:[\s*_`]*)(thought|talk|action)[ \t*_`]*:[*_`]*", _FLAGS)
_ACTION = re.compile(r"\[(buy|sell|deal|reject|quit)\]([^(]*)(?:\( ?1 ?[x×](.*)\))?", _FLAGS)


def first_talk_and_action(text: str) -> tuple[str, str]:
    """The last talk before the last action, and that action's line. Either is empty if there is none."""
    section, action_line = "", ""
    talk: list[str] = []
    talk_before_action = talk
    for line in strip_thinking(text).splitlines() if len(text) <= MOST_REPLY_CHARS else []:
        if header := _HEADER.match(line):
            section, line = header[1].lower(), line[header.end() :]
            if section == "talk":
                talk = []
            elif section == "action":
                talk_before_action, action_line = talk, ""
        if section == "talk":
            talk.append(line)
        elif section == "action" and not action_line:
            action_line = line.strip()
    return "\n".join(talk_before_action).strip(), action_line


def first_action(line: str, codename: str, cents: Callable[[str], int | None]) -> tuple[str, int | None] | None:
    """Its tag and its price."""
    match = _ACTION.fullmatch(_undecorated(line))
    if not match:
        return None
    move, amount, item = match[1].upper(), match[2].strip().removesuffix("."), match[3]
    if item is not None and _undecorated(item).casefold() != _undecorated(codename).casefold():
        return None
    price = cents(amount)
    if move in ("REJECT", "QUIT"):
        return (move, None) if price or not amount else None
    return (move, price) if price else None


def _undecorated(text: str) -> str:
    return " ".join(text.replace("*", " ").replace("`", " ").split()).removesuffix(".").strip("_ ")
