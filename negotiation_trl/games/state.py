"""One negotiation: takes replies in turn, has its game judge each, and decides how it ends."""

import math
import sysconfig
import traceback
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import InputError
from ..protocols import LARGEST_REWARD, ContextFull, Interruption, Pattern
from ..storage.upgrade import first_talk_and_action
from ..terminal import say_once
from .moves import MOST_ACTION_CHARS, QUIT, REJECT, Action, Form, Move, Statement, pattern_of, spread_over
from .own_reward import OwnScore
from .replies import talk_and_action
from .rules import FAULT, OTHER, SLIPS, Outcome, Role, Rules, Slip
from .splits import OwnScenario, Scenario

if TYPE_CHECKING:
    from .game import Game

MOST_WEIGHED = 200  # of a form's actions, by a script


class Unreadable(InputError):
    """A game's reason for not reading an action."""


class Breach(NamedTuple):
    slip: Slip
    reason: str


UNREADABLE = Breach(Slip.FORMAT, "no action could be read")


@dataclass(frozen=True)
class Turn:
    role: Role
    text: str
    truncated: bool
    statement: Statement | None  # what crossed the table; None for an invalid reply
    written: str | None = None  # what its side wrote in percent, of which `text` is the talk and the action in money
    broke: str | None = None  # why it is invalid
    refused: Action | None = None  # what an invalid reply would have done

    @property
    def whole(self) -> str:
        return self.written or self.text


@dataclass(frozen=True, kw_only=True)
class View:
    """All that one side may know, in any game, as a `Request` gives it to a player.

    Args:
        role: This side.
        turn: The number of this turn, from 0.
        max_turns: How many turns each side has.
        speaks_first: Whether this side opens. If not, it has the last word.
        own_offers: The terms that this side has offered, in order.
        other_offers: Those of the other side.
        heard: The last `talk` and `action`.
        accept: The action that accepts the other side's offer, if the rules allow that.
        forms: The offers that the rules allow.
    """

    role: Role
    turn: int
    max_turns: int
    speaks_first: bool = True
    own_offers: tuple[Any, ...] = ()
    other_offers: tuple[Any, ...] = ()
    heard: Statement | None = None
    accept: Action | None = None
    forms: tuple[Form, ...] = field(default=(), compare=False, repr=False)

    @property
    def own_offer(self) -> Any:
        """The terms of this side's standing offer, or None."""
        return self.own_offers[-1] if self.own_offers else None

    @property
    def other_offer(self) -> Any:
        """Those of the other side's."""
        return self.other_offers[-1] if self.other_offers else None

    @property
    def turns_left(self) -> int:
        """After this one."""
        return self.max_turns - 1 - self.turn

    @property
    def is_last_turn(self) -> bool:
        """Whether none follows this one."""
        return not self.turns_left

    @property
    def has_last_word(self) -> bool:
        """Whether the talks end with this turn, so that an offer could not be taken."""
        return self.is_last_turn and not self.speaks_first

    @property
    def on_offer(self) -> float | None:
        """The utility of accepting now, if that is allowed."""
        return self.utility(self.other_offer) if self.accept else None

    def utility(self, terms: Any) -> float:
        """0 for a deal that is as good as none, and 1 for the best that this side hopes for.

        Args:
            terms: Of the deal.
        """
        raise NotImplementedError

    def demanding(self, utility: float, models_opponent: bool = False) -> Action:
        """The nearest offer that has at least this utility, or else the best.

        Args:
            utility: What it must be worth to this side.
            models_opponent: Take the one that the other side seems to like best, where the game can tell.
        """
        raise NotImplementedError

    def by_list_price(self, share: float) -> float:
        """The utility of a deal at that share of the list price. In a game that has none, the share itself.

        Args:
            share: From 0 to 1.
        """
        return share


def legal_pattern(view: View) -> Pattern:
    return pattern_of(view.forms, [*filter(None, [view.accept]), REJECT, QUIT])


