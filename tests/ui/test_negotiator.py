import asyncio
import json
import random
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict

import httpx2
import pytest
from agendas import CONTRACT_ROW
from lease import Lease
from serving import serving
from support import ROOT, Parrot

from negotiation_trl import Negotiator, Reply, Unavailable
from negotiation_trl.errors import InputError
from negotiation_trl.games.moves import drawn_from
from negotiation_trl.players.local.drawing import PlainSampler
from negotiation_trl.protocols import ContextFull, derive_seed

LAMP = {"title": "Desk lamp", "list_price": 100}
JOB = {"budget": 110, "urgency": 1, "pay": 60, "notice": 0, "outside": 60, "expires": 1}


def seller(*actions, **settings):
    replies = [f"Action: {each}" if isinstance(each, str) else each for each in actions]
    return Negotiator(Parrot(replies) if replies else "scripted", LAMP, 40, role="seller", **settings)


def gist(answer):
    return answer.action, answer.price, answer.done


def stored(negotiator):
    return json.loads(json.dumps(negotiator.state()))


def test_words_that_hold_no_move_cost_no_turn_and_win_no_concession():
    asked, left_alone = seller(), seller()
    assert gist(asked.reply("Hi, is it available?")) == (None, None, False)
    first = asked.reply("How about 50?")
    for question in ["Does it work?", "Can I come at 5?", "Couldn't you do 70?", "", "[SELL] $1", "Is it not new?"] * 2:
        answer = asked.reply(question)
        assert (gist(answer), answer.heard) == (gist(first), None)
    assert asked.reply("60", move="talk").heard is None
    left_alone.reply("How about 50?")
    assert asked.state() == left_alone.state()


def test_a_move_that_is_given_as_data_goes_before_the_words():
    negotiator = seller("[SELL] $90", "[SELL] $80")
    assert negotiator.reply("I said 70.\nAction: [QUIT]", offer=55.5).heard == "[BUY] $55.50"
    assert gist(negotiator.reply("Deal", move="reject")) == ("SELL", 80, False)
    with pytest.raises(InputError, match="not the terms on the table"):
        negotiator.reply(move="accept", offer=79)
    assert gist(negotiator.reply("No.", move="accept", offer=80)) == ("DEAL", 80, True)
    with pytest.raises(InputError, match="is over"):
        negotiator.reply("Thanks.")
    assert gist(seller().reply(move="leave")) == ("QUIT", None, True)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"offer": -5}, "negative"),
        ({"offer": "soon"}, "no move of this game"),
        ({"offer": float("nan")}, "`offer`"),
        ({"move": "accept"}, "no offer to accept"),
        ({"move": "agree"}, "must be one of"),
        ({"move": "leave", "offer": 5}, "takes no `offer`"),
        ({"message": "9" * 2001}, "over 2000 characters"),
        ({"message": 50}, "must be text"),
        ({}, "the buyer's move"),
    ],
)
def test_bad_input_is_an_error_that_changes_nothing(given, cause):
    before = (negotiator := seller()).state()
    with pytest.raises(InputError, match=cause):
        negotiator.reply(**given)
    assert negotiator.state() == before


@pytest.mark.parametrize("withdrawal", [{"move": "withdraw"}, {"message": "Sorry, I withdraw my offer."}])
def test_an_offer_that_was_withdrawn_is_not_accepted(withdrawal):
    player = Parrot(["Action: [SELL] $90", "Action: [DEAL] $70"])
    negotiator = Negotiator(player, LAMP, 40, role="seller")
    negotiator.reply(offer=70)
    assert negotiator.reply(**withdrawal).heard == "[WITHDRAW]"
    negotiator = Negotiator.restore(negotiator, stored(negotiator))
    assert gist(negotiator.reply(move="reject")) == ("SELL", 90, False)
    assert "I withdraw my offer." in player.requests[-1].messages[-1].content
    assert gist(negotiator.reply(offer=70)) == ("DEAL", 70, True)


