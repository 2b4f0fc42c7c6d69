"""The trainer's hooks fit the installed TRL and transformers, whose versions setup.cfg bounds."""

import inspect
import re
from configparser import ConfigParser

import pytest
from packaging.requirements import Requirement
from support import ROOT
from trl import GRPOTrainer

from negotiation_trl import NegotiationTrainer


def test_each_private_hook_overrides_one_that_the_libraries_have():
    own = "_load_policy _as_trl_is_to_see_it _complete_weights _add_collaborators _claim_folder _describe _save_if_due"
    own += " _begin_the_next_batch"
    hooks = {name for name, each in vars(NegotiationTrainer).items() if name[0] == "_" and inspect.isfunction(each)}
    assert {name for name in hooks if not hasattr(GRPOTrainer, name)} == {
        *own.split(),
        *["_able_to_score", "_load_in_our_way", "_play_and_score", "_experience_of", "_with_redraws"],
    }


def test_each_override_takes_the_arguments_that_it_is_called_with():
    for name, method in vars(NegotiationTrainer).items():
        if inspect.isfunction(method) and hasattr(GRPOTrainer, name):
            theirs = inspect.signature(getattr(GRPOTrainer, name)).parameters.values()
            inspect.signature(method).bind(**{each.name: None for each in theirs if each.kind is not each.VAR_KEYWORD})


@pytest.mark.parametrize("package", ["trl", "transformers", "deepspeed"])
def test_the_package_allows_no_later_minor_release_than_the_one_that_is_tested(package):
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = (setup["options"]["install_requires"] + setup["options.extras_require"]["deepspeed"]).split()
    (allowed,) = (each.specifier for each in map(Requirement, lines) if each.name == package)
    major, minor = re.search(rf"^{package}==(\d+)\.(\d+)", (ROOT / "constraints.txt").read_text(), re.M).groups()
    assert f"{major}.{minor}.99" in allowed
    assert f"{major}.{int(minor) + 1}.0" not in allowed
