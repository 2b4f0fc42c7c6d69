"""Hosted models as they are. The errors have the shapes that each service documents, or that its users report."""

import asyncio
import random
import threading
import time
from email.utils import formatdate

import pytest
from hosts import billed, haggle, reopen, short_pauses, until  # noqa: F401
from stand_in import HANG_UP, completion, failure
from support import LAMP, lines, play_out

from negotiation_trl import evaluate
from negotiation_trl.errors import InputError
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.price.scripts import LinearBuyer
from negotiation_trl.players.outages import WAITS
from negotiation_trl.players.remote import RemotePlayer
from negotiation_trl.players.spec import PlayerSpec
from negotiation_trl.protocols import ContextFull, Message, Request, Unavailable

FEW = [product.to_row() for product in demo_products(5)]
PASSING = [
    *map(failure, [408, 409, 429, 500, 502, 503]),
    *[HANG_UP, (200, b"<html>"), (200, b'{"choices": [{"mess'), (200, {"choices": []}), (200, []), completion(5)],
    *(completion("Half a", reason) for reason in ("error", "aborted", "insufficient_system_resource")),
    (200, {"error": {"code": 502, "message": "Provider returned error"}}),
    (200, {"choices": [{"message": {"content": "Half a"}, "error": {"code": 429, "message": "Slow down"}}]}),
]
MODERATED = {"code": 403, "message": "No.", "metadata": {"reasons": ["harassment"], "flagged_input": "You fool"}}


def connect(server, **settings):
    return RemotePlayer(PlayerSpec.parse({"name": server.url, **settings}), 0.7, 50, is_opponent=True)


def ask(player, text="Hello."):
    return asyncio.run(player.reply(Request((Message("user", text),), seed=0, draw=0)))


def logs(episodes):
    return [(each.environment.result.outcome, each.environment.result.turns) for each in episodes]


@pytest.mark.parametrize("fault", PASSING, ids=range(len(PASSING)))
def test_an_outage_of_any_kind_costs_no_episode_and_is_announced_once(server, caplog, fault):
    server.answer, player = haggle, connect(server)
    expected = logs(play_out(LinearBuyer(), player, [LAMP] * 3))
    server.queue = [fault] * 40
    assert logs(play_out(LinearBuyer(), player, [LAMP] * 3)) == expected
    assert (caplog.text.count("Waiting for up to 600 s"), caplog.text.count("answers again")) == (1, 1)
    assert player.usage.total()["failed_requests"] == 40


def test_a_server_that_is_restarted_is_waited_for(server):
    player = connect(server)
    server.stop()
    threading.Thread(target=lambda: (until(lambda: WAITS.reason), reopen(server))).start()
    assert ask(player).text == "Action: [REJECT]"
    assert WAITS.reason is None


@pytest.mark.parametrize(
    "fault", [failure(503), failure(404), failure(400), failure(429, headers={"Retry-After": 999})]
)
def test_an_outage_that_lasts_stops_the_run_without_a_wait_for_each_request(server, fault):
    player = connect(server, outage_timeout=0.2, concurrency=1)
    ask(player)
    server.answer = lambda body: fault
    with pytest.raises(InputError, match=rf"0.2 s of `outage_timeout` \(HTTP {fault[0]}"):
        play_out(LinearBuyer(), player, [LAMP] * 200)
    assert len(server.bodies) < 100


@pytest.mark.parametrize("fault", [failure(500), failure(400), failure(403), HANG_UP])
def test_a_request_that_fails_while_others_work_costs_its_own_episode_and_no_wait(server, caplog, fault):
    server.answer = lambda body: fault if body["messages"][0]["content"] == "Poison" else completion("Hi")
    player = connect(server)
    ask(player)
    with pytest.raises(Unavailable):
        ask(player, "Poison")
    assert "Waiting" not in caplog.text


def test_a_server_that_fails_a_third_of_all_requests_costs_no_episode(server):
    luck = random.Random(0)
    server.answer = lambda body: failure(500) if luck.random() < 1 / 3 else haggle(body)
    episodes = play_out(LinearBuyer(), connect(server, concurrency=1), [LAMP] * 20)
    assert None not in [each.environment.result.reward for each in episodes]


@pytest.mark.parametrize("header", ["30", "date"])
def test_retry_after_is_honoured(server, monkeypatch, header):
    pauses = []
    monkeypatch.setattr(
        "negotiation_trl.players.outages.Patience._pause", lambda _, seconds, *__: pauses.append(seconds)
    )
    value = formatdate(time.time() + 30, usegmt=True) if header == "date" else header
    server.queue = [failure(429, headers={"Retry-After": value})]
    ask(connect(server))
    assert pauses == [pytest.approx(30, abs=5)]


