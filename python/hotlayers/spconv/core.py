from collections.abc import Hashable, Iterable

import torch

from hotlayers._sparse.maps import Sites, SparseMap


class SparseConvTensor:
    """Features at the occupied cells of a batch of grids.

    Args:
        features: [rows, channels].
        indices: int32 or int64 [rows, 1 + axes]: the batch index, then (z, y, x).
        voxel_num: One int32 on the device: the rows in use. With it, or during stream capture,
            every layer's output has a fixed shape and nothing is read back. See `check`.
        indice_dict: The maps built so far, by `indice_key`.
        max_rows: With fixed shapes, the most rows that a strided layer may make. By default, the
            most that any input could give.

    The other arguments are spconv's, and have no effect.
    """

    _sites: Sites | None = None

    def __init__(
        self,
        features: torch.Tensor,
        indices: torch.Tensor,
        spatial_shape: Iterable[int],
        batch_size: int,
        grid: torch.Tensor | None = None,
        voxel_num: torch.Tensor | None = None,
        indice_dict: dict[Hashable, SparseMap] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: object = None,
        *,
        max_rows: int | None = None,
    ) -> None:
        if max_rows is not None and max_rows < 0:
            raise ValueError(f"SparseConvTensor: max_rows is {max_rows}, expected at least 0")
        self.features = features
        self.indices = indices
        self.spatial_shape = [int(extent) for extent in spatial_shape]
        self.batch_size = int(batch_size)
        self.grid = grid
        self.voxel_num = voxel_num
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.benchmark = benchmark
        self.force_algo = force_algo
        self.max_rows = max_rows

    def __repr__(self) -> str:
        return (
            f"SparseConvTensor(features={list(self.features.shape)}, "
            f"spatial_shape={self.spatial_shape}, batch_size={self.batch_size})"
        )

    def replace_feature(self, feature: torch.Tensor) -> "SparseConvTensor":
        """The same sites with other features."""
        result = object.__new__(SparseConvTensor)
        result.__dict__.update(self.__dict__)
        result.features = feature
        return result

    def check(self) -> None:
        """With fixed shapes, raises if a layer so far met a bad coordinate or ran out of rows.

        It waits for the device, so call it after a graph's replay and not within the capture.
        """
        for status in self._current_sites().unread:
            status.read()

    def dense(self, channels_first: bool = True) -> torch.Tensor:
        """[N, C, *spatial], or [N, *spatial, C]."""
        rows = self.indices.shape[0] if self.voxel_num is None else int(self.voxel_num)
        grid = self.features.new_zeros(self.batch_size, *self.spatial_shape, self.features.shape[1])
        grid[self.indices[:rows].long().unbind(1)] = self.features[:rows]
        return grid.movedim(-1, 1).contiguous() if channels_first else grid

    def _current_sites(self) -> Sites:
        """What earlier layers learned of the sites, unless the user has changed them since."""
        sites, shape = self._sites, tuple(map(int, self.spatial_shape))
        if (
            sites is not None
            and sites.describes(self.indices)
            and sites.spatial_shape == shape
            and sites.batch_size == self.batch_size
            and sites.count is self.voxel_num
        ):
            return sites
        return Sites(self.indices, shape, int(self.batch_size), self.voxel_num, self.max_rows)

    def _moved_to(self, sites: Sites) -> "SparseConvTensor":
        result = self.replace_feature(self.features)
        result._sites = sites
        result.indices = sites.indices
        result.spatial_shape = list(sites.spatial_shape)
        result.voxel_num = sites.count
        return result
