"""Sets of sites, and the maps between them."""

import sys
from dataclasses import dataclass, field, replace

import torch

from hotlayers._native import ops
from hotlayers._sparse.geometry import Kind, Window, output_shape


def _version(indices: torch.Tensor) -> int | None:
    return None if indices.is_inference() else indices._version


@dataclass(slots=True, eq=False)
class Sites:
    """The occupied cells of a batch of grids, and what is known of them."""

    indices: torch.Tensor
    spatial_shape: tuple[int, ...]
    batch_size: int
    count: torch.Tensor | None = None
    """The rows in use, on the device. With it, shapes are fixed and nothing is read back."""
    max_rows: int | None = None
    """With fixed shapes, the capacity of any sites made from these."""
    is_sorted: bool = False
    is_checked: bool = False
    is_distinct: bool = False
    """No two rows share a cell. False may also mean that nobody has looked."""
    unread: tuple["Status", ...] = ()
    """With fixed shapes, the reports of the calls that led here."""
    version: int | None = field(init=False)

    def __post_init__(self) -> None:
        self.version = _version(self.indices)
        columns = 1 + len(self.spatial_shape)
        if self.indices.ndim != 2 or self.indices.shape[1] != columns:
            raise ValueError(
                f"sparse_map: indices has shape {list(self.indices.shape)}, expected "
                f"[rows, {columns}] for spatial_shape {list(self.spatial_shape)}"
            )

    @property
    def rows(self) -> int:
        return self.indices.shape[0]

    @property
    def has_fixed_shapes(self) -> bool:
        return self.count is not None or (
            self.indices.is_cuda and torch.cuda.is_current_stream_capturing()
        )

    def describes(self, indices: torch.Tensor) -> bool:
        return indices is self.indices and _version(indices) == self.version


@dataclass(slots=True, eq=False)
class Status:
    """A SparseStatus on the device, with the sites that it is about."""

    values: torch.Tensor
    sites: Sites

    def read(self) -> int:
        """Waits for the device, raises on what it reports, and returns the output's rows."""
        rows, rows_needed, invalid_row, _ = self.values.tolist()
        if invalid_row >= 0:
            raise ValueError(
                f"sparse_map: row {invalid_row} of indices is "
                f"{self.sites.indices[invalid_row].tolist()}, expected a cell within batch_size "
                f"{self.sites.batch_size} and spatial_shape {list(self.sites.spatial_shape)}"
            )
        if rows_needed > rows:
            raise ValueError(f"sparse_map: max_rows is {rows}, but a layer needs {rows_needed}")
        return int(rows)


@dataclass(slots=True, eq=False)
class SparseMap:
    """Which input row each output row reads at each tap."""

    window: Window
    input: Sites
    output: Sites
    storage: torch.Tensor


def _find_output_sites(sites: Sites, geometry: tuple[int, ...]) -> Sites:
    shape, fixed = output_shape(geometry), sites.has_fixed_shapes
    max_rows = sites.max_rows if fixed and sites.max_rows is not None else sys.maxsize
    indices, values = ops.find_output_sites(sites.indices, sites.count, geometry, max_rows)
    status = Status(values, sites)
    count, unread = None, sites.unread
    if fixed:
        count, unread = values[:1], (*unread, status)
    else:
        rows = status.read()
        sites.is_checked = True
        # A copy frees the spare rows, and a normal tensor shows whether it was edited since.
        with torch.inference_mode(False):
            indices = indices[:rows].clone()
    return Sites(indices, shape, sites.batch_size, count, sites.max_rows, True, True, True, unread)


def build_map(sites: Sites, window: Window) -> SparseMap:
    """Reads back at most once, to size the output and to report bad coordinates."""
    geometry = window.over(sites.batch_size, sites.spatial_shape)
    output = sites if window.kind is Kind.SUBMANIFOLD else _find_output_sites(sites, geometry)
    storage, values = ops.sparse_map(
        sites.indices,
        sites.count,
        sites.is_sorted,
        output.indices,
        output.count,
        geometry,
        window.taps,
    )
    if not output.is_checked:
        status = Status(values, sites)
        if sites.has_fixed_shapes:
            output = replace(sites, is_checked=True, unread=(*sites.unread, status))
        else:
            status.read()
            sites.is_checked = True
    return SparseMap(window, sites, output, storage)
