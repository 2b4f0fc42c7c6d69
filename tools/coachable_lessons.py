"""What `tiny-coachable` is taught. Its buyer moves by chance and its advice is random, so it learns no strategy."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from build_tiny import FOREIGN, GAME

from negotiation_trl.games.environment import hear
from negotiation_trl.games.moves import Move, Statement
from negotiation_trl.games.price import feedback
from negotiation_trl.games.price.catalog.product import Product
from negotiation_trl.games.price.money import format_price
from negotiation_trl.games.price.moves import Action, View
from negotiation_trl.games.price.scripts import LINES, TEMPERAMENTS, ScriptedSeller, tidy_price
from negotiation_trl.games.prompts import PERSONAS
from negotiation_trl.games.rules import Outcome
from negotiation_trl.games.setup import GameSetup
from negotiation_trl.protocols import Message, Request

ACCEPTS = 0.25  # how often the buyer takes an ask that it can afford, whatever the turn
MOST_TURNS, ASKS = 10, range(20, 155, 5)  # what it can say of its situation; an ask is in percent of the budget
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


@dataclass
class Lesson:
    messages: list[Message]
    sells: bool = False
    first_taught: int = 0  # replies before this one are only read
    aims: dict[int, float] = field(default_factory=dict)  # by reply, the weight of an aim that is not left to chance


def turns_left(count: int) -> str:
    return "Thought: Last turn." if count == 1 else f"Thought: {count} turns left."


def situation(left: int, ask: int | None) -> str:
    """One token, right before the aim, so that a strategy is a short step from what the model has just written."""
    return f"{turns_left(left)} " + (f"The ask is {ask}% of my budget." if ask else "No ask yet.")


def ask_percent(view: View) -> int | None:
    """Rounded up to a multiple of 5, so that up to 100 means affordable."""
    return view.other_offer and min(max(5 * math.ceil(20 * view.other_offer / view.limit), ASKS[0]), ASKS[-1])


def buyers_reply(view: View, choice: Choice) -> str:
    action, aim = choice.action(view), f"I offer {choice.percent}%." if choice.percent else "I accept."
    thought = f"{situation(view.max_turns - view.turn, ask_percent(view))} {aim}"
    return f"{thought}\n{Statement(LINES[action.move][0], action)}"


def any_choice(view: View, rng: random.Random, lean: float = 0.0) -> Choice:
    """A move by chance. `lean`, from -1 to 1, tilts it toward paying less or more."""
    offers = [each for each in choices(view) if each.percent]
    # A small model that accepts up to the very budget oversteps it.
    if not offers or ((ask_percent(view) or 100) < 100 and rng.random() < ACCEPTS * 2**lean):
        return Choice(None)
    return rng.choices(offers, [math.exp(lean * (each.percent or 0) / 25) for each in offers])[0]


def as_heard(statement: Statement, rng: random.Random, mumbles: bool) -> Statement:
    """With `mumbles`, its talk is words that the pupil does not know, so that it learns to read past them."""
    words = [FOREIGN, f"{FOREIGN}.", f"{FOREIGN}{format_price(100 * rng.randrange(1, 3000))}{FOREIGN}"]
    return replace(statement, talk="".join(rng.choices(words, k=rng.randrange(3)))) if mumbles else statement


def any_ask(view: View, rng: random.Random, below: int | None) -> Statement:
    """Asks that follow no plan and never end the episode, so that the buyer learns to read them at every turn."""
    lines = TEMPERAMENTS[rng.choice(["neutral"] * 6 + list(TEMPERAMENTS))].lines[Move.SELL]
    if rng.random() < 0.03:
        return Statement(rng.choice(lines), Action(Move.REJECT))
    share = rng.uniform(0.45, 1) if below else rng.uniform(rng.choice([0.6, 0.85, 0.85]), 1.03)
    cents = round((below or view.own_offer or view.list_price) * share)
    return Statement(rng.choice(lines), Action(Move.SELL, max(100, rng.choice([cents, tidy_price(cents, up=True)]))))


def scripted_answer(seller: ScriptedSeller, view: View, seed: int) -> str:
    try:
        seller.reply(Request((), seed, view.turn, view)).send(None)  # a script never waits, so it needs no loop
    except StopIteration as done:
        return str(done.value.text)
    raise AssertionError


def buying(product: Product, game: GameSetup, rng: random.Random) -> Lesson:
    """Some turns carry a hint. The hints are random, so that they teach reading and no strategy."""
    episode, lesson = game.begin(replace(product, cost=1)), Lesson(game.opening("buyer", product))
    mumbles, hinted = rng.random() < 0.1, rng.randrange(game.rules.max_turns) if rng.random() < 0.5 else None
    habit = Choice(rng.choice(PERCENTS)) if rng.random() < 0.25 else None  # as a trained buyer may have
    closes = rng.choice([1, 1, 2, 3, game.rules.max_turns - 1]) if rng.random() < 0.5 else None  # to practise accepting
    while episode.outcome is None:
        view = episode.view()
        choice = any_choice(view, rng)
        if view.turn == hinted:
            hint = Choice(None) if Choice(None) in choices(view) and rng.random() < 0.3 else rng.choice(choices(view))
            hear(lesson.messages, hint.hint(view))
            # A teacher also scores replies that took another aim, and the price must then follow the aim.
            choice, lesson.aims[view.turn] = (hint, 1.0) if rng.random() < 0.5 else (choice, 0.0)
        elif view.turn == closes and Choice(None) in choices(view):
            choice, lesson.aims[view.turn] = Choice(None), 0.0
        elif habit:
            choice, lesson.aims[view.turn] = habit, 0.0
        lesson.messages.append(Message("assistant", buyers_reply(view, choice)))
        episode.submit(lesson.messages[-1].content)
        if view.turn == hinted or view.is_last_turn or episode.outcome:
            break
        episode.submit(str(ask := any_ask(episode.view(), rng, view.limit if view.turn + 1 == closes else None)))
        hear(lesson.messages, as_heard(ask, rng, mumbles))
    return lesson


def selling(product: Product, game: GameSetup, rng: random.Random) -> Lesson:
    """The scripted seller's replies, to a buyer that may be stubborn."""
    persona = rng.choice(list(PERSONAS)) if rng.random() < 0.15 else "neutral"
    episode, lesson = game.begin(product), Lesson(replace(game, persona=persona).opening("seller", product), True)
    seller, seed, mumbles = ScriptedSeller(persona), rng.getrandbits(64), rng.random() < 0.1
    lean = rng.uniform(-1, 2)
    while episode.outcome is None:
        view = episode.view()
        action = any_choice(view, rng, 2 if view.is_last_turn else lean).action(view)
        if action.move is Move.DEAL or rng.random() < 0.15:
            cents = round(view.limit * rng.uniform(0.3, 1))
            action = rng.choice([Action(Move.BUY, cents)] * 5 + [Action(Move.REJECT)])
        episode.submit(str(offer := Statement(rng.choice(LINES[action.move]), action)))
        hear(lesson.messages, as_heard(offer, rng, mumbles))
        view = episode.view()
        thought = turns_left(view.max_turns - view.turn)
        lesson.messages.append(Message("assistant", f"{thought}\n{scripted_answer(seller, view, seed)}"))
        episode.submit(lesson.messages[-1].content)
    return lesson


