import time
from collections.abc import Callable
from typing import TypeVar

import torch

from hotlayers._native import flags, ops

T = TypeVar("T")


def best_device() -> torch.device:
    """The GPU, if there is one and this build can use it."""
    usable = torch.cuda.is_available() and "CPU only" not in ops.describe_build()
    return torch.device("cuda" if usable else "cpu")


def inference_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


def describe(device: torch.device) -> str:
    return str(ops.describe_device(torch.empty(0, device=device), flags(torch.float16)))


def timed(device: torch.device, call: Callable[[], T]) -> tuple[T, float]:
    """The result, and the microseconds from an idle device until it is idle again."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    result = call()
    synchronize()
    return result, (time.perf_counter() - start) * 1e6
