"""Loads the compiled operators."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import torch
from torch.autograd import forward_ad

from hotlayers._settings import settings

LIBRARY = Path(__file__).parent / "lib" / "libhotlayers_torch.so"
torch.ops.load_library(str(LIBRARY))

_REFUSAL = "invalid argument: "
# Of a failed call, the stable ABI tells only the name.
_ALLOCATIONS = ("aoti_torch_aten_new_empty", "aten::contiguous")


def refuse_tangents(arguments: Iterable[object]) -> None:
    """torch would drop them without a word, and the derivative would count as zero."""
    if forward_ad._current_level < 0:
        return
    for each in arguments:
        if isinstance(each, list | tuple):
            refuse_tangents(each)
        elif isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError("hotlayers: there are no forward-mode derivatives")


def needs_gradients(tensors: Iterable[torch.Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for each in tensors:  # A loop, as a generator costs twice the host time.
            if each is not None and each.requires_grad:
                return True
    return False


def autocast_type(input: torch.Tensor) -> torch.dtype | None:
    """What autocast would cast it to before a product, if anything."""
    device = "cuda" if input.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device) or input.is_meta:
        return None
    is_eligible = input.is_floating_point() and input.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_eligible else None


def check_one_device(layer: str, tensors: Iterable[torch.Tensor | None]) -> None:
    """For shape functions, where a single meta tensor sends a whole call."""
    devices = {str(each.device) for each in tensors if each is not None}
    if len(devices) > 1:
        raise ValueError(f"{layer}: the tensors are on {sorted(devices)}, expected one device")


class _Operators:
    """`torch.ops.hotlayers`, with refusals raised as ValueError."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operator = getattr(torch.ops.hotlayers, name).default

        def call(*args: object) -> Any:
            refuse_tangents(args)
            try:
                return operator(*args)
            except RuntimeError as error:
                if str(error).startswith(_REFUSAL):
                    raise ValueError(str(error).removeprefix(_REFUSAL)) from None
                if "Expected a value of type" in str(error):
                    raise TypeError(str(error)) from None
                if any(each in str(error) for each in _ALLOCATIONS):
                    message = f"hotlayers: out of memory for the results or the workspace of {name}"
                    raise torch.OutOfMemoryError(message) from error
                raise

        setattr(self, name, call)
        return call


ops = _Operators()


def operators() -> Any:
    """`ops`, in the form that torch.compile can trace if it is tracing."""
    return torch.ops.hotlayers if torch.compiler.is_compiling() else ops


def refuse_create_graph(layer: str) -> None:
    """For a backward pass, whose results would otherwise count as constants."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"hotlayers: {layer} has no second derivative, so no create_graph=True")


def _allows_tf32(family: str) -> bool:
    backend = (
        torch.backends.cuda.matmul if family == "matmul" else getattr(torch.backends.cudnn, family)
    )
    return bool(backend.fp32_precision == "tf32")


def flags(
    dtype: torch.dtype | None = None, family: Literal["matmul", "rnn", "conv"] = "matmul"
) -> int:
    """The options of a call, as the bits that bindings/torch/views.cpp reads.

    `family` says which of torch's TF32 settings applies.
    """
    tf32 = dtype is torch.float32 and _allows_tf32(family)
    return int(tf32) | int(settings.portable) << 1 | int(settings.autotune) << 2
