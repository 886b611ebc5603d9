"""Tells whether our kernels would compute what a Conv2d and its batch norm do."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hotlayers._accelerate.lowering.operands import go_with, is_plain, stored
from hotlayers._ops.batch_norm import TENSOR_NAMES, group_of, tensors_of, uses_batch
from hotlayers._ops.conv2d import output_extent
from hotlayers._ops.conv_batch_norm import Unit

Shape = tuple[int, ...]

_SYNC = torch.nn.SyncBatchNorm
CONV_OPTION_NAMES = ("stride", "padding", "dilation", "groups", "padding_mode")
_CONV_OPTIONS = operator.attrgetter(*CONV_OPTION_NAMES)
_NORM_OPTIONS = operator.attrgetter("training", "track_running_stats", "eps")
_KIND = operator.attrgetter("__class__", "shape", "dtype", "device", "requires_grad")
_MOST_PIXELS = _MOST_WEIGHTS = 2**31 - 1
_MOST_TAPS, _MOST_CHANNELS = 2**16, 2**19


def facts_of(units: Sequence[Unit]) -> list[Any]:
    """All that a choice for these rests on, but for the input. It is far cheaper to compare."""
    facts: list[Any] = []
    for unit in units:
        conv: Any = unit.conv
        facts += _CONV_OPTIONS(conv), len(conv.__dict__), norm_facts(unit.norm)
        for each in (conv._parameters | conv._buffers).values():
            facts.append(each if each is None else (_KIND(each), each.stride()))
    return facts


def norm_facts(norm: Any) -> list[Any]:
    """All that `fits_norm` rests on, but for the input."""
    facts: list[Any] = [_NORM_OPTIONS(norm), len(norm.__dict__)]
    for each in (norm._parameters | norm._buffers).values():
        facts.append(each if each is None else _KIND(each))
    return facts


def output_shape(unit: Unit, shape: Shape, input: Tensor, cast: torch.dtype | None) -> Shape | None:
    """For an input of this shape, and otherwise like `input`. None if torch's code must run."""
    conv, (images, channels, *extents) = unit.conv, shape
    if not is_well_formed(unit) or not _has_types(unit, input, cast):
        return None
    outputs, inputs, *kernel = conv.weight.shape
    height, width = extents
    if conv.padding != "same":
        options = (conv.stride, 0 if conv.padding == "valid" else conv.padding, conv.dilation)
        windows = zip(extents, kernel, *map(pair, options), strict=True)
        height, width = itertools.starmap(output_extent, windows)
    pixels = images * max(height * width, extents[0] * extents[1])
    if inputs != channels or min(height, width, *extents) < 1 or pixels > _MOST_PIXELS:
        return None
    if images * height * width == 1 and uses_batch(unit.norm) and group_of(unit.norm) is None:
        return None
    return images, outputs, height, width


def run_norm(norm: Any, input: Any) -> Any:
    """The batch norm alone, without the dropout and the activation that timm's class adds.

    The usual calls skip the forward's slow look-ups, which repays the time of our choice. An
    input that is no batch of images goes to the class's own forward, which raises for it.
    """
    if type(input) is Tensor and input.dim() == 4 and norm.momentum is not None:
        try:
            weight, bias, mean, variance, count = tensors_of(norm)
        except KeyError:
            mean = count = None
        is_training = norm.training
        is_counted = is_training and count is not None and norm.track_running_stats
        if mean is not None and (not is_training or (is_counted and not isinstance(norm, _SYNC))):
            if is_training:
                count.add_(1)
            options = (is_training, norm.momentum, norm.eps)
            return functional.batch_norm(input, mean, variance, weight, bias, *options)
    if norm._modules and isinstance(norm, torch.nn.BatchNorm2d) and input.ndim == 4:
        return torch.nn.BatchNorm2d.forward(norm, input)
    return norm.forward(input)


def is_well_formed(unit: Unit) -> bool:
    conv, norm, *_ = unit
    return _is_well_formed_conv(conv) and _is_well_formed_norm(norm, conv.weight.shape[0])


