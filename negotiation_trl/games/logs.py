"""An episode as a line of `episodes.jsonl` and as measures, and the way back through the referee."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from ..errors import InputError, check_choice, check_number, located
from ..protocols import LARGEST_REWARD
from ..storage.files import as_stored
from ..storage.formats import EPISODES, Record
from .moves import REJECT, Action, Move, Statement
from .own_reward import OwnScore
from .prompts import DESCRIPTION_CHARS
from .rules import DEFAULT, ERRORS, OTHER, SLIPS, Outcome, Role, Slip, outcomes_of
from .splits import OwnScenario, Scenario
from .state import State, Turn
from .words import as_talk

if TYPE_CHECKING:
    from .game import Game

Measures = dict[str, float | None]
# In the stored settings of every game, so that those of all releases can be set side by side.
_ALWAYS_STORED = {"max_turns": 6, "seller_attempts": 6, "below_cost": "resample", "show_price_history": False}
_NOT_IN_THE_TEXT = [Outcome.CONTEXT_FULL.value, Outcome.UNSCORED.value]


def rule_settings(game: "Game") -> Record:
    """The rules and the options, named as the flags are."""
    return _ALWAYS_STORED | {"role": game.rules.role} | changed_settings(game)


def changed_settings(game: "Game") -> Record:
    """The rules and options that differ from their defaults."""
    defaults = asdict(game.Options())
    changed = as_stored({name: value for name, value in asdict(game.options).items() if value != defaults[name]})
    flat = {name: changed.pop(name) for name in game.flags if name in changed}
    return as_stored(game.rules.changed) | flat | ({"game_options": changed} if changed else {})


def to_record(episode: State, **extras: object) -> Record:
    game, rules = episode.game, episode.rules
    row = {name: value for name, value in episode.case.to_row().items() if value is not None}
    if not isinstance(episode.case, OwnScenario):
        # One character more than prompts show, so that a prompt built from the log is cut in the same way.
        row["description"] = row["description"][: DESCRIPTION_CHARS + 1]
    record = {
        **({} if game.name == DEFAULT else {"game": game.name}),
        **extras,
        **verdict(episode),
        game.Catalog.noun: row,
        "max_turns": rules.max_turns,
        **({"reader": rules.reader} if rules.reader > 1 else {}),  # a resumed log stays as it began
        **changed_settings(game),
        **({"game_reward": episode.own_score.by} if episode.own_score else {}),
        **({} if episode.persona == "neutral" else {"persona": episode.persona}),
        **({"opponent": episode.opponent} if episode.opponent else {}),
        **({"opponent_spec": episode.opponent_spec} if episode.opponent_spec else {}),
        "turns": list(map(_as_logged, episode.turns)),
    }
    return EPISODES.stamped(record)


def verdict(episode: State) -> Record:
    """The part of a record that the referee decides."""
    return {"outcome": episode.ending, **episode.game.display.result(episode), "reward": episode.reward}


def _as_logged(turn: Turn) -> Record:
    marks = {"truncated": turn.truncated, "written": turn.written}
    return {"role": turn.role, "text": turn.text} | {name: value for name, value in marks.items() if value}


def measure(episode: State, tokens: int | None) -> Measures:
    """Each is defined once, for training and evaluation. An unscored episode counts toward nothing but its outcome."""
    role, reward = episode.rules.role, episode.reward
    values: Measures = {
        "reward": reward,
        "reward_error_free": None if episode.outcome in ERRORS else reward,
        "deal_rate": episode.deal is not None,
        **episode.game.metrics(episode),
        f"{role}_error_rate": episode.outcome in SLIPS,
        "turns": sum(turn.role == role for turn in episode.turns),
        "tokens": tokens,
        f"{OTHER[role]}_resamples": episode.resamples,
    }
    outcome = episode.outcome
    if outcome and reward is None:
        values, outcome = dict.fromkeys(values), Outcome.UNSCORED
    return values | {name: outcome is each for name, each in _named_outcomes(role, episode.game.breach).items()}


def for_both_roles(measures: Measures, episode: State) -> Measures:
    """Under the same names for either role, and with each role's reward apart."""
    blank: Measures = {"reward": None, **{f"reward/as_{role}": None for role in OTHER}}
    for role in OTHER:
        blank |= dict.fromkeys([f"{role}_error_rate", f"{role}_resamples"])
        blank |= dict.fromkeys(_named_outcomes(role, episode.game.breach), False)
    return blank | measures | {f"reward/as_{episode.rules.role}": episode.reward}


@cache
def _named_outcomes(role: Role, breach: Slip | None) -> dict[str, Outcome]:
    return {f"outcome/{each.value}": each for each in outcomes_of(role, breach)}


