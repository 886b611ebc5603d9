"""A batch norm with its residual and its activation, on channels-last images of [N, C, H, W].

A model is often bound by the host, so each pass is one call of the compiled code.
"""

from typing import Any

import torch
from torch import Tensor

from hotlayers._ops import batch_norm
from hotlayers._ops.activations import ActivationFunction, kind_of
from hotlayers._ops.derivatives import needs_formula
from hotlayers._ops.memory_format import as_dense_images, as_rows, channels_first, channels_last
from hotlayers._ops.native import (
    backward_ops,
    bare,
    check_one_device,
    direct,
    flags,
    needs_gradients,
)

call = bare("image_batch_norm")


def normalize_images(
    norm: batch_norm.Norm,
    relu: bool,
    activation: ActivationFunction | None,
    input: Tensor,
    residual: Tensor | None = None,
) -> Any:
    """For eager calls on plain tensors. A residual may have a ReLU, but no other activation."""
    weight, bias, mean, variance, count = batch_norm.tensors_of(norm)
    from_batch = norm.training or mean is None
    if not batch_norm.is_updated(norm):
        mean, variance, count = (None, None, None) if from_batch else (mean, variance, None)
    kind = kind_of(relu, activation)
    options = (mean, variance, count, from_batch, norm.eps, norm.momentum, *kind, flags())
    tensors = (input, residual, weight, bias)
    if needs_gradients(tensors):
        return _ImageBatchNorm.apply(*tensors, options, (from_batch, relu, activation))
    return backward_ops.image_batch_norm(*tensors, *options)[0]


@direct
class _ImageBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        input, residual, weight, bias, options, steps = arguments
        output, coefficients = backward_ops.image_batch_norm(*arguments[:4], *options)
        masks = output if residual is not None and steps[1] else None
        ctx.save_for_backward(input, weight, coefficients, masks)
        # torch does not save the bias, so it may change in place before the backward pass.
        ctx.rest = bias, steps, batch_norm.wanted_types((weight, bias)), options[-3:]
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        if needs_formula(gradients):
            return *_formula_gradients(ctx, *gradients), None, None
        input, _, coefficients, masks = ctx.saved_tensors
        _, (from_batch, _, _), types, options = ctx.rest
        wants_input, wants_residual, *_ = ctx.needs_input_grad
        # A hook on saved tensors, such as `save_on_cpu`, may give them other strides.
        input, masks, output_grad = map(as_dense_images, (input, masks, gradients[0]))
        tensors = (input, coefficients, output_grad, masks)
        found = iter(
            backward_ops.image_batch_norm_backward(
                *tensors, wants_input, *types, from_batch, *options
            )
        )
        weight_grad, bias_grad = types[0] and next(found), types[1] and next(found)
        residual_grad = output_grad if masks is None else next(found)
        input_grad = next(found) if wants_input else None
        residual_grad = residual_grad if wants_residual else None
        return input_grad, residual_grad, weight_grad, bias_grad, None, None


def _formula_gradients(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, coefficients, masks = ctx.saved_tensors
    bias, (from_batch, relu, activation), _, _ = ctx.rest
    rows, statistics = channels_last(input), batch_norm.Statistics(from_batch)
    saved = batch_norm.Saved(rows, coefficients, statistics, relu, as_rows(masks), activation)
    wanted = [ctx.needs_input_grad[index] for index in (0, 2, 3, 1)]
    found = batch_norm.formula_gradients(
        lambda x: x, (rows, weight), saved, channels_last(output_grad), wanted, bias
    )
    images = (None if each is None else channels_first(each) for each in found[::3])
    return *images, found[1], found[2]


def _forward_shapes(input: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    check_one_device("batch_norm", (input, *arguments[:6]))
    return torch.empty_like(input), batch_norm.new_coefficients(channels_last(input))


def _backward_shapes(input: Tensor, *arguments: Any) -> list[Tensor]:
    _, _, masks, wants_input, *types = arguments[:6]
    results = [input.new_empty(input.shape[1], dtype=each) for each in types if each]
    return results + [torch.empty_like(input) for _ in range((masks is not None) + wants_input)]


torch.library.register_fake("hotlayers::image_batch_norm", _forward_shapes)
torch.library.register_fake("hotlayers::image_batch_norm_backward", _backward_shapes)
