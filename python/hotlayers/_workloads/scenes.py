"""The voxel grids on which sparse convolution is measured."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hotlayers._workloads.scans import Points, generate_scan, read_scan

SCAN_FILES = {
    "nuscenes": "nuscenes_multisweep_f16.bin",
    "kitti": "kitti_000000.bin",
    "room": "3dmatch_0.ply",
}


class Scene(NamedTuple):
    indices: torch.Tensor
    spatial_shape: list[int]
    batch_size: int


def _turned(points: Points, turn: int) -> Points:
    c, s = np.cos(turn * 0.9), np.sin(turn * 0.9)
    return points @ np.array([[c, s, 0], [-s, c, 0], [0, 0, 1]], np.float32)


def _voxels(
    points: Points,
    batch_size: int,
    size: float | tuple[float, ...],
    bounds: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
) -> NDArray[np.int32]:
    """Rows of (batch, z, y, x), shuffled within each cloud as a data loader leaves them."""
    rows, shuffle = [], np.random.default_rng(0)
    for batch in range(batch_size):
        cloud = _turned(points.astype(np.float32), batch)
        if bounds is not None:
            cloud = cloud[((cloud >= bounds[0]) & (cloud < bounds[1])).all(1)]
        origin = cloud.min(0) if bounds is None else bounds[0]
        cells = shuffle.permutation(np.unique(((cloud - origin) / size).astype(np.int32), axis=0))
        rows.append(np.column_stack([np.full(len(cells), batch, np.int32), cells[:, ::-1]]))
    return np.ascontiguousarray(np.concatenate(rows))


def load_scene(name: str, batch_size: int, scans: Path | None) -> Scene:
    """One of SCAN_FILES from the folder `scans`, or "generated". A batch is one scan, turned."""
    if name == "generated" or scans is None:
        indices = _voxels(generate_scan(beams=32)[0], batch_size, 0.1)
    elif name == "nuscenes":
        points = np.fromfile(scans / SCAN_FILES[name], np.float16).reshape(-1, 5)[:, :3]
        indices = _voxels(points, batch_size, (0.075, 0.075, 0.2), ((-54, -54, -5), (54, 54, 3)))
        return Scene(torch.from_numpy(indices), [41, 1440, 1440], batch_size)
    else:
        size = {"kitti": 0.05, "room": 0.01}[name]
        indices = _voxels(read_scan(scans / SCAN_FILES[name])[0], batch_size, size)
    return Scene(torch.from_numpy(indices), (indices[:, 1:].max(0) + 96).tolist(), batch_size)
