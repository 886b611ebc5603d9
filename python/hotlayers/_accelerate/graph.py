"""Sparse inference as one CUDA graph, maps included."""

import itertools
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from hotlayers._native import flags
from hotlayers._sparse.maps import Sites, outside_inference_mode
from hotlayers._sparse.schedule import Schedule, aside
from hotlayers.spconv.core import SparseConvTensor

Forward = Callable[[SparseConvTensor], Any]

_HEADROOM = 1.125
"""A deeper level's capacity, over the rows that a scan of `max_rows` like this one would give."""
_SPARE_ROWS = 256
"""They show if the model reads past the count, and let each level have a capacity of its own."""


class Replayer:
    """Holds the graph for the latest kind of input, and captures again when that is outdated."""

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self._graph: _Graph | None = None
        self._lock = threading.Lock()

    def serves(self, model: nn.Module, args: tuple[Any, ...]) -> bool:
        if model.training or torch.is_grad_enabled() or len(args) != 1:
            return False
        x = args[0]
        if type(x) is not SparseConvTensor or x.voxel_num is not None or x.indice_dict:
            return False
        return x.features.is_cuda and not torch.cuda.is_current_stream_capturing()

    def run(self, model: nn.Module, forward: Forward, x: SparseConvTensor) -> Any:
        rows = len(x.indices)
        if rows > self.max_rows:
            raise ValueError(
                f"accelerate: the input has {rows} rows, but max_rows is {self.max_rows}"
            )
        if rows == 0 or len(x.features) != rows:
            return forward(x)
        with self._lock, torch.cuda.device(x.features.device):
            graph, capacities = self._graph, []
            if graph is not None and graph.kind == _kind_of(x) and graph.model.root is model:
                results = graph.replay(x)
                # The device is busy meanwhile, and the graph keeps its own weights alive.
                if graph.model.is_as_it_was() and graph.has_room():
                    return graph.trim(results)
                capacities = graph.schedule.capacities
            if graph is not None:
                graph.finished.synchronize()  # It may still run on another stream.
            self._graph = graph = None
            with outside_inference_mode():
                schedule, indices = Schedule(), x.indices.clone()
            # On a copy, since the model may change its input and the capture needs it too.
            expected = forward(_follow(x.features.clone(), indices, x, schedule))
            if not any(each.training for each in model.modules()):
                growth = _HEADROOM * self.max_rows / rows
                wanted = [self.max_rows, *(int(growth * each) for each in schedule.rows[1:])]
                wanted = [each + _SPARE_ROWS for each in wanted]
                if len(capacities) == len(wanted):
                    wanted = list(map(max, wanted, capacities))
                self._graph = _Graph(model, forward, x, wanted, expected)
            return expected


def _kind_of(x: SparseConvTensor) -> tuple[Any, ...]:
    features, indices = x.features, x.indices
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    tensors = [(each.shape[1:], each.dtype, each.device) for each in (features, indices)]
    return *tensors, tuple(x.spatial_shape), x.batch_size, autocast, flags(features.dtype)


