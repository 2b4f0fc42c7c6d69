"""The package as users get it: its quick start, its wheel, and installs in a new environment outside the checkout."""

import re
import shutil
import sys
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from serving import free_port
from support import ROOT, lines, run_command

# Groups are handed to the workers first, so the quick start, which is the longest test, does not start last.
pytestmark = pytest.mark.xdist_group("install")
ONE_STEP = ["--max_steps", 1, "--gradient_accumulation_steps", 1, "--validation_size", 2, "--num_generations_eval", 1]


def succeeds(*arguments, **options):
    result = run_command(*arguments, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder
        succeeds(sys.executable, "-m", "venv", folder / "venv")

    def run(self, program, *arguments, check=succeeds):
        """Offline, and with none of the checkout's environment on the PATH."""
        variables = {"PATH": "/usr/bin:/bin", "PYTHONPATH": "", "HF_HUB_OFFLINE": "1"}
        return check(self.folder / "venv" / "bin" / program, *arguments, cwd=self.folder, env=variables)

    def pip(self, *arguments):
        return succeeds(self.folder / "venv" / "bin" / "pip", *arguments, cwd=self.folder)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in succeeds("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in ("init", "add .", "-c user.name=test -c user.email= -c commit.gpgsign=false commit -m test"):
        succeeds("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    succeeds(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("user"))
    pinned = ["install", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    environment.pip(*pinned, "torch")
    environment.pip(*pinned, wheel)
    return environment


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package_and_the_shipped_configs(repository, wheel):
    tracked = succeeds("git", "ls-files", "negotiation_trl", "recipes", "accelerate_configs", cwd=repository).split()
    packed = {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"negotiation_trl/{name.removeprefix('negotiation_trl/')}" for name in tracked}
    assert "negotiation_trl/py.typed" in packed


def assert_learned_and_not_by_quitting(run):
    before, after = lines(run / "eval_metrics.jsonl")
    assert after["eval_reward"] >= before["eval_reward"] + 0.08
    assert after["eval_outcome/buyer_quit"] <= before["eval_outcome/buyer_quit"] + 0.02
    assert (run / "report.html").is_file()
    assert not (run / "health.jsonl").exists()
    linear = [each["reward"] for each in lines(run / "baselines.jsonl") if each["player"] == "scripted:linear"]
    assert after["eval_reward"] > sum(linear) / len(linear)


@pytest.mark.slow
def test_the_quick_start_beats_its_start_and_the_linear_script_with_no_warning(tmp_path):
    succeeds("negotiation-trl", "train", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert_learned_and_not_by_quitting(tmp_path / "runs" / "quickstart")


@pytest.mark.release
def test_from_the_wheel_the_quick_start_raises_the_held_out_reward(installed):
    installed.run("negotiation-trl", "train")
    assert_learned_and_not_by_quitting(installed.folder / "runs" / "quickstart")


@pytest.mark.release
@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("train --accelerate_config zero2_offload_cpu", "deepspeed"),
        ("train --use_vllm", "vllm"),
        ("train --report_to wandb", "wandb"),
        ("train --use_peft --load_in_4bit", "quantization"),
        ("serve --seller scripted --catalog demo", "openenv"),
    ],
)
def test_a_missing_extra_names_its_install_command(installed, command, extra):
    result = installed.run("negotiation-trl", *command.split(), check=run_command)
    assert result.returncode == 2
    assert result.stderr.strip().endswith(f'pip install "negotiation-trl[{extra}]"')


@pytest.mark.release
def test_from_a_git_url_shipped_configs_train_by_name_with_the_oldest_and_the_newest_trl(installed, repository, wheel):
    installed.pip("uninstall", "--yes", "negotiation-trl")
    installed.pip("install", f"git+{repository.as_uri()}")
    assert installed.run("negotiation-trl", "configs", "paper") == (ROOT / "recipes" / "paper.yaml").read_text()

    metadata = ZipFile(wheel).read(f"{wheel.name.rsplit('-', 3)[0]}.dist-info/METADATA").decode()
    allowed = Requirement(re.search(r"Requires-Dist: (trl[ <>].*)", metadata)[1]).specifier
    released = re.search(r"Available versions: (.*)", installed.pip("index", "versions", "trl"))[1].split(", ")
    versions = sorted(allowed.filter(released), key=Version)
    for version in dict.fromkeys([versions[0], versions[-1]]):
        installed.pip("install", f"trl=={version}")
        names = ["--config", "quickstart_tiny", "--accelerate_config", "multi_gpu", "--num_processes", 2]
        names += ["--mixed_precision", "no", "--main_process_port", free_port()]
        installed.run("negotiation-trl", "train", *names, "--output_dir", version, *ONE_STEP)
        assert len(lines(installed.folder / version / "episodes.jsonl")) == 2 * 32
        assert f'"trl": "{version}"' in (installed.folder / version / "run.json").read_text()
