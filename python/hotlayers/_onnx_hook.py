"""The one way from the operators up to `hotlayers.onnx`, for as long as an export traces them."""

from typing import Any

import torch


def translations() -> Any:
    """The module whose functions add ONNX nodes in place of running an operator."""
    from hotlayers.onnx import _translations

    return _translations


def is_exporting() -> bool:
    return torch.compiler.is_exporting() and bool(translations().is_in_onnx_export())


def is_exporting_to_any_format() -> bool:
    return torch.compiler.is_exporting() and bool(translations().is_in_any_export())
