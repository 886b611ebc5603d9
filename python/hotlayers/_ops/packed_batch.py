"""Packed batches, which have a row for each real step alone, in the order of a PackedSequence.

Their lengths lie on the host, with the longest first.
"""

from typing import Any

import torch
from torch import Tensor

_LEAST_PADDING = {"cpu": 2**16, "cuda": 2**22}
"""The cells of padding that repay packing in Python, which takes a dozen of torch's calls."""
_LEAST_TO_READ_BACK = {False: 2**24, True: 2**22}
"""The cells of a batch that repay waiting for lengths that lie on the GPU, by whether it trains.

Inference can gain only time. Training also keeps a reserve for each row.
"""


def lengths_of(batch_sizes: Tensor) -> Tensor:
    """A sequence lasts for as many steps as have more sequences than its number."""
    return batch_sizes.shape[0] - batch_sizes.bincount().cumsum(0)[:-1]


def real_steps(lengths: Tensor, steps: int) -> Tensor:
    """[steps, batch] flags, on the lengths' device."""
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


def repays_packing(real_rows: Any, steps: int, batch: int) -> Any:
    """Whether SortedBatch packs a batch with lengths on the host, if the reserve has room."""
    return (4 * real_rows <= 3 * steps * batch) & (steps > 1)


def lengths_on_host(input: Tensor, lengths: Tensor, cells_per_row: int, training: bool) -> Tensor:
    """A padded batch's lengths, which are read back from the GPU if skipping its padding pays."""
    steps, batch, _ = input.shape
    if not lengths.is_cuda or steps * batch * cells_per_row < _LEAST_TO_READ_BACK[training]:
        return lengths
    if lengths.device != input.device or not _are_integers(lengths, batch):
        return lengths
    return lengths if torch.cuda.is_current_stream_capturing() else lengths.cpu().clamp(0, steps)


def count_packed_rows(lengths: Tensor, input: Tensor) -> int:
    """Returns 0 unless the operator packs the batch. Bad lengths are left for it to name."""
    steps, batch, _ = input.shape
    listed = lengths.tolist() if lengths.is_cpu and _are_integers(lengths, batch) else []
    rows = sum(listed)
    if rows <= 0 or not repays_packing(rows, steps, batch):
        return 0
    return rows if min(listed) >= 0 and max(listed) <= steps else 0


def is_mostly_padding(input: Tensor, real_rows: int, cells_per_row: int) -> bool:
    """Whether the padding of the input or the output takes about as much memory as the rest."""
    steps, batch, inputs = input.shape
    padding = steps * batch - real_rows
    if (least := _LEAST_PADDING.get(input.device.type)) is None:
        return False
    by_output = padding >= 3 * real_rows and padding * cells_per_row >= least
    # The operator would hold the input's whole gradient beside the reserve, which torch never does.
    by_input = padding * inputs >= real_rows * (inputs + 2 * cells_per_row) + least // 4
    if not (by_output or by_input):
        return False
    # A graph cannot copy the rows' numbers from the host.
    return not (input.is_cuda and torch.cuda.is_current_stream_capturing())


def _are_integers(lengths: Tensor, batch: int) -> bool:
    return lengths.shape == (batch,) and lengths.dtype in (torch.int32, torch.int64)


class Packing:
    """Between a padded batch of [steps, batch, width], in any order, and its packed form.

    SortedBatch in src/ops/lstm/problem.h finds the same order.
    """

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