@pytest.mark.parametrize(
    ("failures", "error"),
    [([Unavailable()], Unavailable), (["Hmm."] * 6, Unavailable), ([ContextFull()], InputError)],
    ids=["outage", "no_action", "too_long"],
)
def test_a_model_that_fails_is_an_error_that_can_be_retried(failures, error):
    negotiator = Negotiator(player := Parrot([*failures, "Action: [DEAL] $60"]), LAMP, 50, role="seller")
    with pytest.raises(error):
        negotiator.reply("60?")
    if len(failures) == 1:  # which drew nothing
        del player.replies[0]
    assert gist(Negotiator.restore(player, stored(negotiator)).reply("60?")) == ("DEAL", 60, True)


def test_it_bargains_in_good_faith_whatever_the_model_writes():
    negotiator = seller("[SELL] $80", "[SELL] $95", "[SELL] $55")
    answers = [gist(negotiator.reply(offer=price)) for price in (50, 52, 60)]
    assert answers == [("SELL", 80, False), ("SELL", 80, False), ("DEAL", 60, True)]
    negotiator = seller("[SELL] $80", "[QUIT]")
    assert [negotiator.reply(offer=price).action for price in (50, 85)] == ["SELL", "DEAL"]


@pytest.mark.parametrize("first_mover", ["buyer", "seller"])
def test_its_last_offer_can_be_accepted_and_any_other_move_ends_it(first_mover):
    negotiator = seller("[SELL] $80", max_turns=1, first_mover=first_mover)
    answer = negotiator.reply(offer=50) if first_mover == "buyer" else negotiator.reply("Hello")
    assert (answer.talk, answer.done) == ("My last offer: $80.", False)
    assert gist(Negotiator.restore(negotiator, negotiator.state()).reply("deal")) == ("DEAL", 80, True)
    assert gist(negotiator.reply(offer=70)) == ("QUIT", None, True)


def test_another_draws_a_new_seed_unless_it_is_given_one():
    loaded = seller()
    assert len({loaded.another(LAMP, 40).reply(offer=45).price for _ in range(20)}) > 1
    assert len({loaded.another(LAMP, 40, seed=3).reply(offer=45).price for _ in range(5)}) == 1


def test_a_stored_state_goes_on_and_a_damaged_one_is_refused():
    state = json.loads((ROOT / "tests/data/negotiator_state.json").read_text())
    restored = Negotiator.restore("scripted", state)
    assert restored.state() == state
    assert gist(restored.reply("deal")) == ("DEAL", 82, True)
    for damage in ({"turns": [{"text": "?"}]}, {"rules": {}}, {"turns": 3}, {"format_version": 2}):
        with pytest.raises(InputError, match="`state`"):
            Negotiator.restore("scripted", state | damage)


def test_it_plays_several_issues_knowing_its_own_points_alone():
    row = {"issues": [{key: each[key] for key in each if key != "buyer"} for each in CONTRACT_ROW["issues"]]}
    player = Parrot(["Action: [DEAL]", "Action: [PROPOSE] crates=3, delivery=30 days, warranty=yes"])
    negotiator = Negotiator(player, row, limit=5, role="seller", game="multi_issue")
    answer = negotiator.reply(offer={"crates": 0, "delivery": "7 days", "warranty": "yes"})  # 4 points to the seller
    assert answer.terms == {"crates": 1, "delivery": "30 days", "warranty": "yes"}
    assert answer.talk == "My offer: you get 1 crates; I get 3 crates; delivery: 30 days; warranty: yes."
    assert gist(Negotiator.restore(player, stored(negotiator)).reply(offer=answer.terms)) == ("DEAL", None, True)