def like_openai(name):
    return 400, {"error": {"message": f"Unsupported value: '{name}'", "param": name, "code": "unsupported_value"}}


def like_gemini(name):
    return 400, [{"error": {"code": 400, "message": f'Unknown name "{name}": Cannot find field.'}}]


def like_fastapi(name):
    return 422, {"detail": [{"input": {"said": "seed temperature max_tokens"}, "loc": ["body", name]}]}


def like_openrouter(name):
    return 200, {"error": {"code": 400, "message": "Provider returned error", "metadata": {"raw": f"no {name}"}}}


@pytest.mark.parametrize("refuse", [like_openai, like_gemini, like_fastapi, like_openrouter])
@pytest.mark.parametrize("refused", [["temperature"], ["seed"], ["seed", "temperature", "top_k"]])
def test_a_refused_field_is_dropped_and_said_once(server, caplog, tmp_path, refuse, refused):
    server.answer = lambda body: next((refuse(name) for name in refused if name in body), None) or haggle(body)
    result = evaluate(
        "scripted", {"name": server.url, "extra_body": {"top_k": 5}}, FEW[:1], episodes=2, output_dir=tmp_path
    )
    assert (result["unscored"], result["usage"]["seller"]["dropped_fields"]) == (0, refused)
    assert {"model", "messages", "seed", "temperature", "top_k", "max_tokens"} - set(server.bodies[-1]) == set(refused)
    assert [caplog.text.count(f"refuses `{name}`") for name in refused] == [1] * len(refused)


def test_a_field_that_an_error_names_by_chance_stays(server):
    server.queue, player = [failure(400, "Cannot sell bird seed")] * 2, connect(server)
    with pytest.raises(Unavailable):
        ask(player)
    ask(player)
    assert "seed" in server.bodies[-1]


THINKING = [
    completion("", "length"),
    completion("<think>Well", "length"),
    completion("Act", "length", reasoning_content="Well"),
    billed(completion("Act", "length"), completion_tokens_details={"reasoning_tokens": 49}),
    billed(completion("Act", "length"), total_tokens=150),
    failure(400, "Could not finish the message because max_tokens or model output limit was reached."),
]


@pytest.mark.parametrize("cut_off", THINKING, ids=range(len(THINKING)))
def test_a_reasoning_model_is_given_room_unless_the_user_has_set_the_limit(server, caplog, cut_off):
    server.answer = lambda body: cut_off if body["max_tokens"] < 2000 else completion("Hi")
    player = connect(server)
    assert [ask(player).text, ask(player).text] == ["Hi", "Hi"]
    assert [body["max_tokens"] for body in server.bodies] == [50, 25_050, 25_050]
    assert caplog.text.count("while reasoning") == 1
    assert ask(connect(server, max_tokens=50)).truncated


def test_an_opponent_whose_every_reply_is_cut_off_is_not_asked_for_long(server, tmp_path):
    server.answer = lambda body: completion("Well, let me", "length")
    with pytest.raises(InputError, match=r"cut off at 4000 tokens. Raise its `max_tokens`"):
        evaluate("scripted", server.url, FEW, output_dir=tmp_path)
    assert len(server.bodies) <= 60  # of 120


@pytest.mark.parametrize("reason", ["length", "MAX_TOKENS", "model_length"])
def test_a_reply_that_ran_out_of_tokens_is_truncated(server, reason):
    server.answer = lambda body: completion("Action: [SELL] $1", reason)
    assert ask(connect(server)).truncated


def test_gemini_s_word_for_a_long_prompt_is_understood(server):
    said = "The input token count (34000) exceeds the maximum number of tokens allowed (32768)."
    server.answer = lambda body: (400, [{"error": {"code": 400, "message": said}}])
    with pytest.raises(ContextFull):
        ask(connect(server))


