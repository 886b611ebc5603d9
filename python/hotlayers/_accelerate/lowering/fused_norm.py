"""What runs in place of a norm's steps in a plan: our kernels, or those steps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from hotlayers._accelerate import devices, rules
from hotlayers._accelerate.lowering.choices import UNSEEN, Choices
from hotlayers._accelerate.lowering.norm_gate import Gate
from hotlayers._accelerate.lowering.norm_trial import Steps, Trial, sample_of, try_steps
from hotlayers._accelerate.lowering.operands import REFUSALS, is_plain
from hotlayers._ops.native import autocast_type, needs_gradients
from hotlayers._ops.norm import default_epsilon, normalize
from hotlayers._settings import settings

_CONSTANTS = frozenset((type(None), int, float, tuple, torch.Size, torch.dtype))


class _Choice(NamedTuple):
    """How our kernels serve one kind of input, of any number of rows."""

    trial: Trial
    eps: float
    is_training: bool
    linear_type: torch.dtype | None
    """The type to which autocast would cast the output for all of its readers."""
    problem: rules.Norm
    verdicts: Choices[bool]
    """The rules' answer for each number of elements."""


class FusedNorm:
    def __init__(
        self, steps: Steps, gate: Gate, readers: Sequence[Module], is_private: bool
    ) -> None:
        """`readers` are linear layers that alone read the output, or none. Nothing but the norm
        sees an input that `is_private`."""
        self._steps, self._readers, self._is_private = steps, readers, is_private
        self._may_pay = gate.may_pay
        self._least_axes = steps.axis + 1 if steps.axis >= 0 else -steps.axis
        self._choices: Choices[_Choice | None] = Choices()

    def run(self, input: Any, *operands: Any) -> Any:
        if self._may_pay(input) and self._is_rows(input):
            choice = self._choice(input, input.dtype, input.requires_grad, operands)
            if choice:
                try:
                    return self._run_ours(choice, input, operands)
                except REFUSALS:
                    pass
        return self._steps.run(input, *operands)

    def add_and_run(
        self, add: Any, keeps_sum: bool, first: Any, second: Any, *operands: Any
    ) -> Any:
        """Returns the norm of `add(first, second)`, and that sum if it is kept."""
        if self._may_pay(first) and self._is_rows(first) and _are_alike(first, second):
            dtype = torch.promote_types(first.dtype, second.dtype)
            is_learned = first.requires_grad or second.requires_grad
            choice = self._choice(first, dtype, is_learned, operands, is_sum=True)
            if choice and choice.trial.order is None:
                try:
                    results = self._normalize(choice, first, operands, second, keeps_sum)
                    return results if keeps_sum else (results, None)
                except REFUSALS:
                    pass
        total = add(first, second)
        return self.run(total, *operands), total

    # Choosing.

    def _is_rows(self, input: Any) -> bool:
        return is_plain(input) and input.dim() >= self._least_axes

    def _choice(
        self,
        input: Tensor,
        dtype: torch.dtype,
        is_learned: bool,
        operands: Sequence[Any],
        is_sum: bool = False,
    ) -> _Choice | None:
        """Chooses for an input with this one's layout, and with this type and need of gradients."""
        axis, shape, size = self._steps.axis, input.shape, input.numel()
        layout = len(shape) if axis == -1 and input.is_contiguous() else _layout(input)
        if size == 0 or layout is None:
            return None
        key = (
            *(layout, shape[axis], dtype, input.device, is_learned, is_sum),
            *(torch.is_grad_enabled(), autocast_type(input), settings.portable),
            *map(_kind, operands),
        )
        choice = self._choices.get(key, UNSEEN)
        if choice is UNSEEN:
            sample = sample_of(input, axis, operands[3]).to(dtype)
            sample.requires_grad_(is_learned and torch.is_grad_enabled())
            is_exposed = not (is_sum or self._is_private)
            choice = self._choices.keep(key, self._choose(sample, operands, layout, is_exposed))
        if choice is None or not (settings.force or _pays(choice, size, input.device)):
            return None
        return choice if devices.runs_kernels(input.device) else None

    def _choose(
        self, sample: Tensor, operands: Sequence[Any], layout: object, is_exposed: bool
    ) -> _Choice | None:
        is_known = all(type(each) in _CONSTANTS or is_plain(each) for each in operands)
        trial = try_steps(self._steps, sample, operands) if is_known else None
        if trial is None:
            return None
        weight, bias, eps, shape, *_ = operands
        is_training, cast = needs_gradients((sample, weight, bias)), autocast_type(sample)
        # For a constant input, torch need not save the weight, and a sum needs no gradient.
        if is_training and not sample.requires_grad:
            return None
        # In float16, the sum of several readers' gradients might overflow.
        may_overflow = is_training and cast is torch.float16 and len(self._readers) > 1
        narrows = self._readers and trial.dtype is torch.float32 and not may_overflow
        trial = trial._replace(saves_input=trial.saves_input or not (is_training and is_exposed))
        problem = rules.Norm(
            self._steps.is_rms,
            rows=0,
            width=math.prod(trial.row),
            element_bytes=sample.element_size(),
            has_mixed_types=trial.widens,
            is_written_out=shape is None,
            copies=not trial.saves_input or (shape is None and type(layout) is not int),
        )
        eps = default_epsilon(sample.dtype) if eps is None else float(eps)
        return _Choice(trial, eps, is_training, cast if narrows else None, problem, Choices())

    # Running.

    def _run_ours(self, choice: _Choice, input: Tensor, operands: Sequence[Any]) -> Any:
        order = choice.trial.order
        input = input if order is None else input.permute(order)
        if not choice.trial.saves_input:
            input = input.clone(memory_format=torch.contiguous_format)
        output = self._normalize(choice, input, operands, None, False)
        return output if order is None else output.permute([*map(order.index, sorted(order))])

    def _normalize(
        self, choice: _Choice, input: Tensor, operands: Sequence[Any], residual: Any, sums: bool
    ) -> Any:
        row, dtype, weight, bias = choice.trial.row, choice.trial.dtype, operands[0], operands[1]
        if weight is not None and weight.dim() != len(row):
            weight = weight.reshape(row)
        if bias is not None and bias.dim() != len(row):
            bias = bias.reshape(row)
        if choice.linear_type and all(map(_has_a_plain_weight, self._readers)):
            dtype = choice.linear_type
        is_rms = self._steps.is_rms
        return normalize(input, weight, bias, residual, row, choice.eps, is_rms, dtype, sums)


