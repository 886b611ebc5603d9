"""Layers that hand their outputs to each other share a memory format, and so one choice."""

import functools
import math
from collections import defaultdict

import torch

from hotlayers._accelerate import rules
from hotlayers._accelerate.lowering.members import (
    Carrier,
    Dense,
    Link,
    Member,
    connected,
    lasting_links,
)
from hotlayers._accelerate.lowering.units import is_well_formed, pair, shrink_of
from hotlayers._ops.conv_batch_norm import Unit

_SIZES_PER_OCTAVE = 4
"""Sizes in between share a choice, so that a new one costs the host little."""

_Choices = dict[Dense, tuple[bool, ...]]


class Region:
    """Its sizes are estimates from the layers' strides. A wrong one costs only time."""

    def __init__(self, members: list[Member], links: list[Link]) -> None:
        """The members are in the order in which they run. Others' links are ignored."""
        inside = set(members)
        self._members, self._links = members, [each for each in links if each.writer in inside]
        self._inner = {each.writer for each in self._links}
        self._inputs: dict[Member, list[Link]] = defaultdict(list)
        for link in self._links:
            self._inputs[link.reader].append(link)
        self._choices: dict[object, _Choices] = {}

    def is_inner(self, member: Member) -> bool:
        return member in self._inner

    def choose(
        self, chain: Dense, shape: torch.Size, mode: rules.Mode, card: rules.Card, is_last: bool
    ) -> tuple[bool, ...] | None:
        """The rules' choice for the chain's units, if its input has this shape."""
        if chain in self._pooled or not (self._choices or self._is_well_formed()):
            return None
        images, _, height, width = shape
        size = round(_SIZES_PER_OCTAVE * math.log2(images * height * width / self._scales[chain]))
        key = (images, size, mode, card, is_last)
        if key not in self._choices:
            self._choices[key] = self._choose_all(*key) if self._is_well_formed() else {}
        return self._choices[key].get(chain)

    def _choose_all(
        self, images: int, size: int, mode: rules.Mode, card: rules.Card, is_last: bool
    ) -> _Choices:
        """A convolution that must not run channels-last cuts the region into parts."""
        is_wide = mode.is_training and mode.precision == "tf32"
        convs = [
            each for each in self._members if isinstance(each, Carrier) and each.kind == "conv"
        ]
        cuts = [each for each in convs if not is_last and not is_carried(each.layer, is_wide)]
        links, choices = lasting_links(self._links, cuts), _Choices()
        pixels = {
            each: images if each in self._pooled else scale * 2 ** (size / _SIZES_PER_OCTAVE)
            for each, scale in self._scales.items()
        }
        for members in connected(self._members, links):
            choices |= Region(members, links)._ask_rules(images, pixels, mode, card, is_last)
        return choices

    def _ask_rules(
        self,
        images: int,
        pixels: dict[Member, float],
        mode: rules.Mode,
        card: rules.Card,
        is_last: bool,
    ) -> _Choices:
        chains = [each for each in self._members if isinstance(each, Dense)]
        convs = [conv for each in chains for conv in self._describe(each, images, pixels[each])]
        carriers = self._describe_carriers(images, pixels)
        if (choices := rules.choose_convs(convs, mode, card, is_last, carriers)) is None:
            return {}
        rest = iter(choices)
        return {each: tuple(next(rest) for _ in each.all_units) for each in chains}

    def _is_well_formed(self) -> bool:
        chains = (each for each in self._members if isinstance(each, Dense))
        return all(is_well_formed(unit) for each in chains for unit in each.all_units)

    # Sizes.

    @functools.cached_property
    def _pooled(self) -> set[Member]:
        """The members that read one pixel of each image, as in squeeze-and-excitation."""
        pooled: set[Member] = set()
        for member in self._members:
            writers = [link.writer for link in self._inputs[member] if not link.is_residual]
            if writers and all(_gives_one_pixel(each, pooled) for each in writers):
                pooled.add(member)
        return pooled

    @functools.cached_property
    def _scales(self) -> dict[Member, float]:
        """The pixels of each member's input, for each pixel of the first one's."""
        scales, links = {self._members[0]: 1.0}, self._links
        while links := [each for each in links if not scales.keys() >= {each.writer, each.reader}]:
            ready = [each for each in links if each.writer in scales or each.reader in scales]
            # The size after a resize is best known from the other tensors that it then meets.
            for writer, reader, is_residual in [*filter(_is_sized, ready)] or ready[:1]:
                ratio = (_shrink(reader) if is_residual else 1) / _shrink(writer)
                if writer in scales:
                    scales.setdefault(reader, scales[writer] * ratio)
                else:
                    scales[writer] = scales[reader] / ratio
        return scales

    # Descriptions for the rules.

    def _describe(self, chain: Dense, images: int, pixels: float) -> list[rules.Conv]:
        """Describes the chain's units, in the order of `all_units`."""
        links = self._inputs[chain]
        is_entry = all(link.is_residual for link in links)
        convs, rest = [], pixels
        for index, unit in enumerate(chain.units):
            conv = _unit(unit, images, rest)
            convs.append(conv._replace(is_entry=is_entry and index == 0, continues=index > 0))
            rest = conv.pixels
        if chain.shortcut is None:
            is_outside = not any(link.is_residual for link in links)
        else:
            is_outside = chain.shortcut == "input" and is_entry
        convs[-1] = convs[-1]._replace(
            adds=chain.add is not None,
            adds_from_outside=chain.add is not None and is_outside,
            is_exit=not self.is_inner(chain),
        )
        if isinstance(chain.shortcut, Unit):
            conv = _unit(chain.shortcut, images, pixels)
            convs.append(conv._replace(is_entry=is_entry, continues=True))
        return convs

    def _describe_carriers(self, images: int, pixels: dict[Member, float]) -> list[rules.Carrier]:
        carriers, channels = [], dict[Member, int]()
        for member in self._members:
            if isinstance(member, Dense):
                channels[member] = member.units[-1].conv.weight.shape[0]
                continue
            kind, given = member.kind, [channels[link.writer] for link in self._inputs[member]]
            width = sum(given) * member.operands // len(given) if kind == "cat" else max(given)
            shape = rules.Conv(images, pixels[member], width, width)
            if kind == "conv" and _is_conv(member.layer):
                shape = _conv(member.layer, images, pixels[member])
            elif kind == "norm":
                shape = shape._replace(adds=member.layer.adds, relu=member.layer.activates)
            elif kind == "pool":
                shape = shape._replace(pixels=shape.pixels / member.shrink, shrink=member.shrink)
            channels[member] = shape.outputs
            if kind != "query":
                is_exit = kind != "global pool" and not self.is_inner(member)
                is_outside = kind in ("norm", "cat") and len(given) < member.operands
                shape = shape._replace(is_exit=is_exit, adds_from_outside=is_outside)
                carriers.append(rules.Carrier(kind if kind in ("conv", "norm") else "pass", shape))
        return carriers


