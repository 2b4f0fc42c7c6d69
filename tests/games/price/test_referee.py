import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CASES, LAMP, Parrot, lines, negotiate, play_out, price_game

from negotiation_trl.errors import InputError
from negotiation_trl.games.logs import to_record, verdict
from negotiation_trl.games.price.catalog.product import Product
from negotiation_trl.games.price.moves import read_reply
from negotiation_trl.games.registry import replay
from negotiation_trl.games.rules import Outcome
from negotiation_trl.protocols import ContextFull, Reply, Unavailable

FRAGMENTS = ["Action:", "\nAction: ", "\nTalk: ", "Thought:", "[BUY] ", "[SELL] ", "[DEAL] ", "[QUIT]", "[REJECT]", "$"]
FRAGMENTS += ["50", "60", "9" * 400, ".", ",", "(1x lamp_1)", "<think>", "</think>", "\n", "\ud800", "٣", "İ", "*"]
ANY_TEXT = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=8), max_size=12).map("".join)
PLAUSIBLE = st.builds(
    "Talk: {}\nAction: [{}] ${}".format,
    ANY_TEXT,
    st.sampled_from(["BUY", "SELL", "DEAL"]),
    st.sampled_from([30, 50, 90]),
)


@pytest.mark.parametrize("case", lines(CASES), ids=lambda case: case["name"])
def test_each_case_gets_its_verdict_and_keeps_its_secrets(case):
    def side(role):
        turns = (turn for turn in case["turns"] if turn["role"] == role)
        return Parrot([Reply(turn["text"], turn.get("truncated", False)) for turn in turns])

    buyer, seller = side("buyer"), side("seller")
    game = price_game(max_turns=case["max_turns"])
    played = play_out(buyer, seller, [Product.from_row(case["product"])], game)[0].environment.result

    for episode in (played, replay(case), replay(case | {"reader": 2})):
        assert verdict(episode) == pytest.approx({key: case[key] for key in ("outcome", "price", "reward")})
    heard = [request.messages[-1].content for request in buyer.requests[1:] + seller.requests]
    for secret in case.get("never_public", []):
        assert not any(secret in text for text in heard + [str(statement) for _, statement in played.public])


@settings(max_examples=80)
@given(*[st.lists(ANY_TEXT | PLAUSIBLE, min_size=1, max_size=6)] * 2, st.sampled_from(["resample", "lift"]))
def test_any_text_gives_an_outcome_that_its_log_reproduces(buyer, seller, below_cost):
    episode = play_out(Parrot(buyer), Parrot(seller), game=price_game(below_cost=below_cost))[0].environment.result
    assert episode.reward == -1 or 0 <= episode.reward <= 1
    assert replay(to_record(episode)) == episode
    for _, statement in episode.public:
        assert read_reply(str(statement), LAMP.codename).action == statement.action


@pytest.mark.parametrize("reply", ["[SELL] $35", "[DEAL] $30"])
def test_lift_turns_a_price_below_cost_into_an_ask_above_it(reply):
    episode = negotiate("[BUY] $30", reply, "[DEAL] $42", below_cost="lift")
    assert (episode.outcome, episode.deal, episode.resamples) == (Outcome.DEAL, 4200, 0)
    assert replay(to_record(episode)).deal == 4200


def test_the_seller_never_sees_its_discarded_reply():
    seller = Parrot(["Action: [SELL] $1", "Action: [SELL] $70"])
    play_out(Parrot(["Action: [BUY] $50", "Action: [BUY] $55", "Action: [QUIT]"]), seller)
    assert [message.content for message in seller.requests[-1].messages if message.role == "assistant"] == [
        "Action: [SELL] $70"
    ]


@pytest.mark.parametrize("side", ["buyer", "seller"])
@pytest.mark.parametrize(
    ("cause", "outcome", "reward"), [(ContextFull(), "context_full", 0.0), (Unavailable(), "unscored", None)]
)
def test_an_interrupted_player_ends_the_episode_and_replay_passes_that_on(side, cause, outcome, reward):
    players = {"buyer": Parrot(["Action: [BUY] $50"]), "seller": Parrot(["Action: [REJECT]"]), side: Parrot([cause])}
    episode = play_out(**players)[0].environment.result
    assert (
        verdict(episode) == verdict(replay(to_record(episode))) == {"outcome": outcome, "price": None, "reward": reward}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"reader": 3}, "Upgrade"),
        ({"turns": []}, "buyer's reply is missing"),
        ({"turns": [{"role": "seller", "text": ""}]}, "turn 1: it is the buyer's move"),
        ({"turns": [{"role": "buyer", "text": ""}] * 2}, "turn 2: the episode had already ended"),
        ({"turns": [{"role": "buyer", "text": None}]}, "needs a `role` and a `text`"),
        ({"max_turns": "six"}, "max_turns"),
    ],
)
def test_a_broken_log_line_is_refused_with_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        replay(lines(CASES)[0] | change)
