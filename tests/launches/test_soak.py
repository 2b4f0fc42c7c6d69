"""One repeated command against a hosted seller, through faults of every kind, in real processes."""

import json
import threading
import time

import pytest
from hosts import haggle, until
from launching import shared_launch, shares_launches
from soak import FATAL, OUTAGE_TIMEOUT, PASSING, TIMEOUT, Soak
from stand_in import StandIn, failure
from support import ON_TINY, lines

pytestmark = [pytest.mark.slow, shares_launches]
RUN = "--num_generations 4 --per_device_train_batch_size 4 --max_turns 3 --validation_size 2 --num_generations_eval 2"
RUN += " --save_strategy steps --save_steps 2 --save_total_limit 2 --eval_strategy steps --eval_steps 3"
RUN += " --teacher_model_kind ema --learning_rate 1e-5 --resume_from_checkpoint auto"
# A batch that is played anew has later weights, so they must stand still for the runs to be alike.
OVERLAP = ["--overlap", "true", "--learning_rate", "0"]


@pytest.fixture
def seller():
    server = StandIn()
    server.answer = haggle
    yield server
    server.stop()


def command(seller, folder, ranks, steps, **settings):
    opponent = {"name": f"{seller.url}#seller", "timeout": TIMEOUT, "outage_timeout": OUTAGE_TIMEOUT, **settings}
    sizes = ["--max_steps", steps, "--gradient_accumulation_steps", 2 // ranks]
    return [*ON_TINY, *RUN.split(), *sizes, "--opponent", json.dumps(opponent), "--output_dir", folder]


def status(folder):
    return json.loads((folder / "status.json").read_text())


@pytest.mark.parametrize(
    ("config", "ranks", "steps", "faults", "flags"),
    [
        pytest.param("cpu", 1, 8, 10, [], id="short"),
        pytest.param("multi_gpu", 2, 40, 50, [], marks=pytest.mark.release, id="fifty"),
        pytest.param("multi_gpu", 2, 16, 20, OVERLAP, marks=pytest.mark.release, id="overlap"),
    ],
)
def test_a_run_that_meets_every_fault_ends_as_an_undisturbed_one(seller, tmp_path, config, ranks, steps, faults, flags):
    launch, calm, stormy = shared_launch(config, ranks), tmp_path / "calm", tmp_path / "stormy"
    ended = launch.run("recipes/sdpo.py", *command(seller, calm, ranks, steps), *flags)
    assert ended.returncode == 0, ended.stderr[-4000:]
    asked = len(seller.bodies)

    (tmp_path / "notes").mkdir()
    soak = Soak(seller, launch, tmp_path / "notes", seed=0)
    soak.plan(seller.bodies, faults)
    soak.run(*command(seller, stormy, ranks, steps), *flags)
    print(f"{dict(soak.delivered)}; exit codes {soak.exit_codes}; {asked} requests, then {len(seller.bodies) - asked}")

    assert soak.delivered == dict.fromkeys(FATAL + PASSING, faults // 10)
    assert (stormy / "model.safetensors").read_bytes() == (calm / "model.safetensors").read_bytes()
    for log in ("episodes.jsonl", "eval_episodes.jsonl"):
        assert lines(stormy / log) == lines(calm / log)
    assert {"deal", "timeout"} <= {each["outcome"] for each in lines(calm / "episodes.jsonl")}
    assert [line["step"] for line in lines(stormy / "metrics.jsonl")] == list(range(1, steps + 1))
    norms = [[line["grad_norm"] for line in lines(each / "metrics.jsonl")] for each in (stormy, calm)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    assert status(stormy)["state"] == "finished"
    assert sorted(path.name for path in stormy.iterdir()) == sorted(path.name for path in calm.iterdir())
    assert "has finished" in launch.run("recipes/sdpo.py", *command(seller, stormy, ranks, steps), *flags).stdout


def test_ranks_wait_together_for_longer_than_a_collective_may_and_share_a_limit(seller, tmp_path):
    def refuse_one_request(body):
        """Only one rank has to wait, and the other is soon done."""
        if status(tmp_path)["step"] == 1 and not stuck:
            stuck.append(body)
        return failure(429) if body in stuck and not released.is_set() else haggle(body)

    def release():
        until(lambda: stuck and status(tmp_path)["state"] == "waiting", 600)
        time.sleep(20)
        released.set()

    launch, stuck, released = shared_launch("multi_gpu", 2), [], threading.Event()
    seller.answer = refuse_one_request
    threading.Thread(target=release, daemon=True).start()
    ended = launch.run("recipes/sdpo.py", *command(seller, tmp_path, 2, 2, outage_timeout=90), "--ddp_timeout", 15)
    assert (ended.exit_codes, released.is_set()) == ([0, 0], True), ended.stderr[-4000:]

    used = json.loads((tmp_path / "server_usage.json").read_text())["servers"]["seller"]
    assert used["requests"] + used["failed_requests"] == len(seller.bodies)
    seller.bodies.clear()
    ended = launch.run("recipes/sdpo.py", *command(seller, tmp_path, 2, 9, max_requests=used["requests"] + 5))
    assert (ended.exit_codes, len(seller.bodies), status(tmp_path)["cause"]) == ([2, 2], 5, "budget")