@dataclass(frozen=True, kw_only=True)
class _WeighedView(View):
    """For a game with no view of its own: it asks the game what this side's legal offers are worth."""

    _state: "State" = field(compare=False, repr=False)

    def _gain(self, terms: Any) -> float:
        game = self._state.game
        return game.worth(self._state, terms, self.role) - game.no_deal(self._state, self.role)

    @cached_property
    def _offers(self) -> list[tuple[float, Action]]:
        """By rising gain."""
        state = self._state
        read = (state.action_in(text) for form in self.forms for text in spread_over(form, MOST_WEIGHED))
        allowed = (each for each in read if each and each.is_offer and not state.game.slip(state, each))
        return sorted(((self._gain(each.terms), each) for each in allowed), key=lambda pair: pair[0])

    @property
    def _span(self) -> float:
        return max(self._offers[-1][0], 1e-9) if self._offers else 1.0

    def utility(self, terms: Any) -> float:
        return self._gain(terms) / self._span

    def demanding(self, utility: float, models_opponent: bool = False) -> Action:
        wanted = min(utility, 1.0) * self._span - 1e-12
        return next((action for gain, action in self._offers if gain >= wanted), QUIT if self._offers else REJECT)


@dataclass
class State:
    """One negotiation, in play or finished, as a `Game`'s methods are given it.

    Those read its `scenario`, `turn` (from 0), `to_move`, `deal` and `offers_of(role)`, and change nothing.
    """

    game: "Game"
    case: Scenario
    turns: list[Turn] = field(default_factory=list)
    to_move: Role = field(init=False)
    turn: int = 0
    outcome: Outcome | None = None
    deal: Any = None  # the terms that were accepted
    opponent: str | None = None  # its label, in a pool
    opponent_spec: str | None = None  # of a member of the population
    persona: str = "neutral"
    own_score: OwnScore | None = None
    _invalid_in_a_row: int = 0

    def __post_init__(self) -> None:
        self.to_move = self.rules.first_mover

    @property
    def rules(self) -> Rules:
        return self.game.rules

    @property
    def scenario(self) -> Any:
        return self.case.value if isinstance(self.case, OwnScenario) else self.case

    def copy(self, to_move: Role | None = None) -> "State":
        """One that can be played on by itself."""
        twin = copy(self)
        twin.turns, twin.to_move = list(self.turns), to_move or self.to_move
        return twin

    # Judging

    def read(self, text: str) -> Statement | None:
        """What the side to move says and does in a reply. `Unreadable` may say why that cannot be read."""
        own, others = (self.game.tags[role].value for role in (self.to_move, OTHER[self.to_move]))
        talk, line = split_reply(text, self.to_move, None if own == others else f"[{others}]", self.rules.reader)
        return Statement(talk, action) if (action := self.action_in(line)) else None

    def action_in(self, line: str) -> Action | None:
        if not line or (self.rules.reader > 1 and len(line) > MOST_ACTION_CHARS):
            return None
        try:
            action = self.game.read(self, line)
        except InputError as error:
            raise Unreadable(str(error)) from None
        except ValueError:  # such as int("many")
            return None
        except Exception as error:  # noqa: BLE001 (nothing that a model writes may end a run)
            self._notice(error)
            return None
        if not isinstance(action, Action | None):
            raise InputError(f"`read` gave {action!r:.80}. Return an Action or None, as `Action.parse` does.")
        accepts_unnamed = action and action.move is Move.DEAL and action.terms is None
        return standing.accepted() if accepts_unnamed and (standing := self.standing) else action

    def breach_in(self, action: Action) -> Breach | None:
        if action.is_offer and action.move is not self.game.tags[self.to_move]:
            return Breach(Slip.FORMAT, f"{action} is the other side's move")
        if action.terms is not None and (reason := self._slip_in(action)):
            return Breach(self.game.breach or Slip.RULE, f"{action} {reason}")
        if action.move is Move.DEAL and not ((standing := self.standing) and standing.terms == action.terms):
            return Breach(Slip.BAD_DEAL, f"{action} accepts what was not on the table")
        return None

    def _slip_in(self, action: Action) -> str | None:
        if not isinstance(self.case, OwnScenario):
            return self.game.slip(self, action)
        try:  # `read` may let terms through, such as NaN, that a user's other methods are not ready for
            reason = self.game.slip(self, action)
            worths = [] if reason else [self.game.worth(self, action.terms, role) for role in OTHER]
        except Exception as error:  # noqa: BLE001
            self._notice(error)
            return "cannot be judged"
        if reason and not isinstance(reason, str):
            raise InputError(f"`slip` gave {reason!r:.80}. Return the broken rule in words, or None if there is none.")
        return reason or (None if all(math.isfinite(_number("worth", each)) for each in worths) else "has no worth")

    def _notice(self, error: Exception) -> None:
        """A misspelt name is the author's mistake on any text."""
        if type(error) in (NameError, ImportError, ModuleNotFoundError) or getattr(error, "obj", None) is self.game:
            raise InputError(f"{raised_by(error)}. Mend that.") from None
        say_once(f"{self.game.name}: {raised_by(error, with_words=False)}. Such a reply counts as invalid.")

    def judge(self, text: str) -> tuple[Statement | None, Breach | None]:
        """A reply by the side to move as far as it can be read, and the rule that it would break."""
        try:
            statement = self.read(text)
        except Unreadable as error:
            return None, Breach(Slip.FORMAT, str(error))
        return statement, self.breach_in(statement.action) if statement else UNREADABLE

    # Playing

    def submit(self, text: str, truncated: bool = False, written: str | None = None) -> Statement | None:
        """Take a reply by the side to move, and return what the other side gets to see: None if it is invalid."""
        if self.outcome is not None:
            raise RuntimeError("The episode is over.")
        role = self.to_move
        read, breach = (None, Breach(Slip.TRUNCATED, "cut off at the token limit")) if truncated else self.judge(text)
        if read and breach and role != self.rules.role and (mended := self.game.mend(self, read.action)):
            read, breach = replace(read, action=mended), None
        if read and not breach:
            self._invalid_in_a_row = 0
            self.turns.append(Turn(role, text, truncated, read, written))
            self.apply(read.action)
            self._pass_the_turn()
            return read
        slip, reason = breach or UNREADABLE
        self.turns.append(Turn(role, text, truncated, None, written, reason, read.action if read else None))
        self._invalid_in_a_row += 1
        if role == self.rules.role:
            self.outcome = slip.by(role)
        elif self._invalid_in_a_row == self.rules.seller_attempts:
            self.outcome = FAULT[role]
        return None

    def apply(self, action: Action) -> None:
        if action.move is Move.DEAL:
            self.outcome, self.deal = Outcome.DEAL, action.terms
        elif action.move is Move.QUIT:
            self.outcome = Outcome(f"{self.to_move}_quit")

    def _pass_the_turn(self) -> None:
        self.to_move = OTHER[self.to_move]
        if self.outcome is None and self.to_move == self.rules.first_mover:
            self.turn += 1
            if self.turn == self.rules.max_turns:
                self.outcome = Outcome.TIMEOUT

    def interrupt(self, cause: Interruption) -> None:
        self.outcome = Outcome.CONTEXT_FULL if isinstance(cause, ContextFull) else Outcome.UNSCORED

    def before_each(self, role: Role) -> list[tuple["State", Turn]]:
        """Each turn of a side, with the negotiation as it stood then."""
        so_far, found = State(self.game, self.case, opponent=self.opponent, persona=self.persona), []
        for turn in self.turns:
            if turn.role == role:
                found.append((so_far.copy(), turn))
            so_far.turns.append(turn)
            if turn.statement:
                so_far._pass_the_turn()
        return found

    # What has happened

    @property
    def public(self) -> list[tuple[Role, Statement]]:
        return [(turn.role, turn.statement) for turn in self.turns if turn.statement]

    def offers_of(self, role: Role) -> list[Any]:
        """The terms that a side has offered, in order."""
        return [each.action.terms for who, each in self.public if who == role and each.action.is_offer]

    @property
    def standing(self) -> Action | None:
        """The offer that the side to move could accept."""
        theirs = (turn.statement for turn in reversed(self.turns) if turn.role != self.to_move)
        return next((each.action for each in theirs if each and each.action.is_offer), None)

    def facts(self) -> dict[str, Any]:
        """The arguments of a `View` for the side to move."""
        role, public, standing = self.to_move, self.public, self.standing
        return {
            "role": role,
            "turn": self.turn,
            "max_turns": self.rules.max_turns,
            "speaks_first": role == self.rules.first_mover,
            "own_offers": tuple(self.offers_of(role)),
            "other_offers": tuple(self.offers_of(OTHER[role])),
            "heard": public[-1][1] if public else None,
            "accept": standing.accepted() if standing and not self.breach_in(standing.accepted()) else None,
            "forms": _as_forms(self.game.legal(self)),
        }

    def view(self, role: Role | None = None) -> Any:
        """By default, of the side to move."""
        then = self.copy(role)
        return self.game.view(then) or _WeighedView(**then.facts(), _state=then)

    @property
    def ending(self) -> str | None:
        return self.outcome.value if self.outcome else None

    @property
    def reward(self) -> float | None:
        """The scored side's: -1 for breaking a rule and None if unscored; or what `game_reward` gave."""
        if self.own_score:
            return self.own_score.reward
        if self.outcome in (None, Outcome.UNSCORED):
            return None
        return -1.0 if self.outcome in SLIPS else self.earned_by(self.rules.role)

    def earned_by(self, role: Role) -> float:
        if self.deal is not None:
            return _number("worth", self.game.worth(self, self.deal, role))
        if not math.isfinite(worth := _number("no_deal", self.game.no_deal(self, role))):
            raise InputError(f"`no_deal` gave {worth}. Return a finite number.")
        return worth

    @property
    def resamples(self) -> int:
        """How many of the opponent's replies were discarded: after those it was still its move."""
        movers = [*(turn.role for turn in self.turns), self.to_move]
        return sum(one == next_ != self.rules.role for one, next_ in pairwise(movers))


