"""Channels-last tensors, as torch recognises them and as the kernels take them."""

from typing import Any

import torch
from torch import Tensor


def is_channels_last(tensor: Tensor) -> bool:
    """Judges 4 or 5 axes by their strides, as a 1x1 weight is contiguous in both formats."""
    sizes, strides = tensor.shape, tensor.stride()
    least = strides[1] * sizes[1]
    for axis in range(len(sizes) - 1, 1, -1):
        if strides[axis] < least:
            return False
        least = strides[axis] * sizes[axis]
    return strides[0] >= least and 0 < strides[1] != least


def in_format(output: Tensor, memory_format: torch.memory_format) -> Tensor:
    """Converts a result of the kernels, which is channels-last already."""
    return output if memory_format is torch.channels_last else output.contiguous()


def channels_last(tensor: Tensor) -> Tensor:
    """Shows [N, C, H, W] as [N, H, W, C]."""
    return tensor.permute(0, 2, 3, 1)


def channels_first(tensor: Tensor) -> Tensor:
    """Shows [N, H, W, C] as [N, C, H, W]."""
    return tensor.permute(0, 3, 1, 2)


def as_dense_images(images: Tensor | None) -> Any:
    """Channels-last, with no gaps."""
    return None if images is None else images.contiguous(memory_format=torch.channels_last)


def as_rows(images: Tensor | None) -> Tensor | None:
    return None if images is None else channels_last(images)


def as_images(rows: Tensor) -> Tensor:
    """Not a view to autograd, which would copy the gradient twice after a change in place."""
    return channels_first(rows).detach()
