from torch import Tensor

from hotlayers._conv import batch_norm  # noqa: F401  The backward pass needs its shape functions.
from hotlayers._conv.convolution import (
    Pair,
    channels_first,
    channels_last,
    pad_and_describe,
    prepare,
    torch_format,
)
from hotlayers._native import operators, refuse_tangents


def conv2d_stats(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """torch's conv2d, and each output channel's sum and sum of squares. All three have gradients.

    The sums come as float64, so that a variance formed from them survives a large mean.
    """
    refuse_tangents((input, weight, bias))
    values = channels_last(prepare("conv2d_stats", input, weight))
    values, options = pad_and_describe(values, weight, stride, padding, dilation, groups)
    operands = (values, channels_last(weight), None, None, bias, None)
    output, sums = operators().convolve(*operands, options, False, True)
    return channels_first(output, torch_format(input, weight)), sums[0], sums[1]
