"""Teaches autograd and torch.compile the compiled LSTM operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from hotlayers._native import flags, ops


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
    training = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (*weights, input, *state)
    )
    # Drawn on the device, so that each replay of a CUDA graph has a new mask.
    seed = torch.randint(2**62, (2,), device=input.device) if dropout > 0 else None
    options = flags(input.dtype, "rnn")
    operator = torch.ops.hotlayers.lstm if torch.compiler.is_compiling() else ops.lstm
    output, hidden, cell, _ = operator(
        input, weights, *state, lengths, seed, list(sizes), dropout, options, training
    )
    return output, hidden, cell


def _forward_shapes(input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, listed, _, _, training = arguments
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
    input, hidden, cell, lengths, seed, output, reserve, *weights = ctx.saved_tensors
    wants_input, wants_weights = ctx.needs_input_grad[0], any(ctx.needs_input_grad[1])
    inputs = (input, weights, hidden, cell, lengths, seed, *ctx.options)
    gradients = iter(
        ops.lstm_backward(*inputs, output, reserve, *output_grads[:3], wants_input, wants_weights)
    )
    input_grad = next(gradients) if wants_input else None
    state_grads = [None if each is None else next(gradients) for each in (hidden, cell)]
    return input_grad, [next(gradients, None) for _ in weights], *state_grads, *[None] * 6


def _refuse(ctx: Any, *gradients: Any) -> NoReturn:
    raise RuntimeError("hotlayers: the LSTM has no second derivative")


torch.library.register_fake("hotlayers::lstm", _forward_shapes)
torch.library.register_fake("hotlayers::lstm_backward", _backward_shapes)
torch.library.register_autograd("hotlayers::lstm", _backward, setup_context=_save)
torch.library.register_autograd("hotlayers::lstm_backward", _refuse)
