"""Trains the same tagger on hotlayers' LSTM and on torch's, and draws both loss curves.

The task is to tell how deeply each token of a string of brackets is nested.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from rich.progress import track
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import hotlayers

MAX_LENGTH = 100
DEPTHS = 8
PADDING = -100
"""The label that cross_entropy ignores."""


class Batch(NamedTuple):
    tokens: torch.Tensor
    lengths: torch.Tensor
    depths: torch.Tensor


def make_batch(device: torch.device, size: int = 32) -> Batch:
    """A token closes a bracket, does nothing, or opens one. The depth is kept in range."""
    tokens = torch.randint(3, (MAX_LENGTH, size))
    lengths = torch.randint(MAX_LENGTH // 4, MAX_LENGTH + 1, (size,))
    depths, depth = torch.empty_like(tokens), torch.zeros_like(lengths)
    for position, token in enumerate(tokens):
        depth = (depth + token - 1).clamp(0, DEPTHS - 1)
        depths[position] = depth.masked_fill(position >= lengths, PADDING)
    return Batch(tokens.to(device), lengths, depths.to(device))


class Tagger(nn.Module):
    def __init__(self, kind: type[nn.LSTM | hotlayers.nn.LSTM]) -> None:
        super().__init__()
        self.embed = nn.Embedding(3, 16)
        self.lstm = kind(16, 64, num_layers=2, bidirectional=True)
        self.head = nn.Linear(128, DEPTHS)

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        if isinstance(self.lstm, hotlayers.nn.LSTM):
            y, _ = self.lstm(x, lengths=lengths)  # It takes packed sequences too.
        else:
            packed, _ = self.lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))
            y, _ = pad_packed_sequence(packed, total_length=len(x))
        logits: torch.Tensor = self.head(y)
        return logits


def train(name: str, model: Tagger, batches: list[Batch]) -> torch.Tensor:
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    losses, start = [], time.perf_counter()
    for tokens, lengths, depths in track(batches, name, transient=True):
        loss = nn.functional.cross_entropy(model(tokens, lengths).flatten(0, 1), depths.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    curve = torch.stack(losses).cpu()
    print(f"{name}: loss {curve[0]:.3f} to {curve[-1]:.3f} in {time.perf_counter() - start:.1f} s")
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=Path("lstm.png"), help="the picture")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"argument --steps: {args.steps} is not positive")
    if not args.output.parent.is_dir():
        parser.error(f"argument --output: there is no folder {args.output.parent}")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    batches = [make_batch(device) for _ in range(args.steps)]
    models = {"torch": Tagger(nn.LSTM), "hotlayers": Tagger(hotlayers.nn.LSTM)}
    models["hotlayers"].load_state_dict(models["torch"].state_dict())
    curves = {name: train(name, model.to(device), batches) for name, model in models.items()}
    print(f"The curves differ by at most {(curves['torch'] - curves['hotlayers']).abs().max():.1e}")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    for (name, curve), width in zip(curves.items(), (4, 1), strict=True):
        axes.plot(curve, label=name, linewidth=width)
    axes.legend()
    figure.savefig(args.output, dpi=130)
    print(f"Drew {args.output}")


if __name__ == "__main__":
    main()
