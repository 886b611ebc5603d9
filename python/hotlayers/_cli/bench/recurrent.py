"""The benchmarks of the LSTM and the GRU, beside torch's, which are cuDNN's on a GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from hotlayers import nn
from hotlayers._cli.bench.cases import Call, Case, Measure, graph_time, peak_memory, wall_time
from hotlayers._cli.workloads.reference import relative_error


class Shape(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int
    bidirectional: bool
    layer: str = "LSTM"
    projection: int = 0
    feed: str = "whole"
    """Or as a `stream` of one step a call, or `packed`, where sequence i has steps / i^0.6."""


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
GRU_SHAPES = {
    "denoise": Shape(1000, 1, 256, 256, 2, False, "GRU"),
    "filter": Shape(300, 64, 256, 256, 3, False, "GRU"),
    "events": Shape(156, 48, 128, 128, 2, True, "GRU"),
    "bands": Shape(250, 1056, 16, 16, 1, False, "GRU"),
    "pitch": Shape(1024, 8, 384, 256, 1, True, "GRU"),
    "vocoder": Shape(1000, 32, 512, 512, 1, False, "GRU"),
    "policy": Shape(128, 512, 512, 512, 1, False, "GRU"),
    "forecast": Shape(168, 256, 32, 64, 2, False, "GRU"),
}
PROJECTED_SHAPES = {
    "speaker": Shape(128, 32, 80, 768, 3, False, projection=256),
    "acoustic": Shape(200, 32, 640, 2048, 2, False, projection=640),
}
NARROW_SHAPES = {name: GRU_SHAPES[name]._replace(layer="LSTM") for name in ("bands", "forecast")}
STREAM_SHAPES = {
    "vad": Shape(16, 1, 128, 128, 1, False, feed="stream"),
    "decoder": Shape(16, 16, 640, 640, 2, False, feed="stream"),
    "beam": Shape(16, 256, 1024, 1024, 2, False, feed="stream"),
}
PACKED_SHAPES = {"tagger": Shape(200, 256, 300, 512, 2, True, feed="packed")}
PADDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "full": torch.ones_like,
    "even": lambda i: i / len(i),
    "skewed": lambda i: i**-0.6,
}
"""The share of the steps that sequence i has, counted from 1."""
MODULES = {"hotlayers": nn, "torch": torch.nn}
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
        options = {"proj_size": shape.projection} if shape.projection else {}
        layer = getattr(MODULES[name], shape.layer)
        return layer(
            *sizes, bidirectional=shape.bidirectional, device=device, dtype=dtype, **options
        )

    torch.manual_seed(0)
    module = make(library, dtype).train(training)
    padded = torch.randn(shape[:3], device=device, dtype=dtype)
    x, run = _feed(shape, padded)
    x.requires_grad_(training)

    def infer() -> Any:
        with torch.no_grad():
            return run(module, x)

    output = infer()
    if library == "hotlayers":
        reference = make("torch", torch.float64).requires_grad_(False)
        reference.load_state_dict(module.state_dict())
        if shape.feed == "packed":
            checked, expected = output, run(reference, x.detach().double())
        else:
            expected = reference(x.detach()[:, -1:].double())[0][-len(output) :]
            checked = output[:, -1:]
        if not (error := relative_error(checked, expected)) < tolerance:
            raise ValueError(f"{library} differs from the reference by {error:.1e}")
    if not training:
        return infer
    torch.manual_seed(1)  # Only our side has drawn a reference's weights.
    output_grad = torch.randn_like(output)
    return lambda: torch.autograd.grad(run(module, x), [x, *module.parameters()], output_grad)


def prepare_padded(
    device: torch.device, shape: Shape, padding: str, training: bool, library: str
) -> Call:
    """Our LSTM with its lengths on the device, or for `host lengths` on the host."""
    torch.manual_seed(0)
    dtype, tolerance = TYPES["float16"]
    layer = nn.LSTM(*shape[2:5], bidirectional=shape.bidirectional, device=device, dtype=dtype)
    x = torch.randn(shape[:3], device=device, dtype=dtype, requires_grad=True)
    shares = PADDINGS[padding](torch.randperm(shape.batch) + 1.0)
    on_host = (shape.steps * shares).long().clamp(min=1)
    lengths = on_host.to(device) if library == "hotlayers" else on_host
    with torch.no_grad():
        expected = layer(x, lengths=on_host)[0]
    output_grad = torch.randn_like(expected)

    def run() -> Any:
        with torch.set_grad_enabled(training):
            output = layer(x, lengths=lengths)[0]
        if training:
            torch.autograd.grad(output, [x, *layer.parameters()], output_grad)
        return output.detach()

    # An eager call would read the lengths back.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = run()
    graph.replay()
    if not (error := relative_error(output, expected)) < tolerance:
        raise ValueError(f"{library} differs from the reference by {error:.1e}")
    return run


def _feed(shape: Shape, padded: Tensor) -> tuple[Tensor, Callable[[Any, Tensor], Any]]:
    """The input, and what runs a layer on it. A stream gives its last step's output alone."""
    if shape.feed == "packed":
        lengths = [max(int(shape.steps / i**0.6), 1) for i in range(1, shape.batch + 1)]
        packed = pack_padded_sequence(padded, lengths)
        return packed.data, lambda layer, x: layer(packed._replace(data=x))[0].data
    return padded, _stream if shape.feed == "stream" else lambda layer, x: layer(x)[0]


