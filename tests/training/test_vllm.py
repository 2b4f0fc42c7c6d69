from itertools import groupby
from pathlib import Path

import pytest
import torch
import transformers
from launching import shared_launch, shares_launches
from models import GradientSpy, Recording, direct_logprobs, gradient_of, log, random_model, relative_error, weights_of
from peft import LoraConfig
from support import lines

from negotiation_trl import NegotiationTrainer
from negotiation_trl.errors import InputError
from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.training.vllm.generation import in_image_text


@pytest.mark.parametrize(
    ("mode", "lora", "seller"),
    [
        ("server", None, "local"),
        ("server", {}, "local"),
        ("colocate", None, "second engine"),
        ("colocate", {}, "same engine"),
        ("colocate", {"use_dora": True}, "local"),
        ("sleep", None, "local"),
        ("sleep", {}, "same engine"),
    ],
)
def test_vllm_plays_the_current_buyer_after_one_sync_a_step_and_the_seller_stays(
    make_trainer, engine, mode, lora, seller
):
    settings = {"vllm_mode": "server", "vllm_server_base_url": engine.url} if mode == "server" else {}
    trainer = make_trainer(
        use_vllm=True,
        vllm_enable_sleep_mode=mode == "sleep",
        max_steps=2,
        per_device_train_batch_size=4,
        max_turns=2,
        learning_rate=1e-3,
        peft_config=None if lora is None else LoraConfig(target_modules="all-linear", **lora),
        **settings,
    )
    engine.events.clear()
    trainer.train()

    step = ["synced", "generated", *["slept"] * (mode == "sleep")]
    assert [event for event, _ in groupby(engine.events)] == step * 2
    assert engine.events.count("synced") == 2 < engine.events.count("generated")
    metrics = lines(Path(trainer.args.output_dir, "metrics.jsonl"))
    assert max(line["sampling/sampling_logp_difference/max"] for line in metrics) < 1e-3
    sampler, initial = trainer._setup.task.pool.opponents[0].player.sampler, load_weights("tiny")
    assert len(engine.started) == (mode != "server") + (seller == "second engine")
    if seller == "local":
        with sampler.weights.in_use() as model:
            ids = torch.arange(1, 30)[None]
            assert torch.equal(model(ids).logits, initial(ids).logits)
    else:
        assert (sampler.engine.llm, sampler.adapter) == (engine.started[-1][0], None)
        assert torch.equal(weights_of(sampler.engine.llm.model), weights_of(initial))
        assert trainer._frozen.initial.model is trainer.model  # there is no copy besides
    assert torch.equal(weights_of(engine.model), weights_of(initial)) == (seller == "same engine")


def test_a_sleeping_engine_is_sent_the_weights_once_for_all_batches_of_an_evaluation(make_trainer, engine, catalog):
    class Reordering(NegotiationTrainer):
        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions(inputs[::-1])

    def evaluated(**settings):
        settings |= {"use_vllm": True, "max_turns": 1, "num_generations_eval": 1, "per_device_eval_batch_size": 2}
        trainer = make_trainer(**settings, opponent="scripted", eval_dataset=catalog["validation"])
        trainer._setup.task.baselines = lambda repeats: ({}, 0)
        events = engine.started[-1][0].events
        events.clear()
        trainer.evaluate()
        return events.count("slept"), log(trainer, "eval_episodes")

    _, awake = evaluated()
    assert evaluated(vllm_enable_sleep_mode=True) == (1, awake)
    sleeps, reordered = evaluated(vllm_enable_sleep_mode=True, trainer_class=Reordering)
    assert sleeps == 2
    assert [each["product"] for each in reordered] == [awake[at]["product"] for at in (1, 0, 3, 2)]


def test_a_colocated_engine_is_given_the_longest_sequence_of_the_run(make_trainer, engine):
    make_trainer(use_vllm=True, max_context_length=200, opponent={"max_tokens": 30, "device": "cpu"})
    ((_, options),) = engine.started
    assert 230 <= options["max_model_len"] < 400
    assert options["enable_prefix_caching"]


