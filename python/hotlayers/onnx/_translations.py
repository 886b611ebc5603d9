"""What the operators call during an export. It is imported late, as its decorator takes seconds."""

import torch

from hotlayers.onnx._norm import normalize
from hotlayers.onnx._recurrent import recur
from hotlayers.onnx._sparse import (
    convolve,
    global_pool,
    output_indices,
    pool,
    refuse,
    sparse_map,
    to_dense,
)
from hotlayers.onnx._stack import stack

__all__ = [
    "convolve",
    "global_pool",
    "is_in_onnx_export",
    "normalize",
    "output_indices",
    "pool",
    "recur",
    "refuse",
    "sparse_map",
    "stack",
    "to_dense",
]


@torch.compiler.assume_constant_result
def is_in_onnx_export() -> bool:
    """The exporter's second try traces with Dynamo, which takes torch's function for False."""
    return torch.onnx.is_in_onnx_export()


@torch.compiler.assume_constant_result
def is_in_any_export() -> bool:
    """Older versions of Dynamo take torch's function for True, under `torch.compile` too."""
    return torch.compiler.is_exporting()
