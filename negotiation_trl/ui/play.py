"""`negotiation-trl play`: a person's games against a player, in the terminal and in the browser."""

import json
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from secrets import token_hex
from string import Formatter
from threading import Lock

from ..errors import InputError
from ..games.display import show
from ..games.logs import to_record
from ..games.moves import QUIT, Action, Form, Statement
from ..games.prompts import DESCRIPTION_CHARS
from ..games.rules import OTHER
from ..games.setup import GameSetup
from ..games.splits import OwnScenario, Scenario
from ..games.state import State
from ..games.words import offer_line
from ..hosting import run
from ..players.spec import PlayerSpec, Spec
from ..protocols import Player, Unavailable
from ..storage.files import append_json_lines, check_folder, refuse_to_replace
from ..storage.formats import EPISODES, EVALUATION, PENDING_EVALUATION, RUN, Record
from ..terminal import printable
from .house import House, check_length, has_last_word, read_line, read_words, seat
from .server import Routes, chart_library, render, script

MOVED_ON = (
    "The game has moved on since this page showed it, perhaps in another tab, so nothing was sent. Here it is now."
)


class PersonsGames:
    def __init__(
        self, opponent: Spec | Player, scenarios: Sequence[Scenario], game: GameSetup, folder: Path, seed: int | None
    ) -> None:
        """`game.rules.role` is the person's."""
        check_folder(folder)
        if any(each.exists(folder) for each in (RUN, EVALUATION, PENDING_EVALUATION)):
            raise InputError(f"{folder} holds a run or an evaluation. Choose another --output-dir.")
        refuse_to_replace(EPISODES.foreign(folder), "play", "--output-dir")
        self.log, self._scenarios, self._rng = folder / EPISODES.name, scenarios, random.Random(seed)
        self._opponent = PlayerSpec.parse(opponent).name
        self._game, self._player = seat(opponent, game)
        folder.mkdir(parents=True, exist_ok=True)
        self.begin()

    @property
    def episode(self) -> State:
        return self._house.episode

    def begin(self) -> None:
        episode = self._game.begin(self._rng.choice(self._scenarios))
        episode.opponent = self._opponent
        house = House(self._game, self._player, episode, self._rng.getrandbits(32))
        if episode.to_move != episode.rules.role:
            self._exchange(house, None)
        self._house = house  # only now, so that a failed opening leaves the last game as it was

    def move(self, statement: Statement) -> None:
        self._exchange(self._house, statement)

    def _exchange(self, house: House, statement: Statement | None) -> None:
        try:
            run(house.answer(statement))
        except Unavailable as error:
            raise InputError(f"The other side did not answer ({error}). Try again.") from None
        if house.episode.ending:
            self._game.settle(house.episode)
            append_json_lines(self.log, [to_record(house.episode)])


def _seen(episode: State) -> Record:
    """What the person may know. The other side's secrets are in it only at the end."""
    role, words = episode.rules.role, episode.game.words
    description = "" if isinstance(episode.case, OwnScenario) else episode.scenario.description  # a row's may be secret
    return {
        "role": role,
        "opponent": episode.opponent,
        "title": episode.game.display.title(episode),
        "description": description[:DESCRIPTION_CHARS],
        "brief": words.brief(episode),
        "turns": [
            {"who": who, "said": each.talk, "action": str(each.action), "outlook": _outlook(episode, each.action)}
            for who, each in episode.public
        ],
        "turn": f"turn {episode.turn + 1} of {episode.rules.max_turns}",
        "last_turn": _last_turn(episode),
        "ending": words.ending(episode) if episode.outcome else None,
    }


def _outlook(episode: State, action: Action) -> str:
    return "" if action.terms is None else episode.game.words.outlook(episode, action)


def _last_turn(episode: State) -> str | None:
    if episode.outcome or episode.turn + 1 < episode.rules.max_turns:
        return None
    if has_last_word(episode):
        return "This is your last turn, and the last word: accept, or there is no deal."
    return f"This is your last turn: accept, or make an offer that the {OTHER[episode.to_move]} can only take or leave."


# In the terminal


def play_in_terminal(games: PersonsGames) -> None:
    seen, shown = _seen(games.episode), 0
    help_ = games.episode.game.words.help(games.episode)
    _tell(seen["title"], seen["description"], "", *seen["brief"].split("\n"), help_, "")
    while True:
        seen = _seen(games.episode)
        for turn in seen["turns"][shown:]:
            if turn["who"] != seen["role"]:
                _tell(" ".join([f"{turn['who']}:", *turn["said"].split(), turn["action"]]), *_noted(turn["outlook"]))
        shown = len(seen["turns"])
        if seen["ending"]:
            _tell("", *seen["ending"]["lines"], f"The episode is logged in {games.log}")
            return
        _tell(*_noted(seen["last_turn"]))
        try:
            _take_turn(games, input(f"you, {seen['turn']}: "), help_)
        except InputError as error:
            _tell(f"  {error}")
        except (EOFError, KeyboardInterrupt):
            _tell("")
            games.move(Statement("", QUIT))


