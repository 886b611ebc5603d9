"""Teaches autograd and torch.compile the compiled LSTM operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from hotlayers.onnx import _lstm as onnx
from hotlayers.onnx._nodes import is_exporting


class Sizes(NamedTuple):
    """In the order that bindings/torch/lstm.cpp reads."""

    input: int
    hidden: int
    projection: int
    layers: int
    directions: int
    bias: int


def lstm(
    input: Tensor,
    weights: list[Tensor],
    state: Sequence[Tensor | None],
    lengths: Tensor | None,
    sizes: Sizes,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Time comes first in the input and the output."""
    training = needs_gradients((*weights, input, *state))
    # Drawn on the device, so that each replay of a CUDA graph has a new mask.
    seed = torch.randint(2**62, (2,), device=input.device) if dropout > 0 else None
    rest = (lengths, seed, list(sizes), dropout, flags(input.dtype, "rnn"), training)
    if torch.compiler.is_compiling():
        if is_exporting():
            return onnx.lstm(input, weights, state, lengths, sizes, dropout)
        refuse_tangents((input, weights, state))
        results = torch.ops.hotlayers.lstm(input, weights, *state, *rest)
    elif training:
        results = _Eager.apply(rest, input, *state, *weights)
    else:
        results = ops.lstm(input, weights, *state, *rest)
    output, hidden, cell, _ = results
    return output, hidden, cell


class _Eager(torch.autograd.Function):
    """The operator's own formula, without the host time that torch spends on a list of tensors."""

    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], input: Tensor, *tensors: Tensor | None) -> Any:
        hidden, cell, *weights = tensors
        inputs = (input, weights, hidden, cell, *rest)
        results = ops.lstm(*inputs)
        _save(ctx, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _, wants_input, _, _, *wanted = ctx.needs_input_grad
        input_grad, weight_grads, *state_grads = _gradients(ctx, output_grads, wants_input, wanted)
        return None, input_grad, *state_grads, *weight_grads


def _forward_shapes(input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    weights, hidden, cell, _, _, listed, _, _, training = arguments
    check_one_device("lstm", (input, *weights, hidden, cell))
    sizes, (steps, batch, _) = Sizes(*listed), input.shape
    outputs, states = sizes.projection or sizes.hidden, sizes.layers * sizes.directions
    return (
        input.new_empty(steps, batch, sizes.directions * outputs),
        input.new_empty(states, batch, outputs),
        input.new_empty(states, batch, sizes.hidden),
        input.new_empty(steps, batch, ops.lstm_reserve_width(listed) if training else 0),
    )


def _backward_shapes(
    input: Tensor, weights: list[Tensor], hidden: Tensor | None, cell: Tensor | None, *rest: Any
) -> list[Tensor]:
    *_, wants_input, wants_weights = rest
    wanted = [input if wants_input else None, hidden, cell, *(weights if wants_weights else [])]
    return [each.new_empty(each.shape) for each in wanted if each is not None]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    input, weights, hidden, cell, lengths, seed, *ctx.options, _ = inputs
    ctx.save_for_backward(input, hidden, cell, lengths, seed, output[0], output[3], *weights)
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Any, ...]:
    return *_gradients(ctx, output_grads, *ctx.needs_input_grad[:2]), *[None] * 6


def _gradients(
    ctx: Any, output_grads: Sequence[Tensor | None], wants_input: bool, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """Of the input, the list of weights, and both states. `wanted` has a flag for each weight."""
    refuse_create_graph("the LSTM")
    input, hidden, cell, lengths, seed, output, reserve, *weights = ctx.saved_tensors
    inputs = (input, weights, hidden, cell, lengths, seed, *ctx.options)
    gradients = iter(
        ops.lstm_backward(*inputs, output, reserve, *output_grads[:3], wants_input, any(wanted))
    )
    input_grad = next(gradients) if wants_input else None
    state_grads = [None if each is None else next(gradients) for each in (hidden, cell)]
    return input_grad, [next(gradients, None) for _ in weights], *state_grads


torch.library.register_fake("hotlayers::lstm", _forward_shapes)
torch.library.register_fake("hotlayers::lstm_backward", _backward_shapes)
torch.library.register_autograd("hotlayers::lstm", _backward, setup_context=_save)
