"""A game of one's own: an employer (the buyer) and a candidate (the seller) settle a salary and a start date.

The candidate holds an outside offer that expires. Until then it can leave for that job; after that, no deal means
staying where it is. The employer knows neither the offer nor when it expires. From the repository's root:

    negotiation-trl play --game examples.job_offer.JobOffer --role seller
    negotiation-trl train --config examples/job_offer.yaml
"""

import random
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from negotiation_trl import Action, Form, Game, State

LOWEST_SALARY, HIGHEST_SALARY, LATEST_START = 60, 120, 8  # thousands a year, and weeks from now


@dataclass(frozen=True)
class Job:
    """One negotiation, with both sides' secrets. Money is in thousands a year."""

    budget: int  # the employer's: the most that it may pay
    urgency: int  # the employer's: what each week of waiting costs it
    pay: int  # the candidate's: what it earns today
    notice: int  # the candidate's: the weeks before which it cannot start
    outside: int  # the candidate's: the salary of its outside offer
    expires: int  # the candidate's: the last turn, from 1, on which it can take that

    def __post_init__(self) -> None:
        if self.budget <= self.pay:
            raise ValueError("the budget must be above today's pay.")


@dataclass(frozen=True)
class Terms:
    salary: int
    start: int

    def __str__(self) -> str:
        """What the other side reads."""
        return f"salary={self.salary}, start={self.start}"

    @staticmethod
    def read(text: str) -> "Terms | None":
        found = re.fullmatch(r"salary ?= ?(\d{1,3})k?,? start ?= ?(\d{1,2})(?: weeks?)?", text, re.IGNORECASE)
        return Terms(int(found[1]), int(found[2])) if found else None


class JobOffer(Game):
    @dataclass(frozen=True)
    class Options:
        week_off: float = 0.5  # what each free week before the start is worth to the candidate

    # These five are all that a game needs.

    def scenario(self, row: Mapping[str, Any]) -> Job:
        return Job(*(int(row[name]) for name in ("budget", "urgency", "pay", "notice", "outside", "expires")))

    def opening(self, scenario: Job, role: str) -> str:
        job, form = scenario, "Offer salary=THOUSANDS, start=WEEKS."
        if role == "buyer":
            return f"You hire. Budget: {job.budget}. A week's wait costs {job.urgency}. {form}"
        other_job = f"Other offer: {job.outside}, until turn {job.expires}."
        return f"You apply. Pay now: {job.pay}. Notice: {job.notice}. {other_job} {form}"

    def read(self, state: State, text: str) -> Action | None:
        return Action.parse(text, Terms.read)

    def slip(self, state: State, action: Action) -> str | None:
        job, terms = state.scenario, action.terms
        if not LOWEST_SALARY <= terms.salary <= HIGHEST_SALARY or terms.start > LATEST_START:
            return f"is not a salary of {LOWEST_SALARY} to {HIGHEST_SALARY} and a start within {LATEST_START} weeks"
        if state.to_move == "buyer" and terms.salary > job.budget:
            return f"is over the budget of {job.budget}"
        if state.to_move == "seller" and terms.start < job.notice:
            return f"starts before the notice of {job.notice} weeks has run out"
        return None

    def worth(self, state: State, deal: Terms, role: str) -> float:
        """As a share of the room between today's pay and the budget."""
        job = state.scenario
        if role == "buyer":
            gain = job.budget - deal.salary - job.urgency * deal.start
        else:
            gain = deal.salary - job.pay + self.options.week_off * (deal.start - job.notice)
        return max(gain / (job.budget - job.pay), -0.9)  # so that to break a rule is never the better choice

    # The rest is optional.

    def no_deal(self, state: State, role: str) -> float:
        """The candidate takes the outside offer, if that still stands."""
        job = state.scenario
        still_stands = role == "seller" and state.turn < job.expires
        return (job.outside - job.pay) / (job.budget - job.pay) if still_stands else 0.0

    def legal(self, state: State) -> list[Form]:
        """This brings `legal_moves`, scripted opponents, baselines and a warm start."""
        job, hires = state.scenario, state.to_move == "buyer"
        salaries = range(LOWEST_SALARY, (min(job.budget, HIGHEST_SALARY) if hires else HIGHEST_SALARY) + 1, 5)
        starts = range(0 if hires else job.notice, LATEST_START + 1, 2)
        return [Form("[PROPOSE] salary={salary}, start={start}", salary=salaries, start=starts)]

    def load(self, source: Any) -> Iterable[Mapping[str, Any]]:
        """Made-up jobs where no `catalog` is named. Otherwise a file with the columns that `scenario` reads."""
        if source != "demo":
            return super().load(source)
        rng = random.Random(0)
        return [made_up_job(rng) for _ in range(500)]

    def feedback(self, state: State) -> str:
        """Hindsight, which only the teacher reads."""
        verdict, job = super().feedback(state), state.scenario
        if self.rules.role == "buyer":
            return f"{verdict} The other offer of {job.outside} expired after turn {job.expires}."
        return verdict if state.deal or state.turn < job.expires else f"{verdict} You let the other offer expire."

    def metrics(self, state: State) -> dict[str, float | None]:
        return {
            "salary": state.deal.salary if state.deal else None,
            "after_expiry": state.turn >= state.scenario.expires,
        }


def made_up_job(rng: random.Random) -> dict[str, int]:
    pay = rng.randrange(60, 80, 5)
    return {
        "budget": rng.randrange(100, 125, 5),
        "urgency": rng.choice([0, 1, 2]),
        "pay": pay,
        "notice": rng.choice([0, 2, 4]),
        "outside": pay + rng.randrange(5, 25, 5),
        "expires": rng.randint(1, 3),
    }
