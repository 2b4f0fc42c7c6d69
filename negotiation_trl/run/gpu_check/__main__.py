"""`negotiation-trl gpu-check` for a checkout in which only torch and transformers can be imported."""

import argparse

from ...terminal import exit_on_input_error
from . import add_arguments, gpu_check

if __name__ == "__main__":
    add_arguments(parser := argparse.ArgumentParser("gpu-check", description=gpu_check.__doc__))
    with exit_on_input_error():
        gpu_check(**vars(parser.parse_args()))
