"""The LSTM and the GRU step by step in torch's own operators, for what derivatives.py describes."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import linear

from hotlayers._ops.derivatives import widened
from hotlayers._ops.packed_batch import Packing, real_steps, repays_packing

Kind = Literal["lstm", "gru"]
State = tuple[Tensor, Tensor]

_PADDING = 8
"""The kernels pad each direction's outputs to a multiple of this, and draw for the padding too."""
_WORD = 2**32 - 1


def recurrent_formula(
    kind: Kind,
    input: Tensor,
    weights: Sequence[Tensor],
    state: Sequence[Tensor | None],
    lengths: Tensor | None,
    seed: Tensor | None,
    sizes: Sequence[int],
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """It has the operator's arguments and results, and the same seed gives the same masks."""
    _, units, projection, layers, directions, has_bias, *flags = sizes
    values, each_has = widened(input), len(weights) // (layers * directions)
    packing = None
    if lengths is not None and input.dim() == 2:
        packing = Packing(lengths, int(lengths[:1].sum()), input.device)
        values = packing.pad(values)
    steps, batch, _ = values.shape
    hidden, cell = (
        values.new_zeros(layers * directions, batch, width) if given is None else widened(given)
        for given, width in zip(
            state, (projection or units, units if kind == "lstm" else 0), strict=True
        )
    )
    present = None
    if lengths is not None:
        present = real_steps(lengths.to(input.device), steps)[..., None]
        values = torch.where(present, values, 0)  # The padding may hold NaN.

    finals = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own = [widened(each) for each in weights[index * each_has :][:each_has]]
            gates = linear(values, own[0], own[2] if has_bias else None)
            recurrent = own[1], own[3] if has_bias else None
            if kind == "gru":
                advance = functools.partial(_gru_step, *recurrent)
            else:
                advance = functools.partial(_lstm_step, *recurrent, own[-1] if projection else None)
            output, *final = _recur(advance, gates, hidden[index], cell[index], present, direction)
            outputs.append(output)
            finals.append(final)
        stacked = torch.stack(outputs, 2)
        if seed is not None and layer < layers - 1:
            scale = 1 / (1 - dropout) if dropout < 1 else 0.0
            rows = _row_numbers(values, lengths, layer, packing is not None, any(flags[:1]))
            stacked = torch.where(
                _kept(rows, directions, projection or units, seed, dropout), stacked * scale, 0
            )
        values = stacked.flatten(2)
    hidden, cell = (torch.stack(each).to(input.dtype) for each in zip(*finals, strict=True))
    return (packing.pack(values) if packing else values).to(input.dtype), hidden, cell


def _lstm_step(
    weight: Tensor, bias: Tensor | None, projection: Tensor | None, of_input: Tensor, state: State
) -> State:
    enters, stays, candidate, leaves = (of_input + linear(state[0], weight, bias)).chunk(4, 1)
    cell = stays.sigmoid() * state[1] + enters.sigmoid() * candidate.tanh()
    hidden = leaves.sigmoid() * cell.tanh()
    return hidden if projection is None else linear(hidden, projection), cell


def _gru_step(weight: Tensor, bias: Tensor | None, of_input: Tensor, state: State) -> State:
    given, recurrent = of_input.chunk(3, 1), linear(state[0], weight, bias).chunk(3, 1)
    reset, update = ((given[i] + recurrent[i]).sigmoid() for i in range(2))
    candidate = (given[2] + reset * recurrent[2]).tanh()
    return candidate + update * (state[0] - candidate), state[1]


def _recur(
    advance: Callable[[Tensor, State], State],
    gates: Tensor,
    hidden: Tensor,
    cell: Tensor,
    present: Tensor | None,
    direction: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """One direction of one layer, from the input's share of the gates."""
    order = -1 if direction else 1
    outputs = []
    for step, of_input in list(enumerate(gates.unbind()))[::order]:
        output, new_cell = advance(of_input, (hidden, cell))
        if present is None:
            hidden, cell = output, new_cell
        else:
            hidden = torch.where(present[step], output, hidden)
            cell = torch.where(present[step], new_cell, cell)
            output = torch.where(present[step], output, 0)
        outputs.append(output)
    return torch.stack(outputs[::order]) if outputs else hidden[None][:0], hidden, cell


def _row_numbers(
    values: Tensor, lengths: Tensor | None, layer: int, is_packed: bool, is_tight: bool
) -> Tensor:
    """[steps, batch]: where the kernels have a layer's rows, after the layers before it."""
    (steps, batch, _), device = values.shape, values.device
    padded = torch.arange(steps * batch, device=device).view(steps, batch) + layer * steps * batch
    if lengths is None or not lengths.is_cpu:
        return padded
    # With lengths on the host they may pack the batch, in the order of Packing.
    longest_first, order = lengths.sort(descending=True, stable=True)
    is_real = real_steps(longest_first, steps).flatten()
    rows = is_real.sum()
    packed = (is_real.cumsum(0) - 1 + layer * rows).view(steps, batch)[:, order.argsort()]
    packs = repays_packing(rows, steps, batch) | is_packed | (is_tight & (rows < steps * batch))
    return torch.where(packs.to(device), packed.to(device), padded)


def _kept(rows: Tensor, directions: int, width: int, seed: Tensor, dropout: float) -> Tensor:
    """The mask of src/ops/lstm/dropout.h, for outputs of [*rows.shape, directions, width]."""
    padded = -(-width // _PADDING) * _PADDING
    draws = directions * padded // 4
    counters = rows[..., None] * draws + torch.arange(draws, device=seed.device)
    words = _philox(seed[0], counters, seed[1]).view(*rows.shape, directions, padded)
    return words[..., :width] >= int(dropout * 2**32)


def _philox(key: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Philox4x32-10, with each word in an int64. A product may wrap, which keeps its 64 bits."""

    def halves(bits: Tensor) -> tuple[Tensor, Tensor]:
        return bits & _WORD, (bits >> 32) & _WORD

    (a, b), (c, d), keys = halves(low), halves(high), halves(key)
    for round in range(10):
        first, second = halves(0xD2511F53 * a), halves(0xCD9E8D57 * c)
        a = second[1] ^ b ^ ((keys[0] + round * 0x9E3779B9) & _WORD)
        c = first[1] ^ d ^ ((keys[1] + round * 0xBB67AE85) & _WORD)
        b, d = second[0], first[0]
    return torch.stack([a, b, c, d], -1)
