"""The rules mirrored, with the seller as the side that is scored."""

from dataclasses import replace

import pytest
from support import LAMP, Parrot, lines, negotiate, play_out, price_game

from negotiation_trl import Reply, evaluate
from negotiation_trl.errors import InputError
from negotiation_trl.evaluation.compare import compare
from negotiation_trl.games.feedback import write_feedback
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.registry import replay
from negotiation_trl.games.rules import Slip, outcomes_of

SELLING = price_game(role="seller")


@pytest.mark.parametrize(
    ("actions", "outcome", "reward"),
    [
        (["[BUY] $50", "[DEAL] $50"], "deal", 0.25),
        (["[BUY] $50", "[SELL] $70", "[DEAL] $70"], "deal", 0.75),
        (["[BUY] $30", "[DEAL] $30"], "seller_below_cost", -1),
        (["[BUY] $50", "[SELL] $39.99"], "seller_below_cost", -1),
        (["[BUY] $50", "[DEAL] $60"], "seller_bad_deal", -1),
        (["[BUY] $50", "[BUY] $60"], "seller_format", -1),
        (["[BUY] $80.01", "Hm.", "[BUY] $80", "[DEAL] $80"], "deal", 1),
        (["[BUY] $50", "[SELL] $90", *["[DEAL] $90"] * 6], "buyer_fault", 0),
        (["[BUY] $50", "[REJECT]"] * 6, "timeout", 0),
    ],
)
def test_verdicts(actions, outcome, reward):
    episode = negotiate(*actions, role="seller")
    assert (episode.outcome.value, episode.reward) == (outcome, reward)
    assert replay(to_record(episode)).reward == reward


@pytest.mark.parametrize("outcome", outcomes_of("seller", Slip.PAST_LIMIT))
def test_every_outcome_has_feedback_and_only_the_oracles_tells_the_budget(outcome):
    episode = negotiate("[BUY] $50", "[DEAL] $50", role="seller")
    if outcome.value != "deal":
        episode = replace(SELLING.begin(LAMP), outcome=outcome)
    assert write_feedback(episode, []).text.endswith("write the seller's next reply.")
    assert ["$80" in write_feedback(episode, [], oracle).text for oracle in (False, True)] == [False, True]


def test_the_buyer_opens_and_neither_side_hears_the_others_secret():
    seller, buyer = Parrot(["Action: [DEAL] $50"]), Parrot(["Thought: I have $80.\nAction: [BUY] $50"])
    play_out(seller, buyer, game=SELLING)
    heard = [" ".join(message.content for message in each.requests[0].messages) for each in (seller, buyer)]
    assert "\n\nAction: [BUY] $50" in heard[0]
    assert [("$40" in text, "$80" in text) for text in heard] == [(True, False), (False, True)]


def test_a_seller_trains_even_where_the_buyer_leaves_at_once(make_trainer):
    class Fickle:
        async def reply(self, request):
            offer = f"[BUY] ${request.view.limit // 100}"
            return Reply(f"Action: {offer if request.seed % 3 else '[QUIT]'}")

    trainer = make_trainer(role="seller", opponent=Fickle(), per_device_train_batch_size=16, turn_cost=0.1)
    trainer.train()
    episodes, (metrics,) = (lines(f"{trainer.args.output_dir}/{name}.jsonl") for name in ("episodes", "metrics"))
    assert {len(each["turns"]) == 1 for each in episodes} == {True, False}
    assert [replay(each).reward for each in episodes] == [each["reward"] for each in episodes]
    assert metrics["grad_norm"] > 0
    assert {"seller_error_rate", "buyer_resamples", "outcome/buyer_fault"} <= set(metrics)
    assert "outcome/seller_fault" not in metrics


def test_sellers_are_evaluated_and_compared_against_one_buyer(tmp_path):
    def run(name, buyer, seller, role):
        return evaluate(buyer, seller, "demo", role=role, episodes=1, limit=32, output_dir=tmp_path / name)["metrics"]

    selling, buying = run("a", "scripted", "scripted", "seller"), run("b", "scripted", "scripted", "buyer")
    assert selling["bargained_ratio"]["mean"] == pytest.approx(1 - buying["bargained_ratio"]["mean"])
    run("c", "scripted", "scripted:unyielding", "seller")
    assert compare([tmp_path / "a", tmp_path / "c"]).evaluations[1].difference["deal_rate"]["high"] < 0
    run("d", "scripted:naive", "scripted", "seller")
    with pytest.raises(InputError, match="their buyers"):
        compare([tmp_path / "a", tmp_path / "d"])
