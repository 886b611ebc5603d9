"""Layers that are prepared for inference on one kind of input, to cost the host least.

Each checks only what the compiled code would not refuse. It changes nothing, so after any of the
`FAILURES` the general code can run from the start, and give the result or the true error.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotlayers._accelerate.lowering.units import CONV_OPTION_NAMES
from hotlayers._ops import conv_batch_norm, image_batch_norm
from hotlayers._ops.activations import ActivationFunction, kind_of
from hotlayers._ops.batch_norm import TENSOR_NAMES
from hotlayers._ops.conv2d import pad_and_describe
from hotlayers._ops.conv_batch_norm import Unit
from hotlayers._ops.native import flags

Step = Callable[[Tensor, Tensor | None], Tensor]
"""It runs one or more layers on an input and a residual, and gives a channels-last result."""

_KIND = operator.attrgetter("__class__", "dtype")
_CONV_OPTIONS = operator.itemgetter(*CONV_OPTION_NAMES)


class ChangedError(Exception):
    """The layer is not as it was when it was prepared."""


FAILURES = (ChangedError, KeyError, AttributeError, RuntimeError, ValueError)


def norm(module: Any, relu: bool, activation: ActivationFunction | None) -> Step | None:
    """Our batch norm, on its running averages. None if it is not of the usual kind."""
    if (read := _norm_reader(module)) is None:
        return None
    last = (None, False, module.eps, None, *kind_of(relu, activation), flags())

    def run(input: Tensor, residual: Tensor | None) -> Any:
        return image_batch_norm.call(input, residual, *read(), *last)[0]

    return run


def fused(unit: Unit, input: Tensor, dtype: torch.dtype) -> Step | None:
    """Our convolution, which folds its norm in. None if that takes more than one call."""
    conv: Any
    conv, module, relu, activation, *_ = unit
    read_weight, read = _weight_reader(conv), _norm_reader(module)
    is_unpadded = conv.padding_mode == "zeros" and conv.padding != "same"
    if read_weight is None or read is None or conv.bias is not None or not is_unpadded:
        return None
    _, options = pad_and_describe(input, conv.weight, conv.stride, conv.padding, conv.dilation, 1)
    last = (module.eps, options, relu, flags(dtype, "conv"))

    def run(input: Tensor, residual: Tensor | None) -> Any:
        input = input if input.dtype is dtype else input.to(dtype)
        output = conv_batch_norm.call_inference(
            input, read_weight(), None, residual, *read(), *last
        )
        return output if activation is None else activation(output)

    return run


def apart(unit: Unit, run_norm: Step) -> Step | None:
    """torch's convolution, and then a batch norm that chooses for itself."""
    conv, module = unit.conv, unit.norm
    if (read_weight := _weight_reader(conv)) is None or module.training:
        return None

    def run(input: Tensor, residual: Tensor | None) -> Tensor:
        read_weight()
        if module.training:
            raise ChangedError
        return run_norm(conv.forward(input), residual)

    return run


def _norm_reader(module: Any) -> Callable[[], tuple[Tensor, ...]] | None:
    """The reader returns the weight, the bias, the mean and the variance."""
    own, kinds = vars(module), list[Any]()
    size, eps = len(own), module.eps

    def read() -> tuple[Tensor, ...]:
        parameters, buffers = own["_parameters"], own["_buffers"]
        affine = parameters["weight"], parameters["bias"]
        found = (*affine, buffers["running_mean"], buffers["running_var"])
        # A new attribute might hide a tensor.
        is_same = len(own) == size and own["eps"] == eps and [*map(_KIND, found)] == kinds
        if own["training"] or not is_same:
            raise ChangedError
        return found

    try:
        kinds += [_KIND(getattr(module, name)) for name in TENSOR_NAMES[:4]]
        read()
    except FAILURES:
        return None
    return read


def _weight_reader(conv: Any) -> Callable[[], Tensor] | None:
    own, weight = vars(conv), conv.weight
    if not {"weight", "bias"} <= conv._parameters.keys():
        return None
    layout = (_KIND(weight), weight.shape, weight.stride())
    facts = (layout, type(conv.bias), _CONV_OPTIONS(own), len(own))

    def read() -> Tensor:
        parameters = own["_parameters"]
        weight: Tensor = parameters["weight"]
        layout = (_KIND(weight), weight.shape, weight.stride())
        if (layout, type(parameters["bias"]), _CONV_OPTIONS(own), len(own)) != facts:
            raise ChangedError
        return weight

    return read
