"""One game in the terminal."""

import sys

from ...errors import InputError
from ...terminal import printable
from .person import PersonsGames


def play_in_terminal(games: PersonsGames) -> None:
    state, shown = games.state(), 0
    _tell(state["title"], state["description"], "", *state["brief"].split("\n"), state["help"], "")
    while True:
        state = games.state()
        for turn in state["turns"][shown:]:
            if turn["who"] != state["role"]:
                _tell(" ".join([f"{turn['who']}:", *turn["said"].split(), turn["action"]]))
        shown = len(state["turns"])
        if state["ending"]:
            _tell("", *state["ending"]["lines"], f"The episode is logged in {games.log}")
            return
        try:
            _take_turn(games, input(f"you, {state['turn']}: "))
        except InputError as error:
            _tell(f"  {error}")
        except (EOFError, KeyboardInterrupt):
            _tell("")
            games.say("quit")


def _take_turn(games: PersonsGames, text: str) -> None:
    understood = games.understand(text)
    _tell(f"  read as {understood.action}")
    # Lines that are piped in were written beforehand, and cannot answer a question.
    asks = understood.needs_consent and sys.stdin.isatty()
    if asks and input("  Send it? [Y/n] ").strip().lower() not in ("", "y", "yes"):
        _tell("  Nothing was sent.")
    else:
        games.say(text)


def _tell(*lines: str) -> None:
    print(*map(printable, lines), sep="\n")
