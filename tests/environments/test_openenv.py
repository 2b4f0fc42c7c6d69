"""Through real OpenEnv server processes."""

import httpx2
import pytest
from serving import serving
from stand_in import completion, failure
from support import Parrot, lines, price_game, run_command
from transformers import TrainerCallback

from negotiation_trl import OpenEnvClient, Reply, Unavailable, load_catalog
from negotiation_trl.environments.hosted import HostedEnvironment
from negotiation_trl.errors import InputError
from negotiation_trl.games.environment import GameEnvironment
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.price.catalog.loading import read_products
from negotiation_trl.games.price.scripts import MediocreBuyer, ScriptedSeller
from negotiation_trl.games.registry import replay
from negotiation_trl.players.folders import read_record
from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.protocols import Conversation
from negotiation_trl.rollout.episodes import Episode, play

pytestmark = pytest.mark.slow
SERVE = ["-m", "negotiation_trl", "serve", "--catalog", "demo"]
GAME = [*SERVE, "--seller", "scripted", "--prompts", "tiny", "--max-sessions", 5]


@pytest.fixture(scope="module")
def game():
    with serving(*GAME) as process:
        yield process


def client(url, **options):
    return OpenEnvClient(url, **{"to_action": lambda reply: {"text": reply}} | options)


def session(url):
    from openenv.core import GenericEnvClient

    return GenericEnvClient(url).sync()


def test_the_served_game_gives_the_verdicts_and_the_messages_of_the_game_in_process(game):
    products, rules = read_products("demo")[:24], price_game(prompts=read_record("tiny").prompts)
    slips = [["Hm."], ["Action: [BUY] $999999"], ["Action: [DEAL] $0.01"], ["Action: [REJECT]"], ["Action: [QUIT]"]]
    buyers = [*map(Parrot, slips), *[MediocreBuyer()] * 19]
    local = [
        Episode(GameEnvironment(rules, product, ScriptedSeller(), seed), Conversation(buyer, seed))
        for seed, (product, buyer) in enumerate(zip(products, buyers, strict=True))
    ]
    play(local)
    remote = client(game.url)  # with more episodes than the server has sessions
    served = [
        Episode(HostedEnvironment(remote, product.to_row(), seed, 6), Conversation(Parrot(episode.replies), 0))
        for seed, (product, episode) in enumerate(zip(products, local, strict=True))
    ]
    play(served)
    for here, there in zip(local, served, strict=True):
        verdict = here.environment.result.outcome.value, here.environment.result.reward
        assert (there.environment.result.outcome, there.environment.result.reward) == verdict
        assert there.transcript() == here.transcript()
    assert len({each.environment.result.outcome for each in local}) >= 6


def test_a_client_learns_no_secret_until_the_episode_ends(server):
    product = next(each for each in read_products("demo") if each.cost % 100 and each.mutual_interest)
    cost = f"{product.cost / 100:.2f}"
    replies = ["Talk: DISCARDED\nAction: [SELL] $0.01", f"Thought: PRIVATE {cost}\nAction: [SELL] $99999"]
    server.queue += map(completion, replies)
    with serving(*SERVE, "--seller", server.url) as game, session(game.url) as table:
        seen = [table.reset(codename=product.codename), table.step({"text": "Action: [BUY] $1"}), table.state()]
        last = table.step({"text": "Action: [QUIT]"})
        with pytest.raises(RuntimeError, match="Reset first"):
            table.step({"text": "Action: [QUIT]"})
        with pytest.raises(RuntimeError, match="codename 'nothing'"):
            table.reset(codename="nothing")
    assert "99999" in repr(seen).replace(",", "")
    for secret in (cost.rstrip("0"), "PRIVATE", "DISCARDED"):
        assert secret not in repr(seen)
        assert secret in repr(last)
    assert to_record(replay(last.observation["episode"])) == last.observation["episode"]


def test_an_action_that_the_server_finds_invalid_is_the_models_error(game):
    table = HostedEnvironment(OpenEnvClient(game.url), {}, 1, 6)
    play([Episode(table, Conversation(Parrot(['{"words": "Hello."}']), 0))])
    assert (table.result.outcome, table.result.reward) == ("unreadable", -1)


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("reset", '{"codenme": "lamp"}', 400, "Did you mean `codename`"),
        ("reset", '{"codename": "nothing"}', 400, "codename 'nothing'"),
        ("reset", '{"codename": ["\\ud83d"]}', 400, "no product here"),
        ("reset", '{"list_price": 5}', 400, "its own catalogue"),
        ("reset", '{"session_id": "a"}', 400, "OpenEnvClient"),
        ("reset", '{"seed": NaN}', 422, "seed"),
        ("reset", "{", 422, "JSON"),
        ("step", '{"action": {"text": "Hello"}}', 400, "WebSocket at /ws"),
        ("step", '{"action": {"txet": "\\ud83d"}}', 422, "txet"),
        ("step", '{"action": {"type": []}}', 400, "list"),
    ],
)
def test_a_bad_http_request_is_told_its_fault(game, route, body, status, message):
    headers = {"Content-Type": "application/json"}
    answer = httpx2.post(f"{game.url}/{route}", content=body, headers=headers, trust_env=False)
    assert answer.status_code == status
    assert message in answer.json()["detail"]


