"""A sparse convolution with its batch norm, residual and ReLU."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from hotlayers._conv import batch_norm
from hotlayers._native import flags, needs_gradients, ops, refuse_create_graph
from hotlayers._sparse.convolution import backward_arguments, prepare
from hotlayers._sparse.maps import SparseMap, take_map

_parameters_of = itemgetter("weight", "bias")
_buffers_of = itemgetter("running_mean", "running_var", "num_batches_tracked")


def convolve_and_normalize(
    conv: Any,
    norm: batch_norm.Norm,
    features: Tensor,
    sparse_map: SparseMap,
    residual: Tensor | None,
    relu: bool,
) -> Any:
    """Networks are bound by the host, so this goes past Module.__getattr__ to the tables."""
    weight, bias = _parameters_of(conv._parameters)
    scale, shift = _parameters_of(norm._parameters)
    mean, variance, batches = _buffers_of(norm._buffers)
    features, rows = prepare(features, weight, sparse_map), sparse_map.output.rows
    weight = weight.contiguous()
    layer = (conv._layout, bias, sparse_map.storage, rows, conv.groups, flags(features.dtype))
    tensors = (features, weight, bias, scale, shift, residual)
    if not norm.training and mean is not None:
        if not needs_gradients(tensors):
            return ops.sparse_unit_inference(
                features, weight, *layer, scale, shift, mean, variance, norm.eps, residual, relu
            )
    elif batch_norm.group_of(norm) is None:
        batch_norm.check_rows(rows)
        buffers = (mean, variance, batches) if batch_norm.is_updated(norm) else (None, None, None)
        return _Unit.apply(*tensors, (layer, (*buffers, norm.eps, norm.momentum), sparse_map, relu))
    return batch_norm.normalize(norm, conv._convolve(features, sparse_map), residual, relu)


class _Unit(torch.autograd.Function):
    """On the statistics of this process's batch."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        features, weight, bias, *affine, residual, (layer, averages, ctx.map, relu) = arguments
        output, raw, coefficients = ops.sparse_unit(
            features, weight, *layer, *affine, *averages, residual, relu
        )
        masks = output if relu and residual is not None else None
        ctx.save_for_backward(features, weight, raw, coefficients, masks)
        ctx.options = layer[0], layer[4], relu, batch_norm.wanted_types((bias, *affine))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        refuse_create_graph("sparse convolution")
        features, weight, raw, coefficients, output = ctx.saved_tensors
        layout, groups, relu, (bias_type, *types) = ctx.options
        wanted, output_grad = ctx.needs_input_grad, gradients[0].contiguous()
        layer = backward_arguments(features, weight, layout, take_map(ctx), groups, wanted)
        features_grad, weight_grad, found = ops.sparse_unit_backward(
            output_grad, *layer, raw, coefficients, output, relu, *types
        )
        # The batch's mean takes a bias out again.
        bias_grad = bias_type and raw.new_zeros(raw.shape[1], dtype=bias_type)
        affine_grads = [each and found.pop(0) for each in types]
        residual_grad = (found or [output_grad])[0] if wanted[5] else None
        return features_grad, weight_grad, bias_grad, *affine_grads, residual_grad, None
