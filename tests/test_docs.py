"""The manual and the docstrings: their commands and examples run, they leave nothing out, and their links work."""

import argparse
import inspect
import re
import shutil
import sys
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

import pytest
from manual import BLOCK, NOT_RUN, PAGES, Reader, blocks, command_lines, reason_not_to_run
from support import ROOT, lines

import negotiation_trl
from negotiation_trl import cli
from negotiation_trl.players.folders import TINY
from negotiation_trl.run.recipe import RecipeConfig
from negotiation_trl.ui.negotiator import Answer

IN_AN_EMPTY_FOLDER = ["README", "getting-started"]  # the other pages may need a clone
STORED_RUNS = {"report": ["a", "b"]}  # that a page takes the reader to have trained already
RUNS_WITH_VARIED_REWARDS = {"environments": "digits", "players": "ten-percent"}
SOURCES = [".py", ".yaml", ".sbatch", ".html", ".js"]
PUBLIC = {name: getattr(negotiation_trl, name) for name in negotiation_trl.__all__} | {"Answer": Answer}
del PUBLIC["State"]  # of which only what the manual lists is public
# The others' examples show them, or the manual's.
WITHOUT_AN_EXAMPLE = ["Action", "Answer", "Form", "Game", "Message", "Reply", "Request", "Step", "Unavailable", "View"]


def commands():
    return next(action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction)).choices


def own_settings():
    """TRL answers for the rest."""
    configs = negotiation_trl.NegotiationConfig, RecipeConfig
    return [each.name for kind in configs for each in fields(kind) if each.name in kind.__annotations__]


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["docs"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with ExitStack() as servers:
        yield Reader(servers)
    for saved in tmp_path.glob("*.py"):  # another test may have a module of the same name
        sys.modules.pop(saved.stem, None)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(text_of(page))], ids=lambda page: page.stem)
def test_a_pages_commands_and_code_run_in_order(page, reader):
    for folder in [] if page.stem in IN_AN_EMPTY_FOLDER else ["recipes", "examples"]:
        Path(folder).symlink_to(ROOT / folder)
    for name in STORED_RUNS.get(page.stem, []):
        shutil.copytree(ROOT / "tests/data/format_1/run", Path("runs", name))
        shutil.copytree(TINY, "base", dirs_exist_ok=True)
    reader.follow(text_of(page))
    if run := RUNS_WITH_VARIED_REWARDS.get(page.stem):
        assert len({episode["reward"] for episode in lines(f"runs/{run}/episodes.jsonl")}) > 1


@pytest.mark.slow
def test_the_early_stopping_example_stops_a_run_that_cannot_improve(reader):
    code = next(code for _, _, code in blocks(text_of(ROOT / "docs/training.md")) if "EarlyStopping" in code)
    reader.bash("negotiation-trl configs quickstart_tiny > mine.yaml")
    reader.python(code, ["--learning_rate", "0", "--max_steps", "9", "--eval_steps", "1", "--save_steps", "1"])
    state = reader.names["trainer"].state
    assert (state.global_step, Path(state.best_model_checkpoint).name) == (3, "checkpoint-1")


def test_each_reason_not_to_run_a_command_is_still_needed():
    scripts = [text for page in PAGES for language, _, text in blocks(text_of(page)) if language == "bash"]
    assert NOT_RUN.keys() <= {reason_not_to_run(words) for text in scripts for words in command_lines(text)}


def test_every_setting_and_flag_is_documented():
    settings, everything = text_of(ROOT / "docs/settings.md"), "".join(map(text_of, PAGES))
    assert [name for name in own_settings() if f"`{name}`" not in settings] == []
    flags = {flag for parser in commands().values() for action in parser._actions for flag in action.option_strings}
    assert [flag for flag in flags - {"-h", "--help"} if not re.search(rf"{flag}(?![\w-])", everything)] == []


def leads_somewhere(path, anchor):
    if not (path.exists() and anchor):
        return path.exists()
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(path)), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_the_files_that_a_page_names_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page))
    assert [(to, at) for to, at in links if not leads_somewhere(page.parent / to if to else page, at)] == []
    named = re.findall(r"(?<![\w/])(?:benchmarks|examples|recipes|tests)/[\w/]+\.\w+", text_of(page))
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_pages_that_the_code_and_the_recipes_name_exist():
    folders = ["negotiation_trl", "recipes", "accelerate_configs", "benchmarks", "examples"]
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in SOURCES]
    mentions = {each for path in files for each in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", text_of(path))}
    assert mentions
    assert [(page, anchor) for page, anchor in mentions if not leads_somewhere(ROOT / page, anchor)] == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []


def public_callables():
    """The public names and their methods. An override with no docstring is a hook that keeps its library's."""
    for name, value in PUBLIC.items():
        yield pytest.param(value, id=name)
        for method, function in vars(value).items() if inspect.isclass(value) else ():
            is_hook = not function.__doc__ and any(hasattr(base, method) for base in value.__mro__[1:])
            if inspect.isfunction(function) and not method.startswith("_") and not is_hook:
                yield pytest.param(function, id=f"{name}.{method}")


def arguments_of(value):
    if value is negotiation_trl.NegotiationConfig:  # TRL describes the rest
        return {name for name in own_settings() if name in value.__annotations__}
    if value is negotiation_trl.Form:
        return {"template", "blanks"}
    if value is negotiation_trl.Unavailable:
        return set()
    named = [each for each in inspect.signature(value).parameters.values() if "VAR_" not in each.kind.name]
    return {each.name for each in named if not each.name.startswith("_")} - {"self", "tokens"}


@pytest.mark.parametrize("value", list(public_callables()))
def test_a_public_docstring_describes_exactly_its_arguments(value):
    summary, _, rest = inspect.cleandoc(value.__doc__ or "").partition("\nArgs:\n")
    assert summary.strip()
    assert not summary.startswith(f"{value.__name__}(")  # which a dataclass makes up
    assert {*re.findall(r"^    (\w+): \S", rest.partition("\n\n")[0], re.MULTILINE)} == arguments_of(value)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in WITHOUT_AN_EXAMPLE])
def test_the_example_in_a_docstring_runs(name, reader):
    docstring = inspect.getdoc(PUBLIC[name])
    assert blocks(docstring)
    reader.follow(docstring)