def _pays(choice: _Choice, size: int, device: torch.device) -> bool:
    verdict = choice.verdicts.get(size)
    if verdict is None:
        problem = choice.problem._replace(rows=size // choice.problem.width)
        verdict = rules.norm_pays(problem, choice.is_training, devices.card_of(device))
        choice.verdicts.keep(size, verdict)
    return verdict


def _are_alike(first: Tensor, second: Any) -> bool:
    """Their sum does not broadcast, and is contiguous."""
    is_alike = is_plain(second) and (first.shape, first.device) == (second.shape, second.device)
    return is_alike and first.is_contiguous() and second.is_contiguous()


def _layout(input: Tensor) -> object:
    """All that the order of a result's axes rests on, or None if the input is expanded."""
    strides = input.stride()
    order = sorted(range(len(strides)), key=strides.__getitem__)
    return None if 0 in strides else (*order, *[size == 1 for size in input.shape])


def _kind(operand: Any) -> object:
    kind = type(operand)
    if kind is Parameter or kind is Tensor:
        return operand.shape, operand.dtype, operand.device, operand.requires_grad
    return operand if kind in _CONSTANTS else kind


def _has_a_plain_weight(linear: Module) -> bool:
    """A subclass of Tensor, such as a quantized one, sees its input before autocast does."""
    return type(linear._parameters.get("weight")) is Parameter
