"""`compare` takes folders for seeds of one recipe only where their records show that they are."""

from pathlib import Path

import pytest
from made_up_runs import INPUTS, make_seed
from peft import LoraConfig

from negotiation_trl import Reply, evaluate
from negotiation_trl.errors import InputError
from negotiation_trl.evaluation.compare import compare
from negotiation_trl.players.folders import weights_digest
from negotiation_trl.storage.files import write_json
from negotiation_trl.storage.formats import EVALUATION, RUN


def two_runs(tmp_path, first, second):
    return [make_seed(tmp_path / f"a{n}", n, [0.5, 0.5], inputs=each) for n, each in enumerate([first, second], 1)]


def seeds_in(folders):
    return [arm.seeds for arm in compare(folders).arms]


def change(folder, document, **changes):
    write_json(folder / document.name, document.read(folder) | changes)


@pytest.mark.parametrize(
    ("other", "setting"),
    [
        ({"train_dataset": {"digest": "other rows"}}, "train_dataset.digest"),
        ({"adapter": {"default": {"r": 4}}}, "adapter.default.r"),
        ({"functions": {"reward_funcs": "shaping"}}, "reward_funcs.digest"),
        ({"model": "other weights"}, "model.digest"),
    ],
)
def test_runs_with_other_inputs_are_two_arms_and_the_input_is_named(tmp_path, other, setting):
    folders = two_runs(tmp_path, INPUTS, INPUTS | other)
    assert seeds_in(folders) == [1, 1]
    assert [row[0] for row in compare(folders).settings[1:]] == [setting]


def test_runs_whose_prompt_file_was_edited_are_two_arms(tmp_path):
    folders = two_runs(tmp_path, INPUTS, INPUTS)
    assert seeds_in(folders) == [2]
    change(folders[1], RUN, prompts={"buyer_system": "Be firm."})
    assert seeds_in(folders) == [1, 1]


@pytest.mark.parametrize(
    ("inputs", "named"),
    [
        (INPUTS | {"train_dataset": {"digest": None}}, "`train_dataset`"),
        (INPUTS | {"functions": {"feedback_func": None}}, "`feedback_func`"),
        (None, "dataset, adapter and functions"),
    ],
)
def test_runs_with_an_input_that_is_not_identified_are_not_pooled(tmp_path, inputs, named):
    folders = two_runs(tmp_path, inputs, inputs)
    assert seeds_in(folders) == [1, 1]
    assert f"a2 is not pooled with a1: nothing shows that they had the same {named}." in compare(folders).notes


@pytest.mark.parametrize(
    ("more", "seeds"), [({}, [2]), ({"catalog": "a.csv"}, [1, 1]), ({"game_reward": "a.b"}, [1, 1])]
)
def test_runs_of_the_first_releases_are_pooled_if_their_recipe_names_nothing_of_the_users(tmp_path, more, seeds):
    for folder in (folders := two_runs(tmp_path, None, None)):
        change(folder, RUN, recipe={"model_name_or_path": "tiny"} | more)
    assert seeds_in(folders) == seeds


@pytest.mark.parametrize("name", ["game_reward", "opponent"])
def test_runs_that_met_other_code_under_one_name_are_not_compared(tmp_path, name):
    folders = two_runs(tmp_path, *(INPUTS | {"functions": {name: each}} for each in "ab"))
    with pytest.raises(InputError, match=f"their `{name}` differs"):
        compare(folders)


class Offering:
    def __init__(self, share):
        self.share = share

    def reply(self, request):
        return Reply(f"Action: [BUY] ${request.view.limit * self.share / 100:.2f}")


def evaluated(folder, seed, buyer="scripted", **settings):
    evaluate(buyer, "scripted", "demo", output_dir=folder, seed=seed, limit=5, episodes=1, **settings)
    return folder


def test_players_of_one_class_are_pooled_only_if_they_are_known_to_be_alike(tmp_path):
    folders = [evaluated(tmp_path / f"e{n}", n, Offering(share)) for n, share in enumerate([0.9, 0.9, 0.5])]
    assert seeds_in(folders) == [2, 1]
    for folder in folders:  # as the first releases wrote it
        stored = EVALUATION.read(folder)
        del stored["identities"]
        write_json(folder / EVALUATION.name, stored)
    assert compare(folders).arms == []


def test_rewards_from_two_closures_of_one_function_are_not_compared(tmp_path):
    def scaled(by):
        return lambda episode: by * episode["reward"]

    with pytest.raises(InputError, match="their `game_reward` differs"):
        compare([evaluated(tmp_path / f"e{by}", by, game_reward=scaled(by)) for by in (1, 2)])


def test_of_runs_that_are_not_identified_only_one_models_evaluations_are_pooled(tmp_path):
    runs, folders = two_runs(tmp_path, None, None), []
    for seed, run in enumerate([runs[0], runs[0], runs[1]]):
        (run / "model.safetensors").write_text(run.name)
        folders.append(folder := evaluated(tmp_path / f"e{seed}", seed))
        buyer = {"name": run.name, "weights_digest": weights_digest(str(run))}
        change(folder, EVALUATION, settings=EVALUATION.read(folder)["settings"] | {"buyer": buyer})
    assert seeds_in(folders) == [2, 1]


def test_an_evaluation_whose_replies_an_earlier_reader_refused_is_not_compared(tmp_path):
    class Mute:
        def reply(self, request):
            return Reply("Hm.")

    folders = [evaluated(tmp_path / "mute", 0, Mute()), evaluated(tmp_path / "script", 0)]
    assert len(compare(folders).evaluations) == 2
    change(folders[0], EVALUATION, settings=EVALUATION.read(folders[0])["settings"] | {"reader": 1})
    with pytest.raises(InputError, match="different readers"):
        compare(folders)


@pytest.mark.slow
def test_a_trainers_seeds_are_pooled_and_its_other_arguments_are_told_apart(make_trainer, catalog):
    def shaping(by):
        return lambda completions, **_: [by] * len(completions)

    def trained(seed, **settings):
        usual = {"eval_dataset": catalog["validation"], "reward_funcs": shaping(0.1), "peft_config": LoraConfig(r=2)}
        small = {"opponent": "scripted", "max_turns": 1, "num_generations_eval": 1, "per_device_train_batch_size": 4}
        trainer = make_trainer(seed=seed, **usual | small | settings)
        trainer.train()
        trainer.evaluate()
        return Path(trainer.args.output_dir)

    others = [
        {"train_dataset": catalog["train"].select(range(4))},
        {"peft_config": LoraConfig(r=4)},
        {"reward_funcs": shaping(0.2)},
    ]
    assert seeds_in([trained(seed, **each) for seed, each in enumerate([{}, {}, *others])]) == [2, 1, 1, 1]
