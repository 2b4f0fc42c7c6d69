"""A user's games, over a rent and whether pets are allowed, and a user's players."""

import re
from dataclasses import dataclass

from negotiation_trl import Action, Form, Game, Reply

ROWS = [{"most": 100 + 10 * number, "least": 10 * (number % 4)} for number in range(12)]


def rent_and_pets(text):
    found = re.fullmatch(r"rent (\d+), pets (yes|no)", text)
    return int(found[1]), found[2] == "yes"  # it raises on other text, and a tuple does not print as it is read


class Lease(Game):
    """Only what is required."""

    def scenario(self, row):
        return dict(**row)

    def opening(self, scenario, role):
        return f"Your limit is {scenario['most' if role == 'buyer' else 'least']}. Write [PROPOSE] rent 50, pets no"

    def read(self, state, text):
        return Action.parse(text, rent_and_pets)

    def slip(self, state, action):
        return "is too dear" if state.to_move == "buyer" and action.terms[0] > state.scenario["most"] else None

    def worth(self, state, deal, role):
        rent, pets = deal
        return (state.scenario["most"] - rent + 5 * pets if role == "buyer" else rent - state.scenario["least"]) / 100


class ListedLease(Lease):
    @dataclass(frozen=True)
    class Options:
        step: int = 10
        currency: str = "€"  # also the name of a setting of the price game

    def opening(self, scenario, role):
        return f"In {self.options.currency}. {super().opening(scenario, role)}"

    def legal(self, state):
        rents = range(0, 101, self.options.step)
        return [Form("[PROPOSE] rent {rent}, pets {pets}", rent=rents, pets=["yes", "no"])]


class Agreeable:
    def reply(self, request):
        return Reply(f"Action: {request.view.accept or '[PROPOSE] rent 60, pets yes'}")


agreeable = Agreeable()


def agree(request):
    assert request.messages[-1]["content"] == dict(request.messages[-1])["content"] == request.messages[-1].content
    return agreeable.reply(request)
