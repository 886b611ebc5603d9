"""What runs in place of a fused chain of modules."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from hotlayers._conv.chain import run_chain
from hotlayers._conv.unit import Unit
from hotlayers._native import autocast_type
from hotlayers._sparse.fused import convolve_and_normalize
from hotlayers._sparse.maps import SparseMap
from hotlayers.spconv.core import SparseConvTensor

Add = Callable[[Any, Any], Any]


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

    def __call__(self, input: Any, residual: Any = None) -> Any:
        shortcut = residual if self.shortcut is None else self.shortcut
        if _is_ours(input):
            if self.add is None or self.shortcut is not None or _is_ours(residual):
                return run_chain(self.units, input, shortcut, self.add)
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
