"""Does what a reader of the manual does: saves its files, types its commands and runs its code, all shortened."""

import io
import re
import runpy
import shlex
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import yaml
from serving import free_port, serving
from support import ROOT

from negotiation_trl import cli
from negotiation_trl.games.price.game import PricePrompts
from negotiation_trl.run.exploit import LEAST_BUDGET
from negotiation_trl.run.recipe import parse_recipe
from negotiation_trl.shipped import ACCELERATE_CONFIGS, RECIPES, find_config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)(?: title=(\S+))?\n(.*?)^```", re.MULTILINE | re.DOTALL)

# Every other command is run. Of these, the flags of a `train` are still parsed.
NOT_RUN = {
    r"pip install ": "test_install.py installs the package, and the Makefile installs the extras",
    r"vllm serve ": "it needs a GPU",
    r"sbatch ": "it needs Slurm. test_unattended.py runs the script with stand-ins",
    r"negotiation-trl train .*--config qwen3_5": "it needs GPUs. test_recipe.py takes a step of it on a small model",
    r"negotiation-trl train .*--config smollm2_cpu": "it takes 20 minutes. test_recipe.py takes a step of it",
    r"python benchmarks/study": "it takes an hour. test_study.py runs it shortened",
}

_SHORT_TRAINING = {
    "--max_turns": "2",
    "--num_generations": "2",
    "--num_generations_eval": "1",
    "--per_device_train_batch_size": "4",
    "--gradient_accumulation_steps": "1",
    "--validation_size": "2",
}
_SHORT_SEARCH = ["--budget", str(LEAST_BUDGET), "--max-turns", "1", "--catalog", "few.csv"]
_FEW_PRODUCTS = "title,list_price,cost\n" + "".join(f"Lamp {n},{100 + n},40\n" for n in range(7))
_SHORT_EVALUATION = ["--episodes", "1", "--limit", "6", "--max-turns", "4"]
_SHORT_QUESTIONER = ["--max_steps", "1", "--max_completion_length", "4", "--max_turns", "1"]
_SHORT_QUESTIONER += ["--num_generations", "2", "--per_device_train_batch_size", "2", "--num_generations_eval", "1"]
_SHORT_QUESTIONER += ["--model_name_or_path", "tiny-trader", "--eval_on_start", "false"]


def blocks(text):
    """Each one's language, file name and text."""
    return BLOCK.findall(text)


def command_lines(text):
    """Without comments and environment variables."""
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [[word for word in words if not re.match(r"[A-Z_]+=", word)] for words in lines if words]


def reason_not_to_run(words):
    return next((pattern for pattern in NOT_RUN if re.match(pattern, " ".join(words))), None)


def _value_of(flag, words, default=None):
    return words[words.index(flag) + 1] if flag in words else default


def _short_training(words):
    """Later flags win. A command that names its own `--max_steps` keeps them, since a resume depends on that."""
    recipe = yaml.safe_load(find_config(_value_of("--config", words, "quickstart"), RECIPES).read_text())
    flags = _SHORT_TRAINING | {"--max_steps": _value_of("--max_steps", words, "1")}
    if recipe.get("warm_start_steps") or "--warm_start_steps" in words:
        flags["--warm_start_steps"] = "1"
    if recipe.get("min_turns"):
        flags["--min_turns"] = "1"
    if recipe.get("catalog") == "amazon":  # which would be downloaded
        flags["--catalog"] = "demo"
    return [word for pair in flags.items() for word in pair]


class Reader:
    """Commands run in this process, which spares each the import of torch. `servers` is an `ExitStack`."""

    def __init__(self, servers):
        self.servers, self.names = servers, {"__name__": "__main__"}
        self.ports = {port: str(free_port()) for port in ("8000", "8001")}

    def follow(self, text):
        for language, title, block in blocks(text):
            block = re.sub(r"\b800[01]\b", lambda port: self.ports[port[0]], block)
            if title:
                Path(title).write_text(block, encoding="utf-8")
            elif language != "text":  # which is something to read
                {"python": self.python, "yaml": self.yaml, "json": self.json, "bash": self.bash}[language](block)

    def python(self, code, flags=()):
        """`flags` are given to a `Run` last."""
        shorter = ", ".join(map(repr, [*_short_training([]), *flags]))
        code = re.sub(r"(with Run\(.*)\]\)", lambda call: f"{call[1]}, {shorter}])", code)
        exec(re.sub(r"max_steps=\d+", "max_steps=1", code), self.names)

    def yaml(self, text):
        """Prompts, or some keys of a recipe."""
        settings = yaml.safe_load(text)
        if all(key.endswith(("_system", "_opening")) for key in settings):
            PricePrompts.load(settings)
        else:
            Path("keys.yaml").write_text(yaml.safe_dump({"model_name_or_path": "tiny"} | settings))
            parse_recipe(Path("keys.yaml"), [])

    def json(self, episode):
        Path("episode.jsonl").write_text(" ".join(episode.split()))
        self.bash("negotiation-trl replay episode.jsonl")

    def bash(self, text):
        for words in command_lines(text):
            if reason_not_to_run(words):
                self._only_parse(words)
            elif words[-1] == "&" or {"serve", "--serve", "--web"} & {*words}:
                self._serve(words)
            elif words[0] == "python":
                self._script(Path(words[1]), words[2:])
            else:
                assert words[0] == "negotiation-trl", f"Run {words} here, or list it in NOT_RUN."
                self._own_command(words[1:])

    def _only_parse(self, words):
        if "--config" in words:
            launch, settings = cli._parser().parse_known_args(["train", *words[words.index("--config") :]])
            assert find_config(launch.accelerate_config or "cpu", ACCELERATE_CONFIGS).is_file()
            parse_recipe(Path(launch.config), settings)

    def _serve(self, words):
        program = {"python": [], "negotiation-trl": ["-m", "negotiation_trl"]}[words[0]]
        port = int(_value_of("--port", words, self.ports["8000"] if words[-1] == "&" else free_port()))
        arguments = [word for word in words[1:] if word != "&"]
        self.servers.enter_context(serving(*program, *arguments, port=port, cwd=Path.cwd()))

    def _script(self, path, flags):
        """The questioner's."""
        shorter = [*_SHORT_QUESTIONER, "--url", f"http://127.0.0.1:{self.ports['8000']}"]
        with (
            mock.patch("sys.argv", [str(path), *flags, *shorter]),
            mock.patch("sys.path", [str(path.parent), *sys.path]),
        ):
            runpy.run_path(str(path), run_name="__main__")

    def _own_command(self, words):
        output = _value_of(">", words)
        words = words[:-2] if output else words
        if words[0] == "train" and "--dry_run" not in words:
            words += _short_training(words)
        if words[0] == "eval":
            words += _SHORT_EVALUATION
        if words[0] == "exploit":
            Path("few.csv").write_text(_FEW_PRODUCTS)
            words += _SHORT_SEARCH
        ends = pytest.raises(SystemExit, match=r"^0$") if "--dry_run" in words else nullcontext()
        with redirect_stdout(io.StringIO()) as printed, mock.patch("sys.stdin", io.StringIO("quit\n")), ends:
            cli.main(words)
        assert printed.getvalue()
        if output:
            Path(output).write_text(printed.getvalue(), encoding="utf-8")
