"""Forks, redraws, the coach, the guard and overlap on two ranks."""

import pytest
import torch
from disturbances import take_turns_as_on_a_gpu
from launching import STEPS, launch, shares_launches
from support import lines

pytestmark = [pytest.mark.slow, shares_launches]
# Nine groups of four a step: enough turns for the coach to speak, and one group has episodes on both ranks.
RUN = f"{STEPS} --model_name_or_path tiny-coachable --opponent scripted --feedback coach --teacher_model_kind base"
RUN += " --turn_credit forks --max_redraws 1"
RUN += " --per_device_train_batch_size 9 --max_turns 6 --learning_rate 1e-4 --save_strategy steps --save_steps 1"


def learned(folder, rank):
    saved = torch.load(folder / "checkpoint-2" / f"progress_{rank}.pt")
    return saved["guard"], saved["task"]["coach"]


def test_each_rank_has_the_forks_the_coach_and_the_guard_of_one_process_and_they_resume_exactly(tmp_path):
    one, two = launch("cpu", 1, tmp_path / "one", RUN), launch("multi_gpu", 2, tmp_path / "two", RUN)
    guard, coach = learned(one, 0)
    assert guard["pairs"] > 20
    assert learned(two, 0) == learned(two, 1) == (guard, coach)
    assert lines(two / "episodes.jsonl") == lines(one / "episodes.jsonl")
    assert any("fork" in each for each in lines(two / "episodes.jsonl"))
    assert any("redraw" in each for each in lines(two / "episodes.jsonl"))
    assert [each["grad_norm"] for each in lines(two / "metrics.jsonl")] == pytest.approx(
        [each["grad_norm"] for each in lines(one / "metrics.jsonl")], rel=1e-3
    )
    assert any(any(each.get("coach", [])) for each in lines(two / "episodes.jsonl") if each["step"] == 1)

    resumed = launch("multi_gpu", 2, tmp_path / "resumed", f"{RUN} --resume_from_checkpoint {two / 'checkpoint-1'}")
    assert learned(resumed, 0) == learned(resumed, 1) == (guard, coach)
    assert (resumed / "model.safetensors").read_bytes() == (two / "model.safetensors").read_bytes()


OVERLAP = f"{STEPS} --overlap true --opponent scripted"


@pytest.fixture(scope="module")
def overlapped_in_one_process(tmp_path_factory):
    return launch("cpu", 1, tmp_path_factory.mktemp("overlap") / "one", OVERLAP)


@pytest.mark.parametrize("config", ["multi_gpu", "zero2_offload_cpu", "zero3_offload"])
def test_under_overlap_two_ranks_that_take_turns_play_and_learn_as_one(tmp_path, overlapped_in_one_process, config):
    one = overlapped_in_one_process
    two = launch(config, 2, tmp_path / "two", OVERLAP, disturbance=take_turns_as_on_a_gpu)
    assert lines(two / "episodes.jsonl") == lines(one / "episodes.jsonl")
    first, second = (lines(each / "metrics.jsonl")[1] for each in (one, two))
    assert second["grad_norm"] == pytest.approx(first["grad_norm"], rel=1e-3)
    assert second["sampling/sampling_logp_difference/max"] > 1e-3
