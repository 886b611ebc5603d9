from typing import Any

import torch
from torch.autograd.function import once_differentiable

from hotlayers._native import flags, ops
from hotlayers._sparse.maps import SparseMap


@torch.library.register_fake("hotlayers::sparse_conv")
def _fake_sparse_conv(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    storage: torch.Tensor,
    output_rows: int,
    groups: int,
    options: int,
) -> torch.Tensor:
    return features.new_empty(output_rows, weight.shape[2])


def _forward(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    sparse_map: SparseMap,
    groups: int,
) -> torch.Tensor:
    rows = sparse_map.output.rows
    output: torch.Tensor = ops.sparse_conv(
        features, weight, bias, sparse_map.storage, rows, groups, flags(features.dtype)
    )
    return output


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> torch.Tensor:
        features, weight, bias, ctx.map, ctx.groups = args
        ctx.save_for_backward(features, weight, bias)
        return _forward(*args)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        features, weight, bias = ctx.saved_tensors
        wanted, sparse_map = ctx.needs_input_grad, ctx.map
        needs_reversal = wanted[0] and not sparse_map.is_symmetric
        gradients = ops.sparse_conv_backward(
            *(output_grad, features, weight, bias if wanted[2] else None, sparse_map.storage),
            *(sparse_map.reversed() if needs_reversal else (None, True)),
            *(ctx.groups, wanted[0], wanted[1], flags(features.dtype)),
        )
        return *(each if wanted[i] else None for i, each in enumerate(gradients)), None, None


def convolve(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    sparse_map: SparseMap,
    groups: int,
) -> torch.Tensor:
    """`weight` is [taps, Cin / groups, Cout], with any strides."""
    sparse_map.check_features("sparse_conv", features)
    device = features.device.type
    if torch.is_autocast_enabled(device) and features.dtype is not torch.float64:
        # The kernel rounds the weight as it packs it, which saves a cast.
        if features.is_floating_point():
            features = features.to(torch.get_autocast_dtype(device))
    elif weight.dtype is not features.dtype:
        raise ValueError(
            f"sparse_conv: weight is {weight.dtype}, expected the features' {features.dtype}"
        )
    run = _Convolution.apply if torch.is_grad_enabled() else _forward
    output: torch.Tensor = run(features, weight, bias, sparse_map, groups)
    return output
