"""Point clouds, from files or generated."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.floating]


def _read_kitti(path: Path) -> Points:
    layout = "KITTI's x, y, z and reflectance in float32"
    size = path.stat().st_size
    if size % 16:
        raise ValueError(f"it is truncated, or is not {layout}: {size} bytes is no multiple of 16")
    points = np.fromfile(path, "<f4").reshape(-1, 4)
    # With another number of columns, coordinates land in this one.
    if np.mean(points[:, 3] < 0) > 0.05:
        raise ValueError(f"it is not {layout}: its reflectances are negative. Save it as .npy")
    return points[:, :3]


def _read_npy(path: Path) -> Points:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"it is truncated, or is not a NumPy array of numbers ({error})") from None
    if {"x", "y", "z"} <= set(array.dtype.names or ()):
        array = np.column_stack([array[axis].ravel() for axis in "xyz"])
    if array.ndim != 2 or array.shape[1] < 3 or array.dtype.kind not in "fiu":
        raise ValueError(
            f"it holds {array.dtype} {list(array.shape)}, expected [points, 3 or more]"
        )
    if array.shape[0] in (3, 4) and array.shape[1] > 16:
        raise ValueError(f"its shape is {list(array.shape)}, expected a row a point. Transpose it")
    return array[:, :3].astype(np.float64)


def _read_ply(path: Path) -> Points:
    from trimesh.exchange.ply import load_ply  # Half a second, which other formats need not pay.

    try:
        with path.open("rb") as file:
            mesh = load_ply(file, fix_texture=False, skip_materials=True)
        declared = mesh["metadata"]["_ply_raw"]["vertex"]["length"]
        points = np.asarray(mesh.get("vertices", ()), np.float64).reshape(-1, 3)
    except Exception as error:  # trimesh raises whatever its parser trips on.
        raise ValueError(f"it is truncated, or is not a PLY with x, y and z ({error})") from None
    if len(points) != declared:
        raise ValueError(f"it is truncated: it has {len(points)} of its {declared} points")
    return points


_READERS: dict[str, Callable[[Path], Points]] = {
    ".bin": _read_kitti,
    ".npy": _read_npy,
    ".ply": _read_ply,
}


def read_scan(path: Path) -> tuple[Points, int]:
    """The finite points as [N, 3], and how many others were dropped."""
    try:
        if path.stat().st_size == 0:
            raise ValueError("it is empty")
        if path.suffix.lower() not in _READERS:
            raise ValueError(f"its name must end in one of {', '.join(_READERS)}")
        points = _READERS[path.suffix.lower()](path)
        finite = np.isfinite(points).all(1)
        if not finite.any():
            raise ValueError(
                f"none of its {len(points)} points is finite" if len(points) else "it has no points"
            )
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return points[finite], int((~finite).sum())


GENERATED_CLASSES = ("ground", "building", "car", "pole")


def generate_scan(seed: int = 0, beams: int = 64) -> tuple[Points, NDArray[np.int64]]:
    """A spinning LiDAR's view of a street of boxes: points, and each one's GENERATED_CLASSES."""
    random = np.random.default_rng(seed)
    pitch, yaw = np.meshgrid(
        np.radians(np.linspace(-24, 3, beams)), np.linspace(0, 2 * np.pi, 28 * beams, False)
    )
    rays = np.stack([np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), np.sin(pitch)], -1)
    rays = rays.reshape(-1, 3) + 1e-9
    ground = -1.7
    distance = np.where(rays[:, 2] < 0, ground / rays[:, 2], np.inf)
    labels = np.zeros(len(rays), np.int64)

    # Class, count, size, and the range of distances from the sensor.
    for label, count, size, reach in [
        (1, 10, (12, 10, 9), (18, 40)),
        (2, 16, (4.2, 1.8, 1.5), (6, 25)),
        (3, 20, (0.3, 0.3, 5), (4, 18)),
    ]:
        for _ in range(count):
            angle, radius = random.uniform(0, 2 * np.pi), random.uniform(*reach)
            low = np.array(
                [radius * np.cos(angle) - size[0] / 2, radius * np.sin(angle) - size[1] / 2, ground]
            )
            crossings = np.stack([low / rays, (low + size) / rays])
            enters, leaves = crossings.min(0).max(1), crossings.max(0).min(1)
            hit = (enters > 0) & (enters < leaves) & (enters < distance)
            distance[hit], labels[hit] = enters[hit], label

    seen = distance < 60
    noisy = distance[seen] + random.normal(0, 0.01, seen.sum())
    return (rays[seen] * noisy[:, None]).astype(np.float32), labels[seen]
