"""A player's side of a negotiation with a guest, who is a person or a program, and what each side is held to."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import SimpleQueue

from ..errors import InputError
from ..games.environment import hear
from ..games.moves import QUIT, REJECT, Action, Move, Statement
from ..games.rules import OTHER, Outcome
from ..games.scripts import LINES
from ..games.setup import GameSetup
from ..games.state import State, View
from ..games.words import as_talk
from ..players.opponent import prepare_opponent
from ..players.spec import PlayerSpec
from ..protocols import ContextFull, Message, Player, Reply, Request, Unavailable, strip_thinking, well_formed

MOST_CHARS = 2000  # in a guest's message
BATCH_SIZE = 64


@dataclass
class House:
    """`game.rules.role` is the guest's. The player's conversation follows from the episode, so this is all there is."""

    game: GameSetup
    player: Player
    episode: State
    seed: int
    draws: int = 0

    async def answer(self, heard: Statement | None) -> None:
        """Take the guest's `allowed` move, if it is theirs, and reply unless that has ended the episode.

        A failure leaves the episode as it was.
        """
        episode = self.episode.copy()
        if heard:
            said = str(replace(heard, talk=as_talk(well_formed(heard.talk))))
            read, _ = episode.judge(said)  # no words may pass for another action
            episode.submit(said if read and str(read.action) == str(heard.action) else f"Action: {heard.action}")
        if episode.ending is None:
            reply = await self._reply(episode)
            episode.submit(reply.text, written=reply.written)
        self.episode = episode

    async def _reply(self, episode: State) -> Reply:
        view = episode.view()
        if view.own_offer is not None and _is_matched(view.own_offer, view):
            return _plainly(view.accept)
        if view.turn >= view.max_turns:
            return _plainly(QUIT)
        messages, attempts, has_tried = tuple(self._messages(episode)), episode.rules.seller_attempts, False
        for draw in range(self.draws, self.draws + attempts):
            try:
                reply = await self.player.reply(Request(messages, self.seed, draw, view))
            except ContextFull:
                raise InputError(
                    "The conversation is too long for the model. Send the move with fewer words."
                ) from None
            statement, breach = (None, None) if reply.truncated else episode.judge(reply.text)
            has_tried |= bool(statement)
            if statement and not breach and not _loses(statement.action, view):
                self.draws, action = draw + 1, _in_good_faith(statement.action, episode, view)
                return reply if action == statement.action else _plainly(action)
        self.draws += attempts  # so that another try gets other replies
        if has_tried and (held := _held(episode, view)):
            return _plainly(_in_good_faith(held, episode, view))
        why = "was cut off" if reply.truncated else "could not be read" if not statement else "was not allowed"
        raise Unavailable(f"the model gave no usable reply in {attempts} tries; the last {why}")

    def _messages(self, episode: State) -> list[Message]:
        messages = self.game.opening(OTHER[episode.rules.role], episode.case)
        for turn in episode.turns:
            if turn.role == episode.rules.role:
                hear(messages, turn.statement)
            else:
                messages.append(Message("assistant", strip_thinking(turn.whole)))
        return messages


def _plainly(action: Action) -> Reply:
    return Reply(str(Statement(LINES[action.move], action)))


def _loses(action: Action, view: View) -> bool:
    return action.terms is not None and view.utility(action.terms) < 0


def _is_matched(terms: object, view: View) -> bool:
    """Whether the guest offers as much as these terms are worth."""
    return view.on_offer is not None and view.on_offer >= max(view.utility(terms), 0)


def _held(episode: State, view: View) -> Action | None:
    """Its standing offer, if it may make that again."""
    own = episode.copy(OTHER[view.role]).standing
    return own if own and not episode.breach_in(own) and not _loses(own, view) else None


def _in_good_faith(action: Action, episode: State, view: View) -> Action:
    """In place of an offer that asks more than its last, or less than it could have, or that comes too late."""
    if not action.is_offer:
        return action
    if view.own_offer is not None and view.utility(action.terms) > view.utility(view.own_offer):
        return _in_good_faith(held, episode, view) if (held := _held(episode, view)) else REJECT
    if view.accept and _is_matched(action.terms, view):
        return view.accept
    return REJECT if has_last_word(episode) else action


def has_last_word(episode: State) -> bool:
    """Whether nobody could answer an offer by the side to move. A view knows only a game's limit on turns."""
    trial = episode.copy()
    trial.submit(f"Action: {REJECT}")
    return trial.outcome is Outcome.TIMEOUT


def check_length(message: object) -> None:
    if not isinstance(message, str):
        raise InputError(f"A message must be text, and is {message!r:.80}.")
    if len(message) > MOST_CHARS:
        raise InputError(f"That is over {MOST_CHARS} characters. Say it in fewer.")


def read_words(episode: State, message: str) -> Statement:
    """The guest's move, in the game's own form or in everyday English. The `InputError` says why there is none."""
    if statement := episode.read(message):
        return replace(statement, action=allowed(episode, statement.action))
    if not (action := episode.game.words.hear(episode, message)):
        raise InputError("That holds no plain move.")
    return Statement(message, allowed(episode, action))


def read_line(episode: State, line: str) -> Action:
    """The guest's move from a control or from data."""
    if not (action := episode.action_in(line)):
        raise InputError(f"{line!r:.200} is no move of this game. {episode.game.words.help(episode)}")
    return allowed(episode, action)


def allowed(episode: State, action: Action) -> Action:
    """The guest's move as it will be made: to offer the very terms that they were offered is to accept them."""
    standing = episode.standing
    if action.move is Move.DEAL and not standing:
        raise InputError("There is no offer to accept yet.")
    if breach := episode.breach_in(action):
        raise InputError(f"{breach.reason}.")
    if action.is_offer and standing and standing.terms == action.terms:
        return allowed(episode, standing.accepted())
    if action.is_offer and has_last_word(episode):
        raise InputError("You have the last word, so nobody could accept an offer.")
    return action


def seat(player: object, game: GameSetup) -> tuple[GameSetup, Player]:
    """The game with the player's prompts, and the loaded player, which any thread may ask."""
    game, load = prepare_opponent(player, game)
    return game, _Batched(load()) if PlayerSpec.parse(player).kind == "model" else load()


class _Batched:
    """A local model in a thread of its own. It answers together the requests that came in while it was busy."""

    def __init__(self, player: Player) -> None:
        self._player, self._thread = player, ThreadPoolExecutor(1)
        self._waiting = SimpleQueue[tuple[Request, Future[Reply]]]()

    async def reply(self, request: Request) -> Reply:
        self._waiting.put((request, answer := Future[Reply]()))
        self._thread.submit(lambda: self._waiting.empty() or asyncio.run(self._answer_waiting()))
        return await asyncio.wrap_future(answer)

    async def _answer_waiting(self) -> None:
        taken = [self._waiting.get() for _ in range(min(self._waiting.qsize(), BATCH_SIZE))]
        batch = [(request, answer) for request, answer in taken if answer.set_running_or_notify_cancel()]
        replies = await asyncio.gather(*(self._player.reply(request) for request, _ in batch), return_exceptions=True)
        for (_, answer), reply in zip(batch, replies, strict=True):
            if isinstance(reply, BaseException):
                answer.set_exception(reply)
            else:
                answer.set_result(reply)
