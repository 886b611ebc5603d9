from typing import Any, NoReturn

import torch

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
        return _forward(*args)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise NotImplementedError("sparse_conv: this version of hotlayers has no gradients")


def convolve(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    sparse_map: SparseMap,
    groups: int,
) -> torch.Tensor:
    """`weight` is [taps, Cin / groups, Cout], with any strides."""
    if features.ndim != 2 or features.shape[0] != sparse_map.input.rows:
        raise ValueError(
            f"sparse_conv: features has shape {list(features.shape)}, expected "
            f"[{sparse_map.input.rows}, channels]: a row for each row of indices"
        )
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