def fits_norm(norm: Any, input: Tensor) -> bool:
    """For a norm apart from any convolution, on a batch of images."""
    channels = input.shape[1]
    return (
        channels <= _MOST_CHANNELS
        and input.numel() <= _MOST_PIXELS * channels
        and _is_well_formed_norm(norm, channels)
        and _has_norm_types(norm, input.dtype, input.device)
    )


def _is_well_formed_conv(conv: Any) -> bool:
    weight, bias = _registered(conv, "weight"), _registered(conv, "bias")
    if not (is_plain(weight) and weight.dim() == 4 and weight.numel() > 0 and conv.groups == 1):
        return False
    outputs, inputs, height, width = weight.shape
    return (
        outputs > 1  # One channel has no memory format, and torch's layers then lose theirs.
        and (bias is None or (is_plain(bias) and bias.shape == (outputs,)))
        and _is_pair(conv.stride, least=1)
        and _is_pair(conv.dilation, least=1)
        and _has_plain_padding(conv)
        and height * width <= _MOST_TAPS
        and max(inputs, outputs) <= _MOST_CHANNELS
        and height * width * (inputs + 63) * (outputs + 63) <= _MOST_WEIGHTS
    )


def _has_plain_padding(conv: Any) -> bool:
    if conv.padding_mode == "zeros" and isinstance(conv.padding, str):
        return conv.padding == "valid" or (conv.padding == "same" and pair(conv.stride) == (1, 1))
    if not _is_pair(conv.padding, least=0):
        return False
    # For the other modes, torch keeps the padding with which the layer was made.
    edges = [each for each in reversed(pair(conv.padding)) for _ in range(2)]
    return conv.padding_mode == "zeros" or list(conv._reversed_padding_repeated_twice) == edges


def pair(option: Any) -> tuple[Any, ...]:
    """torch takes one number for both axes."""
    values = option if type(option) is tuple else (option,)
    return values * 2 if len(values) == 1 else values


def shrink_of(stride: Any) -> int:
    """The product of the strides, or 1 if they are of no form that we know."""
    return int(math.prod(pair(stride))) if _is_pair(stride, least=1) else 1


def _is_pair(option: Any, least: int) -> bool:
    values = pair(option)
    return len(values) == 2 and all(type(each) is int and each >= least for each in values)


def _is_well_formed_norm(norm: Any, channels: int) -> bool:
    weight, bias, mean, variance, count = (_registered(norm, name) for name in TENSOR_NAMES)
    vectors = [each for each in (weight, bias, mean, variance) if each is not None]
    if not all(is_plain(each) and each.shape == (channels,) for each in vectors):
        return False
    if mean is None or variance is None:
        has_averages = mean is variance is count is None
    else:
        is_count = type(count) is Tensor and count.dtype is torch.int64 and count.dim() == 0
        has_averages = is_count and count.device == mean.device
        has_averages &= not (mean.requires_grad or variance.requires_grad)
    return has_averages and type(norm.eps) is float and norm.eps > 0


def _registered(module: torch.nn.Module, name: str) -> Any:
    """`facts_of` does not see a tensor that is a plain attribute, so that is none of ours."""
    value = stored(module, name)
    return value if value is None or name not in vars(module) else NotImplemented


def _has_types(unit: Unit, input: Tensor, cast: torch.dtype | None) -> bool:
    weights = [each for each in (unit.conv.weight, unit.conv.bias) if each is not None]
    is_conv_alike = go_with(input, weights, is_cast=cast is not None)
    return is_conv_alike and _has_norm_types(unit.norm, cast or input.dtype, input.device)


def _has_norm_types(norm: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """A norm may be in float32 for a 16-bit input."""
    vectors = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
    types = {each.dtype for each in vectors if each is not None}
    return all(each.device == device for each in vectors if each is not None) and (
        types <= {dtype} or types == {torch.promote_types(dtype, torch.float32)}
    )
