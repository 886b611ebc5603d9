"""What runs in place of a chain of dense convolutions with their batch norms."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotlayers._accelerate import devices
from hotlayers._accelerate.lowering import express, units
from hotlayers._accelerate.lowering.batch_norm import BatchNorm
from hotlayers._accelerate.lowering.choices import UNSEEN, Choices, taken
from hotlayers._accelerate.lowering.epilogue import Add, add_to_residual
from hotlayers._accelerate.lowering.express import Step
from hotlayers._accelerate.lowering.formats import (
    Unsettled,
    convert,
    in_strides,
    settled,
    values_of,
)
from hotlayers._accelerate.lowering.members import Dense
from hotlayers._accelerate.lowering.operands import is_plain
from hotlayers._accelerate.lowering.regions import Region
from hotlayers._ops.batch_norm import uses_batch
from hotlayers._ops.conv2d import torch_format
from hotlayers._ops.conv_batch_norm import Unit
from hotlayers._ops.conv_chain import run_chain
from hotlayers._ops.native import autocast_type, needs_gradients
from hotlayers._settings import settings

_LAST, _CONTIGUOUS = torch.channels_last, torch.contiguous_format
_TENSORS = (Tensor, torch.nn.Parameter)


class _Choice(NamedTuple):
    """To run a chain channels-last, on one kind of input."""

    is_fused: tuple[bool, ...]
    """For each of its units, and then for a shortcut's. The others run their own code."""
    steps: list[Step]
    """The last one takes the residual."""
    beside: list[Step]
    """The shortcut's step, if it has its own."""
    converts: bool
    """Our kernels read either format. torch's are given channels-last, for their speed."""
    facts: list[Any]
    """All else that it rests on, such as the modules' options."""
    shape: units.Shape
    dtype: torch.dtype
    format: torch.memory_format
    """These three are those of torch's own output, before any add."""
    express: Step | None = None
    """All of the chain's work, for inference. It needs none of the fields above."""


class _Layer(NamedTuple):
    unit: Unit
    norm: BatchNorm
    """It follows the convolution where that is torch's, and may still be ours."""

    def run_apart(self, input: Any, residual: Any = None) -> Any:
        """The plan's guards rule out hooks, so a module's forward is all that its call does."""
        return self.norm.run(self.unit.conv.forward(input), residual)


def _layer(dense: Dense, unit: Unit, add: Add | None = None) -> _Layer:
    return _Layer(
        unit, BatchNorm(unit.norm, add, unit.relu, unit.activation, unit in dense.copying)
    )