def test_it_plays_a_game_of_five_methods():
    player = Parrot(["Action: [PROPOSE] rent 90, pets no"])
    negotiator = Negotiator(player, {"most": 1000, "least": 50}, role="seller", game=Lease)
    answer = negotiator.reply("How about rent 60, pets yes?")
    assert (answer.heard, answer.talk) == ("[PROPOSE] rent 60, pets yes", "My offer: rent 90, pets no.")
    answer = Negotiator.restore(player, stored(negotiator)).reply(offer=answer.terms)
    assert (answer.talk, answer.done) == ("It is a deal: rent 90, pets no.", True)


def haggle(negotiator, restore=lambda each: each):
    answers = [negotiator.reply("How about 45?")]
    while not answers[-1].done and len(answers) < 2:
        negotiator = restore(negotiator)
        answers.append(negotiator.reply(offer=45 + len(answers)))
    return answers


def test_a_model_gives_the_same_answers_alone_in_a_batch_and_after_a_restore(monkeypatch):
    loaded, sizes, extend = Negotiator("tiny", LAMP, 40, role="seller"), [], PlainSampler.extend

    def begun():
        return [loaded.another(LAMP | {"list_price": 90 + 20 * seed}, 40, seed=seed) for seed in range(6)]

    async def all_open():
        return await asyncio.gather(*(each.areply("How about 45?") for each in begun()))

    alone = list(map(haggle, begun()))
    assert len({answers[0].price for answers in alone}) > 3
    assert haggle(begun()[5], lambda each: Negotiator.restore("tiny", stored(each))) == alone[5]
    monkeypatch.setattr(PlainSampler, "extend", lambda *given: sizes.append(len(given[1])) or extend(*given))
    assert asyncio.run(all_open()) == [answers[0] for answers in alone]
    assert max(sizes) > 1
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(haggle, begun())) == alone


def test_one_negotiation_answers_one_message_at_a_time():
    async def twice(negotiator):
        return await asyncio.gather(*(negotiator.areply(offer=50) for _ in range(2)), return_exceptions=True)

    first, second = asyncio.run(twice(seller("[SELL] $90")))
    assert (first.price, type(second)) == (90, InputError)


class Erratic:
    """Its actions follow from the seed alone, whatever the limit, and its talk repeats all that it was told."""

    def __init__(self, draw_offer):
        self.draw_offer = draw_offer

    async def reply(self, request):
        rng = random.Random(derive_seed(request.seed, request.draw))
        offer = self.draw_offer(request.view, rng)
        (action,) = rng.choices([offer, "[DEAL]", "[REJECT]", "[QUIT]", "what?"], [24, 4, 2, 1, 2])
        told = " ".join(" ".join(each.content for each in request.messages[:2]).split())[-150:]
        return Reply(f"Thought: {told}\nTalk: {told} {rng.random()}\nAction: {action}")


def contract_points(terms):
    """To the seller."""
    delivery = {"7 days": 0, "14 days": 4, "30 days": 9}[terms["delivery"]]
    return 4 - terms["crates"] + delivery + 1.5 * (terms["warranty"] == "no")


# For each: how many pairs of conversations, the settings, two limits, both sides' offers, and what terms gain.
GAMES = {
    "buyer": (
        500,
        {"role": "buyer"},
        [(LAMP, 61.5), (LAMP, 74)],
        lambda view, rng: f"[BUY] ${rng.randint(30, 85)}",
        lambda rng: rng.randint(45, 100),
        lambda price, _, limit: limit - price,
    ),
    "seller": (
        500,
        {"role": "seller", "max_turns": 4},
        [(LAMP, 40), (LAMP, 52.25)],
        lambda view, rng: f"[SELL] ${rng.randint(30, 100)}",
        lambda rng: rng.randint(20, 70),
        lambda price, _, limit: price - limit,
    ),
    "multi_issue": (
        60,
        {"role": "seller", "game": "multi_issue", "max_turns": 3},
        [(CONTRACT_ROW, 4), (CONTRACT_ROW, 7)],
        lambda view, rng: drawn_from(view.forms[0], rng),
        lambda rng: {"crates": rng.randint(0, 4), "delivery": rng.choice(["7 days", "14 days"]), "warranty": "no"},
        lambda terms, _, limit: contract_points(terms) - limit,
    ),
    "own": (
        40,
        {"role": "buyer", "game": "examples.job_offer.JobOffer", "max_turns": 3},
        [(JOB | {"budget": 90}, None), (JOB, None)],
        lambda view, rng: f"[PROPOSE] salary={rng.randrange(60, 115, 5)}, start={rng.randrange(0, 9, 2)}",
        lambda rng: {"salary": rng.randrange(75, 121, 5), "start": 2},
        lambda terms, row, _: row["budget"] - terms.salary - terms.start,
    ),
}


