"""What the rules need to know of a call's card and types, and whether our GPU code runs there."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from hotlayers import functional, nn
from hotlayers._accelerate import compatibility
from hotlayers._accelerate.rules import Card, Mode, Precision
from hotlayers._ops.native import allows_tf32, autocast_type
from hotlayers._settings import settings

_PRECISIONS: dict[torch.dtype, Precision] = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
}
# What `torch.backends.cudnn` calls, in a tenth of its time.
_tf32_setting, _has_cudnn = torch._C._get_fp32_precision_getter, torch._C._get_cudnn_enabled


def may_take(value: object) -> bool:
    """The first and cheapest test: the CPU is torch's, unless we are forced."""
    return isinstance(value, Tensor) and (value.is_cuda or settings.force)


def precision_of(dtype: torch.dtype) -> Precision:
    return _PRECISIONS.get(dtype, "float64")


def mode_of(input: Tensor, family: Literal["conv", "rnn"], is_training: bool) -> Mode:
    """`family` says which of cuDNN's TF32 settings applies."""
    cast = autocast_type(input)
    precision = precision_of(cast or input.dtype)
    if precision == "float32" and allows_tf32(family):
        precision = "tf32"
    return Mode(precision, is_training, cast is not None)


def switches(family: Literal["conv", "rnn"]) -> tuple[object, ...]:
    """Those of the process and the thread that bear on a choice for a GPU."""
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda"),
        _has_cudnn() and _tf32_setting("cuda", family),
        settings.force,
        settings.portable,
        settings.autotune,
    )


def card_of(device: torch.device) -> Card:
    return _card(device, settings.portable)


@functools.cache
def _card(device: torch.device, portable: bool) -> Card:
    facts = torch.cuda.get_device_properties(device)
    return Card((facts.major, facts.minor) == (9, 0) and not portable, facts.multi_processor_count)


def lacks_cudnn(input: Tensor) -> bool:
    """Then torch has other precisions and memory formats than those that we follow."""
    return input.is_cuda and not _has_cudnn()


def check(model: torch.nn.Module) -> None:
    """Warns now, and not in the first call, if the model is on a GPU that we cannot use."""
    for module in model.modules():
        runs = runs_lstm if isinstance(module, nn.LSTM | nn.GRU) else runs_kernels
        for each in module.parameters(recurse=False):
            if type(each) is torch.nn.Parameter and each.is_cuda:
                runs(each.device)


@functools.cache
def runs_kernels(device: torch.device) -> bool:
    return _accept("layers", why_no_kernels(device))


@functools.cache
def runs_lstm(device: torch.device) -> bool:
    return runs_kernels(device) and _accept("LSTMs", why_no_lstm(device))


def why_no_kernels(device: torch.device) -> str | None:
    """A launch decides. The versions only explain a failure better than CUDA's error does."""
    error = _error_of(lambda: functional.layer_norm(torch.zeros(1, 8, device=device), [8]))
    if error and device.type == "cuda" and (driver := compatibility.read_driver()):
        build, card = compatibility.read_build(), compatibility.read_card(device)
        return compatibility.why_build_cannot_run(build, driver, card) or error
    return error


def why_no_lstm(device: torch.device) -> str | None:
    """It alone also needs cuBLAS."""
    return _error_of(lambda: try_recurrent(nn.LSTM, device))


def try_recurrent(
    kind: type[torch.nn.Module],
    device: torch.device,
    weight: torch.dtype = torch.float32,
    input: torch.dtype = torch.float32,
    state: torch.dtype = torch.float32,
) -> Any:
    """Calls a tiny layer of these types. It draws no random numbers."""
    layer = kind(8, 8, device="meta", dtype=weight).to_empty(device=device).requires_grad_(False)
    zeros = torch.zeros(2, 1, 8, device=device)  # A single step would not try cuBLAS.
    hidden = zeros[:1].to(state)
    return layer.forward(zeros.to(input), (hidden, hidden) if layer.mode == "LSTM" else hidden)


def _error_of(call: Callable[[], object]) -> str | None:
    try:
        call()
    except (RuntimeError, ValueError) as error:
        return str(error).removeprefix("hotlayers: ")
    return None


def _accept(what: str, reason: str | None) -> bool:
    if reason is not None:
        message = f"hotlayers cannot run its {what} on this GPU, so torch's own will: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return reason is None
