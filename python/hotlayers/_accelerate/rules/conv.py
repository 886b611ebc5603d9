"""The rules for a convolution with its batch norm, and for a batch norm alone."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from hotlayers._accelerate.rules.costs import (
    COPY_HOST,
    MARGIN,
    Card,
    Cost,
    Mode,
    Precision,
    phase_of,
)


class Conv(NamedTuple):
    """A convolution with its batch norm, add and ReLU."""

    images: int
    pixels: float
    """The output's pixels, in the whole batch."""
    inputs: int
    outputs: int
    taps: int = 1
    shrink: int = 1
    """The product of the strides."""
    adds: bool = False
    relu: bool = False
    is_entry: bool = False
    """Its input comes from a layer that we do not fuse, in the model's own memory format."""
    adds_from_outside: bool = False
    """So does its residual."""
    is_exit: bool = False
    """Such a layer reads its output."""
    continues: bool = False
    """It is in one chain with the layer before it, and so may share its call."""
    activates: bool = False
    """It has an activation other than ReLU."""
    groups: int = 1


class Carrier(NamedTuple):
    """A layer between fused ones, which runs in whichever format they do."""

    kind: Literal["conv", "norm", "pass"]
    """A convolution of torch's alone, a batch norm alone, or any other pass over memory."""
    shape: Conv


