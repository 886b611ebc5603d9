from typing import Any

import torch

from hotlayers._native import ops, refuse_create_graph
from hotlayers._sparse.maps import Sites
from hotlayers.onnx import _sparse as onnx


class _GlobalPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: torch.Tensor, sites: Sites, is_max: bool) -> Any:
        ctx.options = sites.spatial_shape, is_max
        output, sources, status = ops.sparse_global_pool(
            features, sites.indices, sites.count, sites.is_sorted, sites.batch_size, *ctx.options
        )
        sites.check_once(status)
        ctx.save_for_backward(sources, sites.indices, sites.count)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_create_graph("sparse global pooling")
        rows = ops.sparse_global_pool_backward(*gradients, *ctx.saved_tensors, *ctx.options)
        return rows, None, None


def global_pool(features: torch.Tensor, sites: Sites, *, is_max: bool) -> torch.Tensor:
    """[batch_size, C]: the maximum or the average of each sample's rows, or 0 if it has none."""
    if sites.is_exported:
        onnx.refuse("sparse global pooling")
    output: torch.Tensor = _GlobalPool.apply(features, sites, is_max)
    return output
