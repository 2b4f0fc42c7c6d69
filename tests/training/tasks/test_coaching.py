"""The coach in a run: the loss, the logs, a resume, and the coach as a player."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from losses import informed_context, train
from models import direct_logprobs, gradient_of, log, relative_error, weights_of

from negotiation_trl import NegotiationConfig, NegotiationTrainer, evaluate
from negotiation_trl.errors import InputError
from negotiation_trl.players.local.loading import load_tokenizer, load_weights
from negotiation_trl.ui.report.page import Report

MODEL = "tiny-coachable"
RUN = {"feedback": "coach", "opponent": "scripted", "max_turns": 6, "max_completion_length": 24, "learning_rate": 2e-5}
RUN |= {"per_device_train_batch_size": 48, "num_generations": 4, "teacher_model_kind": "base"}
SAVING = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "disable_tqdm": True, "use_cpu": True}


@pytest.fixture(scope="module")
def coached(tmp_path_factory, catalog):
    args = NegotiationConfig(str(tmp_path_factory.mktemp("run")), **RUN | SAVING)
    trainer = NegotiationTrainer(MODEL, args=args, train_dataset=catalog["train"])
    trainer.train()
    return trainer


def test_the_teacher_reads_each_correction_before_its_turn_alone(make_trainer, caplog):
    trainer, gradient = train(make_trainer, model=MODEL, **RUN, sdpo_lambda=0, feedback_position="opening")
    model, tokenizer, losses, tokens = load_weights(MODEL), load_tokenizer(MODEL), [], 0
    for episode, record in zip(trainer.episodes, log(trainer, "episodes"), strict=True):
        for number, (turn, correction) in enumerate(zip(episode.turns, record["coach"], strict=True)):
            tokens += len(turn.reply)
            if correction:
                context = informed_context(tokenizer, episode, number, correction["advice"], "turn")
                student, teacher = direct_logprobs(model, turn), direct_logprobs(model, turn, context=context)
                losses.append(-correction["weight"] * (teacher - student).detach().clamp(-5, 5) * student)
    (torch.cat(losses).sum() / tokens).backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-3
    assert "`feedback_position` has no effect" in caplog.text


def test_the_metrics_and_the_report_say_where_it_disagreed(coached):
    reviews = [record["coach"] for record in log(coached, "episodes") if record["step"] == 2]
    metrics = log(coached, "metrics")[1]
    assert 0 < metrics["coach/disagreement"] < 1
    assert metrics["coach/disagreement"] == pytest.approx(fmean(bool(each) for review in reviews for each in review))
    assert metrics["coach/disagreement/turn_1"] == pytest.approx(fmean(bool(review[0]) for review in reviews))
    assert metrics["coach/regret"] == pytest.approx(sum(each["regret"] for own in reviews for each in own if each) / 48)

    (run,) = Report([Path(coached.args.output_dir)]).data()["runs"]
    shown = [each for group in run["groups"] if group["step"] == 2 for each in group["episodes"]]
    advised = [turn["coach"] for each in shown for turn in each["turns"] if turn["own"]]
    logged = [each for own in reviews for each in own]
    assert [each and each["regret"] for each in advised] == [each and each["regret"] for each in logged]
    assert run["curves"]["coach/regret"]["x"] == [1, 2]


def test_a_resumed_run_ends_as_an_unbroken_one(make_trainer, coached):
    resumed = make_trainer(MODEL, **RUN | SAVING)
    resumed.train(f"{coached.args.output_dir}/checkpoint-1")
    assert log(resumed, "episodes") == log(coached, "episodes")
    assert torch.equal(weights_of(resumed.model), weights_of(coached.model))


def test_the_saved_coach_plays_and_beats_the_buyer_that_it_learned_from(coached, tmp_path):
    def play(step):
        shutil.copy(f"{coached.args.output_dir}/checkpoint-{step}/negotiation.json", tmp_path)
        return evaluate(f"coach:{tmp_path}", "scripted", "demo", episodes=1, output_dir=tmp_path / "eval")

    result = play(2)
    assert result["metrics"]["reward"]["mean"] > fmean(each["reward"] for each in log(coached, "episodes")) + 0.1
    assert result["metrics"]["buyer_error_rate"]["mean"] == 0
    with pytest.raises(InputError, match="values"):  # another coach cannot carry on in that folder
        play(1)


@pytest.mark.parametrize(
    ("stored", "message"), [(None, "holds no coach"), ({"offers": [1]}, "not as a run saves"), ("x", "not as a run")]
)
def test_a_folder_without_a_whole_coach_is_refused(tmp_path, stored, message):
    (tmp_path / "negotiation.json").write_text(json.dumps({"format_version": 1, "coach": stored}))
    with pytest.raises(InputError, match=message):
        evaluate(f"coach:{tmp_path}", "scripted", "demo", output_dir=tmp_path / "eval")


def test_until_it_has_seen_enough_the_teacher_is_silent(make_trainer):
    trainer, _ = train(make_trainer, feedback="coach")
    assert log(trainer, "metrics")[0]["teacher/credit_size"] == 0
    assert not any("coach" in record for record in log(trainer, "episodes"))


def test_as_credit_it_lowers_the_advantage_of_the_turns_that_it_corrects(make_trainer):
    alone = {"feedback": None, "teacher_model_kind": None, "sdpo_lambda": 1, "sdpo_lambda_final": 1}
    trainer, _ = train(make_trainer, model=MODEL, **RUN | alone, turn_credit="coach", scale_rewards="none")
    records, (inputs,) = log(trainer, "episodes"), trainer._buffered_inputs
    gains = [each["reward"] - fmean(o["reward"] for o in records if o["group"] == each["group"]) for each in records]
    weights = [[each["weight"] if each else 0 for each in record["coach"]] for record in records]
    size = 4 * fmean(gain**2 for gain, own in zip(gains, weights, strict=True) for _ in own) ** 0.5
    for record, gain, own, trained in zip(records, gains, weights, inputs["experience"], strict=True):
        usual = [fmean(each[turn] for each in weights if turn < len(each)) for turn in range(len(own))]
        expected = [gain - size * (weight - mean) for weight, mean in zip(own, usual, strict=True)]
        assert trained.advantages == pytest.approx(expected, abs=1e-5)
        assert record["turn_advantages"] == pytest.approx(expected, abs=1e-4)


def test_the_guard_judges_its_advice_turn_by_turn_and_so_trusts_a_model_that_follows_it(coached):
    assert log(coached, "metrics")[1]["teacher/trust"] == 1


@pytest.mark.parametrize("addition", ["", " Really."])
def test_a_feedback_function_that_leaves_the_text_alone_keeps_the_advice_by_turn(make_trainer, addition):
    settings = RUN | {"feedback_func": lambda default, **_: default + addition}
    trainer, _ = train(make_trainer, model=MODEL, **settings)
    weights = {weight for each in trainer._buffered_inputs[0]["experience"] for weight in each.hindsight.weights}
    assert (weights == {1}) == bool(addition)


def test_privileged_context_comes_before_the_advice(make_trainer, catalog):
    products = catalog["train"].map(lambda _: {"privileged_context": "It is overstocked."})
    trainer, _ = train(make_trainer, model=MODEL, **RUN, train_dataset=products)
    assert all(each["feedback"].startswith("It is overstocked.") for each in log(trainer, "credit"))
    assert any("A better move" in each["feedback"] for each in log(trainer, "credit"))


def test_a_warm_start_gives_a_third_of_its_lessons_to_following_advice(recipe, monkeypatch):
    def stop(warm_start):
        texts = [warm_start.setup.chat.decode(each[-1].context) for each in warm_start.examples]
        raise SystemExit([each.count("A better move") for each in texts])

    monkeypatch.setattr("negotiation_trl.run.warm_start.WarmStart.take", stop)
    with pytest.raises(SystemExit) as counts:
        recipe("--config quickstart --warm_start_steps 3 --warm_start_batch_size 2")
    assert counts.value.code == [0, 0, 1, 0, 0, 1]
