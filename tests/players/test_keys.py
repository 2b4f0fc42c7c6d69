"""A secret goes only where the user sent it."""

import httpx2
import pytest
from stand_in import failure

from negotiation_trl.errors import InputError
from negotiation_trl.players.endpoint import Endpoint, HostError
from negotiation_trl.players.remote import RemotePlayer
from negotiation_trl.players.spec import PlayerSpec

ACCOUNT = {"secret-org", "secret-project", "secret-custom"}


@pytest.fixture(autouse=True)
def _secrets(server, monkeypatch):
    variables = {"OPENAI_API_KEY": "key", "OPENAI_ORG_ID": "org", "OPENAI_PROJECT_ID": "project", "HOST_KEY": "own"}
    for name, value in (variables | {"OPENAI_ADMIN_KEY": "admin"}).items():
        monkeypatch.setenv(name, f"secret-{value}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: secret-custom\nAuthorization: Bearer secret-overridden")


@pytest.mark.parametrize(
    ("url", "api_key_env", "told"),
    [
        ("https://api.openai.com", None, {"Bearer secret-key", *ACCOUNT}),
        ("https://eu.api.openai.com/v1", "HOST_KEY", {"Bearer secret-own", *ACCOUNT}),
        ("https://gateway.invalid", "OPENAI_API_KEY", {"Bearer secret-key", *ACCOUNT}),
        ("https://other.invalid", "HOST_KEY", {"Bearer secret-own"}),
        ("https://other.invalid", None, set()),
        ("http://api.openai.com", None, set()),
        ("https://api.openai.com.other.invalid", None, set()),
        ("https://other.invalid/api.openai.com/v1", None, set()),
    ],
)
def test_a_host_is_told_only_what_is_meant_for_it(monkeypatch, url, api_key_env, told):
    requests = []

    def answer(transport, request):  # in place of the network
        requests.append(request)
        return httpx2.Response(200, json={"data": [{"id": "m"}]})

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", answer)
    assert Endpoint(PlayerSpec(url, api_key_env=api_key_env)).models() == ["m"]
    assert {value for value in requests[0].headers.values() if "secret" in value} == told


@pytest.mark.parametrize("api_key_env", ["OPENAI_API_KEY", "HOST_KEY"])
def test_a_redirect_takes_no_secret_to_another_host(server, api_key_env):
    elsewhere = type(server)()
    server.models = 307, {}, {"Location": f"{elsewhere.url}/v1/models"}
    try:
        Endpoint(PlayerSpec(server.url, api_key_env=api_key_env)).models()
    except HostError as error:
        assert (error.status, api_key_env) == (307, "OPENAI_API_KEY")  # noqa: PT017
    finally:
        elsewhere.stop()
    assert "secret" in server.headers[0]
    assert "secret" not in "".join(elsewhere.headers)


@pytest.mark.parametrize("model", ["", "#big"])
def test_a_host_that_wants_a_key_is_answered_with_the_way_to_give_one(server, model):
    server.models, server.answer = failure(401), lambda body: failure(401)
    with pytest.raises(InputError, match=r'HTTP 401.*OpenAI alone.*"api_key_env": "MY_KEY"'):
        RemotePlayer(PlayerSpec(server.url + model), 0.7, 50)
    assert "secret" not in "".join(server.headers)
