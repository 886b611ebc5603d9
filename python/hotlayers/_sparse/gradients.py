"""What the backward passes share."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from hotlayers._sparse.maps import SparseMap

Gradients = tuple[torch.Tensor | None, ...]


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *causes: torch.Tensor | None) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError("hotlayers: sparse convolution and pooling have no second derivative")


def first_order(backward: Callable[..., Gradients]) -> Callable[[Any, torch.Tensor], Gradients]:
    """Calls `backward(ctx, output_grad, *saved_tensors)`, and refuses a second derivative.

    torch's once_differentiable ties its refusal to none of the inputs, so a gradient penalty would
    silently count as a constant.
    """

    def call(ctx: Any, output_grad: torch.Tensor) -> Gradients:
        causes = (output_grad, *ctx.saved_tensors)
        if not torch.is_grad_enabled():
            return backward(ctx, *causes)
        with torch.no_grad():
            gradients = backward(ctx, *causes)
        return tuple(None if each is None else _Final.apply(each, *causes) for each in gradients)

    return call


def take_map(ctx: Any) -> SparseMap:
    """Frees `ctx.map` when torch frees the saved tensors, or it would last as long as the loss."""
    sparse_map: SparseMap = ctx.map
    if sparse_map is None:
        raise RuntimeError("hotlayers: a second backward pass needs retain_graph=True on the first")
    if sparse_map.output.count is not None:
        raise RuntimeError(
            "hotlayers: fixed shapes (voxel_num, or a strided layer under stream capture) are for "
            "inference: the rows past the count would reach other layers' gradients"
        )
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.map = None
    return sparse_map
