"""A bilinear resize of one pixel, as in DeepLab, whose gradient torch finds slowly in NCHW.

There all the threads of a warp add to one address. In channels-last each has its own.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hotlayers._accelerate import devices, rules
from hotlayers._ops.derivatives import needs_formula
from hotlayers._ops.memory_format import as_dense_images


def with_quick_gradient(resize: Callable[..., Any]) -> Callable[..., Any]:
    def run(input: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = resize(input, *args, **kwargs)
        if type(output) is Tensor and output.grad_fn is not None and devices.may_take(output):
            is_large = output.numel() >= rules.LEAST_RESIZED_ELEMENTS
            if is_large and input.shape[2:] == (1, 1):
                output.grad_fn.register_prehook(_in_channels_last)
        return output

    return run


def _in_channels_last(gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return gradients if needs_formula(gradients) else tuple(map(as_dense_images, gradients))
