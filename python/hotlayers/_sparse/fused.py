"""A sparse convolution with its batch norm, residual and ReLU."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from hotlayers._conv import batch_norm
from hotlayers._native import flags, needs_gradients, ops, refuse_create_graph
from hotlayers._sparse.convolution import differentiate, prepare
from hotlayers._sparse.maps import SparseMap, take_map

_parameters_of = itemgetter("weight", "bias")
_averages_of = itemgetter("running_mean", "running_var")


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
    features = prepare(features, weight, sparse_map)
    weight, rows = weight.contiguous(), sparse_map.output.rows
    layer = (conv._layout, bias, sparse_map.storage, rows, conv.groups, flags(features.dtype))
    affine, running = _parameters_of(norm._parameters), _averages_of(norm._buffers)
    tensors = (features, weight, bias, *affine, residual)
    if needs_gradients(tensors) or norm.training or running[0] is None:
        return _Fused.apply(*tensors, layer, sparse_map, norm, relu)
    return ops.sparse_conv_norm(
        features, weight, *layer, *affine, *running, norm.eps, residual, relu
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        features, weight, _, *affine, residual, layer, ctx.map, norm, ctx.relu = arguments
        ctx.layout, _, _, _, ctx.groups, options = layer
        ctx.types = batch_norm.wanted_types(ctx, arguments)
        if batch_norm.uses_batch(norm):
            raw, sums = ops.sparse_conv_sums(features, weight, *layer)
        else:
            raw, sums = ops.sparse_conv(features, weight, *layer), None
        coefficients, ctx.statistics = batch_norm.find_coefficients(norm, affine, raw, sums)
        output = ops.batch_norm_apply(raw, coefficients, residual, ctx.relu, options)
        masks = output if ctx.relu and residual is not None else None
        ctx.save_for_backward(features, weight, raw, coefficients, masks)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        refuse_create_graph("sparse convolution")
        features, weight, raw, coefficients, output = ctx.saved_tensors
        wanted, sparse_map = ctx.needs_input_grad, take_map(ctx)
        norm = (raw, coefficients, ctx.statistics, ctx.relu, output)
        found = batch_norm.sum_gradients(*norm, gradients[0], ctx.types[1:])
        features_grad = weight_grad = None
        if wanted[0] or wanted[1]:
            raw_grad = ops.batch_norm_backward(
                raw, coefficients, found.output, *found.rest, flags()
            )
            layer = (weight, None, ctx.layout, sparse_map, ctx.groups)
            features_grad, weight_grad, _ = differentiate(raw_grad, features, *layer, wanted)
        bias_grad = found.of_input_bias(coefficients, ctx.types[0])
        parameter_grads = (weight_grad, bias_grad, found.weight, found.bias)
        return features_grad, *parameter_grads, found.output if wanted[5] else None, *[None] * 4
