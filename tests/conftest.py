import gc
import os
import runpy
import sys
from functools import cache
from importlib import metadata

import pytest
from hypothesis import settings
from support import ON_TINY, ROOT

from negotiation_trl.terminal import say_once

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
metadata.metadata = cache(metadata.metadata)  # accelerate parses a package's anew at each call: a twentieth of a run
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers


@pytest.fixture(autouse=True)
def _notices_anew():
    say_once.cache_clear()


@pytest.fixture(scope="session")
def amazon_folder():
    folder = ROOT.parent / "shared" / "amazon-history-price"
    if not folder.is_dir():
        pytest.skip("the public catalogue is not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def catalog():
    from negotiation_trl import load_catalog

    return load_catalog("demo", validation_size=4)


@pytest.fixture
def server(monkeypatch):
    """A stand-in for an OpenAI-compatible server."""
    from stand_in import StandIn

    stand_in = StandIn()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    yield stand_in
    stand_in.stop()


@pytest.fixture
def make_trainer(request, tmp_path, catalog, monkeypatch):
    """A small run of `tiny`. Keywords go to the trainer if it takes them, else to its config."""
    from negotiation_trl import NegotiationConfig, NegotiationTrainer

    made = []
    if request.path.is_relative_to(ROOT / "tests/training") and "recipe" not in request.fixturenames:
        monkeypatch.setattr("negotiation_trl.training.life.leave_report", lambda *_: None)  # tests/ui has those

    def make(model="tiny", trainer_class=NegotiationTrainer, **settings):
        names = ["train_dataset", "eval_dataset", "processing_class", "reward_funcs", "peft_config", "callbacks"]
        names += ["feedback_func", "environment", "game_reward"]
        arguments = {"train_dataset": catalog["train"]} | {key: settings.pop(key) for key in names if key in settings}
        defaults = {
            "output_dir": str(tmp_path / f"run-{len(made)}"),
            "max_steps": 1,
            "num_generations": 4,
            "per_device_train_batch_size": 8,
            "max_completion_length": 24,
            "max_turns": 3,
            "learning_rate": 1e-4,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        made.append(trainer_class(model, args=NegotiationConfig(**defaults | settings), **arguments))
        return made[-1]

    return make


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Runs the recipe script in this process. A run of the game starts from `tiny`'s recipe."""
    monkeypatch.chdir(tmp_path)

    def run(flags):
        base = [] if "--dataset_name" in flags or "--environment" in flags else ON_TINY
        monkeypatch.setattr(sys, "argv", ["sdpo.py", *base, *flags.split()])
        runpy.run_path(str(ROOT / "recipes" / "sdpo.py"), run_name="__main__")

    return run


@pytest.fixture
def engine(monkeypatch):
    """A stand-in for vLLM, colocated and as a server."""
    import vllm_stand_in
    from serving import free_port

    monkeypatch.setattr(os, "environ", dict(os.environ))  # colocating sets RANK and its like
    os.environ["MASTER_PORT"] = str(free_port())  # the usual one may be held by another worker
    engine = vllm_stand_in.Engine()
    vllm_stand_in.install(monkeypatch, engine)
    server = vllm_stand_in.serve(engine)
    engine.url = f"http://127.0.0.1:{server.server_port}"
    yield engine
    server.shutdown()
    server.server_close()