def _stream(layer: Any, x: Tensor) -> Any:
    state = None
    for step in x.split(1):
        output, state = layer(step, state)
    return output


Group = tuple[str, str, Measure]
_ON_CPU: list[Group] = [("inference", "float32", wall_time), ("training", "float32", wall_time)]
_MEMORY: Group = ("peak training memory", "float16", peak_memory)
_INFERENCE: list[Group] = [("inference", kind, wall_time) for kind in ("float16", "TF32")]
_TRAINING: list[Group] = [("training", kind, wall_time) for kind in ("float16", "TF32")]


def lstm_cases(device: torch.device, scans: Path | None) -> Iterator[Case]:
    groups: list[Group] = [("inference", kind, graph_time) for kind in TYPES]
    groups += [("training", kind, wall_time) for kind in ("float16", "bfloat16")]
    yield from _cases(device, "LSTM", SHAPES, [*groups, _MEMORY])
    everything = [*_INFERENCE, *_TRAINING, _MEMORY]
    yield from _cases(device, "Projected LSTM", PROJECTED_SHAPES, everything)
    yield from _cases(device, "Narrow LSTM", NARROW_SHAPES, _TRAINING)
    yield from _cases(device, "Streamed LSTM", STREAM_SHAPES, _INFERENCE)
    yield from _cases(device, "Packed LSTM", PACKED_SHAPES, everything)
    if device.type != "cuda":
        return
    for what, padding in itertools.product(("inference", "training"), PADDINGS):
        shape, training = PACKED_SHAPES["tagger"], what == "training"
        call = functools.partial(prepare_padded, device, shape, padding, training)
        title = f"Padded LSTM, {what}, float16"
        yield Case(title, padding, ["hotlayers", "host lengths"], call, graph_time)


def gru_cases(device: torch.device, scans: Path | None) -> Iterator[Case]:
    return _cases(device, "GRU", GRU_SHAPES, [*_INFERENCE, *_TRAINING, _MEMORY])


def _cases(
    device: torch.device, title: str, shapes: dict[str, Shape], groups: list[Group]
) -> Iterator[Case]:
    if device.type != "cuda":
        groups = [each for each in _ON_CPU if any(each[0] == group[0] for group in groups)]
    for (what, kind, measure), (name, shape) in itertools.product(groups, shapes.items()):
        call = functools.partial(prepare, device, shape, kind, what != "inference")
        unit = "MiB" if measure is peak_memory else "µs"
        yield Case(f"{title}, {what}, {kind}", name, list(MODULES), call, measure, unit=unit)
