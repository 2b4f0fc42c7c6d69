"""The recipe script, run in this process for speed. tests/launches/test_launch.py starts it as users do."""

import shutil

import pytest
import torch
import transformers
from accelerate.commands.config import load_config_from_file
from models import byte_tokenizer, image_text_checkpoint, local_player, random_model, weights_of
from support import CASES, LAMP, ROOT, lines, negotiate, play_out, price_game

from negotiation_trl import NegotiationConfig
from negotiation_trl.errors import InputError
from negotiation_trl.games.lessons import lesson_from
from negotiation_trl.players.folders import TINY, read_record
from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.run.recipe import parse_recipe
from negotiation_trl.run.warm_start import encode_lesson

SMALL = "--max_steps 1 --gradient_accumulation_steps 1 --per_device_train_batch_size 8 --validation_size 2"
SMALL += " --max_turns 2 --num_generations_eval 1"


@pytest.mark.parametrize(
    ("flags", "yaml", "message"),
    [
        ("--sdpo_lamda 1", "", "Did you mean `sdpo_lambda`?"),
        ("--learning_rat=1", "", "Did you mean `learning_rate`?"),
        ("", "max_trns: 3", "mine.yaml: Unknown setting `max_trns`. Did you mean `max_turns`?"),
        ("", "max_turns: 3\nmax_turns: 4", "`max_turns` is given twice"),
        ("", "max_steps: 2.5", "`max_steps` is 2.5; it must be a whole number"),
        ("", "learning_rate: fast", "invalid float value"),
        ("", "opponent: {name: scripted, temprature: 1}", "Did you mean `temperature`?"),
        ("--per_device_train_batch_size 5", "", "must be divisible by num_generations"),
        ("--per_device_train_batch_size 8000", "", "A step takes 1000 groups"),
        ("--catalog nowhere --warm_start_steps 1", "", "no catalogue at nowhere"),
        ("--model_name_or_path bare --warm_start_steps 1", "", "has no chat template"),
        ("--opponent bare", "", "has no chat template"),
        ("--model_name_or_path ./no/such/folder", "", "neither a folder nor a model"),
        ("--opponent scripted:kind", "", "it must be one of scripted"),
        ("--use_vllm", "", 'pip install "negotiation-trl[vllm]"'),
        ("--sdpo_lambda 1.5", "", "from 0 to 1"),
        ("--enable_jit_checkpoint", "", "`enable_jit_checkpoint` cannot be honoured"),
        ("--max_context_length 5", "", "Raise `max_context_length`"),
        ("--max_completion_length 8000", "", "Lower `max_completion_length`"),
        ("--show_price_history", "", "has no `current_price`"),
        ("--warm_start_steps 1 --warm_start_episodes none.jsonl", "", "Cannot read none.jsonl"),
        ("", "health_limits: {rewards: 1}", "Did you mean `reward`?"),
        ("", "opponent: {device: 'cuda:99'}", "which this machine does not have"),
        ("--sync_ref_model --beta 0.1 --use_peft", "", "does not work with adapters"),
        ("--output_dir bare", "", "already holds a run"),
        ("--output_dir out --resume_from_checkpoint true", "", "no checkpoint to resume from"),
        ("--model_name_or_path own --output_dir own --overwrite_output_dir", "", "which this run loads"),
    ],
)
def test_bad_input_gets_one_message_before_any_weights_load(
    recipe, tmp_path, monkeypatch, capsys, flags, yaml, message
):
    shutil.copytree(TINY, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    shutil.copytree(TINY, tmp_path / "own")
    (tmp_path / "mine.yaml").write_text(f"model_name_or_path: tiny\n{yaml}")
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    with pytest.raises(SystemExit) as exit_:
        recipe(f"--config mine.yaml {flags}")
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert exit_.value.code == 2
    assert len(errors) == 1
    assert message in errors[0]
    assert not (tmp_path / "runs").exists()


def test_flags_override_yaml_as_people_type_it(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(
        b"model_name_or_path: tiny\r\nlearning_rate: 3e-6\r\nsave_strategy: no\r\nuse_peft: yes\r\nseed: 1"
    )
    parsed = parse_recipe(path, ["--seed", "2", "--opponent", '{"temperature": 0.5}'])
    args = parsed.training_args()
    assert (args.learning_rate, args.save_strategy, parsed.model.use_peft, args.seed) == (3e-6, "no", True, 2)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_recipe_runs_a_step_on_a_small_model(recipe, tmp_path, capsys, request, path):
    parsed = parse_recipe(path, [])
    sizes = f"{SMALL} --max_completion_length 4"
    sizes += " --warm_start_steps 1" * bool(parsed.config.warm_start_steps)
    sizes += " --generation_batch_size 8" * ("generation_batch_size" in path.read_text())
    sizes += " --min_turns 1" * bool(parsed.training_args().min_turns)
    model = image_text_checkpoint(tmp_path / "qwen") if "Qwen3.5" in parsed.model.model_name_or_path else "tiny"
    servers = ""
    if parsed.training_args().legal_moves:  # tiny has no percentages, and an action needs its tokens
        random_model().save_pretrained(model := tmp_path / "bytes")
        byte_tokenizer().save_pretrained(model)
        sizes += " --max_completion_length 24 --num_generations 4"
    if parsed.training_args().use_vllm:
        buyer, seller = request.getfixturevalue("engine"), request.getfixturevalue("server")
        model, servers = "tiny", f"--vllm_server_base_url {buyer.url} --opponent {seller.url}"
    recipe(f"--config {path} --model_name_or_path {model} --catalog demo {sizes} {servers}")
    assert [line["step"] for line in lines(tmp_path / "runs" / path.stem / "metrics.jsonl")] == [1]
    assert "held out       before  after" in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(ROOT.glob("accelerate_configs/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_hardware_file_loads_and_deepspeed_offloads_its_optimizer(path):
    config = load_config_from_file(str(path))
    assert config.num_processes % config.num_machines == 0
    if config.distributed_type == "DEEPSPEED":
        assert config.deepspeed_config["offload_optimizer_device"] == "cpu"


def test_without_an_output_folder_each_run_gets_a_new_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "quickstart").mkdir(parents=True)
    assert parse_recipe("quickstart", []).training_args().output_dir == "runs/quickstart-2"


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", f"--warm_start_episodes {CASES} --use_peft --lora_target_modules q_proj"])
def test_rl_begins_from_the_warm_start_and_resuming_does_not_repeat_it(recipe, tmp_path, flags):
    flags += f" {SMALL} --output_dir out --warm_start_steps 2 --warm_start_learning_rate 1e-3 --learning_rate 0"
    recipe(f"{flags} --save_strategy steps --save_steps 1")
    warmed, final = load_weights(str(tmp_path / "out" / "warm_start")), load_weights(str(tmp_path / "out"))
    assert not torch.equal(weights_of(warmed), weights_of(load_weights("tiny")))
    assert torch.equal(weights_of(warmed), weights_of(final.unload() if "peft" in flags else final))
    written = (tmp_path / "out" / "warm_start" / "model.safetensors").stat().st_mtime_ns
    recipe(f"{flags} --max_steps 2 --resume_from_checkpoint true")
    assert [line["step"] for line in lines(tmp_path / "out" / "metrics.jsonl")] == [1, 2]
    assert (tmp_path / "out" / "warm_start" / "model.safetensors").stat().st_mtime_ns == written


def test_a_lesson_has_the_ids_of_a_rollout_and_labels_on_the_replies_alone():
    game, buyer = price_game(prompts=read_record("tiny").prompts), local_player(temperature=0)
    episode = play_out(buyer, local_player(temperature=0), [LAMP], game)[0]
    example = encode_lesson(lesson_from(episode.environment.result, "buyer", game), buyer.chat)
    assert [(each.context, each.reply) for each in example] == [(each.context, each.reply) for each in episode.turns]


def test_invalid_replies_are_not_taught():
    episode = negotiate("[BUY] $50", "[SELL] $1", "[SELL] $90", "[BUY] $99")
    for role, taught in {"buyer": ["Action: [BUY] $50"], "seller": ["Action: [SELL] $90"]}.items():
        assert [
            each.content for each in lesson_from(episode, role, price_game()).messages if each.role == "assistant"
        ] == taught


def test_sampling_that_differs_from_the_trained_distribution_is_warned_of():
    with pytest.warns(UserWarning, match="repetition_penalty"):
        NegotiationConfig(repetition_penalty=1.1)


def test_arguments_that_the_trainer_cannot_honour_are_refused_by_name(catalog):
    from negotiation_trl import NegotiationTrainer

    with pytest.raises(InputError, match="`rollout_func`"):
        NegotiationTrainer("tiny", train_dataset=catalog["train"], rollout_func=print)


def test_one_process_that_sees_several_gpus_keeps_its_batch(monkeypatch, caplog):
    set_up = transformers.TrainingArguments.__post_init__
    monkeypatch.setattr(
        transformers.TrainingArguments, "__post_init__", lambda args: (set_up(args), setattr(args, "_n_gpu", 8))
    )
    assert NegotiationConfig(per_device_train_batch_size=8).train_batch_size == 8
    assert "One process trains on one GPU" in caplog.text
