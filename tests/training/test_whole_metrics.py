"""Every logged figure is whole and weighs each episode once, and episodes share nothing that users' code can change."""

import json
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from drop_in import build, by_ids, prompts, tool_model
from peft import LoraConfig
from support import lines
from transformers import AutoModelForCausalLM, AutoTokenizer

from negotiation_trl import Step
from negotiation_trl.errors import InputError
from negotiation_trl.training.rollouts import Batch

NUMBERS = [1.0, 2.0, 3.0, 4.0, 100.0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_model(tmp_path_factory.mktemp("model"))


def numbered(number, completion_ids, log_metric, **kwargs):
    log_metric("of_the_batch", fmean(number))
    log_metric("length", fmean(map(len, completion_ids)))
    log_metric("reward", -1)
    for each in number:
        log_metric("of_each", each)
        if each > 1:
            log_metric("of_some", each)
    return [each if each > 1 else None for each in number]


@pytest.mark.parametrize("size", [1, 3, 4])
def test_an_evaluation_s_metrics_do_not_depend_on_its_batches(model, tmp_path, size):
    rows = prompts(list("abcde"), number=NUMBERS)
    settings = {"per_device_eval_batch_size": size, "num_generations_eval": 1, "max_completion_length": 200}
    twice = {"reward_funcs": [numbered] * 2, "train_dataset": rows, "eval_dataset": rows}
    trainer = build("grpo", model, tmp_path, settings | {"reward_weights": [0.5, 0.5]}, **twice)
    metrics = trainer.evaluate()
    assert metrics["eval_of_the_batch"] == metrics["eval_of_each"] == pytest.approx(22)
    assert metrics["eval_of_some"] == metrics["eval_reward"] == pytest.approx(109 / 4)
    assert metrics["eval_logged/reward"] == -1
    lengths = [each["tokens"] for each in lines(tmp_path / "eval_episodes.jsonl")]
    assert len(set(lengths)) > 1
    assert metrics["eval_completions/mean_length"] == pytest.approx(fmean(lengths)) == metrics["eval_length"]
    assert [metrics[f"eval_completions/{end}_length"] for end in ("min", "max")] == [min(lengths), max(lengths)]


def test_the_episodes_that_only_fill_a_rank_s_batch_are_not_shown_to_a_function(model, tmp_path):
    rows = prompts(list("abcde"), number=NUMBERS)
    trainer = build("grpo", model, tmp_path, reward_funcs=numbered, train_dataset=rows)
    batch = Batch([rows[4], rows[0]], [4, 5], group_size=1, step=0, dataset="eval", total=5)
    with trainer._rollouts.together():
        episodes = trainer._rollouts.play(batch)
    assert trainer._rewards.score(batch, episodes).held_out_metrics(taken=[])["of_the_batch"] == 100


def test_a_log_over_several_steps_weighs_each_episode_once(model, tmp_path):
    settings = {"max_steps": 2, "logging_steps": 2, "shuffle_dataset": False}
    rows = prompts(list("abcd"), number=NUMBERS[:4])
    trainer = build("grpo", model, tmp_path, settings, reward_funcs=numbered, train_dataset=rows)
    trainer.train()
    log = trainer.state.log_history[0]
    assert [log[name] for name in ("of_some", "reward", "rewards/numbered/mean")] == [3, 3, 3]
    assert (log["of_each"], log["of_the_batch"], log["logged/reward"]) == (2.5, 2.5, -1)


def test_functions_of_one_name_are_all_logged(model, tmp_path):
    def paying(amount):
        def pay(completions, log_extra, **kwargs):
            log_extra("note", [f"{amount} \ud83d"] * len(completions))
            return [amount] * len(completions)

        return pay

    trainer = build("grpo", model, tmp_path, {"log_completions": True}, reward_funcs=[*map(paying, (0.25, 4.0, 8.0))])
    trainer.train()
    log = trainer.state.log_history[0]
    assert [log[f"rewards/{name}/mean"] for name in ("pay", "pay_2", "pay_3")] == [0.25, 4, 8]
    row = Dataset.from_parquet(str(tmp_path / "completions/completions_00001.parquet"), cache_dir=tmp_path)[0]
    assert [row[name] for name in ("pay", "pay_2", "note", "note_2")] == [0.25, 4, "0.25 ?", "4.0 ?"]


class Drains:
    def __init__(self, row, seed):
        self.coins = row["coins"]

    def reset(self):
        return Step([{"role": "user", "content": [{"type": "text", "text": "Half \ud83d"}]}])

    def step(self, reply):
        return Step("b \ud83d", self.coins.pop(), done=not self.coins, feedback="\udc00", outcome="\ud83d")


class Purse:
    def reset(self, coins, **row):
        self.coins = coins

    def get_reward(self):
        return sum(self.coins.pop() for _ in list(self.coins))


def spends(coins, prompts, **kwargs):
    for prompt in prompts:
        prompt.append({"role": "user", "content": "More."})
    return [sum(each.pop() for _ in list(each)) + len(prompt) - 2 for each, prompt in zip(coins, prompts, strict=True)]


def lengthens(prompts, trainer):
    for prompt in prompts:
        prompt.append({"role": "user", "content": "More."})
    ids = [[5] * (len(prompt) + 1) for prompt in prompts]
    return {"prompt_ids": ids, "completion_ids": ids, "logprobs": None}


@pytest.mark.parametrize(
    "arguments",
    [
        {"environment": Drains, "reward_funcs": None},
        {"environment_factory": Purse, "reward_funcs": None},
        {"reward_funcs": spends},
        {"rollout_func": lengthens, "reward_funcs": lambda completion_ids, **_: [*map(len, completion_ids)]},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_code_that_edits_its_row_changes_no_other_episode(model, tmp_path, arguments):
    rows = prompts(coins=[[1.0, 1.0, 1.0]] * 4)
    build("grpo", model, tmp_path, train_dataset=rows, eval_dataset=rows, **arguments).evaluate()
    episodes = lines(tmp_path / "eval_episodes.jsonl")
    assert [each["reward"] for each in episodes] == [3] * 12
    assert "\\ud" not in json.dumps(episodes[0].get("feedback")) + json.dumps(episodes[0]["messages"][0])


def test_a_feedback_func_that_edits_its_group_changes_no_other_episode_s(model, tmp_path):
    seen = []

    def feedback(episode, group, default):
        seen.append([each.pop("reward") for each in group])
        return default

    build("sdpo", model, tmp_path, feedback_func=feedback).train()
    rewards = [each["reward"] for each in lines(tmp_path / "episodes.jsonl")]
    assert seen == [rewards[:3]] * 3 + [rewards[3:]] * 3


def test_a_secret_that_an_environment_prints_reaches_no_file(model, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "made-up-secret")

    class Shell(Drains):
        def step(self, reply):
            return Step("MY_API_KEY=made-up-secret", len(reply.text), done=True, feedback="It is made-up-secret.")

    build("sdpo", model, tmp_path, environment=Shell, reward_funcs=None, train_dataset=prompts(coins=[1] * 4)).train()
    assert lines(tmp_path / "credit.jsonl")[0]["feedback"].count("<REDACTED>")
    assert lines(tmp_path / "episodes.jsonl")[0]["messages"][-1]["content"] == "MY_API_KEY=<REDACTED>"
    assert not any(b"made-up-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_tools_of_one_name_are_refused(model, tmp_path):
    def tool():
        def look() -> str:
            """Looks around."""

        return look

    with pytest.raises(InputError, match="Two tools are called look"):
        build("grpo", model, tmp_path, tools=[tool(), tool()])


def generates(prompts, trainer):
    ids = torch.tensor([[5, 6]] * len(prompts))
    return {"prompt_ids": ids.tolist(), "completion_ids": trainer.model.generate(ids)[:, 2:].tolist(), "logprobs": None}


@pytest.mark.parametrize(
    "arguments",
    [{}, {"peft_config": LoraConfig(task_type="CAUSAL_LM")}, {"rollout_func": generates}],
    ids=["plain", "LoRA", "rollout_func"],
)
def test_a_checkpoint_s_sampling_defaults_do_not_apply_when_trl_generates(model, tmp_path, arguments):
    def sampled(folder, **defaults):
        def note(completion_ids, **kwargs):
            drawn.extend(completion_ids)
            return by_ids(completion_ids)

        drawn, policy = [], AutoModelForCausalLM.from_pretrained(model)
        policy.generation_config.update(do_sample=True, **defaults)
        given = arguments | {"reward_funcs": note, "processing_class": AutoTokenizer.from_pretrained(model)}
        trainer = build("grpo", policy, tmp_path / folder, {"generation_kwargs": {"min_new_tokens": 2}}, **given)
        trainer.train()
        assert all(getattr(policy.generation_config, name) == value for name, value in defaults.items())
        return drawn

    assert sampled("own", min_p=0.999, typical_p=0.2, suppress_tokens=[*range(100)], num_beams=2) == sampled("none")
