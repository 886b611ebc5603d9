"""Loads the compiled operators."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hotlayers._settings import settings

LIBRARY = Path(__file__).parent / "lib" / "libhotlayers_torch.so"
torch.ops.load_library(str(LIBRARY))

_REFUSAL = "invalid argument: "


class _Operators:
    """`torch.ops.hotlayers`, with refusals raised as ValueError."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operator = getattr(torch.ops.hotlayers, name).default

        def call(*args: object) -> Any:
            try:
                return operator(*args)
            except RuntimeError as error:
                if str(error).startswith(_REFUSAL):
                    raise ValueError(str(error).removeprefix(_REFUSAL)) from None
                raise

        setattr(self, name, call)
        return call


ops = _Operators()


def flags(dtype: torch.dtype) -> int:
    """The options of a call, as the bits that bindings/torch/views.cpp reads."""
    tf32 = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return tf32 | settings.portable << 1 | settings.autotune << 2