def _take_turn(games: PersonsGames, text: str, help_: str) -> None:
    check_length(text)
    try:
        statement = read_words(games.episode, text)
    except InputError as error:
        raise InputError(f"{error} {help_}") from None
    _tell(f"  read as {statement.action}", *_noted(_outlook(games.episode, statement.action)))
    # Lines that are piped in were written beforehand, and cannot answer a question.
    asks = text.strip().casefold() != str(statement.action).casefold() and sys.stdin.isatty()
    if asks and input("  Send it? [y/N] ").strip().lower() not in ("y", "yes"):
        _tell("  Nothing was sent.")
    else:
        games.move(statement)


def _noted(note: str | None) -> list[str]:
    return [f"  {note}"] if note else []


def _tell(*lines: str) -> None:
    for line in lines:
        print(printable(line))


# In the browser


def game_routes(games: PersonsGames) -> Routes:
    table, has_frontier = _Table(games), "frontier" in show(games.episode)
    scripts = [*([chart_library()] if has_frontier else []), script("dom", "charts", "deals", "game")]
    return {
        ("GET", "/"): lambda _: render("game.html", scripts),
        ("POST", "/state"): table.route(None),
        ("POST", "/preview"): table.route(table.preview),
        ("POST", "/move"): table.route(table.move),
        ("POST", "/new"): table.route(table.begin),
    }


class _Table:
    """The game that all tabs share. A request names the `position` that it is for, and is refused in another."""

    def __init__(self, games: PersonsGames) -> None:
        self._games, self._lock = games, Lock()
        self._game_id = token_hex(8)  # and not a count, which a server that is started again would repeat

    @property
    def _position(self) -> str:
        return f"{self._game_id}-{len(self._games.episode.turns)}"

    def route(self, handle: Callable[[Record], Record] | None) -> Callable[[Record], str]:
        def answer(body: Record) -> str:
            with self._lock:
                if handle and body.get("position") != self._position:
                    return json.dumps({"state": self._state(), "slip": MOVED_ON})
                try:
                    return json.dumps(handle(body) if handle else {"state": self._state()})
                except InputError as slip:  # a part of the game, and no failure of the request
                    return json.dumps({"slip": str(slip)})

        return answer

    def preview(self, body: Record) -> Record:
        return {"outlook": _outlook(self._games.episode, self._action(body))}

    def move(self, body: Record) -> Record:
        check_length(talk := body.get("talk", ""))
        self._games.move(Statement(talk, self._action(body)))
        return {"state": self._state()}

    def begin(self, _: Record) -> Record:
        self._games.begin()
        self._game_id = token_hex(8)
        return {"state": self._state()}

    def _action(self, body: Record) -> Action:
        if self._games.episode.outcome:
            raise InputError("This negotiation is over. Begin another.")
        return read_line(self._games.episode, str(body.get("action")))

    def _state(self) -> Record:
        episode = self._games.episode
        state = _seen(episode) | {"game": self._game_id, "position": self._position}
        return state | ({"chart": _frontier_chart(episode)} if episode.outcome else _controls(episode))


def _controls(episode: State) -> Record:
    """Each form is a list of texts and controls, whose values the page joins into an action."""
    view, standing = episode.view(), episode.standing
    forms = [_pieces(episode, form) for form in view.forms]
    if episode.game.legal(episode) is None:
        forms = [[offer_line(episode, ""), {"label": "Your terms"}]]
    breach = standing and episode.breach_in(standing.accepted())
    return {
        "forms": [] if has_last_word(episode) else forms,
        "accept": str(view.accept) if view.accept else None,
        "on_the_table": standing and (f"{breach.reason}." if breach else _outlook(episode, standing)),
    }


def _pieces(episode: State, form: Form) -> list[str | Record]:
    pieces: list[str | Record] = []
    for text, name, _, _ in Formatter().parse(form.template):
        pieces += [text, *([] if name is None else [episode.game.words.control(episode, name, form.blanks[name])])]
    return pieces


def _frontier_chart(episode: State) -> Record | None:
    """The proposals against the Pareto frontier. It gives both sides' points away, and so waits for the end."""
    if "frontier" not in (shown := show(episode)):
        return None
    turns = [{key: turn.get(key) for key in ("who", "action", "points")} for turn in shown["turns"]]
    return {"frontier": shown["frontier"], "turns": turns}
