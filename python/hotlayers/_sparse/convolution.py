from typing import Any

import torch

from hotlayers._native import autocast_type, check_one_device, flags, ops, refuse_create_graph
from hotlayers._sparse.maps import SparseMap, take_map
from hotlayers.onnx import _sparse as onnx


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
    storage: torch.Tensor,
    output_rows: int,
    *_: int,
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
) -> Any:
    storage, rows = sparse_map.storage, sparse_map.output.rows
    return ops.sparse_conv(
        features, weight, layout, bias, storage, rows, groups, flags(features.dtype)
    )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        features, weight, bias, ctx.layout, ctx.map, ctx.groups = args
        ctx.save_for_backward(features, weight, bias)
        return _forward(*args)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_create_graph("sparse convolution")
        features, weight, bias = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        layer = backward_arguments(features, weight, ctx.layout, take_map(ctx), ctx.groups, wanted)
        found = ops.sparse_conv_backward(gradients[0], *layer, bias if wanted[2] else None)
        return *found, None, None, None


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
    maps = (sparse_map.storage, *(sparse_map.reversed() if needs_reversal else (None, True)))
    return features, weight, layout, *maps, groups, wanted[0], wanted[1], flags(features.dtype)


def _outputs_first(weight: torch.Tensor, layout: int) -> torch.Tensor:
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


def convolve(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    layout: int,
    sparse_map: SparseMap,
    groups: int,
) -> torch.Tensor:
    features = prepare(features, weight, sparse_map)
    if sparse_map.input.is_exported:
        return onnx.convolve(features, _outputs_first(weight, layout), bias, sparse_map, groups)
    run = _Convolution.apply if torch.is_grad_enabled() else _forward
    output: torch.Tensor = run(features, weight.contiguous(), bias, layout, sparse_map, groups)
    return output
