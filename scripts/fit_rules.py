"""Measures the figures of python/hotlayers/_accelerate/rules on this GPU, in half a minute.

It needs torchvision and scipy. Run it after a change to a convolution's kernels or its Python.
"""

import argparse
import copy
import functools
import itertools
import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torchvision
from torch import Tensor, nn

import hotlayers
from hotlayers._accelerate.rules import Conv, conv_terms
from hotlayers._cli.bench.interleaved import interleaved_times
from hotlayers._cli.devices import timed
from hotlayers.nn import ConvBatchNorm2d

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
TYPES = {"tf32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PHASES = {"inference": False, "training": True}
KERNELS = [
    *itertools.product(FORMATS, TYPES),
    *[("portable", "tf32"), ("portable", "bfloat16"), ("hopper", "bfloat16")],
]
# Each model's name, batch and image size, and how many of its layers to take.
MODELS = [
    *[("resnet50", batch, 224, 16) for batch in (1, 16, 128)],
    *[("resnet18", 64, 224, 8), ("resnet18", 512, 32, 5), ("resnext50_32x4d", 128, 224, 7)],
    *[("mobilenet_v3_large", 256, 224, 20), ("mobilenet_v2", 32, 224, 8)],
    *[("shufflenet_v2_x1_0", 128, 224, 7), ("inception_v3", 64, 299, 18), ("vgg11_bn", 2, 512, 5)],
    *[("densenet121", 64, 224, 6), ("deeplabv3_resnet50", 8, 512, 18)],
]
OPTIONS = {
    "deeplabv3_resnet50": {"weights_backbone": None},
    "inception_v3": {"init_weights": False},
}


class Layer(NamedTuple):
    conv: Callable[[], nn.Conv2d]
    input: torch.Size
    output: torch.Size
    problem: Conv


def layers_of(name: str, batch: int, side: int) -> list[Layer]:
    found: dict[object, Layer] = {}

    def record(conv: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> None:
        channels = (conv.in_channels, conv.out_channels)
        window = (conv.kernel_size, conv.stride, conv.padding, conv.dilation)
        make = functools.partial(nn.Conv2d, *channels, *window, bias=False, device=DEVICE)
        sizes = (np.prod(conv.kernel_size), np.prod(conv.stride))
        adds, relu = random.choice([(False, False), (False, True), (False, True), (True, True)])
        problem = Conv(batch, output[:, 0].numel(), *channels, *map(int, sizes), adds, relu)
        found[problem[:6]] = Layer(make, inputs[0].shape, output.shape, problem)

    with torch.device("meta"):
        model = torchvision.models.get_model(name, **OPTIONS.get(name, {})).eval()
        for module in model.modules():
            if isinstance(module, nn.Conv2d) and module.groups == 1:
                module.register_forward_hook(record)
        model(torch.empty(batch, 3, side, side))
    return list(found.values())


def stepper(
    model: nn.Module, inputs: list[Tensor], cast: torch.dtype, training: bool
) -> Callable[[], None]:
    """An image needs no gradient."""
    wanted = [each.requires_grad_() for each in inputs if each.shape[1] > 3]
    wanted += model.parameters()

    def forward() -> Tensor:
        autocast = torch.autocast(DEVICE.type, torch.bfloat16 if is_wide else cast, not is_wide)
        with torch.set_grad_enabled(training), autocast:
            return model(*inputs)

    is_wide = cast is torch.float32
    gradient = torch.ones_like(forward())

    def step() -> None:
        output = forward()
        if training:
            torch.autograd.grad(output, wanted, gradient)

    return step


def device_time(step: Callable[[], None], host_time: int) -> float:
    """The step is queued behind a kernel that sleeps, so that the host leaves no gaps in it."""
    step()
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(2)]
    for start, end in pairs:
        torch.cuda._sleep(2000 * host_time)
        start.record()
        step()
        end.record()
    torch.cuda.synchronize()
    return 1000 * min(start.elapsed_time(end) for start, end in pairs)


class Unfused(ConvBatchNorm2d):
    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        output = self.bn(self.conv(input))
        output = output if residual is None else output.add_(residual)
        return output.relu_() if self.relu else output


def time_layer(layer: Layer) -> Iterator[tuple[tuple[str, str, str], float]]:
    conv, norm = layer.conv(), nn.BatchNorm2d(layer.problem.outputs, device=DEVICE)
    for kernels, precision in KERNELS:
        hotlayers.settings.portable = kernels == "portable"
        format, dtype = FORMATS.get(kernels, torch.channels_last), TYPES[precision]
        unit = (Unfused if kernels in FORMATS else ConvBatchNorm2d)(conv, norm, layer.problem.relu)
        inputs = [
            torch.empty(shape, device=DEVICE, dtype=dtype, memory_format=format).normal_()
            for shape in (layer.input, layer.output)[: 1 + layer.problem.adds]
        ]
        for phase, training in PHASES.items():
            step = stepper(unit.to(memory_format=format).train(training), inputs, dtype, training)
            yield (phase, kernels, precision), device_time(step, 1500 if training else 350)
    hotlayers.settings.portable = False


def print_weights(times: dict[tuple[str, str, str], list[tuple[Conv, float]]]) -> None:
    """By least squares of the relative error, with no weight below zero."""
    from scipy.optimize import nnls  # Late, so that a machine without it can still measure.

    for key, rows in sorted(times.items()):
        terms = np.array([conv_terms(conv) for conv, _ in rows], dtype=float)
        measured = np.array([time for _, time in rows])
        scale = 1 / (measured + 30)  # The host hides the errors of the smallest layers.
        weights, _ = nnls(terms * scale[:, None], measured * scale)
        error = np.median(np.abs(terms @ weights / measured - 1))
        figures = ", ".join(f"{float(f'{each:.2g}'):g}" for each in weights.round(2))
        print(f"{key}:  # The median error is {error:.0%}.\n    ({figures}),")


def print_host_times() -> None:
    """Of ten tiny layers in a row."""

    def pair(groups: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(64, 64, 1, groups=groups, bias=False), nn.BatchNorm2d(64)]

    blocks = {
        "conv alone": lambda: pair()[:1],
        "norm alone, as after torch's conv": lambda: pair()[1:],
        "conv": pair,
        "conv and ReLU": lambda: [*pair(), nn.ReLU(inplace=True)],
        "lone conv and Tanh": lambda: [*pair(), nn.Tanh()],
        "grouped conv and SiLU": lambda: [*pair(groups=64), nn.SiLU(inplace=True)],
        "LayerNorm": lambda: [nn.LayerNorm(8)],
        "RMSNorm": lambda: [nn.RMSNorm(8)],
    }
    hotlayers.settings.force = True
    for (name, block), (phase, training) in itertools.product(blocks.items(), PHASES.items()):
        calls = {}
        for layout, format in FORMATS.items() if "conv" in name else [("", FORMATS["nchw"])]:
            stock = nn.Sequential(*(layer for _ in range(10) for layer in block())).train(training)
            stock.to(DEVICE, memory_format=format)
            input = torch.randn(2, 64, 8, 8, device=DEVICE).contiguous(memory_format=format)
            models = {"torch": stock, "ours": hotlayers.accelerate(copy.deepcopy(stock))}
            for (side, model), precision in itertools.product(models.items(), list(TYPES)[:2]):
                step = stepper(model, [input], TYPES[precision], training)
                calls[f"{side} {layout} {precision}"] = step
        times = interleaved_times(lambda call: timed(DEVICE, call)[1], calls)
        print(
            f"{name}, {phase}:", ", ".join(f"{key} {time / 10:.0f}" for key, time in times.items())
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "times", type=Path, help="a file for the layers' times, reused if it exists"
    )
    path = parser.parse_args().times
    if not path.exists():
        print_host_times()
        random.seed(0)
        rows = []
        for *model, count in MODELS:
            layers = layers_of(*model)
            for layer in random.sample(layers, min(count, len(layers))):
                rows += [(key, layer.problem, time) for key, time in time_layer(layer)]
        path.write_text(json.dumps(rows))
    times = defaultdict(list)
    for key, conv, time in json.loads(path.read_text()):
        times[tuple(key)].append((Conv(*conv), time))
    print_weights(times)


if __name__ == "__main__":
    main()
