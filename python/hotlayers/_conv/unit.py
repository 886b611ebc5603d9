"""One convolution, batch norm, residual and ReLU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotlayers._conv import batch_norm
from hotlayers._conv.convolution import (
    channels_last,
    conv2d,
    conv_flags,
    output_extent,
    pad_and_describe,
)
from hotlayers._native import needs_gradients, ops, refuse_create_graph, refuse_tangents

Tensors = tuple[Any, ...]
"""The input, the convolution's weight and bias, the norm's weight and bias, and the residual."""


class Activation(NamedTuple):
    values: Tensor
    pending: Tensor | None = None
    """The coefficients of a norm and a ReLU that whoever reads `values` must still apply. The
    gradient that `values` gets is then that of the finished activation."""


class Unit(NamedTuple):
    conv: torch.nn.Conv2d
    norm: batch_norm.Norm
    relu: bool
    defers: bool = False
    """Leaves the norm and the ReLU to the next unit, if that saves a pass."""
    forks: bool = False
    """Also returns its input, for a shortcut that gives it a new tensor as its gradient. The unit
    then adds its own to that one in place."""

    def output_shape(self, input: Tensor) -> tuple[int, ...]:
        conv, extents = self.conv, list(input.shape[1:3])
        for axis in range(2) if conv.padding != "same" else ():
            padding = 0 if isinstance(conv.padding, str) else conv.padding[axis]
            window = (conv.kernel_size[axis], conv.stride[axis], padding, conv.dilation[axis])
            extents[axis] = output_extent(extents[axis], *window)
        return input.shape[0], *extents, conv.out_channels

    def fits(self, input: Tensor, residual: Tensor, any_type: bool) -> bool:
        is_alike = residual.device == input.device and (any_type or residual.dtype == input.dtype)
        return is_alike and residual.shape == self.output_shape(input)

    def run(
        self, input: Activation, weight: Tensor, residual: Tensor | None
    ) -> tuple[Activation, Tensor]:
        """Returns the output and the input. The caller reads the weight, as that may compute it."""
        conv, norm = self.conv, self.norm
        window = (conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode)
        values, options = pad_and_describe(input.values, weight, *window)
        if residual is not None:
            residual = residual.to(values.dtype)
        tensors = (values, weight, conv.bias, norm.weight, norm.bias, residual)
        refuse_tangents(tensors)
        training = needs_gradients(tensors)
        if not training and not batch_norm.uses_batch(norm):
            output = self._fold(tensors, input.pending, options)
        elif torch.compiler.is_compiling() and batch_norm.group_of(norm) is None:
            output = self._trace(tensors, options)
        else:
            forks = self.forks and training and values is input.values and values.requires_grad
            unit = self if forks == self.forks else self._replace(forks=False)
            apply = _Eager.apply
            if torch.compiler.is_compiling():  # Graphs cannot hold the exchange between processes.
                apply = torch.compiler.disable(apply)
            output, pending, forked = apply(*tensors, input.pending, unit, options)
            return Activation(output, pending), forked if forks else input.values
        return Activation(output), input.values

    def _fold(self, tensors: Tensors, pending: Tensor | None, options: list[int]) -> Tensor:
        input, weight, bias, *affine, residual = tensors
        no_rows = input.new_empty(0, self.norm.num_features)
        coefficients, _ = batch_norm.find_coefficients(self.norm, affine, no_rows, None)
        scale, shift, _, _ = coefficients.unbind()
        if bias is not None:
            fits = bias.shape == shift.shape and bias.device == shift.device
            if not (fits and bias.is_floating_point()):
                raise ValueError(
                    f"ConvBatchNorm2d: conv's bias is {bias.dtype} {list(bias.shape)} on "
                    f"{bias.device}, expected floats of {list(shift.shape)} on {shift.device}"
                )
            shift = torch.addcmul(shift, scale, bias)
        operands = (input, channels_last(weight), pending, scale, shift, residual)
        output: Tensor = _conv2d(*operands, options, self.relu, False)[0]
        return output

    def convolve(
        self, tensors: Tensors, pending: Tensor | None, options: list[int]
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the raw output, and its sums if the norm needs them."""
        input, weight, bias, *_ = tensors
        operands = (input, channels_last(weight), pending, None, bias, None)
        raw, *sums = _conv2d(*operands, options, False, batch_norm.uses_batch(self.norm))
        return raw, sums[0] if sums else None

    def _trace(self, tensors: Tensors, options: list[int]) -> Tensor:
        raw, sums = self.convolve(tensors, None, options)
        with torch.no_grad():
            coefficients, _ = batch_norm.find_coefficients(self.norm, tensors[3:5], raw, sums)
        operands = (raw, *tensors[3:], coefficients, sums is not None, self.relu)
        output: Tensor = batch_norm.traced_batch_norm(*operands)
        return output


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        input, weight, _, *affine, residual, pending, unit, ctx.options = arguments
        ctx.flags, ctx.relu = conv_flags(input), unit.relu
        ctx.types = batch_norm.wanted_types(arguments[2:5])
        ctx.set_materialize_grads(False)
        raw, sums = unit.convolve(arguments, pending, ctx.options)
        coefficients, ctx.statistics = batch_norm.find_coefficients(unit.norm, affine, raw, sums)
        if unit.defers:
            output = raw
            ctx.mark_non_differentiable(coefficients)
        else:
            output = ops.batch_norm_apply(raw, coefficients, residual, unit.relu, ctx.flags)
        masks = output if unit.relu and residual is not None else None
        ctx.save_for_backward(input, pending, weight, raw, coefficients, masks)
        return output, coefficients if unit.defers else None, input if unit.forks else None

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        refuse_create_graph("ConvBatchNorm2d")
        output_grad, _, input_grad = gradients
        input, pending, weight, raw, coefficients, output = ctx.saved_tensors
        if output_grad is None:
            return input_grad, *[None] * 8
        wanted = ctx.needs_input_grad
        norm = (raw, coefficients, ctx.statistics, ctx.relu, output)
        found = batch_norm.sum_gradients(*norm, output_grad, ctx.types[1:])

        accumulates = input_grad is not None
        if wanted[0] and not accumulates:
            input_grad = input.new_empty(input.shape)
        weight_grad = torch.empty_like(weight) if wanted[1] else None
        if wanted[0] or wanted[1]:
            results = (input_grad, None if weight_grad is None else channels_last(weight_grad))
            operands = (
                input,
                channels_last(weight),
                pending,
                found.output,
                *results,
                ctx.options,
                accumulates,
            )
            ops.conv2d_backward(*operands, raw, coefficients, *found.rest, ctx.flags)
        bias_grad = found.of_input_bias(coefficients, ctx.types[0])
        residual_grad = found.output if wanted[5] else None
        parameter_grads = (weight_grad, bias_grad, found.weight, found.bias)
        return input_grad, *parameter_grads, residual_grad, None, None, None


def _conv2d(*arguments: Any) -> Any:
    return (torch.ops.hotlayers.convolve if torch.compiler.is_compiling() else conv2d)(*arguments)
