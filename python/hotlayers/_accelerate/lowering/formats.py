"""Moves tensors between the model's memory format and channels-last."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotlayers._ops.derivatives import needs_formula
from hotlayers._ops.memory_format import is_channels_last
from hotlayers._ops.native import direct


class Unsettled(NamedTuple):
    """Images that torch would have made contiguous, and that are as a rule channels-last.

    Only chains and carriers see one.
    """

    values: Tensor


def values_of(value: Any) -> Any:
    return value.values if type(value) is Unsettled else value


def settled(value: Any) -> Any:
    return in_strides(value.values, torch.contiguous_format) if type(value) is Unsettled else value


def in_strides(images: Tensor, format: torch.memory_format) -> Tensor:
    """Images of one pixel or one channel are in both formats, but layers go by their strides."""
    if images.shape[1] > 1 and images.shape[2:] != (1, 1):
        return convert(images, format)
    is_last = format is torch.channels_last
    if images.is_contiguous() and is_channels_last(images) is is_last:
        return images
    return images.clone(memory_format=format)


def convert(tensor: Tensor, format: torch.memory_format) -> Tensor:
    """From the other format, to which its gradient then returns.

    Given a gradient in another format than their input's, torch's layers take slow kernels.
    """
    if tensor.is_contiguous(memory_format=format):
        return tensor
    if tensor.requires_grad and torch.is_grad_enabled():
        converted: Tensor = _Convert.apply(tensor, format)
        return converted
    return tensor.contiguous(memory_format=format)


@direct
class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, format: torch.memory_format) -> Tensor:
        is_last = format is torch.channels_last
        ctx.format = torch.contiguous_format if is_last else torch.channels_last
        return tensor.contiguous(memory_format=format)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        if needs_formula(gradients):  # A batched gradient has no memory format.
            return gradients[0], None
        return gradients[0].contiguous(memory_format=ctx.format), None
