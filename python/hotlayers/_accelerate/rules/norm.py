"""The rules for LayerNorm and RMSNorm."""

from typing import NamedTuple

from hotlayers._accelerate.rules.costs import COPY_HOST, MARGIN, Card, Cost, phase_of


class Norm(NamedTuple):
    is_rms: bool
    rows: int
    width: int
    element_bytes: int
    has_mixed_types: bool
    """Then torch casts the input in a pass of its own."""
    is_written_out: bool = False
    """The model computes it step by step, and does not call torch's function."""
    copies: bool = False
    """We copy the input first."""


class _NormFigures(NamedTuple):
    our_megabyte: float
    """Our time for each megabyte of the input."""
    torch_slowdown: float
    """The least, over widths and types."""
    torch_thousand_rows: float
    """It gives each row a block, however narrow or wide."""
    our_host: float
    torch_host: float


_NORM_FIGURES = {
    ("inference", "layer"): _NormFigures(0.73, 1.3, 1.1, 30, 18),
    ("inference", "rms"): _NormFigures(0.73, 1.0, 0.6, 28, 17),
    ("training", "layer"): _NormFigures(1.9, 1.65, 1.9, 136, 84),
    ("training", "rms"): _NormFigures(1.9, 1.5, 1.2, 124, 75),
}
_TORCH_CAST_SLOWDOWN, _TORCH_UNALIGNED_SLOWDOWN = 2.5, 2.2
_ONE_BLOCK_WIDTH, _PORTABLE_WIDE_SLOWDOWN = 8192, 1.7
"""Our wider rows take several blocks, which meet more slowly without Hopper's clusters."""
LEAST_NORM_BYTES = 2**23
"""Most calls end at this test, which costs the host next to nothing."""
_WRITTEN_OUT_SLOWDOWN = 2.5
"""Counted, not timed. The square, its mean and the product move the rows five times to our two."""
_LEAST_TIMED_WIDTH = 64
_PLAN_HOST = 10
"""The time to run a plan's guards and look up its choice, as measured with tensors on a CPU."""
_LEAST_PLAN_MODULES, _MODULES_PER_NORM = 24, 3
"""The module calls that cost as much as a plan, and as each norm in it that stays torch's."""
_MOST_CHILD_SHARE = 0.8


def plan_pays(modules: int, norms: int, largest_child: int) -> bool:
    """Whether skipping these modules' calls repays a plan, even if none of its norms is ours.

    A child that has most of them does as well, and its guards run while the device is at work.
    """
    is_large = modules >= _LEAST_PLAN_MODULES + _MODULES_PER_NORM * norms
    return is_large and largest_child < _MOST_CHILD_SHARE * modules


def norm_pays(norm: Norm, is_training: bool, card: Card) -> bool:
    size = norm.rows * norm.width * norm.element_bytes
    if norm.element_bytes > 4 or size < LEAST_NORM_BYTES:
        return False
    phase, kind = phase_of(is_training), "rms" if norm.is_rms else "layer"
    figures = _NORM_FIGURES[phase, kind]
    device, host = size / 1e6 * figures.our_megabyte, figures.our_host
    theirs = _torch_norm(norm, figures, device)
    if norm.is_written_out:
        if norm.width % 4 > 0 or norm.width < _LEAST_TIMED_WIDTH:  # We may be far from the floor.
            return False
        # Its five or more launches are taken to cost the host no more than our one call.
        theirs = Cost(device * _WRITTEN_OUT_SLOWDOWN, host)
        host += _PLAN_HOST
    if norm.width > _ONE_BLOCK_WIDTH and not card.takes_hopper_path:
        device *= _PORTABLE_WIDE_SLOWDOWN
    if norm.copies:  # A copy moves as many bytes as a forward pass.
        device += size / 1e6 * _NORM_FIGURES["inference", kind].our_megabyte
        host += COPY_HOST[phase]
    return Cost(device * MARGIN, host).wall() < theirs.wall()


def _torch_norm(norm: Norm, figures: _NormFigures, our_device: float) -> Cost:
    slowdown = max(
        figures.torch_slowdown,
        _TORCH_CAST_SLOWDOWN * norm.has_mixed_types,
        _TORCH_UNALIGNED_SLOWDOWN * (norm.width % 4 > 0),
    )
    least = max(norm.rows, norm.width / 2) / 1e3 * figures.torch_thousand_rows
    return Cost(max(our_device * slowdown, least), figures.torch_host)
