"""What runs in place of a stage: sparse layers with none of the user's code between them."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from hotlayers._accelerate.lowering.epilogue import Add, finish, is_ours
from hotlayers._accelerate.replay.graphs import Upcoming
from hotlayers._accelerate.replay.replayer import replayer
from hotlayers._accelerate.replay.stage import Plan
from hotlayers._ops.batch_norm import group_of, normalize
from hotlayers._ops.int8 import is_quantized
from hotlayers._ops.sparse_network import Layer, Network
from hotlayers._sparse.maps import SparseMap
from hotlayers.spconv.core import SparseConvTensor


class Unit(NamedTuple):
    """A layer, with what it takes to run it as the model's own code would."""

    layer: Layer
    add: Add | None = None
    """The model's own, for a residual that broadcasts or promotes."""
    skips_empty: bool = False
    """As SparseSequential spares its norms a tensor of no rows."""

    def run_apart(self, values: dict[int, Any], maps: Sequence[SparseMap]) -> Any:
        inputs, conv, slot, norm, other, relu = self.layer
        if len(inputs) > 1:
            return torch.cat([values[each] for each in inputs], 1)
        value, residual = values[inputs[0]], None if other is None else values[other]
        if conv is not None:
            value = conv._convolve(value, maps[slot])
        if norm is None or (self.skips_empty and len(value) == 0):
            return finish(value, self.add, residual, relu)
        if conv is None or group_of(norm) is None or not is_ours(value):
            return finish(norm(value), self.add, residual, relu)
        # Processes share the statistics, which ends a network, but the norm's steps are still ours.
        if residual is None or (
            is_ours(residual) and (residual.shape, residual.dtype) == (value.shape, value.dtype)
        ):
            return normalize(norm, value, residual, relu)
        return finish(normalize(norm, value, None, False), self.add, residual, relu)


class _Part:
    """Consecutive units as one network, which numbers its values and its maps anew."""

    def __init__(self, units: dict[int, Unit], needed_later: set[int]) -> None:
        self.units = units
        layers = [unit.layer for unit in units.values()]
        read = _once(each for layer in layers for each in layer.operands)
        self.inputs = [each for each in read if each not in units]
        self.outputs = [each for each in units if each in needed_later or each not in read]
        self.spent = [each for each in self.inputs if each not in needed_later]
        self.maps = _once(layer.map for layer in layers if layer.conv is not None)
        number = {value: place for place, value in enumerate([*self.inputs, *units])}
        own = [
            layer._replace(
                inputs=tuple(number[each] for each in layer.inputs),
                map=-1 if layer.conv is None else self.maps.index(layer.map),
                residual=None if layer.residual is None else number[layer.residual],
            )
            for layer in layers
        ]
        self.network = Network(len(self.inputs), own, [number[each] for each in self.outputs])

    def arguments(
        self, values: dict[int, Any], maps: Sequence[SparseMap]
    ) -> tuple[list[Any], list[SparseMap]]:
        return [values[each] for each in self.inputs], [maps[each] for each in self.maps]

    def run(self, values: dict[int, Any], maps: Sequence[SparseMap]) -> None:
        outputs = self.network(*self.arguments(values, maps))
        values.update(zip(self.outputs, outputs or self._run_apart(values, maps), strict=True))
        for each in self.spent:
            del values[each]

    def capture(self, values: dict[int, Any], maps: Sequence[SparseMap]) -> None:
        features, own = self.arguments(values, maps)
        if (call := self.network.prepare(features, own)) is None:
            raise ValueError("the layers must run one by one")
        values.update(zip(self.outputs, call.run(own), strict=True))

    def _run_apart(self, values: dict[int, Any], maps: Sequence[SparseMap]) -> list[Any]:
        own = dict(values)
        last_readers = {each: v for v, unit in self.units.items() for each in unit.layer.operands}
        for value, unit in self.units.items():
            own[value] = unit.run_apart(own, maps)
            for each in set(unit.layer.operands).difference(self.outputs):
                if last_readers[each] == value:
                    del own[each]
        return [own[each] for each in self.outputs]


def _once(values: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(values))


class Stage:
    """It takes its inputs' features and then its maps, and returns its outputs.

    It is cut wherever the sites change. So the device starts on one part while the host prepares
    the next, a backward pass frees each part's memory as it goes, and DDP overlaps with it. A stage
    in 8 bits runs whole, since rows would cross each cut in floats.
    """

    def __init__(self, inputs: int, units: Sequence[Unit], outputs: Sequence[int]) -> None:
        self._inputs, self._units, self._outputs = inputs, units, outputs
        convs = [(v, e.layer.conv) for v, e in enumerate(units, inputs) if e.layer.conv is not None]
        self._cuts = [value for value, conv in convs[1:] if _moves(conv)]
        self._convs = [conv for _, conv in convs]
        self._parts = self._cut_at(self._cuts)

    @functools.cached_property
    def _uncut(self) -> list[_Part]:
        return self._cut_at([])

    @functools.cached_property
    def _plan(self) -> Plan:
        whole = Network(self._inputs, [unit.layer for unit in self._units], self._outputs)
        return Plan(whole, self._cut_at(self._cuts[:1]))

    def _cut_at(self, cuts: list[int]) -> list[_Part]:
        inputs, units, parts = self._inputs, self._units, []
        for first, end in itertools.pairwise([inputs, *cuts, inputs + len(units)]):
            later = (each for unit in units[end - inputs :] for each in unit.layer.operands)
            own = {value: units[value - inputs] for value in range(first, end)}
            parts.append(_Part(own, {*later, *self._outputs}))
        return parts

    def __call__(self, *arguments: Any) -> list[Any]:
        features, maps = arguments[: self._inputs], arguments[self._inputs :]
        graphs = replayer.get()
        if graphs is not None and (replayed := graphs.replay(self._plan, features, maps)):
            return replayed
        values = dict(enumerate(features))
        # A checkpoint can bring scales at any time, so each call asks.
        is_whole = self._cuts and any(map(is_quantized, self._convs))
        for part in self._uncut if is_whole else self._parts:
            part.run(values, maps)
        return [values[each] for each in self._outputs]


def _moves(conv: Any) -> bool:
    return conv.inverse or not (conv.subm or conv.conv1x1)


def find_map(conv: Any, input: SparseConvTensor) -> tuple[SparseConvTensor, SparseMap]:
    """The output's sites, which hold on to no features, and the map."""
    if (graphs := replayer.get()) is not None:
        graphs.upcoming = Upcoming(conv, getattr(input, "_features", None))
    output, sparse_map = conv._find_map(input)
    output._features = None
    return output, sparse_map
