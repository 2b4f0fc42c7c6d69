"""The moves that the coach can advise, and the words in which the teacher hears of them."""

from dataclasses import dataclass

from ..moves import Action, Move
from ..referee import View
from ..scripts.seller import tidy_price

PERCENTS = range(30, 100, 5)  # of the budget


@dataclass(frozen=True)
class Choice:
    """An offer of so many percent of the budget; with None, accepting the ask."""

    percent: int | None

    def action(self, view: View) -> Action:
        if self.percent is None:
            return Action(Move.DEAL, view.other_offer or 0, view.currency)
        return Action(Move.BUY, max(1, tidy_price(view.limit * self.percent // 100)), view.currency)

    def hint(self, view: View) -> str:
        move = "accept the ask" if self.percent is None else f"offer {self.percent}% of your budget"
        return f"A better move here is to {move}: {self.action(view)}"


def choices(view: View) -> list[Choice]:
    """Each offer below the ask, and accepting if the budget allows it. There is always one."""
    ask = view.other_offer
    offers = [Choice(percent) for percent in PERCENTS if ask is None or view.limit * percent < ask * 100]
    return [*offers, Choice(None)] if ask and ask <= view.limit else offers
