"""Sets of sites, and the maps between them."""

import contextlib
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hotlayers._native import ops
from hotlayers._sparse.geometry import Kind, Window, output_shape
from hotlayers._sparse.schedule import Schedule, aside
from hotlayers.onnx import _sparse as onnx
from hotlayers.onnx._nodes import is_exporting

_NOTHING = contextlib.nullcontext()


class Status(NamedTuple):
    """A SparseStatus on the device, with the sites that it is about."""

    values: torch.Tensor
    indices: torch.Tensor
    spatial_shape: tuple[int, ...]
    batch_size: int

    def read(self) -> tuple[int, bool]:
        """Waits for the device, and raises on what it reports.

        Returns the output's rows, and whether any two share a cell.
        """
        rows, rows_needed, invalid_row, duplicate_row = self.values.tolist()
        if invalid_row >= 0:
            raise ValueError(
                f"sparse_map: row {invalid_row} of indices is "
                f"{self.indices[invalid_row].tolist()}, expected a cell within batch_size "
                f"{self.batch_size} and spatial_shape {list(self.spatial_shape)}"
            )
        if rows_needed > rows:
            raise ValueError(f"sparse_map: max_rows is {rows}, but a layer needs {rows_needed}")
        return rows, duplicate_row >= 0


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
    has_duplicates: bool = False
    unread: list[Status] = field(default_factory=list)
    """With fixed shapes, what calls have reported. All sites made from these share the list."""
    is_exported: bool = field(default_factory=is_exporting)
    """The indices are traced for ONNX, so nodes are added and nothing runs."""
    schedule: Schedule | None = None
    """All sites made from these share it."""
    ready: torch.cuda.Event | None = None
    """While a schedule is captured: from when on the indices can be read."""
    rows: int = field(init=False)
    version: int | None = field(init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.indices, torch.Tensor):
            raise TypeError(f"sparse_map: indices is a {type(self.indices)}, expected a tensor")
        if self.count is not None and not isinstance(self.count, torch.Tensor):
            raise TypeError(f"sparse_map: voxel_num is a {type(self.count)}, expected a tensor")
        self.version = None if self.indices.is_inference() else self.indices._version
        columns = 1 + len(self.spatial_shape)
        if self.indices.ndim != 2 or self.indices.shape[1] != columns:
            raise ValueError(
                f"sparse_map: indices has shape {list(self.indices.shape)}, expected "
                f"[rows, {columns}] for spatial_shape {list(self.spatial_shape)}"
            )
        self.rows = self.indices.shape[0]

    @property
    def has_fixed_shapes(self) -> bool:
        return self.count is not None or (
            self.indices.is_cuda and torch.cuda.is_current_stream_capturing()
        )

    def describes(self, indices: torch.Tensor) -> bool:
        """An inference tensor does not show edits, so nothing is taken for known of one."""
        return (
            indices is self.indices
            and self.version is not None
            and self.version == indices._version
        )

    def read(self, values: torch.Tensor) -> tuple[int, bool]:
        result = Status(values, self.indices, self.spatial_shape, self.batch_size).read()
        self.is_checked = True
        return result

    def report(
        self, values: torch.Tensor, ready: torch.cuda.Event | None = None
    ) -> tuple[int, bool] | None:
        """Reads a call's status, or with fixed shapes keeps it for later."""
        if not self.has_fixed_shapes:
            return self.read(values)
        self.unread.append(Status(values, self.indices, self.spatial_shape, self.batch_size))
        if self.ready is not None and self.schedule is not None:
            self.schedule.reported.append(ready or torch.cuda.current_stream().record_event())
        self.is_checked = True
        return None

    def check_once(self, values: torch.Tensor) -> None:
        if not self.is_checked:
            self.report(values)


@dataclass(slots=True, eq=False)
class SparseMap:
    """Which input row each output row reads at each tap."""

    window: Window
    input: Sites
    output: Sites
    storage: torch.Tensor
    ready: torch.cuda.Event | None = None
    """While a schedule is captured: from when on the storage can be read."""
    _reversed: torch.Tensor | None = None
    _reversed_is_distinct: bool = True
    _inverse: "SparseMap | None" = None

    @property
    def is_symmetric(self) -> bool:
        window = self.window
        return window.kind is Kind.SUBMANIFOLD and (self.input.is_distinct or window.taps == 1)

    def check_features(self, operator: str, features: torch.Tensor) -> None:
        if features.shape[:-1] != (self.input.rows,):
            raise ValueError(
                f"{operator}: features has shape {list(features.shape)}, expected "
                f"[{self.input.rows}, channels]: a row for each row of indices"
            )

    def reversed(self) -> tuple[torch.Tensor, bool]:
        """The map for gradients, made on first use, and whether it assumes distinct outputs."""
        if self._reversed is None:
            self._reversed_is_distinct = self.output.is_distinct
            geometry = self.window.over(self.input.batch_size, self.input.spatial_shape)
            shape = (self.input.rows, self.output.rows, self.window.taps)
            with _stream_for(self) as ready:
                self._reversed = ops.reverse_sparse_map(
                    self.storage, geometry, *shape, self._reversed_is_distinct
                )
            if ready is not None and self.input.schedule is not None:
                self.input.schedule.kept.append(self._reversed)
        return self._reversed, self._reversed_is_distinct

    def inverse(self) -> "SparseMap":
        """The map back to this regular one's input, made on first use."""
        if self._inverse is not None:
            return self._inverse
        window = self.window
        # What the stride left over at the far end of each axis.
        axes = zip(self.input.spatial_shape, *window[1:5], strict=True)
        left_over = tuple((n + 2 * p - (k - 1) * d - 1) % s for n, k, s, p, d in axes)
        window = window._replace(kind=Kind.TRANSPOSED, output_padding=left_over)
        if self.input.is_distinct and not self.input.is_exported:
            # Each is the other's reversal, so training needs two maps and not four.
            storage, _ = self.reversed()
            self._inverse = SparseMap(window, self.output, self.input, storage, None, self.storage)
        else:
            self._inverse, _ = _search(self.output, self.input, window, reports=False)
        return self._inverse


