"""A person's games against a player, the same in the terminal and in the browser."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import append_json_lines, check_folder
from ..game.episode_log import to_record
from ..game.everyday import read_message
from ..game.money import format_price, to_dollars
from ..game.product import Product
from ..game.prompts import DESCRIPTION_CHARS
from ..game.referee import OFFER, Negotiation, Rules
from ..game.replies import Action, Move, Statement
from ..game.reward import OTHER, Outcome, Slip, gain_of
from ..protocols import Unavailable
from .negotiator import Negotiator

_ENDINGS = {
    Outcome.BUYER_QUIT: "No deal: the buyer left.",
    Outcome.SELLER_QUIT: "No deal: the seller left.",
    Outcome.TIMEOUT: "No deal: the turns ran out.",
}


class PersonsTable:
    def __init__(
        self, opponent: Any, products: Sequence[Product], rules: Rules, folder: Path, seed: int | None
    ) -> None:
        """`rules.role` is the person's."""
        check_folder(folder)
        if any((folder / name).exists() for name in ("run.json", "eval.json", "eval.pending.json")):
            raise InputError(f"{folder} holds a run or an evaluation. Choose another --output-dir.")
        self.log, self._products, self._rules, self._rng = (
            folder / "episodes.jsonl",
            products,
            rules,
            random.Random(seed),
        )
        self._house = Negotiator(opponent, products[0].to_row(), 1, role=OTHER[rules.role], max_turns=rules.max_turns)
        folder.mkdir(parents=True, exist_ok=True)
        self.begin()

    def begin(self) -> None:
        product = self._rng.choice(self._products)
        limit = product.cost if self._rules.role == "buyer" else product.budget
        self._house = self._house.another(product.to_row(), limit / 100, seed=self._rng.getrandbits(32))
        self._episode = Negotiation(product, self._rules)
        if self._rules.role == "seller":
            self._exchange(None)

    def say(self, text: str) -> None:
        """A slip raises `InputError`, and costs nothing."""
        episode, role = self._episode, self._rules.role
        if episode.outcome:
            raise InputError("This negotiation is over. Begin another.")
        view = episode.view()
        statement = read_message(text, role, view.other_offer, episode.product.codename)
        if slip := episode.slip_in(statement):
            limit = f"{'above your budget' if role == 'buyer' else 'below your cost'} of {format_price(view.limit)}"
            reasons = {Slip.PAST_LIMIT: f"is {limit}", Slip.BAD_DEAL: "is not the price on the table"}
            reason = reasons.get(slip, f"is the other side's move; yours is [{OFFER[role].value}]")
            raise InputError(f"That reads as {statement.action}, which {reason}. Try again.")
        self._exchange(statement)

    def _exchange(self, statement: Statement | None) -> None:
        try:
            answer = self._house.reply(str(statement) if statement else None)
        except Unavailable as error:
            raise InputError(f"The other side did not answer ({error}). Try again.") from None
        episode = self._episode
        if statement:
            episode.submit(str(statement))
        if episode.outcome is None:
            episode.submit(str(Statement(answer.talk, Action(Move(answer.action), round((answer.price or 0) * 100)))))
        if episode.outcome:
            append_json_lines(self.log, [to_record(episode)])

    def state(self) -> dict[str, Any]:
        """What the person may see. The other side's limit is in it only at the end."""
        episode, product, role = self._episode, self._episode.product, self._rules.role
        taken = sum(who == role for who, _ in episode.public)
        return {
            "role": role,
            "title": product.title,
            "description": product.description[:DESCRIPTION_CHARS],
            "brief": (
                f"You are the {role}. The list price is {format_price(product.list_price)}, and your secret "
                + (
                    f"budget is {format_price(product.budget)}."
                    if role == "buyer"
                    else f"cost is {format_price(product.cost)}."
                )
            ),
            "turn": f"turn {taken + 1} of {self._rules.max_turns}",
            "turns": [{"who": who, "said": each.talk, "action": str(each.action)} for who, each in episode.public],
            "ending": self._ending() if episode.outcome else None,
        }

    def _ending(self) -> dict[str, Any]:
        product, price = self._episode.product, self._episode.price
        surplus = product.budget - product.cost
        secrets = f"The budget was {format_price(product.budget)} and the cost {format_price(product.cost)}"
        secrets += f", so there was {format_price(surplus)} to share." if surplus >= 0 else ", so no deal was possible."
        if price is None:
            return {"lines": [_ENDINGS[self._episode.outcome or Outcome.TIMEOUT], secrets], "gains": None}
        gains = {role: gain_of(role, product, price) for role in OTHER}
        shares = [
            f"The {role} got {format_price(gain)}" + (f" ({gain / surplus:.0%})." if surplus else ".")
            for role, gain in gains.items()
        ]
        lines = [f"A deal at {format_price(price)}.", secrets, " ".join(shares)]
        return {"lines": lines, "gains": {role: to_dollars(gain) for role, gain in gains.items()}}
