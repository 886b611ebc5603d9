"""The LSTM and the GRU, all layers and directions in one call.

Their operators have one schema. A GRU takes None for a cell state, and returns an empty one.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from hotlayers._onnx_hook import is_exporting, is_exporting_to_any_format, translations
from hotlayers._ops.derivatives import is_transformed, needs_formula, pull_back
from hotlayers._ops.native import (
    backward_ops,
    check_one_device,
    direct,
    flags,
    needs_gradients,
    ops,
)
from hotlayers._ops.packed_batch import (
    Packing,
    count_packed_rows,
    is_mostly_padding,
    lengths_on_host,
)
from hotlayers._ops.recurrent_formula import Kind, recurrent_formula


class Sizes(NamedTuple):
    """The fields are in the order that bindings/torch/recurrent.cpp reads."""

    input: int
    hidden: int
    projection: int
    layers: int
    directions: int
    bias: int
    tight: int = 0
    """Whether the reserve has no rows for padding. That needs lengths on the host."""
    may_recompute: int = 0
    """Whether the reserve may lack the gates. Only the operator then knows its width."""


def recur(
    kind: Kind,
    input: Tensor,
    weights: list[Tensor],
    state: Sequence[Tensor | None],
    lengths: Tensor | None,
    sizes: Sizes,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Time comes first in the input and the output. With two axes, they are packed."""
    tensors = (*weights, input, *state)
    training = needs_gradients(tensors)
    if lengths is not None and input.dim() == 3 and _may_read_values(tensors):
        cells_per_row = sizes.layers * sizes.directions * sizes.hidden
        lengths = lengths_on_host(input, lengths, cells_per_row, training)
        if training and (rows := count_packed_rows(lengths, input)):
            if is_mostly_padding(input, rows, cells_per_row):
                return _recur_packed(kind, input, weights, state, lengths, sizes, dropout)
            sizes = sizes._replace(tight=int(not input.is_meta))
    elif lengths is not None and lengths.is_cpu and input.dim() == 3 and training:
        sizes = sizes._replace(tight=int(_may_size_by_values() and not input.is_meta))

    # A compiler must know the reserve's width beforehand. Its tensors have types of their own.
    if training and type(input) is Tensor and not torch.compiler.is_compiling():
        sizes = sizes._replace(may_recompute=1)

    # Drawn on the device, so that each replay of a CUDA graph has a new mask.
    seed = torch.randint(2**62, (2,), device=input.device) if dropout > 0 else None
    rest = (lengths, seed, list(sizes), dropout, flags(input.dtype, "rnn"), training)
    if is_transformed(tensors):
        _check_lengths(kind, lengths, input)
        return recurrent_formula(kind, input, weights, state, lengths, seed, sizes, dropout)
    if torch.compiler.is_compiling():
        if is_exporting():
            output, hidden, cell = translations().recur(
                kind, input, weights, state, lengths, sizes, dropout
            )
            return output, hidden, cell
        results = getattr(torch.ops.hotlayers, kind)(input, weights, *state, *rest)
    elif training:
        results = _Recurrent.apply((kind, *rest), input, *state, *weights)
    else:
        results = getattr(ops, kind)(input, weights, *state, *rest)
    output, hidden, cell, _ = results
    return output, hidden, cell


def _may_read_values(tensors: Sequence[Tensor | None]) -> bool:
    """A tracer would freeze the lengths' values, and a transform may hide them."""
    if torch.compiler.is_compiling() or is_transformed(tensors):
        return False
    return torch._C._get_tracing_state() is None and torch._C._len_torch_dispatch_stack() == 0


def _may_size_by_values() -> bool:
    """Without that setting such a size would break the graph. An export sets it unasked."""
    if not torch.compiler.is_compiling() or is_exporting_to_any_format():
        return False
    return bool(torch._dynamo.config.capture_dynamic_output_shape_ops)


