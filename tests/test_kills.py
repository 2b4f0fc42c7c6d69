"""Runs that are killed by real signals, and resumed through the real launchers."""

import pytest
from launching import STEPS, launch, start
from models import relative_error, weights_of
from support import lines

from negotiation_trl.players.loading import load_weights

pytestmark = pytest.mark.slow
# Two steps an epoch, so that the run is resumed in its second.
RUN = (
    f"{STEPS} --max_steps 5 --max_turns 3 --adam_epsilon 1e-8 --save_strategy steps --save_steps 1 --save_total_limit 1"
)
KILL_WHILE_SAVING = """
save = self._save_rng_state
self._save_rng_state = lambda path: os.kill(os.getpid(), signal.SIGKILL) if path.endswith("-4") else save(path)
"""
POOL = '--opponent [null,"scripted",{"name":"snapshot","every":2}] --opponent_selection learned'
TERMINATE_ONE_RANK = """
play = self._play
def signalled(*args):
    if self.args.process_index == 1 and self.state.global_step == 2:
        os.kill(os.getpid(), signal.SIGTERM)
    return play(*args)
self._play = signalled
"""


def assert_identical(folder, unbroken):
    (weights,) = (path.name for path in unbroken.glob("*model.safetensors"))
    assert (folder / weights).read_bytes() == (unbroken / weights).read_bytes()
    for log in ("episodes.jsonl", "eval_episodes.jsonl"):
        assert lines(folder / log) == lines(unbroken / log)
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == [1, 2, 3, 4, 5]


@pytest.fixture
def run(tmp_path):
    rows = [f"Lamp,{100 + 10 * number},{40 + number}" for number in range(11)]
    (tmp_path / "lamps.csv").write_text("\n".join(["title,list_price,cost", *rows]))
    return f"{RUN} --catalog {tmp_path / 'lamps.csv'}"


@pytest.mark.parametrize(
    ("config", "ranks", "flags"),
    [
        ("cpu", 1, ""),
        ("cpu", 1, "--use_peft --lora_target_modules all-linear"),
        ("zero2_offload_cpu", 2, "--teacher_model_kind ema --distillation_mode reweight"),
        ("zero3_offload", 2, f"--beta 0.1 --sync_ref_model --ref_model_sync_steps 1 --teacher_model_kind ema {POOL}"),
    ],
    ids=["plain", "lora", "zero2", "zero3"],
)
def test_a_run_killed_while_saving_and_resumed_is_identical_to_one_never_killed(run, tmp_path, config, ranks, flags):
    unbroken, folder = launch(config, ranks, tmp_path / "unbroken", f"{run} {flags}"), tmp_path / "killed"
    assert start(config, ranks, folder, f"{run} {flags}", before=KILL_WHILE_SAVING).returncode != 0
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]
    assert_identical(launch(config, ranks, folder, f"{run} {flags} --resume_from_checkpoint true"), unbroken)


def test_sigterm_to_one_rank_makes_all_save_and_exit(run, tmp_path):
    flags = f"{run} --save_strategy no --num_iterations 2"
    unbroken, folder = launch("multi_gpu", 2, tmp_path / "unbroken", flags), tmp_path / "stopped"
    assert "exitcode: 143" in start("multi_gpu", 2, folder, flags, before=TERMINATE_ONE_RANK).stderr
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-3"]
    assert_identical(launch("multi_gpu", 2, folder, f"{flags} --resume_from_checkpoint true"), unbroken)


def test_a_run_of_two_plain_ranks_carries_on_with_one(run, tmp_path):
    flags = f"{run} --teacher_model_kind ema --save_total_limit 5 --adam_epsilon 1e-3"
    two = launch("multi_gpu", 2, tmp_path / "two", flags)
    one = launch("cpu", 1, tmp_path / "one", f"{flags} --resume_from_checkpoint {two / 'checkpoint-3'}")
    assert lines(one / "episodes.jsonl") == lines(two / "episodes.jsonl")
    saved, expected, actual = (weights_of(load_weights(str(each))) for each in (two / "checkpoint-3", two, one))
    assert relative_error(actual - saved, expected - saved) < 1e-3
