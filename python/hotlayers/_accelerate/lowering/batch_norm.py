"""What runs in place of a batch norm, its add and its activation, after any layer of torch's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotlayers._accelerate import devices, rules
from hotlayers._accelerate.lowering import express, units
from hotlayers._accelerate.lowering.choices import UNSEEN, Choices, taken
from hotlayers._accelerate.lowering.epilogue import Add
from hotlayers._accelerate.lowering.express import Step
from hotlayers._accelerate.lowering.formats import convert
from hotlayers._accelerate.lowering.operands import is_plain
from hotlayers._ops.activations import ActivationFunction
from hotlayers._ops.batch_norm import uses_batch
from hotlayers._ops.image_batch_norm import normalize_images
from hotlayers._ops.memory_format import is_channels_last
from hotlayers._ops.native import needs_gradients
from hotlayers._settings import settings

_LAST, _CONTIGUOUS = torch.channels_last, torch.contiguous_format


class _Choice(NamedTuple):
    """To run our kernels, on one kind of input."""

    is_last: bool
    is_trained: bool
    facts: list[Any]
    """All else that it rests on, such as the norm's options."""
    express: Step | None


class BatchNorm:
    """Chooses between our kernels and the modules' own code, once for each kind of input."""

    def __init__(
        self,
        norm: Any,
        add: Add | None,
        relu: bool,
        activation: ActivationFunction | None,
        relu_copies: bool,
    ) -> None:
        self.norm, self.adds, self.activates = norm, add is not None, relu or bool(activation)
        self._add, self._relu, self._activation = add, relu, activation
        self._relu_copies = relu_copies
        self._choices: Choices[_Choice | None] = Choices()

    def run(self, value: Any, residual: Any = None) -> Any:
        norm, choice = self.norm, None
        if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
            kind = (value.shape, value.stride(), value.dtype, value.device, value.requires_grad)
            key = (kind, norm.training, devices.switches("conv"))
            if (choice := self._choices.get(key, UNSEEN)) is UNSEEN:
                choice = self._choices.keep(key, self._choose(value))
        if choice is not None:
            taken.count += 1
            if choice.express and (not self.adds or _can_add(value, residual, False)):
                try:
                    return choice.express(value, residual)
                except express.FAILURES:
                    pass
            if choice.facts != units.norm_facts(norm):
                choice = self._choices.keep(key, self._choose(value))
            if choice and (not self.adds or _can_add(value, residual, choice.is_trained)):
                return self._run_ours(choice, value, residual)
        value = units.run_norm(norm, value)  # The input can then be freed.
        return self.finish(value, residual)

    def _run_ours(self, choice: _Choice, input: Tensor, residual: Any) -> Any:
        steps = (self.norm, self._relu, self._activation)
        if choice.is_last:
            return normalize_images(*steps, input, residual)
        operands = (convert(each, _LAST) for each in (input, residual) if each is not None)
        return convert(normalize_images(*steps, *operands), _CONTIGUOUS)

    def run_plain(self, value: Any, residual: Any = None) -> Any:
        value = units.run_norm(self.norm, value)
        return self.finish(value, residual)

    def finish(self, output: Any, residual: Any) -> Any:
        """Runs the steps after the norm in torch. Nothing else reads the output."""
        if self._add is not None:
            output = self._add(output, residual)
        if self._relu:
            return (
                output.relu_()
                if type(output) is Tensor and not self._relu_copies
                else torch.relu(output)
            )
        return output if self._activation is None else self._activation(output)

    def _choose(self, input: Tensor) -> _Choice | None:
        if not (devices.may_take(input) and is_plain(input)):
            return None
        if input.dim() != 4 or devices.lacks_cudnn(input):
            return None
        # Where the strides fit both formats or neither, torch's result has rules of its own.
        is_last = is_channels_last(input)
        if not (is_last or settings.force) or input.is_contiguous() is is_last:
            return None
        if input.is_contiguous(memory_format=_LAST) is not is_last:
            return None
        norm = self.norm
        if isinstance(norm, torch.nn.SyncBatchNorm) or not units.fits_norm(norm, input):
            return None
        is_trained = needs_gradients((input, norm.weight, norm.bias))
        if not (settings.force or self._pays(input, is_trained or uses_batch(norm))):
            return None
        if not devices.runs_kernels(input.device):
            return None
        is_express = is_last and not torch.is_grad_enabled()
        step = express.norm(norm, self._relu, self._activation) if is_express else None
        return _Choice(is_last, is_trained, units.norm_facts(norm), step)

    def _pays(self, input: Tensor, is_training: bool) -> bool:
        norm = rules.BatchNorm(input.numel(), input.shape[1], self.adds, self.activates)
        return rules.batch_norm_pays(norm, devices.precision_of(input.dtype), is_training)


def _can_add(input: Tensor, residual: Any, is_trained: bool) -> bool:
    """Otherwise the model's add may broadcast, promote, or give other strides.

    If only the residual needs a gradient, torch does not keep the input, which may then change.
    """
    return (
        is_plain(residual)
        and (residual.shape, residual.stride()) == (input.shape, input.stride())
        and (residual.dtype, residual.device) == (input.dtype, input.device)
        and (is_trained or not needs_gradients((residual,)))
    )
