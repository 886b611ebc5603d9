"""The layers that may share the channels-last format, and which of them hand it to which."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hotlayers._accelerate.lowering.epilogue import Add
from hotlayers._ops.conv_batch_norm import Unit


@dataclass(frozen=True, eq=False)
class Dense:
    """A chain of convolutions with their batch norms, of which the last may add a residual."""

    units: tuple[Unit, ...]
    add: Add | None = None
    """The model's own."""
    shortcut: Unit | Literal["input"] | None = None
    """If the residual comes from the input, and is no argument."""
    copying: frozenset[Unit] = frozenset()
    """The units whose ReLU the model does not run in place."""

    @property
    def all_units(self) -> tuple[Unit, ...]:
        return (*self.units, self.shortcut) if isinstance(self.shortcut, Unit) else self.units


Kind = Literal["conv", "norm", "pointwise", "pool", "global pool", "resize", "cat", "query"]


@dataclass(frozen=True, eq=False)
class Carrier:
    """A step that gives the same values in either format, and keeps the one that it is given."""

    kind: Kind
    operands: int = 1
    layer: Any = None
    """A convolution's module, or a norm's `BatchNorm`."""
    shrink: int = 1
    """The product of a pool's strides."""


Member = Dense | Carrier


class Link(NamedTuple):
    """A member whose output only members read is *inner*. This is one of those readings."""

    writer: Member
    reader: Member
    is_residual: bool = False
    """The reader is a chain, which adds it."""


def lasting_links(links: list[Link], without: Collection[Member] = ()) -> list[Link]:
    """Drops the carriers that no channels-last tensor reaches, and their links."""
    while True:
        writers, readers = {each.writer for each in links}, {each.reader for each in links}
        gone: set[Member] = {
            each
            for each in writers | readers
            if isinstance(each, Carrier)
            # It costs less to change the format of a resize's input than of its larger output.
            and (each not in readers or (each.kind == "resize" and each not in writers))
        }
        gone.update(without)
        gone.update([each.writer for each in links if each.reader in gone])
        kept = [each for each in links if each.writer not in gone]
        if len(kept) == len(links):
            return links
        links = kept


def connected(members: Iterable[Member], links: list[Link]) -> list[list[Member]]:
    """The groups that the links join, each in the members' order. A lone carrier is left out."""
    groups: dict[Member, set[Member]] = {each: {each} for each in members}
    for writer, reader, _ in links:
        small, large = sorted((groups[writer], groups[reader]), key=len)
        large |= small
        groups |= dict.fromkeys(small, large)
    ordered: dict[int, list[Member]] = {}
    for member, group in groups.items():
        if len(group) > 1 or isinstance(member, Dense):
            ordered.setdefault(id(group), []).append(member)
    return list(ordered.values())