def take_map(ctx: Any) -> SparseMap:
    """Frees `ctx.map` when torch frees the saved tensors, or it would last as long as the loss."""
    sparse_map: SparseMap = ctx.map
    if sparse_map is None:
        raise RuntimeError("hotlayers: a second backward pass needs retain_graph=True on the first")
    if sparse_map.output.count is not None:
        raise RuntimeError(
            "hotlayers: fixed shapes (voxel_num, or a strided layer under stream capture) are for "
            "inference: the rows past the count would reach other layers' gradients"
        )
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.map = None
    return sparse_map


def _find_output_sites(sites: Sites, window: Window) -> Sites:
    geometry = window.over(sites.batch_size, sites.spatial_shape)
    schedule, count, ready = sites.schedule, None, None
    if sites.is_exported:
        indices = onnx.output_indices(sites, window)
    elif sites.has_fixed_shapes:
        max_rows = sys.maxsize if sites.max_rows is None else sites.max_rows
        max_rows = max_rows if schedule is None else schedule.next_capacity()
        with outside_inference_mode(), _stream_for(sites) as ready:
            indices, values = ops.find_output_sites(sites.indices, sites.count, geometry, max_rows)
        sites.report(values, ready)
        count = values[:1]
        if schedule is not None:
            indices = indices[: schedule.own_capacity(len(indices))]
    else:
        indices, values = ops.find_output_sites(sites.indices, None, geometry, sys.maxsize)
        rows, _ = sites.read(values)
        with outside_inference_mode():
            indices = indices.narrow_copy(0, 0, rows)  # Frees the spare rows.
    if schedule is not None:
        schedule.add(len(indices), count)
    return Sites(
        *(indices, output_shape(geometry), sites.batch_size, count, sites.max_rows),
        is_sorted=True,
        is_checked=True,
        is_distinct=True,
        unread=sites.unread,
        is_exported=sites.is_exported,
        schedule=schedule,
        ready=ready,
    )


def outside_inference_mode() -> contextlib.AbstractContextManager[None]:
    """For new indices: only a normal tensor shows whether it was edited since."""
    is_inside = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if is_inside else _NOTHING


def _stream_for(
    *inputs: Sites | SparseMap,
) -> contextlib.AbstractContextManager[torch.cuda.Event | None]:
    events = [each.ready for each in inputs if each.ready is not None]
    return aside(*events) if len(events) == len(inputs) else _NOTHING


def _search(
    input: Sites, output: Sites, window: Window, *, reports: bool
) -> tuple[SparseMap, torch.Tensor | None]:
    """The map, and its status if it `reports`."""
    if input.is_exported:
        return SparseMap(window, input, output, onnx.sparse_map(input, output, window)), None
    with _stream_for(input, output) as ready:
        storage, status = ops.sparse_map(
            *(input.indices, input.count, input.is_sorted),
            *(output.indices, output.count, output.is_sorted),
            *(window.over(input.batch_size, input.spatial_shape), window.taps, reports),
        )
    if ready is not None and input.schedule is not None:
        input.schedule.kept += storage, status, input.indices, output.indices
    return SparseMap(window, input, output, storage, ready), status


def build_map(sites: Sites, window: Window) -> SparseMap:
    """Reads back at most once, to size the output and to report bad coordinates."""
    if window.kind is not Kind.SUBMANIFOLD:
        return _search(sites, _find_output_sites(sites, window), window, reports=False)[0]

    finds_duplicates = window.taps > 1 and not (sites.is_distinct or sites.has_duplicates)
    reports = finds_duplicates or not sites.is_checked
    sparse_map, status = _search(sites, sites, window, reports=reports)
    report = None if status is None else sites.report(status, sparse_map.ready)
    if report and finds_duplicates:
        sites.has_duplicates, sites.is_distinct = report[1], not report[1]
    return sparse_map
