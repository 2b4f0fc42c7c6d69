import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hosts import short_pauses, until  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st
from serving import free_port
from support import Parrot

from negotiation_trl import HttpClient, Reply, json_action
from negotiation_trl.environments.hosted import HostedEnvironment
from negotiation_trl.errors import InputError
from negotiation_trl.players.outages import WAITS
from negotiation_trl.protocols import Conversation
from negotiation_trl.rollout.episodes import Episode, play


class Handler(BaseHTTPRequestHandler):
    """Pays each action's `n`, for two steps. An action may ask for a fault."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.seen.append((self.path, body))
            status, answer = self.decide(server, body)
        if status == "hang":
            server.released.wait(30)
        elif status != "drop":
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.send_header("Set-Cookie", f"session={body['session_id']}")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def decide(self, server, body):
        sessions, session = server.sessions, body["session_id"]
        if self.headers["X-Key"] != server.key or self.headers["Cookie"]:  # which might be another session's
            return 401, {}
        if self.path == "/reset":
            if server.failing or body["task"] == "poison":
                server.failing = max(server.failing - 1, 0)
                return 500, {}
            if len(sessions) >= server.capacity:
                return 429, {}
            sessions[f"own-{session}"] = 0
            return 200, {"session_id": f"own-{session}", "observation": {"task": body["task"], "feedback": "Psst."}}
        if self.path == "/close":
            sessions.pop(session)
            return 200, {}
        if fault := body["action"].get("fault"):
            return fault, {"detail": "n is missing"}
        sessions[session] += 1
        done = sessions[session] == 2 and bool(sessions.pop(session))
        return 200, {"observation": "More.", "reward": body["action"].get("n"), "done": done}

    def log_message(self, *args):
        pass


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 64})(("127.0.0.1", 0), Handler)
    vars(server).update(seen=[], sessions={}, capacity=99, key=None, lock=threading.Lock(), released=threading.Event())
    server.failing = 0
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


def play_against(client, *replies, count=1):
    tables = [HostedEnvironment(client, {"task": "sum"}, 7, 6) for _ in range(count)]
    play([Episode(table, Conversation(Parrot(list(replies)), 0)) for table in tables])
    return [table.result for table in tables]


def sent(service, route):
    return [body for path, body in service.seen if path == route]


def test_an_episode_keeps_its_session_and_sums_its_rewards(service):
    (result,) = play_against(HttpClient(service.url), '{"n": 1}', '<think>{"n": 9}</think>```json\n{"n": 2}\n```')
    assert (result.reward, result.step_rewards, result.outcome) == (3, [1, 2], "done")
    assert result.messages[0]["content"] == '{"task": "sum"}'  # without the feedback, which is the teacher's
    assert result.feedback == "Psst."
    (reset,) = sent(service, "/reset")
    assert (reset["task"], reset["seed"]) == ("sum", 7)
    assert {step["session_id"] for step in sent(service, "/step")} == {f"own-{reset['session_id']}"}


def test_more_episodes_than_the_server_takes_wait_their_turn(service):
    service.capacity = 2
    assert [each.reward for each in play_against(HttpClient(service.url), '{"n": 1}', count=9)] == [2] * 9
    assert len(sent(service, "/reset")) > 9


def test_max_sessions_is_never_passed(service):
    service.capacity = 2
    play_against(HttpClient(service.url, max_sessions=2), '{"n": 1}', count=6)
    assert len(sent(service, "/reset")) == 6


@pytest.mark.parametrize("fault", ["drop", "hang", 500, 503, 307])
def test_a_failed_step_is_unscored_and_never_sent_again(service, fault):
    (result,) = play_against(HttpClient(service.url, timeout=2), '{"n": 1}', json.dumps({"fault": fault}))
    assert (result.outcome, result.reward) == ("unscored", None)
    assert [path for path, _ in service.seen] == ["/reset", "/step", "/step", "/close"]


def test_an_answer_past_the_limit_is_unscored(service, monkeypatch):
    monkeypatch.setattr("negotiation_trl.environments.clients.MOST_BYTES", 200)
    (result,) = play_against(HttpClient(service.url), json.dumps({"n": 10**300}))
    assert (result.outcome, result.reward) == ("unscored", None)


def test_an_episode_that_was_never_paid_is_unscored(service):
    assert play_against(HttpClient(service.url), "{}")[0].reward is None


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [("Two, I think.", "unreadable"), ('{"fault": 422}', "unreadable"), (Reply('{"n": 1}', True), "truncated")],
)
def test_a_reply_with_no_valid_action_is_an_outcome(service, reply, outcome):
    (result,) = play_against(HttpClient(service.url, unreadable_reward=-0.5), reply)
    assert (result.outcome, result.reward) == (outcome, -0.5)
    assert not service.sessions


def test_the_users_functions_translate_and_cannot_be_crashed_by_a_reply(service):
    client = HttpClient(service.url, to_messages=lambda seen: f"Seen: {seen}", to_action=lambda text: {"n": int(text)})
    (result,) = play_against(client, "<think>Hm.</think> 4", "four")
    assert (result.messages[2]["content"], result.step_rewards) == ("Seen: More.", [4, -1])


def test_a_server_that_is_not_there_or_refuses_access_stops_the_run(service):
    with pytest.raises(InputError, match="Cannot reach"):
        play_against(HttpClient(f"http://127.0.0.1:{free_port()}"), "{}")
    service.key = "sesame"
    with pytest.raises(InputError, match="Check `headers`"):
        play_against(HttpClient(service.url), "{}")
    assert play_against(HttpClient(service.url, headers={"X-Key": "sesame"}), '{"n": 1}')[0].reward == 2


def test_an_outage_is_waited_out_and_a_row_that_always_fails_is_not(service, caplog):
    client = HttpClient(service.url)
    play_against(client, '{"n": 1}')
    service.failing = 30
    assert [each.reward for each in play_against(client, '{"n": 1}', count=3)] == [2] * 3
    assert caplog.text.count("Waiting for up to 600 s") == 1
    poisoned = HostedEnvironment(client, {"task": "poison"}, 7, 6)
    play([Episode(poisoned, Conversation(Parrot(["{}"]), 0))])
    assert (poisoned.result.outcome, service.sessions) == ("unscored", {})


def test_an_action_that_reached_nobody_is_sent_once_the_server_is_back(service):
    def come_back():
        until(lambda: WAITS.reason)
        service.socket = socket.create_server(service.server_address)
        service.serve_forever(0.01)

    def to_action(text):
        if len(service.seen) == 1:
            service.shutdown()
            service.server_close()
            threading.Thread(target=come_back, daemon=True).start()
        return {"n": 1}

    assert play_against(HttpClient(service.url, to_action=to_action), "Go.")[0].reward == 2
    assert len(sent(service, "/step")) == 2


def test_a_server_that_stays_full_stops_the_run(service):
    service.capacity = 0
    with pytest.raises(InputError, match="stayed full"):
        play_against(HttpClient(service.url, outage_timeout=0.25), "{}")


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://localhost", "http://me:secret@localhost"])
def test_a_wrong_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError, match="URL") as error:
        HttpClient(url)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ('Sure: {"a": {"b": 1}}. Done.', {"a": {"b": 1}}),
        ('Use {braces}:\r\n```json\r\n{"a": "```"}\r\n```\r\n', {"a": "```"}),
        ('```{"a": 1}```', {"a": 1}),
        ('{"a": 0}</think>{"a": 1}', {"a": 1}),
        ('<think>{"a": 1}', None),
        ('{"a": 1} {"a": 2}', None),
        ('{"a": NaN}', None),
        ('{"a": 1e999}', None),
        ('{"a": "\\ud800"}', None),
        ('{"a":' * 100 + "1" + "}" * 100, None),
        ('{"a":' * 100_000 + "}", None),
        ('{"a": ' + "9" * 5000 + "}", None),
        ("[1]", None),
    ],
    ids=range(13),
)
def test_json_actions(reply, action):
    assert json_action(reply) == action


@given(st.lists(st.sampled_from(["{", "}", '"a"', ":", "1", "```", "\n", "<think>", "</think>", "[", "]", ","])))
def test_any_text_gives_an_object_or_none(pieces):
    assert isinstance(json_action("".join(pieces)), dict | None)
