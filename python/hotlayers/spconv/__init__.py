"""Sparse layers with the interface of `spconv.pytorch` 2.x."""

from hotlayers.spconv.conv import SparseConv2d, SparseConv3d, SubMConv2d, SubMConv3d
from hotlayers.spconv.core import SparseConvTensor
from hotlayers.spconv.modules import SparseModule, SparseSequential

__all__ = [
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
]
