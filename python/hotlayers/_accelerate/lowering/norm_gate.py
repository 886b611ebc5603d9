"""Asks the rules about a norm from a tensor's size alone, before any dearer test."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotlayers._accelerate import devices, rules
from hotlayers._accelerate.lowering.choices import Choices
from hotlayers._accelerate.observers import is_observed
from hotlayers._settings import settings


class Entry(NamedTuple):
    """A small plan for norms alone runs only if a gate passes one of its arguments."""

    may_pay: Callable[[Any], bool]
    argument: int


class Gate:
    def __init__(self, is_rms: bool, is_written_out: bool, width: int | None) -> None:
        """Without a width, a row is taken to be the last axis."""
        self._is_rms, self._is_written_out, self._width = is_rms, is_written_out, width
        self._verdicts: Choices[bool] = Choices()

    def may_pay(self, value: Any) -> bool:
        """Whether the norm pays at this value's size. A wrong answer costs only time.

        Most calls end here, so it calls no other Python function for a size that it knows.
        """
        if settings.force:
            return True
        if type(value) is not Tensor or value.layout is not torch.strided:
            return False
        if (size := value.nbytes) < rules.LEAST_NORM_BYTES or value.is_nested:
            return False
        modes = (torch.is_grad_enabled(), torch.is_autocast_enabled(), settings.portable)
        key = (size, self._width or value.shape[-1], value.dtype, value.is_cuda, modes)
        verdict = self._verdicts.get(key)
        if verdict is None and not is_observed():
            verdict = self._verdicts.keep(key, devices.may_take(value) and self._ask_rules(value))
        return bool(verdict)

    def _ask_rules(self, value: Tensor) -> bool:
        width, size = self._width or value.shape[-1], value.element_size()
        rows, is_widened = value.numel() // width, torch.is_autocast_enabled() and size == 2
        norm = rules.Norm(self._is_rms, rows, width, size, is_widened, self._is_written_out)
        return rules.norm_pays(norm, torch.is_grad_enabled(), devices.card_of(value.device))
