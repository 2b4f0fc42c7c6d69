"""People's logs, as CaSiNo has them: anyone may write at any time, with no turn limit, and most messages only talk."""

from dataclasses import dataclass, replace

from ...errors import InputError, check_choice, located
from ...storage.formats import Record
from ..offers import moves
from ..offers.person import as_talk
from ..offers.records import check_turn
from ..offers.referee import Turn
from ..rules import OTHER, READER, Role
from .moves import Action, Move
from .referee import Bargain
from .scenarios import corpora

_BUTTONS = {"Accept-Deal": Move.DEAL, "Reject-Deal": Move.REJECT, "Walk-Away": Move.QUIT}


@dataclass(frozen=True)
class _NoAction(Action):
    move: Move = Move.REJECT  # which changes nothing either

    def __str__(self) -> str:
        return ""


class _Talk(moves.Statement[Action]):
    def __str__(self) -> str:
        return f"Talk: {self.talk}"


class Chat(Bargain):
    """An episode with no order of turns."""

    @property
    def resamples(self) -> int:
        return 0

    def take(self, turn: Record) -> None:
        check_turn(self, turn)
        role: Role = turn["role"]
        self.to_move, text = role, turn["text"]
        statement = _Talk(text, _NoAction()) if turn.get("only_talk") else self.read(text, role)
        if statement is None or self.slip_in(statement):
            raise InputError(f"{text[:200]!r} is no move that could be made here. Check the log.")
        self.turns.append(Turn(role, text, False, statement))
        self._apply(role, statement.action)
        self.to_move = OTHER[role]

    def in_turns(self) -> Bargain:
        """For a model to learn from: one side's messages in a row make one reply, which declines if they only talk."""
        replies: list[tuple[Role, list[moves.Statement[Action]]]] = []
        for role, statement in self.public:
            if not replies or replies[-1][0] != role:
                replies.append((role, []))
            replies[-1][1].append(statement)
        rules = replace(self.rules, max_turns=len(replies) // 2 + 1, first_mover=replies[0][0] if replies else "buyer")
        episode = Bargain(self.scenario, rules)
        for _, said in replies:
            action = next((each.action for each in reversed(said) if each.action.move is not Move.REJECT), None)
            talk = as_talk(" ".join(each.talk for each in said))
            if episode.ending is None:
                episode.submit(str(moves.Statement(talk, action or Action(Move.REJECT))))
        return episode


def from_dialogue(dialogue: Record) -> Record:
    """As this game's own record. Its `points` are those that the corpus recorded, for `replay` to check."""
    people, turns = corpora.participants(dialogue), []
    if not isinstance(messages := dialogue.get("chat_logs"), list):
        raise InputError("a dialogue needs a list of messages as its `chat_logs`.")
    for number, message in enumerate(messages, 1):
        with located(f"message {number}"):
            if not isinstance(message, dict) or not isinstance(message.get("text"), str):
                raise InputError("a message needs an `id` and a `text`.")
            check_choice("id", message.get("id"), people)
            turns.append({"role": list(OTHER)[people.index(message["id"])], **_as_reply(message)})
    record = {"game": Bargain.game, "scenario": corpora.campsite_of(dialogue), "reader": READER, "any_order": True}
    outcomes = [dialogue["participant_info"][who].get("outcomes") for who in people]
    points = [each.get("points_scored") if isinstance(each, dict) else None for each in outcomes]
    return record | ({} if None in points else {"points": points}) | {"turns": turns}


def _as_reply(message: Record) -> Record:
    text, data = message["text"], message.get("task_data")
    if text in _BUTTONS:
        return {"text": f"Action: {Action(_BUTTONS[text])}"}
    if text != "Submit-Deal":
        return {"text": text, "only_talk": True}
    shares = [data.get(key) if isinstance(data, dict) else None for key in ("issue2youget", "issue2theyget")]
    if not isinstance(shares[0], dict):
        raise InputError("a Submit-Deal needs `issue2youget` in its `task_data`.")
    own, other = (
        ", ".join(f"{name}={count}" for name, count in each.items()) if isinstance(each, dict) else ""
        for each in shares
    )
    return {"text": f"Action: [PROPOSE] I get {own}; you get {other or 'the rest'}"}
