import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from hotlayers._ops.eager import eager
from hotlayers._ops.int8 import amax_of, check_mode, is_quantized
from hotlayers._ops.sparse_conv import Layout, convolve, infer
from hotlayers._sparse.geometry import Kind, PerAxis, Window, per_axis
from hotlayers._sparse.maps import SparseMap
from hotlayers.spconv._scales import follow_checkpoint
from hotlayers.spconv._sharing import shared_inverse
from hotlayers.spconv._sliding import SlidingLayer
from hotlayers.spconv.core import SparseConvTensor


class SparseConvolution(SlidingLayer):
    """The base of the convolutions. The weight is [Cout, *kernel, Cin / groups], as in spconv 2.x.

    Layers with the same sites and window share one map. `algo`, `fp32_accum` and
    `large_kernel_fast_algo` have no effect: sums are always in float32 or wider.
    """

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Hashable = None,
        algo: object = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            ndim,
            kernel_size,
            stride,
            padding,
            dilation,
            indice_key,
            subm,
            algo,
            record_voxel_count and not inverse,
            name,
        )
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{type(self).__name__}: groups is {groups}, expected a divisor of in_channels "
                f"{in_channels} and out_channels {out_channels}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.transposed, self.inverse = transposed, inverse
        self.output_padding = list(per_axis("output_padding", output_padding, ndim))
        self.fp32_accum = fp32_accum
        self.conv1x1 = math.prod(self.kernel_size) == 1 and (
            subm or (max(self.stride) == 1 and not any(self.padding + self.output_padding))
        )
        shape = (out_channels, *self.kernel_size, in_channels // groups)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(math.prod(self.weight.shape[1:]), 1))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        groups = f", groups={self.groups}" if self.groups > 1 else ""
        bias = ", bias=False" if self.bias is None else ""
        rest = f"{groups}{bias}{', in 8 bits' * is_quantized(self)}"
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{rest}"

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        follow_checkpoint(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @eager
    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        """`add_input`'s features are added to the result, row by row."""
        output, sparse_map = self._find_map(input)
        features = self._convolve(input.features, sparse_map)
        output.features = features if add_input is None else features + add_input.features
        return output

    def _find_map(self, input: SparseConvTensor) -> tuple[SparseConvTensor, SparseMap]:
        if self.conv1x1 and not (self.inverse and self._has_a_way_back(input)):
            return self._slide_in_place(input)
        return self._slide_back(input) if self.inverse else self._slide(input)

    @property
    def _layout(self) -> int:
        """spconv reinterprets a 1x1 weight and does not transpose it, as its checkpoints show."""
        return Layout.REINTERPRETED if self.conv1x1 and self.groups == 1 else Layout.OUTPUTS_FIRST

    def _convolve(self, features: torch.Tensor, sparse_map: SparseMap) -> torch.Tensor:
        arguments = features, self.weight, self.bias, self._layout, sparse_map, self.groups
        if is_quantized(self):
            check_mode(self)
            return convolve(*arguments, amax_of(self))
        output = infer(*arguments)
        return convolve(*arguments, None) if output is None else output

    def _window(self) -> Window:
        window = super()._window()
        if not self.transposed:
            return window
        return window._replace(kind=Kind.TRANSPOSED, output_padding=tuple(self.output_padding))

    def _has_a_way_back(self, input: SparseConvTensor) -> bool:
        """Whether the key's layer left its sites. One of 1x1 and stride 1 keeps no map at all."""
        keyed = input.indice_dict.get(self.indice_key)
        return keyed is not None and keyed.window.kind is not Kind.SUBMANIFOLD

    def _slide_back(self, input: SparseConvTensor) -> tuple[SparseConvTensor, SparseMap]:
        (sites, pyramid), keyed = self._locate(input), input.indice_dict.get(self.indice_key)
        if keyed is None or keyed.window[:2] != (Kind.REGULAR, tuple(self.kernel_size)):
            raise ValueError(
                f"{type(self).__name__}: indice_key {self.indice_key!r} is for "
                f"{'no earlier layer' if keyed is None else f'a {keyed.window}'}, expected a "
                f"regular convolution or a pool with kernel {tuple(self.kernel_size)}"
            )
        self._check_shared(sites, keyed.output)
        return input._moved_to(keyed.input, pyramid), shared_inverse(keyed, pyramid)


class _Regular(SparseConvolution):
    """There is an output wherever the kernel covers an input. Rows ascend by (batch, z, y, x)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        algo: object = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(
            self.ndim,
            in_channels,
            out_channels,
            *window,
            groups,
            bias,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
            **kwargs,
        )


class _Submanifold(SparseConvolution):
    """The outputs are the inputs, in their order. `stride` and `padding` are ignored."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        algo: object = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(
            self.ndim,
            in_channels,
            out_channels,
            *window,
            groups,
            bias,
            subm=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
            **kwargs,
        )


class _Transposed(_Regular):
    """Each input spreads over the kernel's cells. Rows ascend by (batch, z, y, x)."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, transposed=True, **kwargs)


class _Inverse(SparseConvolution):
    """Returns to the sites, in their order, from before the strided layer with this key."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: Hashable,
        bias: bool = True,
        algo: object = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            self.ndim,
            in_channels,
            out_channels,
            kernel_size,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
            **kwargs,
        )


class SparseConv1d(_Regular):
    ndim = 1


class SparseConv2d(_Regular):
    ndim = 2


class SparseConv3d(_Regular):
    ndim = 3


class SparseConv4d(_Regular):
    ndim = 4


class SubMConv1d(_Submanifold):
    ndim = 1


class SubMConv2d(_Submanifold):
    ndim = 2


class SubMConv3d(_Submanifold):
    ndim = 3


class SubMConv4d(_Submanifold):
    ndim = 4


class SparseConvTranspose1d(_Transposed):
    ndim = 1


class SparseConvTranspose2d(_Transposed):
    ndim = 2


class SparseConvTranspose3d(_Transposed):
    ndim = 3


class SparseConvTranspose4d(_Transposed):
    ndim = 4


class SparseInverseConv1d(_Inverse):
    ndim = 1


class SparseInverseConv2d(_Inverse):
    ndim = 2


class SparseInverseConv3d(_Inverse):
    ndim = 3


class SparseInverseConv4d(_Inverse):
    ndim = 4