def is_carried(conv: torch.nn.Conv2d, is_wide_training: bool) -> bool:
    if conv.groups == 1 or conv.groups != conv.in_channels:
        return True
    window = (max(pair(conv.kernel_size)), pair(conv.dilation) != (1, 1))
    depthwise = rules.Depthwise(conv.in_channels, conv.out_channels, *window)
    return rules.suits_channels_last(depthwise, is_wide_training)


def _is_conv(conv: torch.nn.Conv2d) -> bool:
    """Otherwise its own forward will raise."""
    weight = getattr(conv, "weight", None)
    is_weight = isinstance(weight, torch.Tensor) and weight.dim() == 4
    return is_weight and type(conv.groups) is int and conv.groups > 0


def _gives_one_pixel(member: Member, pooled: set[Member]) -> bool:
    kind = member.kind if isinstance(member, Carrier) else None
    return kind == "global pool" or (member in pooled and kind != "resize")


def _is_sized(link: Link) -> bool:
    return not (isinstance(link.writer, Carrier) and link.writer.kind == "resize")


def _shrink(member: Member) -> int:
    """The pixels of its input for each of its output's. A global pool's count for nothing."""
    if isinstance(member, Dense):
        return math.prod(shrink_of(unit.conv.stride) for unit in member.units)
    return shrink_of(member.layer.stride) if member.kind == "conv" else member.shrink


def _conv(conv: torch.nn.Conv2d, images: int, input_pixels: float) -> rules.Conv:
    (outputs, inputs, height, width), shrink = conv.weight.shape, shrink_of(conv.stride)
    channels = (inputs * conv.groups, outputs)
    window = (height * width, shrink)
    return rules.Conv(images, input_pixels / shrink, *channels, *window, groups=conv.groups)


def _unit(unit: Unit, images: int, input_pixels: float) -> rules.Conv:
    conv = _conv(unit.conv, images, input_pixels)
    return conv._replace(relu=unit.relu, activates=unit.activation is not None)
