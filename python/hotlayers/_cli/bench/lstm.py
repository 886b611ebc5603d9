"""The benchmarks of the LSTM, beside torch.nn.LSTM: cuDNN on a GPU, and oneDNN on the CPU."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hotlayers import nn
from hotlayers._cli.bench.cases import Call, Case, Measure, graph_time, peak_memory, wall_time
from hotlayers._workloads.reference import relative_error


class Shape(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int
    bidirectional: bool


SHAPES = {
    "stream": Shape(1000, 1, 128, 128, 2, False),
    "tts": Shape(256, 1, 640, 256, 1, True),
    "diarize": Shape(589, 32, 60, 128, 4, True),
    "ocr": Shape(150, 32, 256, 256, 2, True),
    "hydro": Shape(365, 256, 32, 128, 1, False),
    "codec": Shape(750, 16, 512, 512, 2, False),
    "basecall": Shape(1000, 512, 384, 384, 1, False),
    "dprnn": Shape(250, 256, 64, 128, 1, True),
    "bsrnn": Shape(201, 136, 196, 392, 1, True),
    "rnnt": Shape(256, 32, 1024, 1024, 2, False),
}
MODULES: dict[str, Any] = {"hotlayers": nn.LSTM, "torch": torch.nn.LSTM}
TYPES = {
    "float16": (torch.float16, 3e-3),
    "bfloat16": (torch.bfloat16, 2.5e-2),
    "TF32": (torch.float32, 3e-3),
    "float32": (torch.float32, 1e-5),
}
"""Each with the error that is allowed in the output."""


def prepare(device: torch.device, shape: Shape, kind: str, training: bool, library: str) -> Call:
    """Training is the forward pass, and the gradients of the input and of every weight."""
    dtype, tolerance = TYPES[kind]
    torch.backends.cudnn.rnn.fp32_precision = "tf32" if kind == "TF32" else "ieee"  # type: ignore[attr-defined]

    def make(name: str, dtype: torch.dtype) -> Any:
        sizes = (shape.inputs, shape.hidden, shape.layers)
        return MODULES[name](*sizes, bidirectional=shape.bidirectional, device=device, dtype=dtype)

    torch.manual_seed(0)
    lstm = make(library, dtype).train(training)
    x = torch.randn(shape[:3], device=device, dtype=dtype, requires_grad=training)

    def infer() -> Any:
        with torch.no_grad():
            return lstm(x)[0]

    output = infer()
    if library == "hotlayers":
        reference = make("torch", torch.float64).requires_grad_(False)
        reference.load_state_dict(lstm.state_dict())
        expected = reference(x.detach()[:, -1:].double())[0]
        if not (error := relative_error(output[:, -1:], expected)) < tolerance:
            raise ValueError(f"{library} differs from the reference by {error:.1e}")
    if not training:
        return infer
    output_grad = torch.randn_like(output)
    return lambda: torch.autograd.grad(lstm(x)[0], [x, *lstm.parameters()], output_grad)


def cases(device: torch.device, scans: Path | None) -> Iterator[Case]:
    groups: list[tuple[str, str, Measure]] = [
        ("inference", "float32", wall_time),
        ("training", "float32", wall_time),
    ]
    if device.type == "cuda":
        groups = [("inference", kind, graph_time) for kind in TYPES]
        groups += [("training", kind, wall_time) for kind in ("float16", "bfloat16")]
        groups += [("peak training memory", "float16", peak_memory)]
    for (what, kind, measure), (name, shape) in itertools.product(groups, SHAPES.items()):
        call = functools.partial(prepare, device, shape, kind, what != "inference")
        unit = "MiB" if measure is peak_memory else "µs"
        yield Case(f"LSTM, {what}, {kind}", name, list(MODULES), call, measure, unit=unit)
