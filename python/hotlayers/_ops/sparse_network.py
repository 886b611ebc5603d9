"""Sparse layers that run as one compiled network: one call a pass."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hotlayers._ops.batch_norm import group_of
from hotlayers._ops.derivatives import pull_back
from hotlayers._ops.int8 import Amax, WithoutGradients, check_mode, is_quantized
from hotlayers._ops.native import autocast_type, backward_ops, direct, flags, needs_gradients, ops
from hotlayers._ops.sparse_conv import Convolution
from hotlayers._ops.sparse_map import reverse, take_kept
from hotlayers._sparse.maps import SparseMap

_INPUT, _CONV, _ELEMENTWISE, _CONCATENATE = range(4)
_PLAIN = {Tensor, torch.nn.Parameter, type(None)}
_PARAMETERS = "weight", "bias"
_AVERAGES = "running_mean", "running_var", "num_batches_tracked"
_parameters, _buffers = operator.itemgetter("_parameters"), operator.itemgetter("_buffers")
_weight_and_bias, _averages = operator.itemgetter(*_PARAMETERS), operator.itemgetter(*_AVERAGES)
_flatten = itertools.chain.from_iterable
_conv_settings = operator.itemgetter("groups", "conv1x1", "training")
_output_rows = operator.attrgetter("output.rows")
_amax = operator.itemgetter(*Amax._fields)
_norm_settings = operator.itemgetter("training", "track_running_stats", "eps", "momentum")


class Layer(NamedTuple):
    """relu(norm(conv(input)) + residual), any step of which may be missing, or a concatenation.

    Values are numbered: first the network's inputs, and then each layer's result.
    """

    inputs: tuple[int, ...]
    conv: Any = None
    map: int = -1
    norm: Any = None
    residual: int | None = None
    relu: bool = False

    @property
    def operands(self) -> tuple[int, ...]:
        return self.inputs if self.residual is None else (*self.inputs, self.residual)


class Network:
    """It reads its modules' tensors and settings on every call, so nothing can go stale."""

    def __init__(self, inputs: int, layers: Sequence[Layer], outputs: Sequence[int]) -> None:
        self.inputs, self.layers, self.outputs = inputs, layers, outputs
        convs = [each for each in layers if each.conv is not None]
        norms = [each.norm for each in layers if each.norm is not None]
        self._convs, self._norms = [each.conv for each in convs], norms
        self._synchronized = [each for each in norms if isinstance(each, torch.nn.SyncBatchNorm)]
        self._convolved = [(each.inputs[0], each.map) for each in convs if each.inputs[0] < inputs]
        read_as_they_are = (each.operands[each.conv is not None :] for each in layers)
        self._uncast = set().union(*read_as_they_are)
        self._latest: tuple[object, Description | None] = None, None

    def __call__(self, features: Sequence[Any], maps: Sequence[SparseMap]) -> list[Tensor] | None:
        """The outputs. Or None with nothing done, if the layers must run one by one."""
        if (call := self.prepare(features, maps)) is None:
            return None
        saves = needs_gradients(call.operands)
        # With fixed shapes, the rows past the count would reach statistics and gradients.
        if (saves or call.description.uses_batch) and any(e.output.count is not None for e in maps):
            return None
        try:
            if saves and call.description.is_quantized:
                # Layers in floats that train beside frozen ones get their gradients one by one.
                if not any(e.weight.requires_grad for e in filter(is_quantized, self._convs)):
                    return None
                return list(WithoutGradients.apply(lambda: tuple(call.run(maps)), *call.operands))
            if saves:
                return list(_Differentiable.apply(call, maps, *call.operands))
            return call.run(maps)
        except ValueError:  # Such as a residual that broadcasts.
            return None

    def prepare(self, features: Sequence[Any], maps: Sequence[SparseMap]) -> "Call | None":
        operands = self._cast(features)
        # torch's norms have rules of their own for no rows and for one.
        if operands is None or min(map(_output_rows, maps), default=2) < 2:
            return None
        for value, slot in self._convolved:
            if operands[value].shape[0] != maps[slot].input.rows:
                return None
        if any(map(group_of, self._synchronized)):
            return None
        # Networks are bound by the host, so all is read by `map`, and past Module.__getattr__.
        convs, norms = list(map(vars, self._convs)), list(map(vars, self._norms))
        try:
            tensors = [
                *_flatten(map(_weight_and_bias, map(_parameters, convs + norms))),
                *_flatten(map(_averages, map(_buffers, norms))),
            ]
        except KeyError:  # A weight is computed, or was frozen as a buffer.
            return None
        quantized = list(map(is_quantized, self._convs))
        for conv in itertools.compress(self._convs, quantized):
            tensors += _amax(conv._buffers)
        key = (
            list(map(type, tensors)),
            list(map(_conv_settings, convs)),
            list(map(_norm_settings, norms)),
            [each.is_identity for each in maps],
            quantized,
        )
        known, description = self._latest
        if key != known:
            description = Description(self, tensors, key[3]) if set(key[0]) <= _PLAIN else None
            self._latest = key, description
        if description is None:
            return None
        operands += [tensors[each] for each in description.parameters]
        return Call(description, operands, [tensors[each] for each in description.buffers])

    def _cast(self, features: Sequence[Any]) -> list[Tensor] | None:
        """All in one type, if autocast would bring that about. It casts for convolutions alone."""
        cast: list[Tensor] = []
        for value, each in enumerate(features):
            is_matrix = type(each) in _PLAIN and each is not None and each.dim() == 2
            if not (is_matrix and (each.is_cuda or each.is_cpu) and each.shape[0] > 1):
                return None
            dtype = autocast_type(each) or each.dtype
            if (cast and dtype is not cast[0].dtype) or (
                dtype is not each.dtype and value in self._uncast
            ):
                return None
            cast.append(each if dtype is each.dtype else each.to(dtype))
        return cast


