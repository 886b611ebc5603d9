"""Sums of sparse tensors whose sites differ."""

import torch

from hotlayers.spconv.core import SparseConvTensor


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum over the union of the sites, which ascend by (batch, z, y, x).

    If an operand has just those rows in that order, as a strided layer's output may, the sum keeps
    its maps, so that an inverse convolution can follow. It waits for the device.
    """
    _check_alike(tens)
    first = tens[0]
    used = [x if x.voxel_num is None else _used_rows(x) for x in tens]
    indices = torch.cat([x.indices for x in used])
    features = torch.cat([x.features for x in used])

    keys, order = _keys(indices, first).sort(stable=True)
    lengths = keys.unique_consecutive(return_counts=True)[1]
    union = indices[order[lengths.cumsum(0) - lengths]]
    # Unlike index_add, this adds in a fixed order on a GPU too.
    wide = features[order].to(torch.promote_types(features.dtype, torch.float32))
    sums = torch.segment_reduce(wide, "sum", lengths=lengths, unsafe=True).to(features.dtype)

    for x in used:
        if torch.equal(x.indices, union):
            return x.replace_feature(sums)
    return first._with_rows(sums, union)


sparse_add_hash_based = sparse_add


def _used_rows(x: SparseConvTensor) -> SparseConvTensor:
    return x.select_by_index(torch.arange(len(x.indices), device=x.indices.device))


def _check_alike(tens: tuple[SparseConvTensor, ...]) -> None:
    if not tens:
        raise ValueError("sparse_add: there is no operand, expected at least one")
    for i, x in enumerate(tens):
        expected = [len(x.indices), tens[0].features.shape[-1]]
        if list(x.features.shape) != expected or _grids(x) != _grids(tens[0]):
            raise ValueError(
                f"sparse_add: operand {i} is {x}, expected features {expected} and the "
                f"batch_size and spatial_shape {_grids(tens[0])} of the first"
            )


def _grids(x: SparseConvTensor) -> list[int]:
    return [int(extent) for extent in (x.batch_size, *x.spatial_shape)]


def _keys(indices: torch.Tensor, like: SparseConvTensor) -> torch.Tensor:
    """Each row's place among all the cells of the batch."""
    grids, cells = _grids(like), indices.long()
    if grids[0] * like.spatial_size >= 2**63:
        raise ValueError(
            f"sparse_add: batch_size and spatial_shape are {grids}, expected fewer than 2^63 cells"
        )
    outside = ((cells < 0) | (cells >= cells.new_tensor(grids))).any(1)
    if outside.any():
        raise ValueError(
            f"sparse_add: a row of indices is {cells[outside][0].tolist()}, expected a cell within "
            f"batch_size {grids[0]} and spatial_shape {grids[1:]}"
        )
    keys = cells[:, 0]
    for axis in range(1, len(grids)):
        keys = keys * grids[axis] + cells[:, axis]
    return keys