class Chain:
    """Chooses between our kernels and the modules' own code, once for each kind of input."""

    def __init__(self, dense: Dense, region: Region) -> None:
        self._dense, self._region, self._is_inner = dense, region, region.is_inner(dense)
        self._units, self._add, self._shortcut = dense.units, dense.add, dense.shortcut
        self._last, self._all_units = dense.units[-1], dense.all_units
        self._first = [_layer(dense, unit) for unit in dense.units[:-1]]
        self._end = _layer(dense, self._last, dense.add)
        self._layers = (*self._first, self._end)
        self._beside = [_layer(dense, unit) for unit in self._all_units[len(dense.units) :]]
        """The shortcut's layer, if it has one."""
        self._unfinished = (*self._first, _layer(dense, self._last._replace(relu=False)))
        """For when the add and the ReLU after it are not our kernels' to do."""
        self._choices: Choices[_Choice | None] = Choices()

    def run(self, input: Any, residual: Any = None) -> Any:
        """Where torch's code runs, this must cost less than the module calls that it skips."""
        values = input.values if type(input) is Unsettled else input
        choice = None
        if type(values) in _TENSORS and values.layout is torch.strided and not values.is_nested:
            kind = (
                values.shape,
                values.stride(),
                values.dtype,
                values.device,
                values.requires_grad,
            )
            key = (kind, values is input, self._last.norm.training, devices.switches("conv"))
            if (choice := self._choices.get(key, UNSEEN)) is UNSEEN:
                choice = self._choices.keep(key, self._choose(input, values))
        if choice is not None:
            taken.count += 1
            if choice.express is not None:
                try:
                    return choice.express(values, residual)
                except express.FAILURES:
                    pass
            if choice.facts != self._facts(values):
                choice = self._choices.keep(key, self._choose(input, values))
            if choice is not None:
                return self._run_channels_last(choice, input, residual)
        if values is not input or type(residual) is Unsettled:
            input, residual = settled(input), settled(residual)
        return self._run_apart(input, residual)

    def run_plain(self, input: Any, residual: Any = None) -> Any:
        """Runs the modules' own code, whatever the rules would say."""
        output = input
        for unit, norm in self._first:
            output = norm.run_plain(unit.conv.forward(output))
        output = self._last.conv.forward(output)
        if self._shortcut is not None:
            residual = input
            for unit, norm in self._beside:
                residual = norm.run_plain(unit.conv.forward(input))
        return self._end.norm.run_plain(output, residual)

    # Choosing.

    def _facts(self, input: Tensor) -> list[Any]:
        return [autocast_type(input), *units.facts_of(self._all_units)]

    def _choose(self, given: Any, input: Tensor) -> _Choice | None:
        if not (devices.may_take(input) and is_plain(input)):
            return None
        if input.dim() != 4 or devices.lacks_cudnn(input):
            return None
        is_fused = (
            (True,) * len(self._all_units) if settings.force else self._ask_rules(given, input)
        )
        if is_fused is None or not devices.runs_kernels(input.device):
            return None
        cast = autocast_type(input)
        shape: units.Shape | None = tuple(input.shape)
        for unit in self._units:
            shape = shape and units.output_shape(unit, shape, input, cast)
        if isinstance(self._shortcut, Unit):
            beside = units.output_shape(self._shortcut, tuple(input.shape), input, cast)
            shape = shape if beside == shape else None
        # Whether one pixel keeps channels-last strides depends on the device, and on each step.
        if shape is None or (shape[2:] == (1, 1) and _format(given, self._all_units) is _LAST):
            return None
        dtype, count = cast or input.dtype, len(self._units)
        steps = _steps(self._layers, is_fused)
        side = _steps(self._beside, is_fused[count:])
        converts = not is_fused[0] or (self._shortcut is not None and not is_fused[-1])
        output = (shape, dtype, _format(given, self._units))
        choice = _Choice(is_fused, steps, side, converts, self._facts(input), *output)
        if torch.is_grad_enabled() or self._sum_format(choice, given, None) is not choice.format:
            return choice
        return choice._replace(express=self._express(choice, input))

    def _express(self, choice: _Choice, input: Tensor) -> Step | None:
        layers = zip((*self._layers, *self._beside), choice.is_fused, strict=True)
        found = [
            express.fused(unit, input, choice.dtype) if is_ours else express.apart(unit, norm.run)
            for (unit, norm), is_ours in layers
        ]
        steps, count = [each for each in found if each is not None], len(self._units)
        if len(steps) < len(found):
            return None
        if self._shortcut == "input" and not self._can_add(choice, input, input):
            return None
        prepared = choice._replace(steps=steps[:count], beside=steps[count:])
        is_given, format = self._add is not None and self._shortcut is None, choice.format
        is_unsettled = self._is_inner and format is _CONTIGUOUS
        is_done = format is _LAST and choice.is_fused[count - 1]
        autocast = autocast_type(input)

        def run(input: Tensor, residual: Any) -> Any:
            if is_given:
                fits = self._can_add(choice, input, residual)
                if not fits or self._sum_format(choice, input, residual) is not format:
                    raise express.ChangedError
                residual = values_of(residual)
            if input.is_cpu and autocast_type(input) is not autocast:  # The key has only CUDA's.
                raise express.ChangedError
            output = self._run_steps(prepared, input, residual)
            if is_unsettled:
                return Unsettled(output)
            return output if is_done else in_strides(output, format)

        return run

    def _ask_rules(self, given: Any, input: Tensor) -> tuple[bool, ...] | None:
        if input.numel() == 0 or not all(map(units.is_well_formed, self._all_units)):
            return None
        # Processes that share a norm must exchange its sums in one way, whatever their inputs.
        norms = [unit.norm for unit in self._all_units]
        if any(isinstance(norm, torch.nn.SyncBatchNorm) and norm.training for norm in norms):
            return None
        is_training = any(
            uses_batch(norm) or needs_gradients((input, conv.weight, norm.weight))
            for conv, norm, *_ in self._all_units
        )
        mode, card = devices.mode_of(input, "conv", is_training), devices.card_of(input.device)
        mode = mode._replace(is_frozen=is_training and not all(map(uses_batch, norms)))
        is_last = _format(given, self._units[:1]) is _LAST
        is_fused = self._region.choose(self._dense, input.shape, mode, card, is_last)
        if is_fused is None and given is not input and not is_last:
            return (False,) * len(self._all_units)  # Its region has gone channels-last already.
        return None if is_last and not any(is_fused or ()) else is_fused

    # Running.

    def _run_apart(self, input: Any, residual: Any) -> Any:
        output = input
        for layer in self._first:
            output = layer.run_apart(output)
        output = self._last.conv.forward(output)
        if self._shortcut is not None:
            residual = self._beside[0].run_apart(input) if self._beside else input
        return self._end.norm.run(output, residual)

    def _run_channels_last(self, choice: _Choice, input: Any, residual: Any) -> Any:
        if self._shortcut == "input":
            residual = input
        values, format = values_of(input), choice.format
        if not self._can_add(choice, values, residual):
            for step in _steps(self._unfinished, choice.is_fused):
                values = step(values, None)
            return self._end.norm.finish(in_strides(values, format), settled(residual))
        format = self._sum_format(choice, input, residual)
        if self._shortcut is not None and torch.is_grad_enabled() and all(choice.is_fused):
            # In one call, the shortcut's gradient joins the input's without a pass of its own.
            output = run_chain(self._units, values, self._shortcut, None, _LAST)
        else:
            output = self._run_steps(choice, values, values_of(residual))
        if self._is_inner and format is _CONTIGUOUS:
            return Unsettled(output)
        return in_strides(output, format)

    def _sum_format(self, choice: _Choice, input: Any, residual: Any) -> torch.memory_format:
        """A sum has the format of its first term. None stands for a residual in the output's."""
        if self._add is not add_to_residual or (self._shortcut is None and residual is None):
            return choice.format
        if isinstance(self._shortcut, Unit):
            return _format(input, (self._shortcut,))
        return _format(residual if self._shortcut is None else input, ())

    def _can_add(self, choice: _Choice, input: Tensor, residual: Any) -> bool:
        """Otherwise the model's add may broadcast, promote, or give other strides."""
        if self._add is None or isinstance(self._shortcut, Unit):
            return True
        residual = values_of(residual)
        return (
            is_plain(residual)
            and (residual.shape, residual.dtype) == (choice.shape, choice.dtype)
            and residual.device == input.device
            and (
                self._add is not add_to_residual
                or residual.is_contiguous()
                or residual.is_contiguous(memory_format=_LAST)
            )
        )

    def _run_steps(self, choice: _Choice, input: Tensor, residual: Any) -> Tensor:
        if choice.converts:
            input = convert(input, _LAST)
        if self._shortcut is not None:
            residual = choice.beside[0](input, None) if choice.beside else input
        if residual is not None and not choice.is_fused[len(self._units) - 1]:
            residual = convert(residual, _LAST)
        *first, last = choice.steps
        for step in first:
            input = step(input, None)
        return last(input, residual)


def _steps(layers: Sequence[_Layer], is_fused: Sequence[bool]) -> list[Step]:
    """Fused layers in a row share one."""
    steps: list[Step] = []
    for is_ours, run in itertools.groupby(zip(layers, is_fused, strict=False), lambda p: p[1]):
        part = [layer for layer, _ in run]
        if is_ours:
            steps.append(functools.partial(_run_fused, [each.unit for each in part]))
        else:
            steps += [each.run_apart for each in part]
    return steps


def _run_fused(chain: Sequence[Unit], input: Tensor, residual: Tensor | None) -> Tensor:
    return run_chain(chain, input, residual, None, _LAST)


def _format(input: Any, convs: Sequence[Any]) -> torch.memory_format:
    """What torch would have, after these units."""
    values = values_of(input)
    if convs and values.is_cuda and values.dtype is torch.float64:
        return _CONTIGUOUS
    weights = [unit.conv.weight for unit in convs]
    return torch_format(*weights) if values is not input else torch_format(input, *weights)
