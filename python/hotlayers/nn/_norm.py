from typing import Any

import torch
from torch import Tensor

from hotlayers.functional import layer_norm, rms_norm


class LayerNorm(torch.nn.LayerNorm):
    """torch.nn.LayerNorm, whose forward takes the keywords of `functional.layer_norm`."""

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        return_sum: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> Any:
        return layer_norm(
            input,
            self.normalized_shape,
            self.weight,
            self.bias,
            self.eps,
            residual=residual,
            return_sum=return_sum,
            out_dtype=out_dtype,
        )


class RMSNorm(torch.nn.RMSNorm):
    """torch.nn.RMSNorm, whose forward takes the keywords of `functional.rms_norm`."""

    def forward(
        self,
        x: Tensor,
        *,
        residual: Tensor | None = None,
        return_sum: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> Any:
        return rms_norm(
            x,
            self.normalized_shape,
            self.weight,
            self.eps,
            residual=residual,
            return_sum=return_sum,
            out_dtype=out_dtype,
        )
