"""Gives an existing model our layers."""

from collections.abc import Callable
from typing import TypeVar

import torch

from hotlayers import nn
from hotlayers._accelerate import modules
from hotlayers._accelerate.graph import Replayer
from hotlayers._accelerate.plans import Planner
from hotlayers.spconv.conv import SparseConvolution

Model = TypeVar("Model", bound=torch.nn.Module)


class LSTM(nn.LSTM, torch.nn.LSTM):
    """Ours, which a model's `isinstance` still takes for torch's. Pickles name this class."""

    __init__ = torch.nn.LSTM.__init__


_OURS: dict[type[torch.nn.Module], type[torch.nn.Module]] = {
    torch.nn.LSTM: LSTM,
    torch.nn.LayerNorm: nn.LayerNorm,
    torch.nn.RMSNorm: nn.RMSNorm,
}


def accelerate(
    model: Model, *, max_rows: int | None = None, report: Callable[[str], object] | None = None
) -> Model:
    """Swaps in our LSTM and norms, and fuses convolutions with their batch norm, add and ReLU.

    The model is changed in place and returned. Its modules, parameters and state dict stay.

    Args:
        max_rows: For a model of one `SparseConvTensor` with up to this many rows: inference on a
            GPU replays as one CUDA graph.
        report: Such as `print`. It gets a line for each LSTM, norm and convolution of the kinds
            above: replaced, or left alone and why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"accelerate: model is a {type(model).__name__}, expected a Module")
    if max_rows is not None and not (isinstance(max_rows, int) and 0 < max_rows < 2**31):
        raise ValueError(f"accelerate: max_rows is {max_rows!r}, expected 1 to 2^31 - 1")
    if report is not None and not callable(report):
        raise TypeError(f"accelerate: report is {report!r}, expected a function such as print")

    outcomes = {module: _swap(module) for module in model.modules()}
    if max_rows is not None:
        modules.adopt(model).replayer = Replayer(max_rows)
    planner = Planner()
    planner.plan_all(model)
    if report is None:
        return model
    fused = {each.conv for each in model.modules() if isinstance(each, nn.ConvBatchNorm2d)}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Conv2d | SparseConvolution):
            outcomes[module] = "already fused" if module in fused else planner.outcome(module)
        if outcomes[module]:
            report(f"{name or 'model'}: {outcomes[module]}")
    return model


def _swap(module: torch.nn.Module) -> str | None:
    kind = modules.class_of(module)
    if kind in _OURS and modules.has_hooks(module):
        return "left alone: it has hooks"
    if kind in _OURS:
        module.__class__ = kind = _OURS[kind]
    if kind in (*_OURS.values(), nn.LSTM):
        return f"replaced by hotlayers.nn.{kind.__name__}"
    if issubclass(kind, tuple(_OURS)):
        return f"left alone: {kind.__name__} is a subclass"
    return None
