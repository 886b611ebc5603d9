"""What runs in place of a fused chain of modules."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotlayers._conv.chain import run_chain
from hotlayers._conv.convolution import torch_format
from hotlayers._conv.unit import Unit
from hotlayers._native import autocast_type
from hotlayers._sparse.fused import convolve_and_normalize
from hotlayers._sparse.maps import SparseMap
from hotlayers.spconv.core import SparseConvTensor

Add = Callable[[Any, Any], Any]


def add_to_residual(output: Any, residual: Any) -> Any:
    """A sum has the memory format of its first term."""
    return residual + output


class _Unsettled(NamedTuple):
    """A channels-last result that torch would have made contiguous. Only chains see one."""

    values: Tensor


def _settled(value: Any) -> Any:
    return value.values.contiguous() if type(value) is _Unsettled else value


def _is_ours(value: object) -> bool:
    """A subclass of Tensor, such as a DTensor, has rules of its own."""
    return type(value) is Tensor and (value.is_cuda or value.is_cpu)


def _finish(output: Any, add: Add | None, residual: Any, relu: bool) -> Any:
    output = output if add is None else add(output, residual)
    return output.relu() if relu else output


class Dense(NamedTuple):
    units: tuple[Unit, ...]
    add: Add | None = None
    """The model's own, for a residual that broadcasts or promotes."""
    shortcut: Any = None
    """If the residual comes from the input, and is no argument. See run_chain."""
    is_inner: bool = False
    """Only other chains read its output, so that may stay channels-last."""

    def __call__(self, *arguments: Any) -> Any:
        input, *residual = [each.values if type(each) is _Unsettled else each for each in arguments]
        if not all(_is_ours(each) and each.dim() == 4 for each in (input, *residual)):
            return self._run_apart(*map(_settled, arguments))
        shortcut = residual[0] if residual else self.shortcut
        wanted = self._format(*arguments)
        made = torch.channels_last if self.is_inner else wanted
        output = run_chain(self.units, input, shortcut, self.add, made)
        return output if made is wanted else _Unsettled(output)

    def _format(self, input: Any, residual: Any = None) -> torch.memory_format:
        units = self.units
        if self.add is add_to_residual:
            units = (self.shortcut,) if isinstance(self.shortcut, Unit) else ()
            input = input if residual is None else residual
        weights = [unit.conv.weight for unit in units]
        return torch_format(*(() if type(input) is _Unsettled else (input,)), *weights)

    def _run_apart(self, input: Any, residual: Any = None) -> Any:
        if _is_ours(input) and input.dim() == 4:
            *first, last = self.units
            output = run_chain([*first, last._replace(relu=False)], input, None)
            return _finish(output, self.add, residual, last.relu)
        if self.shortcut is not None:
            residual = input if self.shortcut == "input" else Dense((self.shortcut,))(input)
        for unit in self.units:
            add = self.add if unit is self.units[-1] else None
            input = _finish(unit.norm(unit.conv(input)), add, residual, unit.relu)
        return input


class Sparse(NamedTuple):
    conv: Any
    norm: Any
    relu: bool
    add: Add | None
    skips_empty: bool
    """As SparseSequential spares its norms a tensor of no rows."""

    def __call__(self, features: Any, sparse_map: SparseMap, residual: Any = None) -> Any:
        conv, norm, add, output = self.conv, self.norm, self.add, sparse_map.output
        if output.rows == 0 and self.skips_empty:
            return _finish(conv._convolve(features, sparse_map), add, residual, self.relu)
        # With fixed shapes, the rows past the count would reach the batch's statistics.
        if output.count is not None and norm.training:
            return _finish(norm(conv._convolve(features, sparse_map)), add, residual, self.relu)
        layer = (conv, norm, features, sparse_map)
        if add is None or (
            _is_ours(residual)
            and residual.shape == (output.rows, conv.out_channels)
            and residual.dtype is (autocast_type(features) or features.dtype)
        ):
            return convolve_and_normalize(*layer, residual, self.relu)
        return _finish(convolve_and_normalize(*layer, None, False), add, residual, self.relu)


def find_map(conv: Any, input: SparseConvTensor) -> tuple[SparseConvTensor, SparseMap]:
    """The output's sites, which hold on to no features, and the map."""
    output, sparse_map = conv._find_map(input)
    output._features = None
    return output, sparse_map
