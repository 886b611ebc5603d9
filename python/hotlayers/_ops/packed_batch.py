"""Packed batches, which have a row for each real step alone, in the order of a PackedSequence.

Their lengths lie on the host, with the longest first.
"""

import torch
from torch import Tensor

_LEAST_PADDING = {"cpu": 2**16, "cuda": 2**22}
"""The cells of padding that repay packing, which takes a dozen of torch's calls."""
_LEAST_TO_READ_BACK = 2**25
"""The cells of a batch that runs long enough to repay waiting for lengths that lie on the GPU."""


def lengths_of(batch_sizes: Tensor) -> Tensor:
    """A sequence lasts for as many steps as have more sequences than its number."""
    return batch_sizes.shape[0] - batch_sizes.bincount().cumsum(0)[:-1]


def real_steps(lengths: Tensor, steps: int) -> Tensor:
    """[steps, batch] flags, on the lengths' device."""
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


def lengths_to_pack(input: Tensor, lengths: Tensor, cells_per_row: int) -> Tensor | None:
    """A padded batch's lengths on the host, if packing it pays.

    Bad lengths are left for the operator to name.
    """
    steps, batch, _ = input.shape
    least, cells = _LEAST_PADDING.get(input.device.type), steps * batch * cells_per_row
    if least is None or cells < least:
        return None
    if lengths.shape != (batch,) or lengths.dtype not in (torch.int32, torch.int64):
        return None
    # A graph can neither wait for lengths nor copy the rows' numbers from the host.
    if input.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    if not lengths.is_cpu:
        if lengths.device != input.device or cells < _LEAST_TO_READ_BACK:
            return None
        lengths = lengths.cpu().clamp(0, steps)
    listed = lengths.tolist()
    padding = steps * batch - sum(listed)
    is_valid = min(listed) >= 0 and max(listed) <= steps
    pays = 4 * padding >= steps * batch and padding * cells_per_row >= least
    return lengths if is_valid and pays else None


class Packing:
    """Between a padded batch of [steps, batch, width], in any order, and its packed form."""

    def __init__(self, lengths: Tensor, steps: int, device: torch.device) -> None:
        self.lengths, order = lengths.sort(descending=True, stable=True)
        times, ranks = real_steps(self.lengths, steps).nonzero().unbind(1)
        self._shape = steps, len(order)
        indices = torch.cat([times * len(order) + order[ranks], order, order.argsort()])
        self._rows, self._order, self._ranks = indices.to(device, non_blocking=True).split(
            [len(times), len(order), len(order)]
        )

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._rows)

    def pad(self, packed: Tensor) -> Tensor:
        padded = packed.new_zeros(self._shape[0] * self._shape[1], *packed.shape[1:])
        return padded.index_copy_(0, self._rows, packed).view(*self._shape, *packed.shape[1:])

    def sort(self, state: Tensor) -> Tensor:
        return state.index_select(1, self._order)

    def unsort(self, state: Tensor) -> Tensor:
        return state.index_select(1, self._ranks)