def _recur_packed(
    kind: Kind,
    input: Tensor,
    weights: list[Tensor],
    state: Sequence[Tensor | None],
    lengths: Tensor,
    sizes: Sizes,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The operator would skip the padding too, but keep the padded input and output alive."""
    packing = Packing(lengths, len(input), input.device)
    state = [None if each is None else packing.sort(each) for each in state]
    output, hidden, cell = recur(
        kind, packing.pack(input), weights, state, packing.lengths, sizes, dropout
    )
    return packing.pad(output), packing.unsort(hidden), packing.unsort(cell)


def _check_lengths(kind: Kind, lengths: Tensor | None, input: Tensor) -> None:
    """The operator has its own checks. A transform may hide the values, so the formula clamps."""
    if lengths is None or input.dim() == 2:
        return
    if lengths.shape != input.shape[1:2] or lengths.is_floating_point():
        raise ValueError(
            f"{kind}: lengths is {lengths.dtype} {list(lengths.shape)}, "
            f"expected integers of [{input.shape[1]}]"
        )


@direct
class _Recurrent(torch.autograd.Function):
    """The operator's own gradient, without the host time that torch spends on a list of tensors."""

    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], input: Tensor, *tensors: Tensor | None) -> Any:
        hidden, cell, *weights = tensors
        kind, inputs = rest[0], (input, weights, hidden, cell, *rest[1:])
        results = getattr(ops, kind)(*inputs)
        _save(kind, ctx, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _, wants_input, wants_hidden, wants_cell, *wanted = ctx.needs_input_grad
        input_grad, weight_grads, *state_grads = _gradients(
            ctx, output_grads[:3], wants_input, wanted, wants_hidden, wants_cell
        )
        return None, input_grad, *state_grads, *weight_grads


def _forward_shapes(kind: Kind, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    weights, hidden, cell, lengths, _, listed, _, _, training = arguments
    check_one_device(kind, (input, *weights, hidden, cell))
    sizes, rows = Sizes(*listed), input.shape[:-1]
    batch = lengths.shape[0] if input.dim() == 2 else rows[1]
    outputs, states = sizes.projection or sizes.hidden, sizes.layers * sizes.directions
    kept = (torch.library.get_ctx().new_dynamic_size(),) if sizes.tight else rows
    return (
        input.new_empty(*rows, sizes.directions * outputs),
        input.new_empty(states, batch, outputs),
        input.new_empty(states, batch, sizes.hidden if kind == "lstm" else 0),
        input.new_empty(*kept, getattr(ops, f"{kind}_reserve_width")(listed) if training else 0),
    )


def _backward_shapes(
    input: Tensor, weights: list[Tensor], hidden: Tensor | None, cell: Tensor | None, *rest: Any
) -> list[Tensor]:
    *_, wants_input, wants_weights = rest
    wanted = [input if wants_input else None, hidden, cell, *(weights if wants_weights else [])]
    return [each.new_empty(each.shape) for each in wanted if each is not None]


def _save(kind: Kind, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.kind = kind
    input, weights, hidden, cell, lengths, seed, *ctx.options, _ = inputs
    ctx.save_for_backward(input, hidden, cell, lengths, seed, output[0], output[3], *weights)
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Any, ...]:
    return *_gradients(ctx, output_grads[:3], *ctx.needs_input_grad[:4]), *[None] * 6


def _gradients(
    ctx: Any,
    output_grads: Sequence[Tensor | None],
    wants_input: bool,
    wanted: Sequence[bool],
    *wants_state: bool,
) -> tuple[Any, ...]:
    """The gradients of the input, the weights and both states. `wanted` flags each weight."""
    input, hidden, cell, lengths, seed, output, reserve, *weights = ctx.saved_tensors
    if needs_formula(output_grads):
        sizes, dropout, _ = ctx.options
        found = pull_back(
            lambda x, *rest: recurrent_formula(
                ctx.kind, x, rest[2:], rest[:2], lengths, seed, sizes, dropout
            ),
            (input, hidden, cell, *weights),
            (wants_input, *wants_state, *wanted),
            output_grads,
        )
        return found[0], found[3:], *found[1:3]

    inputs = (input, weights, hidden, cell, lengths, seed, *ctx.options)
    gradients = iter(
        getattr(backward_ops, f"{ctx.kind}_backward")(
            *inputs, output, reserve, *output_grads, wants_input, any(wanted)
        )
    )
    input_grad = next(gradients) if wants_input else None
    state_grads = [None if each is None else next(gradients) for each in (hidden, cell)]
    return input_grad, [next(gradients, None) for _ in weights], *state_grads


for _kind in get_args(Kind):
    _name = f"hotlayers::{_kind}"
    torch.library.register_fake(_name, functools.partial(_forward_shapes, _kind))
    torch.library.register_fake(f"{_name}_backward", _backward_shapes)
    torch.library.register_autograd(_name, _backward, setup_context=functools.partial(_save, _kind))
