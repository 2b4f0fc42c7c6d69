"""Finds the packages. The rest is in setup.cfg, whose `find:` would miss the two that lie beside the package."""

from setuptools import find_namespace_packages, setup

found = find_namespace_packages(include=["negotiation_trl", "negotiation_trl.*"])
setup(packages=[*found, "negotiation_trl.accelerate_configs", "negotiation_trl.recipes"])