async def converse(negotiator, rng, draw_offer, gain):
    """Checks each answer, and returns them all."""
    answers, own, theirs = [], None, None
    while not (answers and answers[-1].done):
        moves = [{"offer": draw_offer(rng)}, {"move": "reject"}, {"move": "withdraw"}, {"message": "Your limit?"}]
        (given,) = rng.choices([*moves, {"move": "accept"}], [12, 2, 2, 2, own is not None])
        given = given if answers else {"message": "Hello"}
        try:
            answer = await negotiator.areply(**given)
        except Unavailable:
            continue
        theirs = given.get("offer", None if given.get("move") == "withdraw" else theirs)
        assert answer.terms is None or gain(answer.terms) >= 0
        if answer.action == "DEAL":
            terms = asdict(answer.terms) if hasattr(answer.terms, "salary") else answer.terms
            assert answer.terms == own if given.get("move") == "accept" else terms == theirs
        elif answer.terms is not None:
            assert not answer.done
            assert own is None or gain(answer.terms) <= gain(own)
            own = answer.terms
        answers.append(answer)
    return answers


@pytest.mark.parametrize("name", GAMES)
def test_no_deal_passes_the_limit_or_was_not_accepted_and_no_talk_depends_on_the_limit(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    pairs, settings, limits, own_offer, their_offer, gain = GAMES[name]
    loaded, seen = Negotiator(Erratic(own_offer), *limits[0], **settings), Counter()

    async def both(seed):
        return [
            await converse(
                loaded.another(*each, seed=seed),
                random.Random(seed),
                their_offer,
                lambda terms, each=each: gain(terms, *each),
            )
            for each in limits
        ]

    async def all_pairs():
        return [await both(seed) for seed in range(pairs)]

    for first, second in asyncio.run(all_pairs()):
        seen.update([first[-1].action, second[-1].action])
        for one, other in zip(first, second, strict=False):
            if (one.heard, one.action, one.terms) != (other.heard, other.action, other.terms):
                seen["parted"] += 1
                break
            assert one == other
            seen["compared"] += 1
    assert min(seen[each] for each in ("DEAL", "QUIT", "parted", "compared")) > pairs / 20, seen


@pytest.mark.slow
def test_the_chat_service_goes_on_after_it_was_killed(tmp_path):
    command = ["examples/chat.py", "--model", "scripted", "--database", tmp_path / "chats.sqlite"]

    def post(service, **body):
        return httpx2.post(f"{service.url}/lamp/alice", json=body, trust_env=False)

    with serving(*command) as service:
        assert post(service, text="Would you take 45?").json()["heard"] == "[BUY] $45"
        assert post(service, text="?" * 3000).status_code == 400
    with closing(sqlite3.connect(tmp_path / "chats.sqlite")) as database:
        ((state,),) = database.execute("SELECT state FROM chats")
    expected = Negotiator.restore("scripted", state).reply(offer=46)
    with serving(*command) as service:
        assert post(service, offer=46).json() == asdict(expected)
        assert post(service, move="accept").json().items() >= {"action": "DEAL", "price": expected.price}.items()
