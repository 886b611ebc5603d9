"""The benchmarks of LayerNorm and RMSNorm, beside torch and a copy of as many bytes."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hotlayers import nn
from hotlayers._cli.bench.cases import FLOOR, Call, Case, cold_time, compiled, host_time, in_turn
from hotlayers._cli.workloads.reference import relative_error

SHAPES = [
    (262144, 64),
    (65536, 384),
    (32768, 768),
    (32768, 1000),
    (16384, 4096),
    (8192, 8192),
    (4096, 16384),
    (1024, 65536),
]
UNALIGNED = [(262144, 67), (65536, 383), (32768, 1001), (16384, 4097)]
SMALL = (64, 4096)
TINY = (8, 256)
CHAIN = 24
PASSES = {"forward": False, "forward and backward": True}


def prepare(
    device: torch.device, layer: str, shape: tuple[int, int], training: bool, library: str
) -> Call:
    make = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    if library == FLOOR:
        return in_turn(
            lambda x, dy: (x + 1, x + dy if training else None), lambda: (make(shape), make(shape))
        )

    reference = getattr(torch.nn, layer)(shape[1], eps=1e-5, device=device, dtype=torch.float64)
    norm = getattr(nn if library == "hotlayers" else torch.nn, layer)(shape[1], eps=1e-5)
    norm.to(device, torch.bfloat16).requires_grad_(training)
    norm.load_state_dict({name: make(shape[1]) for name in norm.state_dict()})
    reference.load_state_dict(norm.state_dict())
    x = make(8, shape[1])
    if not (error := relative_error(norm(x), reference(x.double()))) < 1e-2:
        raise ValueError(f"{library} differs from the reference by {error:.1e}")

    parameters = list(norm.parameters())
    forward = compiled(norm) if library == "torch.compile" else norm

    def call(x: torch.Tensor, dy: torch.Tensor) -> Any:
        y = forward(x)
        return (y.detach(), torch.autograd.grad(y, [x, *parameters], dy)) if training else y

    return in_turn(call, lambda: (make(shape, requires_grad=training), make(shape)))


def prepare_chain(device: torch.device, layer: str, library: str) -> Call:
    """A backward pass has a fixed cost, which a chain of norms shares out as a model does."""
    kind = getattr(nn if library == "hotlayers" else torch.nn, layer)
    chain = torch.nn.Sequential(*[kind(TINY[1]) for _ in range(CHAIN)]).to(device, torch.bfloat16)
    x, dy = torch.randn(2, *TINY, device=device, dtype=torch.bfloat16)
    inputs = [x.requires_grad_(), *chain.parameters()]
    return lambda: torch.autograd.grad(chain(x), inputs, dy)


def host_time_of_each(device: torch.device, call: Call) -> float:
    return host_time(device, call) / CHAIN


def cases(device: torch.device, scans: Path | None) -> Iterator[Case]:
    libraries = ["hotlayers", "torch", *(["torch.compile"] if device.type == "cuda" else []), FLOOR]
    layers = list(itertools.product(["LayerNorm", "RMSNorm"], PASSES.items()))
    for (layer, (what, training)), shape in itertools.product(layers, SHAPES):
        call = functools.partial(prepare, device, layer, shape, training)
        yield Case(f"{layer}, {what}", "{} x {}".format(*shape), libraries, call, cold_time)
    for (what, training), shape in itertools.product(PASSES.items(), UNALIGNED):
        call = functools.partial(prepare, device, "LayerNorm", shape, training)
        name = "{} x {}".format(*shape)
        yield Case(f"Unaligned rows, {what}", name, [*libraries[:2], FLOOR], call, cold_time)
    for layer, (what, training) in layers:
        call = functools.partial(prepare, device, layer, SMALL, training)
        yield Case(
            "Norms of {} x {}".format(*SMALL), f"{layer}, {what}", libraries, call, cold_time
        )
        call = functools.partial(prepare, device, layer, TINY, training)
        yield Case("Norms, host time", f"{layer}, {what}", libraries[:2], call, host_time)
        if training:
            call = functools.partial(prepare_chain, device, layer)
            name = f"{layer}, {what}, each of {CHAIN} in a row"
            yield Case("Norms, host time", name, libraries[:2], call, host_time_of_each)