@pytest.mark.parametrize(
    "answer",
    [
        (403, {"error": MODERATED}),
        (200, {"error": MODERATED}),
        *(completion("Action: [SELL] $1", reason) for reason in ("content_filter: RECITATION", "SAFETY", "refusal")),
        (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT", "index": 0}]}),
    ],
)
def test_moderation_costs_an_episode_and_is_not_asked_again(server, answer):
    server.queue = [answer]
    with pytest.raises(Unavailable, match="moderation"):
        ask(connect(server))
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((400, [{"error": {"code": 400, "message": "API key not valid. Please pass a valid API key."}}]), "the key"),
        ((200, {"error": {"code": 401, "message": "No auth credentials found"}}), "refused the key"),
        (failure(403, "Key limit exceeded"), "refused the key"),
        (failure(402), "out of credit"),
        (failure(400, "Your credit balance is too low to access the Anthropic API."), "out of credit"),
        (failure(400, "You have reached your specified workspace API usage limits."), "out of credit"),
        ((429, {"error": {"message": "You exceeded your quota", "code": "insufficient_quota"}}), "out of credit"),
    ],
)
def test_a_bad_key_or_an_empty_account_stops_the_run_with_no_wait(server, answer, message):
    server.answer = lambda body: answer
    with pytest.raises(InputError, match=message):
        ask(connect(server))
    assert len(server.bodies) == 1


def test_a_key_that_may_not_list_models_is_judged_by_a_chat(server):
    server.models = failure(401, "Missing scopes: api.model.read")
    assert ask(connect(server, name=f"{server.url}#big")).text
    server.answer = lambda body: failure(401)
    with pytest.raises(InputError, match="refused the key"):
        connect(server, name=f"{server.url}#big")


def test_an_evaluation_counts_what_the_server_counted(server, tmp_path):
    server.answer = lambda body: billed(haggle(body), 100, 7, completion_tokens_details={"reasoning_tokens": 3})
    server.queue = [failure(500)]
    usage = evaluate("scripted", server.url, FEW[:1], output_dir=tmp_path)["usage"]
    count = len(server.bodies) - 1
    tokens = {"prompt_tokens": 100, "completion_tokens": 7, "reasoning_tokens": 3, "total_tokens": 107}
    expected = {"requests": 1, **tokens}
    assert usage == {
        "seller": {k: v * count for k, v in expected.items()} | {"failed_requests": 1, "dropped_fields": []}
    }


@pytest.mark.parametrize(("name", "limit", "most"), [("max_requests", 25, 25), ("max_total_tokens", 107 * 25, 28)])
def test_a_limit_stops_an_evaluation_until_it_is_raised(server, tmp_path, name, limit, most):
    def run(folder, **limits):
        return evaluate("scripted", {"name": server.url, **limits}, FEW, batch_size=4, output_dir=tmp_path / folder)

    server.answer = haggle
    for _ in range(2):
        with pytest.raises(InputError, match=f"used up its `{name}`"):
            run("limited", **{name: limit})
        assert 25 <= len(server.bodies) <= most
    resumed, asked = run("limited", **{name: 10**6}), len(server.bodies)
    assert resumed["usage"]["seller"]["requests"] == asked
    assert resumed["metrics"] == run("whole")["metrics"]


def test_a_limit_on_tokens_that_cannot_be_counted_is_refused(server):
    server.answer = lambda body: (200, {"choices": completion("Hi")[1]["choices"]})
    with pytest.raises(InputError, match="sends no `usage`"):
        ask(connect(server, max_total_tokens=1000))


def test_an_evaluation_that_is_run_again_plays_its_unscored_episodes_and_no_others(server, tmp_path):
    def run(folder):
        return evaluate("scripted", server.url, FEW[:3], batch_size=3, output_dir=tmp_path / folder)

    server.answer = haggle
    whole = run("whole")
    server.answer = lambda body: (403, {"error": MODERATED}) if FEW[1]["title"] in str(body) else haggle(body)
    assert run("again")["unscored"] == 4
    server.answer = haggle
    server.bodies.clear()
    assert run("again")["metrics"] == whole["metrics"]
    assert all(FEW[1]["title"] in str(body) for body in server.bodies)
    assert lines(tmp_path / "again/episodes.jsonl") == lines(tmp_path / "whole/episodes.jsonl")


@pytest.mark.parametrize("hosted", [False, True])
def test_a_limited_evaluation_is_the_beginning_of_the_whole_one(server, tmp_path, hosted):
    def run(folder, **limit):
        return evaluate(
            "scripted", server.url if hosted else "scripted", FEW[:3], output_dir=tmp_path / folder, **limit
        )

    server.answer = haggle
    assert run("tried", limit=2)["episodes"] == 8
    assert run("tried") == run("whole")
    for log in ("episodes.jsonl", "baselines.jsonl"):
        assert lines(tmp_path / "tried" / log) == lines(tmp_path / "whole" / log)
    with pytest.raises(InputError, match="holds another evaluation"):
        run("tried", limit=2)
    with pytest.raises(InputError, match="`limit` is 0"):
        run("none", limit=0)
