from collections.abc import Hashable

import torch

from hotlayers._sparse.geometry import Kind, PerAxis, Window, per_axis
from hotlayers._sparse.maps import Sites, SparseMap
from hotlayers._sparse.pyramid import IndiceDict, Pyramid
from hotlayers.spconv._sharing import locate, shared_identity, shared_map
from hotlayers.spconv.core import SparseConvTensor
from hotlayers.spconv.modules import SparseModule

VOXEL_COUNT = "max_num_voxels_during_training"


class SlidingLayer(SparseModule):
    """A layer that slides a window over the grid. It finds, shares and checks its map."""

    ndim: int

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        indice_key: Hashable,
        subm: bool,
        algo: object,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.ndim = ndim
        self.kernel_size = list(per_axis("kernel_size", kernel_size, ndim))
        self.stride = list(per_axis("stride", stride, ndim))
        self.padding = list(per_axis("padding", padding, ndim))
        self.dilation = list(per_axis("dilation", dilation, ndim))
        self.indice_key = indice_key
        self.subm = subm
        self.algo = algo
        self.record_voxel_count = record_voxel_count and not subm
        if self.record_voxel_count:
            self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
            self.register_load_state_dict_pre_hook(_supply_voxel_count)

    def get_max_num_voxels(self) -> torch.Tensor | None:
        """With `record_voxel_count`, the most rows that the layer has made."""
        return self._buffers.get(VOXEL_COUNT)

    def extra_repr(self) -> str:
        key = "" if self.indice_key is None else f", indice_key={self.indice_key!r}"
        return f"{self._window()}{key}"

    def _window(self) -> Window:
        kernel_size, dilation = tuple(self.kernel_size), tuple(self.dilation)
        if self.subm:
            return Window.submanifold(kernel_size, dilation)
        return Window(Kind.REGULAR, kernel_size, tuple(self.stride), tuple(self.padding), dilation)

    def _locate(self, input: SparseConvTensor) -> tuple[Sites, Pyramid | None]:
        if not isinstance(input, SparseConvTensor):
            raise TypeError(
                f"{type(self).__name__}: input is a {type(input).__name__}, "
                "expected a SparseConvTensor"
            )
        if len(input.spatial_shape) != self.ndim:
            raise ValueError(
                f"{type(self).__name__}: spatial_shape is {input.spatial_shape}, "
                f"expected {self.ndim} axes"
            )
        return locate(self, input)

    def _check_shared(self, sites: Sites, keyed: Sites) -> None:
        if sites.spatial_shape != keyed.spatial_shape or sites.rows != keyed.rows:
            raise ValueError(
                f"{type(self).__name__}: indice_key {self.indice_key!r} is for {keyed.rows} rows "
                f"in {list(keyed.spatial_shape)}, but the input has {sites.rows} rows in "
                f"{list(sites.spatial_shape)}. Give this layer another key"
            )

    def _slide(self, input: SparseConvTensor) -> tuple[SparseConvTensor, SparseMap]:
        """The output, still without its features, and the map that gives them."""
        window, key = self._window(), self.indice_key
        # Most layers follow their like on the same sites, and so have no use for the pyramid.
        if self.subm and type(input) is SparseConvTensor and (kept := input.indice_dict.get(key)):
            sites = kept.input
            if sites is input._sites and kept.window == window and input._is_on(sites):
                output = input.replace_feature(input._features)
                output.spatial_shape = list(sites.spatial_shape)
                return output, kept
        sites, pyramid = self._locate(input)
        sparse_map = input.indice_dict.get(key)
        if sparse_map is None:
            sparse_map = shared_map(self, sites, pyramid, window)
            output = input._moved_to(sparse_map.output, pyramid)
            if key is not None:
                output.indice_dict = IndiceDict.of({**input.indice_dict, key: sparse_map}, pyramid)
        elif sparse_map.window != window:
            raise ValueError(
                f"{type(self).__name__}: indice_key {key!r} is for a {sparse_map.window}, but this "
                f"layer has a {window}. Give this layer another key"
            )
        else:
            self._check_shared(sites, sparse_map.input)
            output = input._moved_to(sites if self.subm else sparse_map.output, pyramid)
        if self.record_voxel_count and not sites.is_exported:
            count = sparse_map.output.count
            self.get_buffer(VOXEL_COUNT).clamp_(
                min=sparse_map.output.rows if count is None else count
            )
        return output, sparse_map

    def _slide_in_place(self, input: SparseConvTensor) -> tuple[SparseConvTensor, SparseMap]:
        """The same for a window of one cell, which keeps the rows and has no use for a key."""
        sites, pyramid = self._locate(input)
        return input._moved_to(sites, pyramid), shared_identity(self, sites, pyramid)


def _supply_voxel_count(
    layer: SlidingLayer, state: dict[str, torch.Tensor], prefix: str, *_: object
) -> None:
    """A checkpoint from before `record_voxel_count` was turned on still loads."""
    state.setdefault(prefix + VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
