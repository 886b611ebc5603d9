from collections.abc import Sequence
from typing import NamedTuple

import torch

from hotlayers._native import ops
from hotlayers._sparse.eager import eager


class Voxels(NamedTuple):
    points: torch.Tensor
    """float32 [voxels, max_points, features]."""
    indices: torch.Tensor
    """int32 [voxels, axes]: z, y, x."""
    counts: torch.Tensor
    """int32 [voxels]."""
    ids: torch.Tensor
    """int64 [points]: each point's voxel, or -1."""


def grid_shape(voxel_size: Sequence[float], bounds: Sequence[float]) -> list[int]:
    """As z, y, x. The arguments are as x, y, z, and `bounds` has the lower corner first."""
    return list(ops.voxel_grid_shape(voxel_size, bounds))


@eager
def voxelize(
    points: torch.Tensor,
    voxel_size: Sequence[float],
    bounds: Sequence[float],
    max_voxels: int,
    max_points: int,
    pad_with_mean: bool = False,
) -> Voxels:
    """Of points [N, features], without gradients. It reads back once, to size the result."""
    capacity = min(max_voxels, len(points))
    *per_voxel, ids, status = ops.voxelize(
        points.detach(), voxel_size, bounds, capacity, max_points, pad_with_mean
    )
    rows = int(status[0])
    voxels, indices, counts = (each[:rows].clone() for each in per_voxel)  # Frees the spare rows.
    return Voxels(voxels, indices, counts, ids)