class _Snapshot:
    """What a graph has frozen of a model. It keeps all that alive."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self._objects, tensors = self._describe()
        self._tensors = [each.detach() for each in tensors]
        self._addresses = [each.data_ptr() for each in tensors]

    def is_as_it_was(self) -> bool:
        objects, tensors = self._describe()
        is_same = len(objects) == len(self._objects) and all(
            map(operator.is_, objects, self._objects)
        )
        return is_same and [each.data_ptr() for each in tensors] == self._addresses

    def _describe(self) -> tuple[list[Any], list[Tensor]]:
        modules: list[Any] = [self.root]
        objects: list[Any] = []
        tensors: list[Any] = []
        for each in modules:
            if each is not None:
                modules += each._modules.values()
                objects += vars(each).values()
                tensors += *each._parameters.values(), *each._buffers.values()
        return objects, [each for each in tensors if each is not None]


def _follow(
    features: Tensor,
    indices: Tensor,
    like: SparseConvTensor,
    schedule: Schedule,
    count: Tensor | None = None,
) -> SparseConvTensor:
    x = SparseConvTensor(features, indices, like.spatial_shape, like.batch_size, voxel_num=count)
    x._sites = Sites(indices, tuple(x.spatial_shape), x.batch_size, count, schedule=schedule)
    schedule.add(len(indices), count)
    return x


class _Graph:
    def __init__(
        self,
        model: nn.Module,
        forward: Forward,
        x: SparseConvTensor,
        capacities: list[int],
        expected: Any,
    ) -> None:
        max_rows = capacities[0]
        self.kind, self.schedule = _kind_of(x), Schedule(capacities)
        with outside_inference_mode():
            self._features = x.features.new_empty(max_rows, *x.features.shape[1:])
            self._indices = x.indices.new_zeros(max_rows, *x.indices.shape[1:])
            self._count = torch.zeros(1, dtype=torch.int32, device=x.indices.device)
        self._reported, self.finished = torch.cuda.Event(external=True), torch.cuda.Event()
        # Streams of one priority share a pool, and no capture draws on this one.
        self._reader = torch.cuda.Stream(priority=-2)
        self._features.fill_(torch.nan)  # Which shows wherever a row past the count is taken in.
        self._capture(forward, x)
        self.model = _Snapshot(model)
        results = self.replay(x)
        if not (self.has_room() and _are_close(self.trim(results), expected)):
            raise ValueError(
                "accelerate: with max_rows, this model gives another result. Code of its own may "
                "mix rows, or make a new SparseConvTensor, and so take in the rows past the count"
            )

    def _capture(self, forward: Forward, like: SparseConvTensor) -> None:
        self._graph = torch.cuda.CUDAGraph()
        input = _follow(self._features, self._indices, like, self.schedule, self._count)
        sites = input._current_sites()
        torch.clear_autocast_cache()  # The graph must cast for itself, or it would miss an update.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            sites.ready = torch.cuda.current_stream().record_event()
            self._results, self._structure = tree_flatten(forward(input))
            counts = [each for each in self.schedule.counts if each is not None]
            with aside(sites.ready, *self.schedule.reported):
                self._report = torch.cat([*counts, *(each.values for each in sites.unread)])
                self._reported.record()
        torch.clear_autocast_cache()
        self.schedule.kept.clear()

    def replay(self, x: SparseConvTensor) -> list[Any]:
        """The results are copies at full capacity."""
        rows = len(x.indices)
        self.finished.wait()
        self._features[:rows], self._indices[:rows] = x.features, x.indices
        self._count.fill_(rows)
        self._graph.replay()
        results = [_copy(each) for each in self._results]
        self.finished.record()
        return results

    def has_room(self) -> bool:
        """Waits for the maps alone. False also for a bad coordinate, which an eager call names."""
        self._reported.synchronize()
        with torch.cuda.stream(self._reader):
            self._rows = self._report.tolist()
        statuses = self._rows[len(self.schedule.counts) :]
        rows, needed, invalid = (statuses[field::4] for field in range(3))
        fits = all(map(operator.le, [*needed, *self._rows], [*rows, *self.schedule.rows]))
        return fits and max(invalid, default=-1) < 0

    def trim(self, results: list[Any]) -> Any:
        by_count = dict(zip(map(id, self.schedule.counts), self._rows, strict=False))
        by_length = dict(zip(self.schedule.rows, self._rows, strict=False))
        for i, (each, kept) in enumerate(zip(results, self._results, strict=True)):
            if isinstance(each, SparseConvTensor):
                rows = by_count.get(id(kept.voxel_num))
                each.features, each.indices = each.features[:rows], each.indices[:rows]
            elif isinstance(each, Tensor) and each.dim() > 0:
                results[i] = each[: by_length.get(len(each))]
        return tree_unflatten(results, self._structure)


def _copy(result: Any) -> Any:
    if isinstance(result, SparseConvTensor):
        return result._with_rows(result.features.clone(), result.indices.clone())
    if isinstance(result, Tensor):
        return result.clone()
    if result is None or isinstance(result, int | float | str):
        return result
    raise TypeError(
        f"accelerate: with max_rows, the model returns a {type(result).__name__}, expected sparse "
        "tensors and tensors, in tuples, lists and dicts"
    )


def _are_close(actual: Any, expected: Any) -> bool:
    """Kernels are chosen by the rows, so the order of their sums may differ."""

    def tensors(result: Any) -> list[Tensor]:
        leaves = tree_flatten(result)[0]
        pairs = (
            [e.features, e.indices] if isinstance(e, SparseConvTensor) else [e] for e in leaves
        )
        numbers = (
            each for each in itertools.chain(*pairs) if isinstance(each, Tensor | int | float)
        )
        return [torch.as_tensor(each) for each in numbers]

    def is_close(a: Tensor, e: Tensor) -> bool:
        if a.shape != e.shape or not e.is_floating_point():
            # A label that is next to a tie may fall on either side.
            return a.shape == e.shape and bool((a != e).sum() <= 0.03 * e.numel())
        a, e = a[e.isfinite()].double(), e[e.isfinite()].double()
        return bool((a - e).norm() <= 0.03 * e.norm())

    return all(itertools.starmap(is_close, zip(tensors(actual), tensors(expected), strict=True)))