class _Step(NamedTuple):
    """A layer's settings, and the places of its tensors among the operands and the buffers."""

    conv: tuple[int, int, int, int | None] | None
    """The layout, the groups, the weight and the bias."""
    norm: tuple[bool, float, list[int | None], list[int | None]] | None
    """Whether it uses the batch, epsilon, the weight and bias, and the averages and their count."""


class Description:
    """A network as its modules are set at present."""

    def __init__(self, network: Network, tensors: list[Any], is_identity: list[bool]) -> None:
        self.inputs, self.layers, self.outputs = network.inputs, network.layers, network.outputs
        self.parameters: list[int] = []
        self.buffers: list[int] = []
        """Places in `tensors`."""
        self.owners = list(range(self.inputs))
        """The value to which each operand belongs."""
        self.steps: list[_Step] = []
        self.uses_batch = self.is_quantized = False
        places = [None if each is None else i for i, each in enumerate(tensors)]
        norms = len(_PARAMETERS) * len(network._convs)
        averages = norms + len(_PARAMETERS) * len(network._norms)
        scales = averages + len(_AVERAGES) * len(network._norms)
        self._conv_places, self._norm_places = iter(places), iter(places[norms:])
        self._average_places = iter(places[averages:])
        self._amax_places = iter(range(scales, len(tensors)))
        self._built = [slot for slot, each in enumerate(is_identity) if not each]
        numbers: list[float] = [self.inputs + len(self.layers), *[_INPUT] * self.inputs]
        for layer in self.layers:
            numbers += self._describe(layer)
        self.table = torch.tensor([*numbers, *self.outputs], dtype=torch.float64, device="cpu")
        """What bindings/torch/sparse_network.cpp reads."""
        self.read_back = self._find_read_back()
        self.flow = functools.lru_cache(maxsize=8)(self._find_flow)

    def _parameter(self, places: Iterator[int | None]) -> int | None:
        if (place := next(places)) is None:
            return None
        self.parameters.append(place)
        self.owners.append(self.inputs + len(self.steps))
        return len(self.owners) - 1

    def _buffer(self, is_used: bool) -> int | None:
        if (place := next(self._average_places)) is None or not is_used:
            return None
        self.buffers.append(place)
        return len(self.buffers) - 1

    def _describe(self, layer: Layer) -> list[float]:
        conv: Any = None
        norm: Any = None
        numbers: list[float] = [_ELEMENTWISE, *layer.inputs]
        if layer.conv is not None:
            weight, bias = (self._parameter(self._conv_places) for _ in _PARAMETERS)
            conv = layer.conv._layout, layer.conv.groups, weight, bias
            slot = self._built.index(layer.map) if layer.map in self._built else -1
            numbers = [_CONV, *layer.inputs, slot, conv[1], conv[0], conv[3] is not None]
            numbers.append(is_quantized(layer.conv))
            if numbers[-1]:
                check_mode(layer.conv)
                self.is_quantized = True
                self.buffers += itertools.islice(self._amax_places, len(Amax._fields))
        residual = -1 if layer.residual is None else layer.residual
        numbers += [residual, layer.relu, layer.norm is not None]
        if layer.norm is not None:
            training, tracks, epsilon, momentum = _norm_settings(vars(layer.norm))
            affine = [self._parameter(self._norm_places) for _ in _PARAMETERS]
            averages = [self._buffer(tracks or not training) for _ in _AVERAGES]
            norm = training or averages[0] is None, epsilon, affine, averages
            self.uses_batch |= norm[0]
            numbers += [epsilon, norm[0], math.nan if momentum is None else momentum]
            numbers += [each is not None for each in (*affine, *averages)]
        self.steps.append(_Step(conv, norm))
        if len(layer.inputs) > 1:
            return [_CONCATENATE, len(layer.inputs), *layer.inputs]
        return numbers

    def _find_read_back(self) -> set[int]:
        """The values that the backward pass reads. The user may change the others in place."""
        values = set()
        for value, layer in enumerate(self.layers, self.inputs):
            if layer.conv is not None or layer.norm is not None:
                values.add(layer.inputs[0])
            if layer.relu and (layer.residual is not None or layer.norm is None):
                values.add(value)
        return values

    def _find_flow(
        self, needs: tuple[bool, ...], seeded: tuple[int, ...]
    ) -> tuple[list[int], set[int], set[int]]:
        """For operands that need gradients and outputs that have them: the operands that get one,
        the maps that one flows back through, and the values that depend on such an operand."""
        needed = {owner for owner, each in zip(self.owners, needs, strict=True) if each}
        for value, layer in enumerate(self.layers, self.inputs):
            if needed.intersection(layer.operands):
                needed.add(value)
        reached, crossed = {self.outputs[each] for each in seeded}, set()
        for value, layer in reversed(list(enumerate(self.layers, self.inputs))):
            if value in reached:
                reached.update(layer.operands)
                if layer.inputs[0] in needed:
                    crossed.add(layer.map)
        wanted = [i for i, owner in enumerate(self.owners) if needs[i] and owner in reached]
        return wanted, crossed, needed

    def map_arguments(self, maps: Sequence[SparseMap]) -> tuple[list[Any], list[int]]:
        storage: list[Any] = []
        shapes: list[int] = []
        for slot in self._built:
            each = maps[slot]
            storage.append(each.storage)
            shapes += each.input.rows, each.output.rows, math.prod(each.window.kernel_size)
        return storage, shapes

    def reversals(
        self, maps: Sequence[SparseMap], crossed: set[int]
    ) -> tuple[list[Any], list[int]]:
        storage, kinds = [], []
        for slot in self._built:
            if slot not in crossed or maps[slot].is_symmetric:
                kinds.append(0)
                continue
            reversal, is_distinct = reverse(maps[slot])
            storage.append(reversal)
            kinds.append(1 if is_distinct else 2)
        return storage, kinds

    def formula(
        self, maps: Sequence[SparseMap], buffers: list[Tensor], *operands: Any
    ) -> list[Any]:
        """The outputs, by steps that have second derivatives. No average is updated."""
        values = list(operands[: self.inputs])
        for layer, (conv, norm) in zip(self.layers, self.steps, strict=True):
            parts = [values[each] for each in layer.inputs]
            value = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            if conv is not None:
                layout, groups, *places = conv
                weight, bias = _pick(operands, places)
                value = Convolution.apply(value, weight, bias, layout, maps[layer.map], groups)
            if norm is not None:
                uses_batch, epsilon, affine, averages = norm
                running = (None, None) if uses_batch else _pick(buffers, averages[:2])
                tensors = (*running, *_pick(operands, affine))
                value = functional.batch_norm(value, *tensors, training=uses_batch, eps=epsilon)  # type: ignore[misc]
            if layer.residual is not None:
                value = value + values[layer.residual]
            values.append(value.relu() if layer.relu else value)
        return [values[each] for each in self.outputs]


