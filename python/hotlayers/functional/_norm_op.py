"""Teaches autograd and torch.compile the compiled norm operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotlayers._native import (
    check_one_device,
    flags,
    needs_gradients,
    ops,
    refuse_create_graph,
    refuse_tangents,
)
from hotlayers.onnx import _norm as onnx
from hotlayers.onnx._nodes import is_exporting


def normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: Sequence[int],
    eps: float,
    rms: bool,
    out_dtype: torch.dtype | None,
    return_sum: bool,
) -> Any:
    if input.is_nested and residual is None and not return_sum:
        rest = (weight, bias, None, shape, eps, rms, out_dtype, False)
        return _map_nested(lambda part: normalize(part, *rest), input)
    axes = len(shape)
    if input.shape[-axes:] != tuple(shape) or axes == 0:
        raise ValueError(
            f"{_name(rms)}: normalized_shape is {list(shape)}, "
            f"expected the last axes of the input's {list(input.shape)}"
        )
    if return_sum and residual is None:
        raise ValueError(f"{_name(rms)}: return_sum is set, expected a residual")
    training = needs_gradients((input, weight, bias, residual))
    traced = torch.compiler.is_compiling()
    # An exported program may be asked for gradients later.
    training = training or (traced and torch.compiler.is_exporting())
    wants_sum = return_sum or (training and residual is not None)
    options = (axes, eps, rms, out_dtype, wants_sum, training, flags())
    if traced:
        refuse_tangents((input, weight, bias, residual))
        if is_exporting():
            results = onnx.normalize(input, weight, bias, residual, shape, eps, rms, out_dtype)
        else:
            results = torch.ops.hotlayers.normalize(input, weight, bias, residual, *options)
    elif training:
        results = _Eager.apply(input, weight, bias, residual, options)
    else:
        results = ops.normalize_eager(input, weight, bias, residual, *options)
    return (results[0], results[1]) if return_sum else results[0]


def _map_nested(function: Callable[[Tensor], Tensor], input: Any) -> Any:
    """torch.nn.TransformerEncoder makes such tensors of padded batches."""
    if input.layout is torch.strided:
        return torch.nested.as_nested_tensor(list(map(function, input.unbind())))
    ragged = next(axis for axis, size in enumerate(input.shape) if not isinstance(size, int))
    parts = (function(input.values()), input.offsets(), input.lengths())
    return torch.nested.nested_tensor_from_jagged(*parts, jagged_dim=ragged)


def _name(rms: bool) -> str:
    return "rms_norm" if rms else "layer_norm"


class _Eager(torch.autograd.Function):
    """The operator's own formula, in less host time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        inputs = (*arguments[:4], *arguments[4])
        results = ops.normalize_eager(*inputs)
        _save(ctx, inputs, results)
        return tuple(results[:-1])

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, *output_grads), None


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    input, weight, _, residual, ctx.axes, _, ctx.rms, _, _, _, ctx.flags = inputs
    ctx.types = [None if each is None else each.dtype for each in inputs[:4]]
    ctx.save_for_backward(input if residual is None else output[1], output[-1], weight)
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, output_grad: Tensor | None, sum_grad: Tensor | None = None
) -> list[Tensor | None]:
    """Of the input, the weight, the bias and the residual."""
    refuse_create_graph("a norm")
    input, statistics, weight = ctx.saved_tensors
    if output_grad is None:
        output_grad = torch.zeros_like(input)
    types = [each if wanted else None for each, wanted in zip(ctx.types, ctx.needs_input_grad)]  # noqa: B905
    is_shared = types[3] is not None and types[3] == types[0]
    if is_shared:
        types[3] = None
    tensors = (input, statistics, weight, output_grad, sum_grad)
    found = iter(ops.normalize_backward(*tensors, ctx.axes, ctx.rms, *types, ctx.flags))
    gradients = [None if each is None else next(found) for each in types]
    if is_shared:
        gradients[3] = gradients[0]
    return gradients


def _save_traced(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *_, wants_statistics, _ = inputs
    if not wants_statistics:
        raise RuntimeError("hotlayers: this norm was traced without gradients, and now needs them")
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(output[-1])


def _backward(ctx: Any, output_grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, *output_grads[:-1]), *[None] * 7


def _forward_shapes(input: Tensor, *arguments: Any) -> list[Tensor]:
    weight, bias, residual, axes, _, rms, out_dtype, wants_sum, wants_statistics, _ = arguments
    check_one_device(_name(rms), (input, weight, bias, residual))
    dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    results = [input.new_empty(input.shape, dtype=out_dtype or dtype)]
    if wants_sum:
        results.append(input.new_empty(input.shape, dtype=dtype))
    if wants_statistics:
        rows = math.prod(input.shape[:-axes])
        results.append(input.new_empty(2, rows, dtype=torch.promote_types(dtype, torch.float32)))
    return results


def _backward_shapes(input: Tensor, *arguments: Any) -> list[Tensor]:
    _, _, _, _, axes, _, *types, _ = arguments
    shapes = (input.shape, input.shape[-axes:], input.shape[-axes:], input.shape)
    return [input.new_empty(s, dtype=t) for s, t in zip(shapes, types, strict=True) if t]


torch.library.register_fake("hotlayers::normalize", _forward_shapes)
torch.library.register_fake("hotlayers::normalize_eager", _forward_shapes)
torch.library.register_fake("hotlayers::normalize_backward", _backward_shapes)
torch.library.register_autograd("hotlayers::normalize", _backward, setup_context=_save_traced)
