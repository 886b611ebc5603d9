"""A convolution with its batch norm, where that needs the batch's statistics or gradients.

Each pass is one call of the compiled code, unless processes exchange their sums in the middle.
"""

from typing import Any

import torch
from torch import Tensor

from hotlayers._ops import batch_norm
from hotlayers._ops.activations import arguments_of, kind_of
from hotlayers._ops.conv2d import conv2d_formula, conv_flags, new_output
from hotlayers._ops.derivatives import needs_formula, with_value
from hotlayers._ops.memory_format import (
    as_dense_images,
    as_images,
    as_rows,
    channels_first,
    channels_last,
)
from hotlayers._ops.native import backward_ops, check_one_device, direct, ops

_LAST = torch.channels_last
_NO_AVERAGES = (None, None, None)


@direct
class _ConvBatchNorm(torch.autograd.Function):
    """Returns the output, the coefficients if the unit defers, and the input if it forks."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        input, weight, bias, scale, shift, residual, pending, unit, options = arguments
        _, norm, relu, activation, defers, forks = unit
        flags = conv_flags(input)
        if batch_norm.group_of(norm) is None:
            statistics = batch_norm.Statistics(from_batch := batch_norm.uses_batch(norm))
            averages: tuple[Any, ...] = _NO_AVERAGES
            if batch_norm.is_updated(norm) or not from_batch:
                averages = (norm.running_mean, norm.running_var, norm.num_batches_tracked)
            added = as_dense_images(residual)
            state = (*averages, norm.eps, norm.momentum, not defers, from_batch)
            raw, coefficients, *rest = ops.conv_batch_norm(
                *arguments[:5], added, pending, *state, options, *kind_of(relu, activation), flags
            )
            output = raw.detach() if defers else rest[0]
        else:
            raw, coefficients, output, statistics = _shared_forward(flags, *arguments)
        if defers:
            ctx.mark_non_differentiable(coefficients)

        masks = output if relu and residual is not None else None
        # What torch would not save may change in place before the backward pass: the biases, and
        # the operands of a layer that no gradient reaches.
        wanted = ctx.needs_input_grad
        of_conv = (input, weight) if wanted[0] or wanted[1] or wanted[2] else (None, None)
        of_norm = scale if True in wanted[:5] else None
        ctx.save_for_backward(*of_conv, pending, raw, coefficients, masks, of_norm)
        types = batch_norm.wanted_types((bias, scale, shift))
        ctx.rest = bias, shift, statistics, relu, activation, options, flags, types
        ctx.set_materialize_grads(False)
        return output, coefficients if defers else None, input if forks else None

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        output_grad, _, input_grad = gradients
        if output_grad is None:
            return input_grad, *[None] * 8
        if needs_formula(gradients):
            return *_formula_gradients(ctx, output_grad, input_grad), None, None, None
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad
        input, weight, pending, raw, coefficients, masks, _ = tensors
        _, _, statistics, relu, activation, options, flags, types = ctx.rest
        accumulates = input_grad is not None
        if wanted[0] and not accumulates:
            input_grad = torch.empty_like(input, memory_format=_LAST)
        results = (input_grad, torch.empty_like(weight) if wanted[1] else None)

        if statistics.group is None:
            # A hook on saved tensors, such as `save_on_cpu`, may give them other strides.
            raw, masks, output_grad = map(as_dense_images, (raw, masks, output_grad))
            saved = (input, weight, pending, raw, coefficients, masks)
            last = (statistics.from_batch, options, *kind_of(relu, activation), flags)
            found = iter(
                backward_ops.conv_batch_norm_backward(
                    *saved, output_grad, *results, accumulates, *types[1:], *last
                )
            )
            scale_grad, shift_grad = types[1] and next(found), types[2] and next(found)
            residual_grad = output_grad if masks is None else next(found)
            sums = next(found)
        else:
            shared = _shared_backward(ctx, tensors, output_grad, results, accumulates)
            scale_grad, shift_grad, sums, residual_grad, _ = shared
            residual_grad = channels_first(residual_grad)
        bias_grad = None
        if types[0] and statistics.from_batch:  # The batch's mean takes the bias out again.
            bias_grad = sums.new_zeros(sums.shape[1], dtype=types[0])
        elif types[0]:
            bias_grad = (coefficients[0] * sums[0]).to(types[0])
        norm_grads = (scale_grad, shift_grad, residual_grad if wanted[5] else None)
        return *results, bias_grad, *norm_grads, None, None, None


train = _ConvBatchNorm.apply


def finished(input: Tensor, pending: Tensor | None) -> Tensor:
    """An activation's value, whose gradient goes to `input` as it is."""
    if pending is None:
        return input
    scale, shift, _, _ = pending[..., None, None].unbind()
    return with_value(input, torch.addcmul(shift, input.detach(), scale).relu().to(input.dtype))


