"""What a swapped LayerNorm or RMSNorm runs: our kernels, or torch's forward."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import functional
from torch.overrides import has_torch_function_variadic

from hotlayers import nn
from hotlayers._accelerate import devices, rules
from hotlayers._accelerate.lowering.choices import Choices
from hotlayers._accelerate.lowering.operands import REFUSALS, go_with, is_plain, stored
from hotlayers._accelerate.observers import is_observed
from hotlayers._accelerate.trace.effects import is_known_function
from hotlayers._ops.native import autocast_type
from hotlayers._settings import settings

_LAYER_NORM, _RMS_NORM = torch.nn.LayerNorm.forward, torch.nn.RMSNorm.forward
_FUNCTION = functional.layer_norm if is_known_function(functional.layer_norm) else None
_has_cudnn = torch._C._get_cudnn_enabled
_verdicts: Choices[bool] = Choices()


def run_layer_norm(layer: Any, /, input: Any, **keywords: Any) -> Any:
    """For a small input this is torch's forward, without its slow look-ups."""
    own = layer._parameters
    is_unchanged = torch.nn.LayerNorm.forward is _LAYER_NORM and "weight" in own and "bias" in own
    if is_unchanged and not keywords and _is_torchs(layer, input, False):
        shape, weight, bias = layer.normalized_shape, own["weight"], own["bias"]
        if functional.layer_norm is _FUNCTION and not has_torch_function_variadic(weight, bias):
            return torch.layer_norm(input, shape, weight, bias, layer.eps, _has_cudnn())
        return functional.layer_norm(input, shape, weight, bias, layer.eps)
    return _run(layer, input, keywords, nn.LayerNorm, torch.nn.LayerNorm)


def run_rms_norm(layer: Any, /, x: Any, **keywords: Any) -> Any:
    own = layer._parameters
    is_unchanged = torch.nn.RMSNorm.forward is _RMS_NORM and "weight" in own
    if is_unchanged and not keywords and _is_torchs(layer, x, True):
        return functional.rms_norm(x, layer.normalized_shape, own["weight"], layer.eps)
    return _run(layer, x, keywords, nn.RMSNorm, torch.nn.RMSNorm)


def _is_torchs(layer: Any, input: Any, is_rms: bool) -> bool:
    """The common case, in the fewest steps."""
    if type(input) is not Tensor or settings.force or is_dynamo_compiling():
        return False
    if not input.is_cuda or input.nbytes < rules.LEAST_NORM_BYTES:
        return True
    return input.is_nested or not _pays(layer, input, is_rms)


def _pays(layer: Any, input: Tensor, is_rms: bool) -> bool:
    axes, is_training = len(layer.normalized_shape), torch.is_grad_enabled()
    is_cast = torch.is_autocast_enabled()
    key = (input.shape, input.dtype, axes, is_rms, is_training, is_cast, settings.portable)
    verdict = _verdicts.get(key)
    if verdict is not None or is_observed():
        return bool(verdict)
    width = input.shape[-axes:].numel() or 1
    is_widened = is_cast and input.dtype is not torch.float32
    norm = rules.Norm(is_rms, input.numel() // width, width, input.element_size(), is_widened)
    return _verdicts.keep(key, rules.norm_pays(norm, is_training, devices.card_of(input.device)))


def _run(layer: Any, input: Any, keywords: dict[str, Any], ours: Any, theirs: Any) -> Any:
    if keywords:  # Only our layer has any.
        return ours.forward(layer, input, **keywords)
    if is_compiling():
        # The compiler fuses torch's norm with its neighbours. An exported one is our plugin.
        takes_ours = _is_exporting() or (settings.force and type(input) is Tensor)
        return (ours if takes_ours else theirs).forward(layer, input)
    if devices.may_take(input) and _takes(layer, input, theirs):
        try:
            return ours.forward(layer, input)
        except REFUSALS:
            pass
    return theirs.forward(layer, input)


def _is_exporting() -> bool:
    """Under torch.compile, older versions take the function for True. They have this flag."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def _takes(layer: Any, input: Any, theirs: Any) -> bool:
    if is_observed() or not is_plain(input) or theirs.forward not in (_LAYER_NORM, _RMS_NORM):
        return False
    is_rms = theirs is torch.nn.RMSNorm
    if not (settings.force or _pays(layer, input, is_rms)):
        return False
    names = ("weight",) if is_rms else ("weight", "bias")
    parameters = [each for name in names if (each := stored(layer, name)) is not None]
    # The CPU's autocast leaves the norms alone.
    is_cast = input.is_cuda and autocast_type(input) is not None
    if not go_with(input, parameters, is_cast):
        return False
    if is_rms and not _has_rows_in_order(input):
        return False
    return devices.runs_kernels(input.device)


def _has_rows_in_order(input: Tensor) -> bool:
    """Otherwise torch's RMSNorm may give its result the input's order of axes."""
    if input.is_contiguous():
        return True
    strides = list(input.stride())
    return strides[-1] == 1 and strides == sorted(strides, reverse=True)
