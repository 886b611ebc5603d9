"""One convolution, batch norm, residual and activation, on images of [N, C, H, W]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotlayers._ops import batch_norm
from hotlayers._ops.activations import ActivationFunction
from hotlayers._ops.conv2d import (
    conv2d,
    conv2d_formula,
    conv_flags,
    new_output,
    output_extent,
    pad_and_describe,
)
from hotlayers._ops.conv_training import finished, train
from hotlayers._ops.derivatives import is_transformed
from hotlayers._ops.memory_format import as_images, as_rows, channels_first, channels_last
from hotlayers._ops.native import (
    bare,
    check_one_device,
    needs_gradients,
    ops,
)

call_inference = bare("conv_batch_norm_inference")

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
    activation: ActivationFunction | None = None
    """In place of the ReLU, in a unit that has no residual."""
    defers: bool = False
    """Leaves the norm and the ReLU to the next unit, if that saves a pass."""
    forks: bool = False
    """Also returns its input, for a shortcut that gives it a new tensor as its gradient. The unit
    then adds its own to that one in place."""

    def output_shape(self, input: Tensor, weight: Tensor) -> tuple[int, ...]:
        conv, (batch, _, *extents), (channels, _, *kernel) = self.conv, input.shape, weight.shape
        if conv.padding != "same":
            _, options = pad_and_describe(
                input, weight, conv.stride, conv.padding, conv.dilation, 1
            )
            extents = [output_extent(extents[i], kernel[i], *options[i:6:2]) for i in range(2)]
        return batch, channels, *extents

    def fits(self, input: Tensor, weight: Tensor, residual: Tensor, any_type: bool) -> bool:
        is_alike = residual.device == input.device and (any_type or residual.dtype == input.dtype)
        return is_alike and residual.shape == self.output_shape(input, weight)

    def run(
        self, input: Activation, weight: Tensor, residual: Tensor | None
    ) -> tuple[Activation, Tensor]:
        """Returns the output and the input. The caller reads the weight, as that may compute it."""
        conv, norm = self.conv, self.norm
        window = (conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode)
        values, options = pad_and_describe(input.values, weight, *window)
        if residual is not None and residual.dtype is not values.dtype:
            residual = residual.to(values.dtype)
        tensors = (values, weight, conv.bias, norm.weight, norm.bias, residual)
        training, is_traced = needs_gradients(tensors), torch.compiler.is_compiling()
        if is_transformed(tensors):
            output = self._formula(tensors, input.pending, options)
        elif not training and not batch_norm.uses_batch(norm):
            is_plain = not is_traced and tensors[2] is None
            fold = self._fold if is_plain else self._fold_in_steps
            output = fold(tensors, input.pending, options)
        elif is_traced and batch_norm.group_of(norm) is None:
            output = self._trace(tensors, options)
        else:
            forks = self.forks and training and values is input.values and values.requires_grad
            unit = self if forks == self.forks else self._replace(forks=False)
            # Graphs cannot hold the exchange between processes.
            apply = torch.compiler.disable(_apply_eager) if is_traced else train
            output, pending, forked = apply(*tensors, input.pending, unit, options)
            return Activation(output, pending), forked if forks else input.values
        # The convolution's own epilogue has no activation but ReLU.
        return Activation(self.activation(output) if self.activation else output), input.values

    def _fold(self, tensors: Tensors, pending: Tensor | None, options: list[int]) -> Any:
        input, weight, _, *affine, residual = tensors
        norm = self.norm
        if (variance := norm.running_var) is None:
            raise ValueError("ConvBatchNorm2d: bn has no running_var, expected one beside its mean")
        frozen = (*affine, norm.running_mean, variance, norm.eps)
        return ops.conv_batch_norm_inference(
            input, weight, pending, residual, *frozen, options, self.relu, conv_flags(input)
        )

    def _fold_in_steps(self, tensors: Tensors, pending: Tensor | None, options: list[int]) -> Any:
        """The same, for a convolution with a bias, and for torch.compile."""
        input, weight, bias, *affine, residual = tensors
        no_rows = input.new_empty(0, weight.shape[0])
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
        operands = (channels_last(input), channels_last(weight), pending, scale, shift)
        output = _conv2d(*operands, as_rows(residual), options, self.relu, False)[0]
        return channels_first(output) if torch.compiler.is_compiling() else as_images(output)

    def _trace(self, tensors: Tensors, options: list[int]) -> Tensor:
        input, weight, bias, *affine, residual = tensors
        operands = (channels_last(input), channels_last(weight), None, None, bias, None)
        from_batch = batch_norm.uses_batch(self.norm)
        raw, *rest = _conv2d(*operands, options, False, from_batch)
        with torch.no_grad():
            sums = rest[0] if from_batch else None
            coefficients, _ = batch_norm.find_coefficients(self.norm, affine, raw, sums)
        arguments = (raw, *affine, as_rows(residual), coefficients, from_batch, self.relu)
        return channels_first(batch_norm.traced_batch_norm(*arguments))

    def _formula(self, tensors: Tensors, pending: Tensor | None, options: list[int]) -> Tensor:
        input, weight, bias, _, _, residual = tensors
        output = self.norm.forward(conv2d_formula(finished(input, pending), weight, bias, options))
        output = output if residual is None else output + residual
        return output.relu() if self.relu else output


def _apply_eager(*arguments: Any) -> Any:
    """A Python function, which torch.compiler.disable can wrap."""
    return train(*arguments)


def _conv2d(*arguments: Any) -> Any:
    return (torch.ops.hotlayers.convolve if torch.compiler.is_compiling() else conv2d)(*arguments)


def _inference_shape(input: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    *tensors, _, options, _, _ = arguments
    check_one_device("conv2d", (input, weight, *tensors))
    return new_output(input, weight, options)


torch.library.register_fake("hotlayers::conv_batch_norm_inference", _inference_shape)
