from collections.abc import Sequence
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hotlayers._ops.native import autocast_type
from hotlayers._ops.packed_batch import lengths_of
from hotlayers._ops.recurrent import Sizes, recur
from hotlayers._ops.recurrent_formula import Kind

State = tuple[Tensor, Tensor]
States = Sequence[Tensor]
"""The hidden state, and then an LSTM's cell state."""
Lengths = Tensor | Sequence[int]


# Not a torch.nn.LSTM or GRU, at which torch.compile would break the graph.
class _Recurrent(torch.nn.RNNBase):
    _kind: ClassVar[Kind]

    def flatten_parameters(self) -> None:
        """Does nothing: the weights may lie anywhere."""

    def _forward(
        self, input: Tensor | PackedSequence, hx: States | None, lengths: Lengths | None
    ) -> tuple[Tensor | PackedSequence, Any]:
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError(
                    f"{self.mode}: a PackedSequence has its own lengths, expected no others"
                )
            return self._forward_packed(input, hx)
        if input.dim() not in (2, 3):
            raise ValueError(f"{self.mode}: input has {input.dim()} axes, expected 2 or 3")
        if lengths is not None and not isinstance(lengths, Tensor):
            lengths = torch.tensor(
                lengths, dtype=None if len(lengths) else torch.int64, device="cpu"
            )

        if input.dim() == 2:
            self._check(input, hx, ())
            state = None if hx is None else [each.unsqueeze(1) for each in hx]
            lengths = None if lengths is None else lengths.reshape(-1)
            output, final = self._run(input.unsqueeze(1), state, lengths)
            return output.squeeze(1), tuple(each.squeeze(1) for each in final)
        if self.batch_first:
            input = input.transpose(0, 1)
        self._check(input, hx, (input.shape[1],))
        output, final = self._run(input, hx, lengths)
        return output.transpose(0, 1) if self.batch_first else output, final

    def _forward_packed(
        self, input: PackedSequence, hx: States | None
    ) -> tuple[PackedSequence, States]:
        data, batch_sizes, sorted_indices, unsorted_indices = input
        if data.dim() != 2:
            raise RuntimeError(f"{self.mode}: the packed data has {data.dim()} axes, expected 2")
        lengths = lengths_of(batch_sizes)
        self._check(data, hx, (lengths.shape[0],))
        state = None if hx is None else _permuted(hx, sorted_indices)
        output, state = self._run(data, state, lengths)
        return PackedSequence(output, *input[1:]), _permuted(state, unsorted_indices)

    def _check(self, input: Tensor, hx: States | None, batch: tuple[int, ...]) -> None:
        """Raises the kinds of error that torch does, about the shapes that the caller gave."""
        if input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"{self.mode}: input has {input.shape[-1]} features, "
                f"expected input_size {self.input_size}"
            )
        if hx is None:
            return
        states = self.num_layers * (2 if self.bidirectional else 1)
        name, width = "h_0", self.proj_size or self.hidden_size
        for given in hx:
            if given.shape != (expected := (states, *batch, width)):
                raise RuntimeError(
                    f"{self.mode}: {name} has shape {list(given.shape)}, expected {list(expected)}"
                )
            name, width = "c_0", self.hidden_size

    def _run(
        self, input: Tensor, hx: States | None, lengths: Tensor | None
    ) -> tuple[Tensor, States]:
        # By name on every call, since weight drop and parametrizations replace them. A stream is
        # bound by the host, so a parameter is read past Module.__getattr__.
        own, attributes = self._parameters, self.__dict__
        weights: list[Any] = [
            own[name] if name in own and name not in attributes else getattr(self, name)
            for name in self._flat_weights_names
        ]
        state: Sequence[Tensor | None] = (None, None) if hx is None else (*hx, None)[:2]
        if (dtype := autocast_type(input)) and weights[0].dtype != torch.float64:
            input = input.to(dtype)
            weights = [_beside(input, each) for each in weights]
            state = [None if each is None else _beside(input, each) for each in state]
        elif input.dtype != weights[0].dtype:
            raise ValueError(
                f"{self.mode}: input is {input.dtype}, expected the weights' {weights[0].dtype}"
            )

        sizes = Sizes(
            self.input_size,
            self.hidden_size,
            self.proj_size,
            self.num_layers,
            2 if self.bidirectional else 1,
            int(self.bias),
        )
        dropout = self.dropout if self.training and self.num_layers > 1 else 0.0
        output, hidden, cell = recur(self._kind, input, weights, state, lengths, sizes, dropout)
        return output, (hidden, cell) if self._kind == "lstm" else (hidden,)


class LSTM(_Recurrent):
    """torch.nn.LSTM, whose forward also takes the lengths of a padded batch."""

    _kind = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype)
        super().__init__("LSTM", input_size, hidden_size, *options)

    @overload
    def forward(
        self, input: Tensor, hx: State | None = None, *, lengths: Lengths | None = None
    ) -> tuple[Tensor, State]: ...

    @overload
    def forward(
        self, input: PackedSequence, hx: State | None = None
    ) -> tuple[PackedSequence, State]: ...

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
    ) -> tuple[Tensor | PackedSequence, State]:
        """`lengths` may be in any order, on the host or the input's device.

        Past a sequence's length its input is ignored and its output is zero. Its final state is
        the one at its own end, where the reverse direction starts.
        """
        if hx is not None and (isinstance(hx, Tensor) or len(hx) != 2):
            raise RuntimeError("LSTM: expected hx to be a pair (h_0, c_0)")
        return self._forward(input, hx, lengths)


class GRU(_Recurrent):
    """torch.nn.GRU, whose forward also takes the lengths of a padded batch, as our LSTM's does."""

    _kind = "gru"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype)
        super().__init__("GRU", input_size, hidden_size, *options)

    @overload
    def forward(
        self, input: Tensor, hx: Tensor | None = None, *, lengths: Lengths | None = None
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
    ) -> tuple[Tensor | PackedSequence, Tensor]:
        if not (hx is None or isinstance(hx, Tensor)):
            raise RuntimeError(f"GRU: hx is a {type(hx).__name__}, expected one tensor")
        output, (hidden,) = self._forward(input, None if hx is None else (hx,), lengths)
        return output, hidden


def _beside(input: Tensor, tensor: Tensor) -> Tensor:
    """The operator takes float32 as it is, and rounds it as it packs."""
    return tensor if tensor.dtype == torch.float32 else tensor.to(input.dtype)


def _permuted(state: States, order: Tensor | None) -> States:
    return state if order is None else tuple(each.index_select(1, order) for each in state)
