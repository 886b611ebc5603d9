"""Dense convolution. The compiled operators take images and weights with the channels last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotlayers._ops import batch_norm  # noqa: F401  The backward pass needs its shape functions.
from hotlayers._ops.derivatives import is_transformed, needs_formula, pull_back, with_value
from hotlayers._ops.memory_format import as_images, channels_first, channels_last, is_channels_last
from hotlayers._ops.native import autocast_type, check_one_device, flags, operators, ops

Pair = int | Sequence[int]


def torch_format(*operands: Tensor) -> torch.memory_format:
    """What torch gives a convolution of these operands."""
    for each in operands:
        if is_channels_last(each):
            return torch.channels_last
    return torch.contiguous_format


def prepare(layer: str, input: Tensor, weight: Tensor) -> Tensor:
    """Under autocast only the input is cast. The operator rounds the weight as it reads it."""
    if input.dim() != 4 or weight.dim() != 4:
        raise ValueError(
            f"{layer}: input and weight have shapes {list(input.shape)} and {list(weight.shape)}, "
            "expected 4 axes each"
        )
    if (dtype := autocast_type(input)) and weight.dtype != torch.float64:
        return input if input.dtype is dtype else input.to(dtype)
    if input.dtype != weight.dtype:
        raise ValueError(f"{layer}: input is {input.dtype}, expected the weight's {weight.dtype}")
    return input


def _pair(name: str, value: Pair) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    if len(values) not in (1, 2):
        raise ValueError(f"conv2d: {name} is {value}, expected one number or two")
    return [values[0], values[-1]]


def pad_and_describe(
    input: Tensor,
    weight: Tensor,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
    mode: str = "zeros",
) -> tuple[Tensor, list[int]]:
    """The operator's input and options. Its own padding is of zeros, and equal on both sides."""
    if (  # As a module has them.
        mode == "zeros"
        and (type(stride) is tuple and type(padding) is tuple and type(dilation) is tuple)
        and len(stride) == len(padding) == len(dilation) == 2
    ):
        return input, [*stride, *padding, *dilation, groups]
    stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
    if not isinstance(padding, str):
        before = after = _pair("padding", padding)
    elif padding == "valid":
        before = after = [0, 0]
    elif padding == "same" and stride == [1, 1]:
        spans = [dilation[axis] * (weight.shape[2 + axis] - 1) for axis in range(2)]
        before, after = [span // 2 for span in spans], [span - span // 2 for span in spans]
    else:
        raise ValueError(
            f"conv2d: padding is {padding!r}, expected numbers, 'valid', or 'same' with stride 1"
        )
    if before != after or (mode != "zeros" and any(before)):
        edges = (before[1], after[1], before[0], after[0])
        input, before = pad(input, edges, "constant" if mode == "zeros" else mode), [0, 0]
    return input, [*stride, *before, *dilation, groups]


def output_extent(extent: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    return (extent + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def new_output(input: Tensor, weight: Tensor, options: list[int]) -> Tensor:
    """For shape functions. It takes and returns torch's own shapes."""
    sizes = zip(input.shape[2:], weight.shape[2:], strict=True)
    extents = [output_extent(*pair, *options[axis:6:2]) for axis, pair in enumerate(sizes)]
    return as_images(input.new_empty(input.shape[0], *extents, weight.shape[0]))


def conv_flags(input: Tensor) -> int:
    return flags(input.dtype, "conv")


def conv2d(input: Tensor, *arguments: Any) -> Any:
    """The compiled operator, which has no gradients, with the settings of the moment."""
    return ops.conv2d(input, *arguments, conv_flags(input))


def conv2d_formula(
    input: Tensor, weight: Tensor, bias: Tensor | None, options: list[int]
) -> Tensor:
    """Takes torch's own shapes. The parameters are rounded to the input's type."""
    bias = None if bias is None else bias.to(input.dtype)
    window = (options[0:2], options[2:4], options[4:6])
    return torch.conv2d(input, weight.to(input.dtype), bias, *window, options[6])


def convolve_with_sums(
    input: Tensor, weight: Tensor, bias: Tensor | None, options: list[int]
) -> tuple[Tensor, Tensor]:
    """Takes torch's own shapes. Returns the output, and its channels' sums and sums of squares."""
    if is_transformed((input, weight, bias)):
        output = conv2d_formula(input, weight, bias, options)
        return output, _sums_formula(channels_last(output))
    operands = (channels_last(input), channels_last(weight), None, None, bias, None)
    output, sums = operators().convolve(*operands, options, False, True)
    return channels_first(output), sums


def _sums_formula(output: Tensor) -> Tensor:
    output = output.double()
    return torch.stack([output.sum((0, 1, 2)), output.square().sum((0, 1, 2))])


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    input, weight, prologue, scale, bias, residual, ctx.options, relu, wants_sums = inputs
    ctx.flags = conv_flags(input)
    if relu or any(each is not None for each in (prologue, scale, residual)):
        raise RuntimeError("hotlayers: this layer was traced without gradients, and now needs them")
    ctx.save_for_backward(input, weight, bias, output[0] if wants_sums else None)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    input, weight, bias, output = ctx.saved_tensors
    if needs_formula(gradients):

        def formula(input: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
            operands = (channels_first(input), channels_first(weight), bias)
            again = channels_last(conv2d_formula(*operands, ctx.options))
            return [again] if output is None else [again, _sums_formula(with_value(again, output))]

        wanted = [ctx.needs_input_grad[index] for index in (0, 1, 4)]
        *found, bias_grad = pull_back(formula, (input, weight, bias), wanted, gradients)
        return *found, None, None, bias_grad, *[None] * 4

    output_grad = gradients[0]
    if output is not None and (sums_grad := gradients[1]) is not None:
        # The sums' share is affine in each channel of the output, like a batch norm.
        by_sum, by_squares = sums_grad.to(torch.promote_types(output.dtype, torch.float32))
        coefficients = torch.stack([2 * by_squares, by_sum, by_sum, by_sum])
        output_grad = ops.batch_norm_apply(output, coefficients, output_grad, False, ctx.flags)
    if output_grad is None:
        return (None,) * 9

    input_grad = input.new_empty(input.shape) if ctx.needs_input_grad[0] else None
    weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
    results, no_norm = (input_grad, weight_grad), (None, None, None, None, False)
    ops.conv2d_backward(
        input, weight, None, output_grad, *results, ctx.options, False, *no_norm, ctx.flags
    )
    bias_grad = None
    if ctx.needs_input_grad[4]:
        bias_grad = ops.batch_norm_sums(output_grad, ctx.flags)[0].to(bias.dtype)
    return *results, None, None, bias_grad, *[None] * 4


def _shapes(input: Tensor, weight: Tensor, *arguments: Any) -> list[Tensor]:
    *tensors, options, _, wants_sums = arguments
    check_one_device("conv2d", (input, weight, *tensors))
    extents = [
        output_extent(input.shape[1 + axis], weight.shape[1 + axis], *options[axis:6:2])
        for axis in range(2)
    ]
    output = input.new_empty(input.shape[0], *extents, weight.shape[0])
    sums = input.new_empty(2, weight.shape[0], dtype=torch.float64)
    return [output, sums] if wants_sums else [output]


# torch.compile cannot read the TF32 setting of convolutions, so it calls this twin, which can.
torch.library.define(
    "hotlayers::convolve",
    "(Tensor input, Tensor weight, Tensor? prologue, Tensor? scale, Tensor? shift,"
    " Tensor? residual, int[] options, bool relu, bool wants_sums) -> Tensor[]",
)
torch.library.impl("hotlayers::convolve", "default", conv2d)
torch.library.register_fake("hotlayers::convolve", _shapes)
torch.library.register_fake("hotlayers::conv2d", lambda *arguments: _shapes(*arguments[:-1]))
torch.library.register_fake("hotlayers::conv2d_backward", lambda *arguments: None)
torch.library.register_autograd("hotlayers::convolve", _backward, setup_context=_save)
