"""Loads the compiled operators."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch.autograd import forward_ad

from hotlayers._settings import settings

Function = TypeVar("Function", bound=torch.autograd.Function)

LIBRARY = Path(__file__).parents[1] / "lib" / "libhotlayers_torch.so"
torch.ops.load_library(str(LIBRARY))


def direct(function: type[Function]) -> type[Function]:
    """Spares both passes of an autograd function the Python that torch wraps them in.

    That Python serves torch.func, so callers rule it out first, by `derivatives.is_transformed`.
    """
    kind: Any = function
    kind.apply, kind._backward_cls.apply = vars(torch._C._FunctionBase)["apply"], kind.backward
    return function


def _refuse_tangents(arguments: Iterable[object]) -> None:
    """torch would drop them without a word, and the derivative would count as zero."""
    for each in arguments:
        if isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError("hotlayers: sparse layers have no forward-mode derivatives")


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


def _translate(error: RuntimeError, operator: Any, args: tuple[object, ...]) -> Exception | None:
    """torch makes a RuntimeError of everything, so bindings/torch/boxed.h puts the kind first."""
    kind, _, message = str(error).partition(": ")
    if kind == "out of memory":
        return torch.OutOfMemoryError(f"{operator.name()}: {message}")
    if kind == "invalid argument":
        return ValueError(message)
    try:
        torch._C._check_schema_allow_fake_script_object(operator._schema, *args)
    except RuntimeError as mismatch:
        return TypeError(str(mismatch))
    return None


class _Operators:
    """`torch.ops.hotlayers`, with each error raised as its own kind."""

    def __init__(self, *, skips_torch_function: bool) -> None:
        self._skips_torch_function = skips_torch_function

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operator, skips = getattr(torch.ops.hotlayers, name).default, self._skips_torch_function

        def call(*args: object) -> Any:
            if forward_ad._current_level >= 0:
                _refuse_tangents(args)
            try:
                if skips and not torch.compiler.is_compiling():
                    return torch._C._dispatch_call_boxed(operator._handle, *args)
                return operator(*args)
            except RuntimeError as error:
                if translated := _translate(error, operator, args):
                    raise translated from None
                raise

        setattr(self, name, call)
        return call


ops = _Operators(skips_torch_function=False)
backward_ops = _Operators(skips_torch_function=True)
"""Like torch's own backward passes, these do not ask each argument for `__torch_function__`."""


def bare(name: str) -> Callable[..., Any]:
    """The operator with no Python around it, for plain tensors. It raises only RuntimeError."""
    handle = getattr(torch.ops.hotlayers, name).default._handle
    return functools.partial(torch._C._dispatch_call_boxed, handle)


def operators() -> Any:
    """`ops`, in the form that torch.compile can trace if it is tracing."""
    return torch.ops.hotlayers if torch.compiler.is_compiling() else ops


def allows_tf32(family: Literal["matmul", "rnn", "conv"]) -> bool:
    """Without cuDNN, torch's convolutions and recurrent layers are made of matrix products."""
    if not torch.compiler.is_compiling():  # What torch.backends reads, in a tenth of the time.
        family = family if torch._C._get_cudnn_enabled() else "matmul"
        return torch._C._get_fp32_precision_getter("cuda", family) == "tf32"
    if family == "matmul":
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    # An export turns cuDNN off while it traces, and the compiler cannot read matmul's setting.
    uses_cudnn = torch.backends.cudnn.enabled or torch.compiler.is_exporting()
    return bool(uses_cudnn and getattr(torch.backends.cudnn, family).fp32_precision == "tf32")


def flags(
    dtype: torch.dtype | None = None, family: Literal["matmul", "rnn", "conv"] = "matmul"
) -> int:
    """The options of a call, as the bits that bindings/torch/views.cpp reads.

    `family` says which of torch's TF32 settings applies.
    """
    tf32 = dtype is torch.float32 and allows_tf32(family)
    return (1 if tf32 else 0) | (2 if settings.portable else 0) | (4 if settings.autotune else 0)