def _pick(tensors: Sequence[Any], places: Sequence[int | None]) -> list[Any]:
    return [None if each is None else tensors[each] for each in places]


class Call(NamedTuple):
    description: Description
    operands: list[Tensor]
    """The features, and then the parameters."""
    buffers: list[Tensor]

    def run(self, maps: Sequence[SparseMap], saves: bool = False) -> list[Tensor]:
        description, operands, buffers = self
        arguments = (description.table, operands, buffers, *description.map_arguments(maps))
        results: list[Tensor] = ops.sparse_network(*arguments, saves, flags(operands[0].dtype))
        return results


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


@direct
class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, maps: Sequence[SparseMap], *operands: Tensor) -> Any:
        *outputs, saved = call.run(maps, saves=True)
        description = ctx.description = call.description
        read_back, inputs = description.read_back, description.inputs
        # torch checks what is saved for edits, so it gets only what the backward pass reads.
        unread = {i: operands[i] for i in range(inputs) if i not in read_back}
        ctx.kept = maps, call.buffers, unread, [each._version for each in unread.values()]
        ctx.shapes = [each.shape for each in outputs]
        ctx.save_for_backward(
            saved,
            *[
                e if v in read_back else None
                for v, e in zip(description.outputs, outputs, strict=True)
            ],
            *[None if i in unread else each for i, each in enumerate(operands)],
        )
        ctx.set_materialize_grads(False)
        needed = description.flow(ctx.needs_input_grad[2:], ())[2]
        pairs = zip(description.outputs, outputs, strict=True)
        ctx.mark_non_differentiable(*[each for value, each in pairs if value not in needed])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        saved, *rest = ctx.saved_tensors
        maps, buffers, unread, versions = take_kept(ctx)
        description, needs = ctx.description, ctx.needs_input_grad[2:]
        outputs, operands = rest[: len(gradients)], rest[len(gradients) :]
        for place, features in unread.items():
            operands[place] = features
        like = operands[0]
        if torch.is_grad_enabled():
            if versions != [each._version for each in unread.values()]:
                raise RuntimeError(
                    "hotlayers: create_graph=True needs a sparse stage's inputs as they were, but "
                    "one was modified by an inplace operation"
                )
            formula = functools.partial(description.formula, maps, buffers)
            return None, None, *pull_back(formula, operands, needs, gradients)

        seeded = tuple([place for place, each in enumerate(gradients) if each is not None])
        wanted, crossed, _ = description.flow(needs, seeded)
        for place, shape in enumerate(ctx.shapes):
            if outputs[place] is None:  # Only its shape is read.
                outputs[place] = like.new_empty(()).expand(shape)
        seeds = [gradients[place] for place in seeded]
        stream, is_last = _side_stream(like.device), ctx.kept is None
        found = backward_ops.sparse_network_backward(
            *(description.table, operands, buffers, *description.map_arguments(maps)),
            *(*description.reversals(maps, crossed), [*outputs, saved]),
            *([each if each.stride(1) == 1 else each.contiguous() for each in seeds], seeded),
            *(wanted, is_last, 0 if stream is None else stream.cuda_stream, flags(like.dtype)),
        )
        return None, None, *map(dict(zip(wanted, found, strict=True)).get, range(len(needs)))
