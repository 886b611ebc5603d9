"""Sparse convolution over a map."""

import functools
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import has_torch_function_variadic

from hotlayers._onnx_hook import translations
from hotlayers._ops.derivatives import widened
from hotlayers._ops.int8 import Amax, WithoutGradients
from hotlayers._ops.native import autocast_type, bare, check_one_device, flags, ops
from hotlayers._ops.recording import recorded
from hotlayers._ops.sparse_map import reverse, take_map
from hotlayers._sparse.maps import SparseMap

_sparse_conv = bare("sparse_conv")


class Layout:
    """How a weight is stored. Plain numbers, as torch is slow to take an enum."""

    KERNEL_FIRST = 0
    """[*kernel, Cin / groups, Cout]."""
    OUTPUTS_FIRST = 1
    """[Cout, *kernel, Cin / groups]."""
    REINTERPRETED = 2
    """The shape of OUTPUTS_FIRST, with the elements in the order of KERNEL_FIRST."""


@torch.library.register_fake("hotlayers::sparse_conv")
def _fake_sparse_conv(
    features: torch.Tensor,
    weight: torch.Tensor,
    layout: int,
    bias: torch.Tensor | None,
    storage: torch.Tensor | None,
    output_rows: int,
    *_: object,
) -> torch.Tensor:
    check_one_device("sparse_conv", (features, weight, bias))
    return features.new_empty(output_rows, weight.shape[-1 if layout == Layout.KERNEL_FIRST else 0])


def _forward(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    layout: int,
    sparse_map: SparseMap,
    groups: int,
    *amax: torch.Tensor,
) -> Any:
    options = groups, flags(features.dtype), *amax
    return sparse_map.run(
        lambda *table: ops.sparse_conv(features, weight, layout, bias, *table, *options)
    )


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        features, weight, bias, ctx.layout, ctx.kept, ctx.groups = args
        ctx.save_for_backward(features, weight, bias)
        return _forward(*args)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        features, weight, bias = ctx.saved_tensors
        wanted, layer = ctx.needs_input_grad, (ctx.layout, take_map(ctx), ctx.groups)
        if torch.is_grad_enabled():
            found = _Gradients.apply(gradients[0], features, weight, layer, wanted)
            bias_grad = widened(gradients[0]).sum(0) if wanted[2] else None
            return *found, bias_grad, None, None, None
        arguments = backward_arguments(features, weight, *layer, wanted)
        found = ops.sparse_conv_backward(gradients[0], *arguments, bias if wanted[2] else None)
        return *found, None, None, None


class _Gradients(torch.autograd.Function):
    """Those of the features and the weight, for create_graph=True.

    <output_grad, convolve(features, weight)> is linear in each of the three. So all its derivatives
    are a convolution or these gradients, with one of the three exchanged.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        output_grad, features, weight, ctx.layer, wanted = args
        ctx.save_for_backward(output_grad, features, weight)
        ctx.set_materialize_grads(False)
        layout, sparse_map, groups = ctx.layer
        arguments = backward_arguments(features, weight, layout, sparse_map, groups, wanted)
        return ops.sparse_conv_backward(output_grad, *arguments, None)[:2]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        output_grad, features, weight = ctx.saved_tensors
        wanted, (of_features, of_weight) = ctx.needs_input_grad, gradients
        terms, features_grad, weight_grad = [], None, None
        if of_features is not None:
            if wanted[0]:
                terms.append(Convolution.apply(of_features, weight, None, *ctx.layer))
            if wanted[2]:
                operands = (output_grad, of_features, weight)
                _, weight_grad = _Gradients.apply(*operands, ctx.layer, (False, True))
        if of_weight is not None:
            of_weight = of_weight.contiguous()
            if wanted[0]:
                terms.append(Convolution.apply(features, of_weight, None, *ctx.layer))
            if wanted[1]:
                operands = (output_grad, features, of_weight)
                features_grad, _ = _Gradients.apply(*operands, ctx.layer, (True, False))
        total = sum(terms[1:], terms[0]) if terms else None
        return total, features_grad, weight_grad, None, None


def backward_arguments(
    features: torch.Tensor,
    weight: torch.Tensor,
    layout: int,
    sparse_map: SparseMap,
    groups: int,
    wanted: tuple[bool, ...],
) -> tuple[Any, ...]:
    """What the backward operators share. `wanted` starts with the features and the weight."""
    needs_reversal = wanted[0] and not sparse_map.is_symmetric
    maps = (sparse_map.storage, *(reverse(sparse_map) if needs_reversal else (None, True)))
    return features, weight, layout, *maps, groups, wanted[0], wanted[1], flags(features.dtype)


def outputs_first(weight: torch.Tensor, layout: int) -> torch.Tensor:
    if layout == Layout.REINTERPRETED:
        weight = weight.reshape(1, -1, len(weight))
    return weight if layout == Layout.OUTPUTS_FIRST else weight.movedim(-1, 0)


def prepare(features: torch.Tensor, weight: torch.Tensor, sparse_map: SparseMap) -> torch.Tensor:
    sparse_map.check_features("sparse_conv", features)
    dtype = features.dtype
    if wanted := autocast_type(features):
        # The kernel rounds the weight as it packs it, which saves a cast.
        return features if dtype is wanted else features.to(wanted)
    if weight.dtype is not dtype:
        raise ValueError(f"sparse_conv: weight is {weight.dtype}, expected the features' {dtype}")
    return features


def infer(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    layout: int,
    sparse_map: SparseMap,
    groups: int,
) -> torch.Tensor | None:
    """`convolve` for plain inference, which is bound by the host. In any other case it is None."""
    if (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or has_torch_function_variadic(features, weight, bias)  # `save_network` counts as one.
        or type(sparse_map) is not SparseMap
        or sparse_map.input.is_exported
        or features.shape[:-1] != (sparse_map.input.rows,)
        or (dtype := features.dtype) is not weight.dtype
    ):
        return None
    table, rows = sparse_map.storage, sparse_map.output.rows
    try:
        output: torch.Tensor = _sparse_conv(
            features, weight.contiguous(), layout, bias, table, rows, groups, flags(dtype)
        )
    except RuntimeError:  # `convolve` meets it again, and raises it as its own kind.
        return None
    return output


@recorded
def convolve(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    layout: int,
    sparse_map: SparseMap,
    groups: int,
    amax: Amax | None = None,
) -> torch.Tensor:
    features = prepare(features, weight, sparse_map)
    if sparse_map.input.is_exported:
        weight = outputs_first(weight, layout)
        output: torch.Tensor = translations().convolve(
            features, weight, bias, sparse_map, groups, amax
        )
    elif amax is not None:
        arguments = features, weight.contiguous(), bias, layout, sparse_map, groups, *amax
        output = WithoutGradients.apply(
            functools.partial(_forward, *arguments), features, weight, bias
        )
    else:
        run = Convolution.apply if torch.is_grad_enabled() else _forward
        output = run(features, weight.contiguous(), bias, layout, sparse_map, groups)
    return output
