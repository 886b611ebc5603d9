from typing import Any

import torch

from hotlayers._native import ops, refuse_create_graph
from hotlayers._sparse.maps import SparseMap, take_map
from hotlayers.onnx import _sparse as onnx


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: torch.Tensor, sparse_map: SparseMap, is_max: bool) -> Any:
        rows, taps = sparse_map.output.rows, sparse_map.window.taps
        output = ops.sparse_pool(features, sparse_map.storage, rows, taps, is_max)
        ctx.map = sparse_map
        ctx.save_for_backward(*((features, output) if is_max else (None, None)))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_create_graph("sparse pooling")
        saved, sparse_map = ctx.saved_tensors, take_map(ctx)
        maps = (sparse_map.storage, *sparse_map.reversed())
        shape = (sparse_map.input.rows, sparse_map.window.taps)
        return ops.sparse_pool_backward(*gradients, *saved, *maps, *shape), None, None


def pool(features: torch.Tensor, sparse_map: SparseMap, is_max: bool) -> torch.Tensor:
    """The average of each output's inputs, or their maximum with zero."""
    if sparse_map.input.is_exported:
        onnx.refuse("sparse pooling")
    sparse_map.check_features("sparse_pool", features)
    output: torch.Tensor = _Pooling.apply(features, sparse_map, is_max)
    return output