def conv_terms(conv: Conv) -> tuple[float, ...]:
    """A device time is the sum of these, each times its weight in the tables."""
    pixels, is_stem = conv.pixels / 1e6, conv.inputs < 8
    read, written = pixels * conv.shrink * conv.inputs, pixels * conv.outputs
    depth = conv.taps * conv.inputs // conv.groups
    padded_depth = _tiled(depth) if is_stem else conv.taps * _tiled(conv.inputs // conv.groups)
    return (
        1,  # The launches.
        read,
        written,
        written * (conv.relu + conv.activates + 1.5 * conv.adds),  # The passes after the norm.
        pixels * padded_depth * _tiled(conv.outputs) / 1e3,  # The products, in whole tiles.
        depth / 1e3,  # A small layer waits for one tile's products.
        (read + written) * (conv.taps > 1 or conv.shrink > 1),  # cuDNN transposes these.
        pixels,  # A narrow norm leaves multiprocessors idle.
        min(conv.images * conv.outputs / 1e6, written / 49),  # Small planes waste most of a block.
        pixels * is_stem,  # A few channels are first gathered into wider rows.
        pixels * is_stem * conv.taps,
        pixels * (conv.taps > 1 and conv.outputs <= 32),  # Narrow windows are bound by their loads.
        read * (conv.inputs % 8 > 0 and not is_stem) + written * (conv.outputs % 8 > 0),  # Padding.
    )


def _tiled(channels: int) -> int:
    return math.ceil(channels / 64) * 64


# fmt: off
_CONV_WEIGHTS: dict[tuple[str, str, str], tuple[float, ...]] = {
    ("inference", "hopper", "bfloat16"):  # The median error is 9%.
        (12, 0.12, 0.31, 0.35, 2.1, 2.8, 0, 62, 7.7, 6.5, 1.7, 72, 5.9),
    ("inference", "nchw", "bfloat16"):  # The median error is 10%.
        (17, 0.29, 2.6, 1.4, 2.8, 4.6, 1.7, 17, 610, 0, 10, 0, 0),
    ("inference", "nchw", "float16"):  # The median error is 10%.
        (13, 0.2, 2.4, 1.3, 2.8, 4.8, 1.7, 32, 620, 0, 4.5, 0, 0),
    ("inference", "nchw", "tf32"):  # The median error is 11%.
        (11, 0.81, 3.6, 2.7, 5.5, 6, 2, 8.7, 490, 0, 8.5, 0, 0),
    ("inference", "nhwc", "bfloat16"):  # The median error is 6%.
        (15, 0.16, 2.1, 1.3, 2.3, 2.6, 0.05, 74, 0, 0, 11, 1.6, 0.48),
    ("inference", "nhwc", "float16"):  # The median error is 13%.
        (16, 0.12, 3, 1.4, 3.1, 1.2, 0, 28, 0, 0, 3, 0, 0.08),
    ("inference", "nhwc", "tf32"):  # The median error is 12%.
        (14, 0.51, 4.2, 2.8, 5.1, 1.6, 0, 31, 0, 0, 7.3, 0, 0.17),
    ("inference", "portable", "bfloat16"):  # The median error is 7%.
        (15, 0.35, 1.1, 0.41, 5.3, 8.7, 0, 0, 24, 140, 0.98, 0, 5.9),
    ("inference", "portable", "tf32"):  # The median error is 9%.
        (11, 1.1, 1.8, 0.35, 10, 30, 0, 0, 82, 150, 3.1, 0, 10),
    ("training", "hopper", "bfloat16"):  # The median error is 7%.
        (36, 0.88, 4.3, 0.77, 7.3, 8.2, 0.49, 66, 44, 120, 5.7, 310, 16),
    ("training", "nchw", "bfloat16"):  # The median error is 9%.
        (40, 1, 6.8, 2, 7.7, 16, 5.2, 2500, 1600, 0, 17, 0, 0),
    ("training", "nchw", "float16"):  # The median error is 11%.
        (31, 0.64, 4.5, 1.9, 7.1, 18, 5.3, 1900, 1000, 32, 12, 140, 0),
    ("training", "nchw", "tf32"):  # The median error is 8%.
        (32, 2.9, 8.8, 4.5, 22, 17, 7.8, 1800, 1100, 0, 10, 0, 0),
    ("training", "nhwc", "bfloat16"):  # The median error is 5%.
        (51, 0.76, 9.7, 2.4, 7.8, 5.5, 0.74, 230, 0, 0, 15, 13, 2.2),
    ("training", "nhwc", "float16"):  # The median error is 7%.
        (41, 0.74, 7.4, 2.2, 7.8, 5, 0.51, 140, 0, 0, 1.6, 0, 6.5),
    ("training", "nhwc", "tf32"):  # The median error is 7%.
        (39, 2, 14, 4.2, 20, 7.3, 0.43, 120, 0, 0, 11, 0, 9),
    ("training", "portable", "bfloat16"):  # The median error is 6%.
        (56, 2.2, 7.4, 0.71, 18, 19, 0.47, 25, 140, 440, 0, 0, 17),
    ("training", "portable", "tf32"):  # The median error is 8%.
        (41, 3.6, 13, 1.2, 41, 53, 0.98, 0, 470, 480, 2.9, 0, 22),
}
# fmt: on
_DEPTHWISE_WEIGHTS = {
    ("inference", "nchw"): (0, 0, 6.2, 0.44),
    ("inference", "nhwc"): (0, 0, 1.9, 0.16),
    ("training", "nchw"): (14, 0.3, 6.2, 2.7),
    ("training", "nhwc"): (0, 0.34, 1.9, 0.6),
}
"""For a million inputs, the same times the taps, a million outputs, and the same times the taps.

They are from profiles of MobileNetV3, EfficientNet and ConvNeXt in bfloat16.
"""
_TORCH_CONV_HOST = {"inference": 22, "training": 85}
_TORCH_CAST_HOST = {"inference": 17, "training": 52}
"""Autocast casts the weight, which our kernels round as they read it."""
_TORCH_PASS_HOST = {"inference": 11, "training": 40}
"""The host time of an add or a ReLU."""
_OUR_CONV_HOST = {"inference": 38, "training": 262}
_OUR_CALL_HOST = {"inference": 10, "training": 50}
"""Once for fused layers in a row."""
_SLOW_HOST = 1.7
"""A slow host with the same card takes this many times as long."""
_LEAST_SLOW_GAIN = {"inference": 1.03, "training": 0.97}
"""On such a host. In training, the rest of a step gives the host more time to catch up."""
_TORCH_TRANSPOSE, _OUR_TRANSPOSE = 7.0, 4.0
"""The time to change the memory format of a million elements, whose size hardly matters."""
_FROZEN_NHWC_SLOWDOWN = 1.8
"""torch has no fast channels-last gradient for a norm on its running averages."""
LEAST_RESIZED_ELEMENTS = 2**18
"""From one pixel. torch's NCHW gradient took 2 µs for each thousand, at 63 by 63 pixels."""
_LEAST_GAIN = {"nhwc": 1.05, "nchw": 1.1}
"""The key is the model's own format. NCHW needs more, as the cost of leaving it is less certain."""


class Depthwise(NamedTuple):
    inputs: int
    outputs: int
    side: int
    is_dilated: bool


def suits_channels_last(conv: Depthwise, is_wide_training: bool) -> bool:
    """cuDNN is slow for a dilated window, and to train a large one in float32.

    It has not been timed for an odd or a changing number of channels.
    """
    is_timed = conv.inputs == conv.outputs and conv.inputs % 2 == 0
    return is_timed and not conv.is_dilated and (conv.side <= 5 or not is_wide_training)


def choose_convs(
    convs: Sequence[Conv],
    mode: Mode,
    card: Card,
    is_channels_last: bool,
    carriers: Sequence[Carrier] = (),
) -> tuple[bool, ...] | None:
    """For layers that pass their outputs to each other, and so share one memory format.

    Returns whether each takes our kernels, and all of them then run channels-last. None leaves
    them all to the model's own code, in its own format.
    """
    if mode.precision in ("float32", "float64"):
        return None
    phase, format = phase_of(mode.is_training), "nhwc" if is_channels_last else "nchw"
    own = _total([_apart(conv, mode, format) for conv in convs])
    stock = _total([own, *(_carrier(each, mode, format) for each in carriers)])
    rest = [_carrier(each, mode, "nhwc") for each in carriers]
    if not is_channels_last:
        rest += [_transposes(each.shape, mode, is_ours=False) for each in carriers]
    # Where the carriers run the same either way, their share of the time is not in doubt.
    doubt = own.wall() / stock.wall() if is_channels_last else 1
    options = [_options(conv, mode, card, is_channels_last) for conv in convs]
    best, least = None, math.inf
    for choices in _candidates(options, stock, _OUR_CALL_HOST[phase]):
        cost = _total([_cost_of(convs, options, choices, _OUR_CALL_HOST[phase]), *rest])
        wall, slow_wall = cost.wall(), cost.wall(_SLOW_HOST)
        is_gain = stock.wall() / wall > _LEAST_GAIN[format] ** doubt
        is_safe = stock.wall(_SLOW_HOST) / slow_wall > _LEAST_SLOW_GAIN[phase] ** doubt
        if is_gain and is_safe and wall * slow_wall < least:
            best, least = choices, wall * slow_wall
    return best


class _Options(NamedTuple):
    """For one layer that runs channels-last."""

    ours: Cost
    theirs: Cost
    is_ours_allowed: bool


def _candidates(options: list[_Options], stock: Cost, call: float) -> Iterator[tuple[bool, ...]]:
    """Each sets a price on the host's time, and has layers share their calls or not."""
    # The slope of the wall time says what a microsecond of the host is worth in the device's.
    slope = (stock.host / stock.device) ** 2
    for price, own_call in itertools.product((0, slope, slope * _SLOW_HOST**3), (0, call)):
        yield tuple(
            is_allowed
            and theirs.device - ours.device > price * (ours.host + own_call - theirs.host)
            for ours, theirs, is_allowed in options
        )


def _cost_of(
    convs: Sequence[Conv], options: list[_Options], choices: tuple[bool, ...], call: float
) -> Cost:
    costs, was_ours = [], False
    for conv, (ours, theirs, _), is_ours in zip(convs, options, choices, strict=True):
        costs.append(ours if is_ours else theirs)
        if is_ours and not (conv.continues and was_ours):
            costs.append(Cost(0, call))
        was_ours = is_ours
    return _total(costs)


def _options(conv: Conv, mode: Mode, card: Card, is_channels_last: bool) -> _Options:
    ours, theirs = _our_conv(conv, mode, card), _apart(conv, mode, "nhwc")
    # To save the host alone would be a loss on a slower card. The slack is for small layers.
    is_ours_allowed = ours.device < theirs.device + 8
    if not is_channels_last:
        ours = _total([ours, _transposes(conv, mode, is_ours=True)])
        theirs = _total([theirs, _transposes(conv, mode, is_ours=False)])
    return _Options(ours, theirs, is_ours_allowed)


def _total(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def _conv_time(conv: Conv, mode: Mode, kernels: str, precision: str) -> float:
    weights = _CONV_WEIGHTS[phase_of(mode.is_training), kernels, precision]
    return sum(weight * term for weight, term in zip(weights, conv_terms(conv), strict=True))


def _apart(conv: Conv, mode: Mode, format: str) -> Cost:
    """torch's convolution, and then the batch norm that the rules choose."""
    return _total([_torch_conv(conv, mode, format), _batch_norm(conv, mode, format)])


def _carrier(carrier: Carrier, mode: Mode, format: str) -> Cost:
    kind, conv = carrier
    if kind != "pass":
        return (_torch_conv if kind == "conv" else _batch_norm)(conv, mode, format)
    phase = phase_of(mode.is_training)
    weight = _CONV_WEIGHTS[phase, "nhwc", mode.precision][3]
    return Cost(weight * conv.pixels * conv.shrink * conv.inputs / 1e6, _TORCH_PASS_HOST[phase])


def _torch_conv(conv: Conv, mode: Mode, format: str) -> Cost:
    """Without its norm."""
    phase = phase_of(mode.is_training)
    host = _TORCH_CONV_HOST[phase] + _TORCH_CAST_HOST[phase] * mode.is_autocast
    if conv.groups == 1 or conv.groups != conv.inputs:
        both = _conv_time(conv, mode, format, mode.precision)
        return Cost(both - _torch_batch_norm(conv, mode, format).device, host)
    _, read, written, *_ = conv_terms(conv)
    terms = (read, read * conv.taps, written, written * conv.taps)
    # In float16, torch has cuDNN's kernels for NCHW too.
    weights = _DEPTHWISE_WEIGHTS[phase, "nhwc" if mode.precision == "float16" else format]
    device = sum(weight * term for weight, term in zip(weights, terms, strict=True))
    return Cost(device * (1.5 if format == "nhwc" and mode.precision == "tf32" else 1), host)


def _our_conv(conv: Conv, mode: Mode, card: Card) -> Cost:
    is_tf32, phase = mode.precision == "tf32", phase_of(mode.is_training)
    path = "hopper" if card.takes_hopper_path and not is_tf32 else "portable"
    device = _conv_time(
        conv._replace(activates=False), mode, path, "tf32" if is_tf32 else "bfloat16"
    )
    host = _OUR_CONV_HOST[phase]
    if conv.activates:  # Our convolution knows only ReLU, so one of its passes runs apart.
        weight = _CONV_WEIGHTS["inference", "nhwc", mode.precision][3]
        device += weight * conv.pixels * conv.outputs / 1e6
        host += _TORCH_PASS_HOST["inference"]
    return Cost(device * MARGIN, host)


def _transposes(conv: Conv, mode: Mode, is_ours: bool) -> Cost:
    """Into channels-last and out of it. Our kernels transpose what they read, on each pass."""
    read = conv.pixels * conv.shrink * conv.inputs * conv.is_entry / 1e6
    added = conv.pixels * conv.outputs * conv.adds_from_outside / 1e6
    written = conv.pixels * conv.outputs * conv.is_exit / 1e6
    inward = _OUR_TRANSPOSE if is_ours else _TORCH_TRANSPOSE
    device = (read + added) * inward + written * _TORCH_TRANSPOSE
    if mode.is_training:
        device += (written + read * is_ours) * inward + (read + added) * _TORCH_TRANSPOSE
    count = conv.is_entry + conv.adds_from_outside + conv.is_exit
    # torch transposes the weight too.
    count += conv.taps > 1 and conv.inputs > conv.groups and not is_ours
    return Cost(device, count * COPY_HOST[phase_of(mode.is_training)])


# Batch norm after a layer of torch's.


class BatchNorm(NamedTuple):
    """Its input is channels-last."""

    elements: int
    channels: int
    adds: bool = False
    activates: bool = False


_MEGABYTE = 0.365
"""The time for which a norm of ours reads or writes one."""
_TORCH_BATCH_NORM_HOST = {"inference": 22, "training": 140}
_TORCH_BFLOAT16_HOST = {"inference": 13, "training": 0}
"""In this type torch's norm has three launches, and not cuDNN's one."""
_OUR_BATCH_NORM_HOST = {"inference": 33, "training": 190}
"""With its add and its activation."""


def batch_norm_pays(norm: BatchNorm, precision: Precision, is_training: bool) -> bool:
    element_bytes = 4 if precision == "float32" else 2
    if precision == "float64" or norm.channels * element_bytes % 16 > 0:  # We would load singly.
        return False
    if not (is_training or norm.adds or norm.activates):  # There is no pass to save.
        return False
    channels = norm.channels
    mode = Mode("tf32" if precision == "float32" else precision, is_training, False)
    conv = Conv(
        1, norm.elements / channels, channels, channels, adds=norm.adds, relu=norm.activates
    )
    theirs, ours = _torch_batch_norm(conv, mode, "nhwc"), _our_batch_norm(conv, mode)
    slow_gain = theirs.wall(_SLOW_HOST) / ours.wall(_SLOW_HOST)
    is_gain = theirs.wall() / ours.wall() > _LEAST_GAIN["nhwc"]
    return is_gain and slow_gain > _LEAST_SLOW_GAIN[phase_of(is_training)]


def _batch_norm(conv: Conv, mode: Mode, format: str) -> Cost:
    """The convolution's norm, add and activation, as they run after a layer of torch's."""
    elements, activates = round(conv.pixels * conv.outputs), conv.relu or conv.activates
    norm = BatchNorm(elements, conv.outputs, conv.adds, activates)
    precision = "float32" if mode.precision == "tf32" else mode.precision
    if format == "nhwc" and batch_norm_pays(norm, precision, mode.is_training):
        return _our_batch_norm(conv, mode)
    device, host = _torch_batch_norm(conv, mode, format)
    return Cost(
        device * (_FROZEN_NHWC_SLOWDOWN if mode.is_frozen and format == "nhwc" else 1), host
    )


def _torch_batch_norm(conv: Conv, mode: Mode, format: str) -> Cost:
    """Its share of the convolutions' table. An output costs the convolution what an input does."""
    phase = phase_of(mode.is_training)
    weights, terms = _CONV_WEIGHTS[phase, format, mode.precision], conv_terms(conv)
    device = sum(weights[index] * terms[index] for index in (2, 3, 7, 8)) - weights[1] * terms[2]
    passes = conv.adds + conv.relu + conv.activates
    host = _TORCH_BATCH_NORM_HOST[phase] + _TORCH_PASS_HOST[phase] * passes
    return Cost(device, host + _TORCH_BFLOAT16_HOST[phase] * (mode.precision == "bfloat16"))


def _our_batch_norm(conv: Conv, mode: Mode) -> Cost:
    """Its device time is counted from the bytes that its steps move."""
    passes = 8 + 3 * conv.adds if mode.is_training else 2 + conv.adds
    megabytes = conv.pixels * conv.outputs * (4 if mode.precision == "tf32" else 2) * passes / 1e6
    return Cost(megabytes * _MEGABYTE * MARGIN, _OUR_BATCH_NORM_HOST[phase_of(mode.is_training)])
