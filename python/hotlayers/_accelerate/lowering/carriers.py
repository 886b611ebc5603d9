"""What runs in place of a carrier: its own code, on the channels-last tensors that reach it.

If all of its operands would be contiguous in the plain model, so would its result. Otherwise the
operands first get the plain model's strides.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from hotlayers._accelerate.lowering.formats import Unsettled, convert, settled, values_of
from hotlayers._accelerate.lowering.operands import is_plain
from hotlayers._accelerate.lowering.regions import is_carried
from hotlayers._ops.memory_format import is_channels_last

Function = Callable[..., Any]
_LAST = torch.channels_last
_MOST_ELEMENTS = 2**31 - 1
"""Some of torch's channels-last kernels count in 32 bits."""
_PLAIN = frozenset((Parameter, Tensor, type(None)))


def query(function: Function) -> Function:
    """For a result that does not depend on the strides, such as a shape."""

    def run(input: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(values_of(input), *args, **kwargs)

    return run


def unary(function: Function, is_inner: bool, accepts: Callable[[Tensor], bool] | None) -> Function:
    """For a function that may run again after it has raised."""

    def run(input: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(input) is not Unsettled:
            return function(input, *args, **kwargs)
        if input.values.numel() <= _MOST_ELEMENTS and (accepts is None or accepts(input.values)):
            try:
                return _result(function(input.values, *args, **kwargs), is_inner)
            except RuntimeError:  # Some of torch's channels-last kernels have limits of their own.
                pass
        return function(settled(input), *args, **kwargs)

    return run


def pointwise(function: Function, is_inner: bool, is_in_place: bool) -> Function:
    """For one operand, or two that may broadcast."""

    def run(first: Any, /, *rest: Any) -> Any:
        if type(first) is Unsettled:
            if not rest:
                return _result(function(first.values), is_inner)
            if _fits(rest[0], first.values, is_inner):
                return _result(function(first.values, _like(rest[0], first.values)), is_inner)
        elif not rest or type(rest[0]) is not Unsettled:
            return function(first, *rest)
        elif not is_in_place and _fits(first, rest[0].values, is_inner):
            return _result(function(_like(first, rest[0].values), rest[0].values), is_inner)
        return function(settled(first), settled(rest[0]))

    return run


def norm(module: Any, function: Function, is_inner: bool) -> Function:
    carried = pointwise(function, is_inner, is_in_place=False)

    def run(*operands: Any) -> Any:
        if _has_plain_parameters(module):
            return carried(*operands)
        return function(*map(settled, operands))

    return run


def cat(function: Function, is_inner: bool) -> Function:
    def run(items: Any, /, *args: Any, **kwargs: Any) -> Any:
        if Unsettled not in map(type, items):
            return function(items, *args, **kwargs)
        others = [each for each in items if type(each) is not Unsettled]
        if (is_inner or not others) and all(_is_contiguous(x) and x.dim() == 4 for x in others):
            images = [x.values if type(x) is Unsettled else convert(x, _LAST) for x in items]
            return _result(function(images, *args, **kwargs), is_inner)
        return function([*map(settled, items)], *args, **kwargs)

    return run


def conv_accepts(conv: Any, input: Tensor) -> bool:
    """A channels-last weight makes torch's result so too."""
    weight = conv._parameters.get("weight")
    if weight is None or not _has_plain_parameters(conv):
        return False
    if weight.dim() != 4 or is_channels_last(weight):
        return False
    if conv.groups == 1:
        return True
    is_wide = input.dtype is torch.float32 and not torch.is_autocast_enabled()
    return is_carried(conv, is_wide and torch.is_grad_enabled())


def _has_plain_parameters(module: Any) -> bool:
    """A subclass sees the tensors that it meets, and may look at their strides."""
    return _PLAIN.issuperset(map(type, module._parameters.values()))


def _result(output: Any, is_inner: bool) -> Any:
    if type(output) is tuple:  # A pool may return its indices too.
        return tuple(settled(Unsettled(each)) for each in output)
    return Unsettled(output) if is_inner else settled(Unsettled(output))


def _is_contiguous(value: Any) -> bool:
    if not (is_plain(value) and value.is_contiguous()):
        return False
    return value.dim() < 4 or (value.dim() == 4 and not is_channels_last(value))


def _fits(other: Any, images: Tensor, is_inner: bool) -> bool:
    """An operand of the same size must change its format, which is wasted if the result does."""
    if type(other) in (Unsettled, int, float):
        return True
    return _is_contiguous(other) and (is_inner or other.shape != images.shape)


def _like(other: Any, images: Tensor) -> Any:
    if isinstance(other, Tensor) and other.shape == images.shape:
        return convert(other, _LAST)
    return values_of(other)