def test_each_token_is_corrected_by_its_own_importance_ratio(make_trainer, engine):
    engine.skew, spy = 1.5, GradientSpy()  # vLLM samples from another distribution than the trainer's
    grpo = {"sdpo_lambda": 1, "sdpo_lambda_final": 1, "scale_rewards": "none", "max_grad_norm": 0}
    trainer = make_trainer(trainer_class=Recording, use_vllm=True, callbacks=[spy], **grpo)
    trainer.train()
    model, loss, tokens = load_weights("tiny"), 0, 0
    rewards = torch.tensor([episode.environment.result.reward for episode in trainer.episodes]).view(-1, 4)
    for episode, advantage in zip(trainer.episodes, (rewards - rewards.mean(1, keepdim=True)).flatten(), strict=True):
        for turn in episode.turns:
            logprobs = direct_logprobs(model, turn)
            ratio = (logprobs.detach() - torch.tensor(turn.logprobs)).exp().clamp(max=3)
            loss, tokens = loss - (advantage * ratio * logprobs).sum(), tokens + len(logprobs)
    (loss / tokens).backward()
    assert relative_error(spy.steps[0], gradient_of(model)) < 1e-4


def test_sending_adapters_in_bf16_leaves_the_weights_under_them_as_they_were(make_trainer, engine):
    model = load_weights("tiny", dtype=torch.bfloat16)
    before = {each: each.detach().clone() for each in model.parameters()}
    lora = LoraConfig(target_modules="all-linear")
    make_trainer(model, use_vllm=True, max_steps=2, learning_rate=1e-2, peft_config=lora).train()
    assert all(torch.equal(now, then) for now, then in before.items())


def test_the_buyers_server_is_refused_as_the_seller(make_trainer, engine):
    opponent = engine.url.replace("127.0.0.1", "localhost")
    with pytest.raises(InputError, match="would not stay frozen"):
        make_trainer(use_vllm=True, vllm_mode="server", vllm_server_base_url=engine.url, opponent=opponent)


def test_a_text_model_is_sent_under_the_names_of_its_image_text_checkpoint():
    text = random_model("qwen3_5_text")
    with torch.device("meta"):
        whole = transformers.Qwen3_5ForConditionalGeneration(
            transformers.Qwen3_5Config(text_config=text.config.to_dict())
        )
    sent = {in_image_text(name) for name, _ in text.named_parameters()}
    assert sent == {name for name, _ in whole.named_parameters() if "visual" not in name}


TWO_RANKS = """
import sys, pytest
import vllm_stand_in
from disturbances import opponent_of
from negotiation_trl import NegotiationConfig, NegotiationTrainer, load_catalog
from support import Parrot

engine = vllm_stand_in.Engine()
vllm_stand_in.install(pytest.MonkeyPatch(), engine)
args = NegotiationConfig(
    sys.argv[1], max_steps=2, num_generations=4, per_device_train_batch_size=4, max_completion_length=24,
    use_vllm=True, vllm_mode="server", vllm_server_base_url=f"http://127.0.0.1:{vllm_stand_in.serve(engine).server_port}",
    sdpo_lambda=1, sdpo_lambda_final=1, temperature=0.5, save_strategy="no", use_cpu=True,
)
trainer = NegotiationTrainer("tiny", args=args, train_dataset=load_catalog("demo")["train"])
if args.process_index == 0:  # its episodes end after one turn, and it has nothing to train
    opponent_of(trainer).player = Parrot(["Action: [QUIT]"])
trainer.train()
trainer.accelerator.end_training()
"""


def on_two_ranks(script, folder):
    (folder / "train.py").write_text(script)
    result = shared_launch("multi_gpu", 2).run(folder / "train.py", folder / "run")
    assert result.returncode == 0, result.stderr[-4000:]
    return lines(folder / "run" / "episodes.jsonl")


@pytest.mark.slow
@shares_launches
def test_a_rank_whose_episodes_end_early_does_not_hang_the_other(tmp_path):
    turns = [len(episode["turns"]) for episode in on_two_ranks(TWO_RANKS, tmp_path)]
    assert len(turns) == 16
    assert max(turns[:4]) == 2 < max(turns[4:8])


WAITING = """
import time
from pathlib import Path
from negotiation_trl import Step

class OneSession:
    def __init__(self, row, seed):
        self.free = Path(sys.argv[1]).with_name("free")

    def reset(self):
        while args.process_index and trainer and not self.free.exists():  # until the first rank has played
            time.sleep(0.01)
        return Step("You buy.")

    def step(self, reply):
        self.free.touch()
        return Step(reward=len(reply.text), done=True)

trainer = None  # during its checks
trainer = NegotiationTrainer("tiny", args=args, train_dataset=load_catalog("demo")["train"], environment=OneSession)
trainer.train()
trainer.accelerator.end_training()
"""


@pytest.mark.slow
@shares_launches
def test_a_rank_that_waits_for_the_others_sessions_does_not_hang_it(tmp_path):
    assert len(on_two_ranks(TWO_RANKS.partition("trainer = ")[0] + WAITING, tmp_path)) == 16
