from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotlayers._native import ops


def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """torch.stack, for tensors of one type. `out` costs a further copy."""
    if isinstance(tensors, Tensor):
        raise TypeError("stack: tensors is one tensor, expected a list or tuple of them")
    if not tensors:
        raise ValueError("stack: inputs is empty, expected at least one tensor")
    result: Tensor
    if torch.compiler.is_compiling():
        result = torch.ops.hotlayers.stack(tensors, dim)
    elif torch.is_grad_enabled() and any([each.requires_grad for each in tensors]):  # noqa: C419
        result = _Eager.apply(dim, *tensors)
    else:
        result = ops.stack_eager(tensors, dim)
    return result if out is None else out.resize_(result.shape).copy_(result)


class _Eager(torch.autograd.Function):
    """The operator's own formula, without the host time that torch spends on a list of tensors."""

    @staticmethod
    def forward(ctx: Any, dim: int, *tensors: Tensor) -> Any:
        ctx.dim = dim
        return ops.stack_eager(tensors, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_slices(gradient, ctx.dim)


def _slices(stacked: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Contiguous, so that what reads them next is fast."""
    slices = stacked.movedim(dim, 0)
    return (slices if slices.is_contiguous() else ops.unstack(stacked, dim)).unbind()


def _stack_shape(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.stack(list(tensors), dim).contiguous()


def _unstack_shape(stacked: Tensor, dim: int) -> Tensor:
    return stacked.new_empty(stacked.movedim(dim, 0).shape)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.dim = inputs[1]


torch.library.register_fake("hotlayers::stack", _stack_shape)
torch.library.register_fake("hotlayers::stack_eager", _stack_shape)
torch.library.register_fake("hotlayers::unstack", _unstack_shape)
torch.library.register_autograd(
    "hotlayers::stack", lambda ctx, grad: (list(_slices(grad, ctx.dim)), None), setup_context=_save
)
torch.library.register_autograd(
    "hotlayers::unstack", lambda ctx, grad: (grad.movedim(0, ctx.dim), None), setup_context=_save
)
