"""Runs a file of `save_network`'s through the C++ API."""

import ctypes
import math
import os
from typing import NamedTuple

import torch
from plugin_runtime import Array, runners

# In the order of hotlayers::DType.
DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int32,
    torch.int64,
    torch.bool,
    torch.uint8,
]
MOST_ELEMENTS = 2**27
"""Of a result or the workspace, which a damaged file can make as large as it likes."""

Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(Array), ctypes.c_int)


class _Call(ctypes.Structure):
    _fields_ = (
        ("path", ctypes.c_char_p),
        ("features", Array),
        ("indices", Array),
        ("max_rows", ctypes.c_int64),
        ("grids", Array),
        ("on_gpu", ctypes.c_bool),
        ("allocate", Allocate),
    )


class Ran(NamedTuple):
    results: dict
    """Sparse ones have only their rows in use."""
    indices: dict
    """Of each sparse result."""
    statuses: torch.Tensor


def _array(shape, dtype=torch.int32, data=None):
    return Array(data, DTYPES.index(dtype), len(shape), (ctypes.c_int64 * len(shape))(*shape))


def run_network(path, features, indices, max_rows=4000, grids=()):
    """`grids` is the batch size and then the spatial shape, if they are not the file's."""
    tensors, levels = {}, {}

    @Allocate
    def allocate(name, described, level):
        array, name = described[0], name.decode(errors="replace")
        shape = array.shape[: array.rank]
        # The limit is for damaged files. On a GPU, a sound one's packed weights may pass it.
        if not (array.data or features.is_cuda) and math.prod(shape) > MOST_ELEMENTS:
            return None
        tensor = torch.empty(shape, dtype=DTYPES[array.dtype])
        if array.data:
            ctypes.memmove(tensor.data_ptr(), array.data, tensor.nbytes)
        tensors[name], levels[name] = tensor.to(features.device), level
        return tensors[name].data_ptr()

    inputs = features.contiguous(), indices.contiguous()
    arrays = (_array(each.shape, each.dtype, each.data_ptr()) for each in inputs)
    call = _Call(os.fsencode(path), *arrays, max_rows, _array(grids), features.is_cuda, allocate)
    if error := runners().run_network(ctypes.byref(call)):
        raise ValueError(error.decode(errors="replace"))

    statuses = tensors["#statuses"].cpu()
    for name, level in levels.items():
        if level > 0:
            tensors[name] = tensors[name][: statuses[level, 0]]
    results = {name: each for name, each in tensors.items() if not name.startswith("#")}
    sites = {
        name: tensors.get(f"#{levels[name]}", indices) for name in results if levels[name] >= 0
    }
    return Ran(results, sites, statuses)