def _as_forms(legal: Any) -> tuple[Form, ...]:
    forms = []
    for each in [legal] if isinstance(legal, str | Form) else legal or ():
        if not isinstance(each, str | Form):
            raise InputError(f'`legal` has {each!r:.80}. List forms, or whole offers such as "[PROPOSE] 5".')
        forms.append(Form(each.replace("{", "{{").replace("}", "}}")) if isinstance(each, str) else each)
    return tuple(form for form in forms if form.count)


def _number(method: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise InputError(f"`{method}` gave {value!r:.80}. Return one number.")
    return float(value) if abs(value) <= LARGEST_REWARD else math.inf


def raised_by(error: Exception, with_words: bool = True) -> str:
    """Where in a user's code. Its words may quote a reply."""
    frames = traceback.extract_tb(error.__traceback__)
    others = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), "<")
    frame = next((each for each in reversed(frames) if not each.filename.startswith(others)), frames[-1])
    words = f" ({error})" if with_words else ""
    return f"`{frame.name}` raised {type(error).__name__}{words} at {Path(frame.filename).name}, line {frame.lineno}"


@lru_cache(maxsize=256)  # the episodes of a group often repeat a reply
def split_reply(text: str, role: Role | None, others_tag: str | None, reader: int) -> tuple[str, str]:
    return first_talk_and_action(text) if reader == 1 else talk_and_action(text, role, others_tag)
