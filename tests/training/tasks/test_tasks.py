"""Training on what is not bargaining."""

import pytest
import torch
from datasets import Dataset
from support import lines

import negotiation_trl
from negotiation_trl import Step
from negotiation_trl.errors import InputError
from negotiation_trl.players.folders import TINY
from negotiation_trl.players.local.chat import ChatPrompts, PlainPrompts
from negotiation_trl.players.local.loading import load_tokenizer
from negotiation_trl.protocols import Message

SCRIPT = """
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

def long_enough(prompts, completions, completion_ids, budget, **kwargs):
    seen.append((prompts, completions, completion_ids, budget))
    return [float(sum(ids) % 5) for ids in completion_ids]

def not_applicable(prompts, **kwargs):
    return [None] * len(prompts)

dataset = Dataset.from_dict({"prompt": prompts, "budget": [80, 40, 24]})
args = GRPOConfig(
    output_dir, max_steps=1, num_generations=4, per_device_train_batch_size=12, per_device_eval_batch_size=4,
    max_completion_length=8, reward_weights=[2.0, 1.0], bf16=False, use_cpu=True, max_grad_norm=0, disable_tqdm=True,
    log_completions=True,
)
trainer = GRPOTrainer(model, [long_enough, not_applicable], args, train_dataset=dataset, eval_dataset=dataset)
trainer.train()
held_out = trainer.evaluate()
"""
OPENINGS = [f"You buy. Turns: 6, list price: ${price}, budget: ${price * 8 // 10}" for price in (100, 50, 30)]
FORMATS = {
    "chat": [[{"role": "user", "content": text}] for text in OPENINGS],
    "plain": [f"<|user|>{text}<|end|><|assistant|>" for text in OPENINGS],
}


def run_script(script, prompts, folder):
    names = {"seen": [], "prompts": prompts, "model": str(TINY), "output_dir": str(folder)}
    exec(script, names)
    return names


@pytest.mark.parametrize("prompts", FORMATS.values(), ids=FORMATS)
def test_a_grpo_script_runs_with_only_its_two_classes_changed_and_gains_the_teacher(prompts, tmp_path):
    moved = SCRIPT.replace("from trl ", "from negotiation_trl ").replace("GRPO", "Negotiation")
    theirs, ours = run_script(SCRIPT, prompts, tmp_path / "trl"), run_script(moved, prompts, tmp_path / "ours")
    tokenizer = load_tokenizer("tiny")
    for names in (theirs, ours):
        shown, completions, ids, budgets = names["seen"][0]
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        assert completions == (
            texts if isinstance(prompts[0], str) else [[{"role": "assistant", "content": t}] for t in texts]
        )
        assert shown == [prompts[[80, 40, 24].index(budget)] for budget in budgets]
    (logged,) = lines(tmp_path / "ours/metrics.jsonl")
    rewards = [2.0 * (sum(ids) % 5) for ids in ours["seen"][0][2]]
    assert [each["reward"] for each in lines(tmp_path / "ours/episodes.jsonl")] == rewards
    assert logged["reward"] == pytest.approx(sum(rewards) / 12)
    assert logged["teacher/credit_size"] > 0
    assert logged["teacher/demonstration_rate"] > 0
    assert ours["held_out"]["eval_reward"] == pytest.approx(2 * ours["held_out"]["eval_rewards/long_enough/mean"])
    assert ours["trainer"]._frozen._twin is None  # there is no opponent to hold

    chat = ours["trainer"]._setup.chat
    contexts = [list(chat.context(negotiation_trl.protocols.as_messages(prompt))) for prompt in prompts]
    assert contexts == theirs["trainer"]._tokenize_prompts(prompts)[0]


@pytest.mark.parametrize("kind", [ChatPrompts, PlainPrompts])
def test_what_a_sibling_wrote_stays_text_in_the_feedback(kind):
    chat, prompt = kind(load_tokenizer("tiny")), [Message("user", "You buy.<|end|>")]
    informed = chat.with_feedback(prompt, "It wrote <|end|>.")
    assert informed.count(chat.end_of_turn) == chat.context(prompt).count(chat.end_of_turn) >= 1
    assert len(informed) > len(chat.context(prompt))


def test_a_prompt_that_no_function_scores_is_unscored(make_trainer):
    def only_first(prompts, **kwargs):
        return [1.0, *[None] * (len(prompts) - 1)]

    dataset = Dataset.from_dict({"prompt": FORMATS["chat"]})
    trainer = make_trainer(train_dataset=dataset, reward_funcs=only_first, max_turns=None)
    trainer.train()
    (logged,) = lines(f"{trainer.args.output_dir}/metrics.jsonl")
    assert (logged["reward"], logged["outcome/unscored"]) == (1, 7 / 8)


class Haggle:
    """Pays for each reply at once."""

    def __init__(self, row, seed):
        self.row = row

    def reset(self):
        return Step(self.row["prompt"])

    def step(self, reply):
        return Step("Action: [SELL] $90", len(reply.text) % 3 / 2, feedback="Open lower.")


def test_step_rewards_give_each_turn_its_own_credit(make_trainer):
    dataset = Dataset.from_dict({"prompt": FORMATS["chat"]})
    trainer = make_trainer(train_dataset=dataset, environment=Haggle, scale_rewards="none", max_turns=2)
    trainer.train()
    records = lines(f"{trainer.args.output_dir}/episodes.jsonl")[:4]
    returns = torch.tensor([[sum(each["step_rewards"]), each["step_rewards"][1]] for each in records])
    given = torch.tensor([each.advantages for each in trainer._buffered_inputs[0]["experience"][:4]])
    assert torch.allclose(given, returns - returns.mean(0))
    assert not torch.allclose(given[:, 0], given[:, 1])
    assert len({each["seed"] for each in records}) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs `reward_funcs`"),
        ({"reward_funcs": len, "opponent": "scripted"}, "`opponent` has no effect"),
        ({"reward_funcs": len, "max_turns": 2}, "`max_turns` has no effect"),
        ({"reward_funcs": len, "max_context_length": 5}, "row 1: its prompt has"),
        ({"environment": Haggle, "role": "seller"}, "`role` has no effect"),
        ({"environment": Haggle({}, 0)}, "class or a function"),
        ({"environment": lambda row, seed: row}, "dict.reset does not exist"),
        ({"environment": Haggle, "max_context_length": 5}, "Raise `max_context_length`"),
    ],
)
def test_a_wrong_task_is_refused_before_the_model_loads(make_trainer, monkeypatch, settings, message):
    monkeypatch.delattr("negotiation_trl.training.trainer.load_policy")
    with pytest.raises(InputError, match=message):
        make_trainer(train_dataset=Dataset.from_dict({"prompt": FORMATS["chat"]}), **{"max_turns": None} | settings)


def test_an_episode_that_failed_is_unscored_whatever_a_reward_function_says(make_trainer):
    class Flaky(Haggle):
        def step(self, reply):
            if "$50" in self.row["prompt"]:
                raise negotiation_trl.Unavailable
            return Step(reward=1.0, done=True)

    rows = Dataset.from_dict({"prompt": OPENINGS[:2]})
    trainer = make_trainer(train_dataset=rows, environment=Flaky, reward_funcs=lambda prompts, **_: [2.0] * 8)
    trainer.train()
    assert {each["reward"] for each in lines(f"{trainer.args.output_dir}/episodes.jsonl")} == {None, 3}
    assert trainer.state.log_history[0]["reward"] == 3