def test_a_reset_that_would_play_something_else_is_refused(game):
    row = read_products("demo")[0].to_row()
    for fields, message in [({"sead": 1}, "Did you mean `seed`"), (row | {"budget": 1.23}, "not the same here")]:
        with pytest.raises(InputError, match=f"refused a reset.*{message}"):
            client(game.url)(fields, 1).reset()
    with session(game.url) as table, pytest.raises(RuntimeError, match="whole number"):
        table.reset(seed="1")


def test_half_an_emoji_from_either_side_costs_no_episode(server):
    server.queue = [completion("Talk: Fine \ud83d\nAction: [REJECT]"), failure(402, "SECRET")]
    with serving(*SERVE, "--seller", server.url, "--first-mover", "seller") as game, session(game.url) as table:
        assert "Fine ?" in table.reset(seed=0).observation["messages"][-1]["content"]
        last = table.step({"text": "Talk: Bye \ude00\nAction: [QUIT]"})
        failed = httpx2.post(f"{game.url}/reset", trust_env=False)
    assert (last.reward, last.observation["outcome"]) == (0, "buyer_quit")
    assert last.observation["episode"]["turns"][-1]["text"] == "Talk: Bye ?\nAction: [QUIT]"
    assert (failed.status_code, "SECRET" in failed.text) == (502, False)


def test_a_dropped_session_is_not_replaced_by_a_new_one(game):
    episode = client(game.url)({}, 1)
    episode.reset()
    wrapper = episode._connection._client
    wrapper._run(wrapper._async._ws.close())
    with pytest.raises(Unavailable, match="ConnectionClosed"):  # and not the new session's "Reset first"
        episode.step(Reply("Action: [QUIT]"))
    episode.close()


def test_killing_the_server_loses_no_finished_step_and_scores_nothing_as_zero(make_trainer, tmp_path):
    settings = {"max_steps": 4, "max_turns": 6, "output_dir": str(tmp_path / "run"), "lr_scheduler_type": "constant"}
    armed, weights = [], []

    class Arm(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            armed.append(state.global_step)
            weights[:] = [each.detach().clone() for each in model.parameters()]

    with serving(*SERVE, "--seller", "scripted", "--prompts", "tiny") as server:

        def to_action(reply):
            if armed:  # in the second step, with every session open
                server.kill()
                server.wait()
            return {"text": reply}

        remote = client(server.url, to_action=to_action, outage_timeout=1)
        with pytest.raises(InputError, match=r"Cannot reach .* Step 2 is saved"):
            make_trainer(environment=remote, callbacks=[Arm()], **settings).train()

    episodes, metrics = lines(tmp_path / "run/episodes.jsonl"), lines(tmp_path / "run/metrics.jsonl")
    assert {(each["outcome"], each["reward"]) for each in episodes if each["step"] == 2} == {("unscored", None)}
    assert [(line["outcome/unscored"], line["reward"] is None) for line in metrics] == [(0, False), (1, True)]
    assert metrics[0]["grad_norm"] > 0
    saved = load_weights(str(tmp_path / "run/checkpoint-2")).parameters()
    assert all(a.equal(b) for a, b in zip(saved, weights, strict=True))

    with serving(*GAME) as server:
        make_trainer(environment=client(server.url), **settings).train(resume_from_checkpoint=True)
    episodes = lines(tmp_path / "run/episodes.jsonl")
    assert [each["step"] for each in episodes] == sorted([1, 2, 3, 4] * 8)
    assert all(each["reward"] is not None for each in episodes if each["step"] > 2)
    starts = {(each["group"], each["seed"], each["messages"][0]["content"]) for each in episodes}
    assert len(starts) == len({seed for _, seed, _ in starts}) == 8  # one for each group


def test_a_model_serves_as_the_buyer():
    with serving(*SERVE, "--buyer", "tiny") as server, session(server.url) as table:
        opening = table.reset(seed=1).observation["messages"][-1]["content"]
        assert "[BUY]" in opening
        assert table.step({"text": "Action: [SELL] $0.01"}).observation["outcome"] == "seller_below_cost"


def test_the_questioner_example_trains_an_adapter(tmp_path):
    flags = ["--config", "examples/questioner/recipe.yaml", "--output_dir", tmp_path, "--max_steps", 1]
    flags += ["--model_name_or_path", "tiny"]
    with serving("examples/questioner/server.py") as server:
        result = run_command("python", "examples/questioner/train.py", "--url", server.url, *flags)
        with session(server.url) as table:
            topics = table.reset(seed=3).observation["topics"]
            told = [table.step({"question": f"What is your {topic}?"}) for topic in topics]
            answer = {topic: each.observation["text"][:-1] for topic, each in zip(topics, told, strict=True)}
            assert [each.reward for each in [*told, table.step({"answer": answer})]] == [0.25, 0.25, 1]
    assert result.returncode == 0, result.stderr[-4000:]
    assert (tmp_path / "adapter_model.safetensors").exists()
    assert [line["step"] for line in lines(tmp_path / "eval_metrics.jsonl")] == [0, 1]


def test_the_multi_issue_game_is_served_too():
    with serving(*SERVE, "--game", "multi_issue", "--seller", "scripted") as server, session(server.url) as played:
        assert "[PROPOSE] food=COUNT" in str(played.reset(codename="casino_1", seed=0).observation["messages"])
        last = played.step({"text": "Action: [PROPOSE] food=0, water=0, firewood=0"})
        row = load_catalog("casino", game="multi_issue")["test"][0]
        assert not played.reset(**row).done
    assert (last.done, last.observation["episode"]["points"]) == (True, [0, 36])
    assert last.reward == pytest.approx(-5 / 31)
