"""The benchmarks of stack, beside torch and a copy of as many bytes."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from hotlayers import functional
from hotlayers._cli.bench.cases import FLOOR, Call, Case, cold_time, compiled, host_time, in_turn


class Shape(NamedTuple):
    inputs: int
    each: tuple[int, ...]
    dim: int

    def __str__(self) -> str:
        return f"{self.inputs} of {list(self.each)}, dim {self.dim}"


SHAPES = [
    Shape(12, (32, 512, 512), 1),
    Shape(4, (4096, 4096), 0),
    Shape(2, (4096, 4096), 2),
    Shape(3, (64, 512, 512), 3),
    Shape(8, (1048576, 3), 1),
    Shape(1000, (32, 256), 0),
    Shape(1000, (32, 256), 2),
]
MOST_COMPILED_INPUTS = 32
"""torch.compile generates code for each input."""


def prepare(device: torch.device, shape: Shape, library: str) -> Call:
    make = functools.partial(torch.randn, device=device, dtype=torch.float16)
    if library == FLOOR:
        return in_turn(lambda x: x + 1, lambda: [make(shape.inputs, *shape.each)])
    stack: Callable[..., torch.Tensor] = functional.stack if library == "hotlayers" else torch.stack

    def call(*tensors: torch.Tensor) -> torch.Tensor:
        return stack(tensors, shape.dim)

    def make_inputs() -> list[torch.Tensor]:
        return [make(shape.each) for _ in range(shape.inputs)]

    if not torch.equal(call(*(inputs := make_inputs())), torch.stack(inputs, shape.dim)):
        raise ValueError(f"{library} differs from the reference")
    return in_turn(compiled(call) if library == "torch.compile" else call, make_inputs)


def cases(device: torch.device, scans: Path | None) -> Iterator[Case]:
    for shape in SHAPES:
        compiles = device.type == "cuda" and shape.inputs <= MOST_COMPILED_INPUTS
        libraries = ["hotlayers", "torch", *(["torch.compile"] if compiles else []), FLOOR]
        call = functools.partial(prepare, device, shape)
        yield Case("Stack", str(shape), libraries, call, cold_time)
    for shape in (Shape(4, (8, 256), 1), Shape(100, (8, 256), 1)):
        call = functools.partial(prepare, device, shape)
        yield Case("Stack, host time", str(shape), ["hotlayers", "torch"], call, host_time)