def _shared_forward(flags: int, *arguments: Any) -> tuple[Any, ...]:
    input, weight, bias, scale, shift, residual, pending, unit, options = arguments
    operands = (channels_last(input), channels_last(weight), pending, None, bias, None)
    output, sums = raw, _ = ops.conv2d(*operands, options, False, True, flags)
    coefficients, statistics = batch_norm.find_coefficients(unit.norm, (scale, shift), raw, sums)
    if not unit.defers:
        last = (unit.relu, flags, *arguments_of(unit.activation))
        output = ops.batch_norm_apply(raw, coefficients, as_rows(residual), *last)
    return as_images(raw), coefficients, as_images(output), statistics


def _shared_backward(
    ctx: Any, tensors: Any, output_grad: Tensor, results: Any, accumulates: bool
) -> batch_norm.Gradients:
    (input, weight, pending, *_), saved = tensors, _saved(ctx, tensors)
    *_, options, flags, types = ctx.rest
    found = batch_norm.sum_gradients(saved, channels_last(output_grad), types[1:])
    if any(each is not None for each in results):
        norm: tuple[Any, ...] = (saved.input, saved.coefficients, *found.rest)
        raw_grad = found.output
        if saved.activation is not None:  # The convolution's backward pass knows only ReLU.
            raw_grad, norm = found.of_input(saved), (None, None, None, None, False)
        operands = (channels_last(input), channels_last(weight), pending, raw_grad)
        last = (options, accumulates, *norm, flags)
        backward_ops.conv2d_backward(*operands, *map(as_rows, results), *last)
    return found


def _saved(ctx: Any, tensors: Any) -> batch_norm.Saved:
    (raw, coefficients, masks), (statistics, relu, activation) = tensors[3:6], ctx.rest[2:5]
    rows = channels_last(raw)
    return batch_norm.Saved(rows, coefficients, statistics, relu, as_rows(masks), activation)


def _formula_gradients(ctx: Any, output_grad: Tensor, input_grad: Any) -> list[Tensor | None]:
    tensors = ctx.saved_tensors
    (input, weight, pending, *_, scale), saved = tensors, _saved(ctx, tensors)
    bias, shift, _, _, _, options, _, _ = ctx.rest

    def convolve(input: Tensor | None, weight: Tensor, bias: Tensor | None) -> Tensor:
        if input is None:
            return saved.input
        return channels_last(conv2d_formula(finished(input, pending), weight, bias, options))

    operands, wanted = (input, weight, bias, scale), ctx.needs_input_grad[:6]
    own, *parameter_grads, residual_grad = batch_norm.formula_gradients(
        convolve, operands, saved, channels_last(output_grad), wanted, shift
    )
    residual_grad = None if residual_grad is None else channels_first(residual_grad)
    return [own if input_grad is None else own + input_grad, *parameter_grads, residual_grad]


def _forward_shapes(input: Tensor, weight: Tensor, *arguments: Any) -> list[Tensor]:
    check_one_device("conv2d", (input, weight, *arguments[:8]))
    applies, _, options = arguments[10:13]
    output = new_output(input, weight, options)
    coefficients = batch_norm.new_coefficients(channels_last(output))
    return [output, coefficients, *[torch.empty_like(output)] * applies]


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    (raw, coefficients, masks), types = arguments[3:6], arguments[10:12]
    results = [raw.new_empty(raw.shape[1], dtype=each) for each in types if each]
    results += [torch.empty_like(raw)] * (masks is not None)
    return [*results, coefficients.new_empty(2, raw.shape[1])]


torch.library.register_fake("hotlayers::conv_batch_norm", _forward_shapes)
torch.library.register_fake("hotlayers::conv_batch_norm_backward", _backward_shapes)
