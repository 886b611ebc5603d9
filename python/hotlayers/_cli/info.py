"""Print the build, the device and the paths in use."""

import argparse

import torch

from hotlayers import settings
from hotlayers._cli.devices import best_device, describe
from hotlayers._native import LIBRARY, ops


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    facts = {
        "Build": ops.describe_build(),
        "Library": LIBRARY.parent,
        "PyTorch": f"{torch.__version__}, {torch.cuda.device_count()} GPUs visible",
        "Device": describe(best_device()),
        "CPU threads": torch.get_num_threads(),
        "Kernel choice": "autotuned" if settings.autotune else "shipped rules",
    }
    for name, value in facts.items():
        print(f"{name + ':':15}{value}")