def vital_signs(metrics: Mapping[str, Any]) -> Measures:
    """The health signals, from a step's metrics."""
    share = {slip: sum(metrics.get(f"outcome/{each.value}", 0.0) for each in slip.value) for slip in Slip}
    return {
        "format_errors": share[Slip.FORMAT] + share[Slip.TRUNCATED],
        "budget_violations": share[Slip.PAST_LIMIT] + share[Slip.RULE],
        "reward": metrics["reward"],
    }


def from_record(game: "Game", case: Scenario, record: Record, trusted: bool = False) -> State:
    """Its outcome stays None if the turns stop before the game's end."""
    episode = (Chat if record.get("any_order") else State)(game, case)
    if isinstance(episode, Chat):
        for number, turn in enumerate(record["turns"], 1):
            with located(f"message {number}"):
                episode.take(turn)
    elif not (trusted and _take_as_logged(episode, record)):
        _play_again(episode, record)
    if record.get("game_reward"):
        if (reward := record.get("reward")) is not None:
            check_number("reward", reward, -LARGEST_REWARD, LARGEST_REWARD)
        episode.own_score = OwnScore(str(record["game_reward"]), reward)
    return episode


def _play_again(episode: State, record: Record) -> None:
    for number, turn in enumerate(record["turns"], 1):
        with located(f"turn {number}"):
            _check_turn(episode, turn)
            if turn["role"] != episode.to_move:
                raise InputError(
                    f"it is the {episode.to_move}'s move, not the {turn['role']}'s."
                    + (f' If that side opened, add "first_mover": "{turn["role"]}".' if number == 1 else "")
                )
            episode.submit(turn["text"], bool(turn.get("truncated")), turn.get("written"))
    if episode.outcome is None and record.get("outcome") in _NOT_IN_THE_TEXT:
        episode.outcome = Outcome(record["outcome"])


def _take_as_logged(episode: State, record: Record) -> bool:
    """Ends the episode as the record says, with no reply read. False if only the referee can tell."""
    try:
        outcome = Outcome(record["outcome"])
        turns: list[Turn] = [
            Turn(each["role"], each["text"], bool(each.get("truncated")), None) for each in record["turns"]
        ]
        deal, last = episode.game.display.deal_in(episode, record), turns[-1].role
    except (LookupError, TypeError, ValueError):
        return False
    if outcome.value in _NOT_IN_THE_TEXT or not all(each.role in OTHER and type(each.text) is str for each in turns):
        return False
    episode.turns, episode.outcome, episode.deal = turns, outcome, deal
    episode.to_move = last if outcome in ERRORS else OTHER[last]
    return True


def _check_turn(episode: State, turn: object) -> None:
    if not isinstance(turn, dict) or not isinstance(turn.get("text"), str):
        raise InputError("a turn needs a `role` and a `text`.")
    check_choice("role", turn.get("role"), OTHER)
    if turn.get("truncated") not in (True, False, None):
        raise InputError("`truncated` must be true or false, without quotes.")
    if not isinstance(turn.get("written"), str | None):
        raise InputError("`written` must be text.")
    if episode.outcome is not None:
        settings = "`max_turns`, `reader`" if episode.rules.reader == 1 else "`max_turns`"
        raise InputError(f"the episode had already ended as {episode.outcome.value}. Check {settings} and the turns.")


@dataclass(frozen=True)
class _NoAction(Action):
    def __str__(self) -> str:
        return ""


class _Talk(Statement):
    def __str__(self) -> str:
        return f"Talk: {self.talk}"


class Chat(State):
    """People's talks, as a corpus has them: anyone may write at any time, and most messages only talk."""

    @property
    def resamples(self) -> int:
        return 0

    def take(self, turn: Record) -> None:
        _check_turn(self, turn)
        role: Role = turn["role"]
        self.to_move, text = role, turn["text"]
        statement, breach = (_Talk(text, _NoAction(Move.REJECT)), None) if turn.get("only_talk") else self.judge(text)
        if statement is None or breach:
            raise InputError(f"{text[:200]!r} is no move that could be made here. Check the log.")
        self.turns.append(Turn(role, text, False, statement))
        self.apply(statement.action)
        self.to_move = OTHER[role]

    def in_turns(self) -> State:
        """For a model to learn from: one side's messages in a row make one reply, which declines if they only talk."""
        replies: list[tuple[Role, list[Statement]]] = []
        for role, statement in self.public:
            if not replies or replies[-1][0] != role:
                replies.append((role, []))
            replies[-1][1].append(statement)
        rules = replace(self.rules, max_turns=len(replies) // 2 + 1, first_mover=replies[0][0] if replies else "buyer")
        episode = State(type(self.game)(rules, self.game.options), self.case)
        for _, said in replies:
            action = next((each.action for each in reversed(said) if each.action.move is not Move.REJECT), REJECT)
            if episode.ending is None:
                episode.submit(str(Statement(as_talk(" ".join(each.talk for each in said)), action)))
        return episode