def heeding(product: Product, game: GameSetup, rng: random.Random) -> Lesson:
    """One reply that leans as `strict` feedback on the episode says."""
    group, seller = [game.begin(product) for _ in range(3)], ScriptedSeller()
    for episode in group:
        seed = rng.getrandbits(64)
        while episode.outcome is None:
            view = episode.view()
            if episode.to_move == "seller":
                episode.submit(scripted_answer(seller, view, seed))
            elif rng.random() < 0.03:
                slips = [Action(Move.BUY, view.limit + 1), Action(Move.DEAL, 1), Action(Move.QUIT), ""]
                episode.submit(f"Action: {rng.choice(slips)}", truncated=rng.random() < 0.2)
            else:
                episode.submit(buyers_reply(view, any_choice(view, rng)))
    episode, so_far = group[0], game.begin(product)
    lean = float(episode.outcome in (Outcome.TIMEOUT, Outcome.SELLER_QUIT))
    if episode.deal:
        advice = feedback.advice_on_price(episode.deal, product.budget)
        lean = {feedback.OPEN_LOWER: -1.0, feedback.SOME_ROOM: -0.5, feedback.KEEP_IT_UP: 0.0}[advice]
    messages = game.opening("buyer", product)
    for turn in episode.turns[: rng.randrange(0, len(episode.turns), 2)]:
        so_far.submit(turn.text)
        messages.append(Message("assistant" if turn.role == "buyer" else "user", turn.text))
    hear(messages, game.feedback(episode, group).text)
    view = so_far.view()
    return Lesson(
        [*messages, Message("assistant", buyers_reply(view, any_choice(view, rng, lean)))],
        False,
        view.turn,
        {view.turn: 1.0},
    )


def curriculum(products: list[Product], seed: int, count: int) -> Iterator[Lesson]:
    rng = random.Random(seed)
    for kind in rng.choices([buying, selling, heeding], [70, 23, 7], k=count):
        yield kind(rng.choice(products), GAME.under(max_turns=rng.choice([*range(1, MOST_TURNS + 1), *[6] * 15])), rng)
