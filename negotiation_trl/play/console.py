"""One game in the terminal."""

from ..errors import InputError
from ..terminal import printable
from .table import PersonsTable


def play_in_terminal(table: PersonsTable) -> None:
    state, shown = table.state(), 0
    _tell(state["title"], state["description"], "", state["brief"], 'Name a price, or say "deal", "no" or "quit".', "")
    while True:
        state = table.state()
        for turn in state["turns"][shown:]:
            own = turn["who"] == state["role"]
            _tell(
                f"  read as {turn['action']}"
                if own
                else " ".join([f"{turn['who']}:", *turn["said"].split(), turn["action"]])
            )
        shown = len(state["turns"])
        if state["ending"]:
            _tell("", *state["ending"]["lines"], f"The episode is logged in {table.log}")
            return
        try:
            table.say(input(f"you, {state['turn']}: "))
        except InputError as error:
            _tell(f"  {error}")
        except (EOFError, KeyboardInterrupt):
            _tell("")
            table.say("quit")


def _tell(*lines: str) -> None:
    print(*map(printable, lines), sep="\n")
