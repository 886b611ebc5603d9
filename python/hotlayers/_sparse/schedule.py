"""How the maps of a network fit into one CUDA graph."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch


@dataclass(eq=False)
class Schedule:
    """Follows the sites made from one input. An eager call notes their rows, for a capture to use.

    Maps depend on coordinates alone. So a capture builds each on a stream of its own, and the graph
    runs them beside each other and beside the convolutions.
    """

    capacities: list[int] = field(default_factory=list)
    """For a capture: of each set of sites, the input first, in the order that they are made."""
    rows: list[int] = field(default_factory=list)
    counts: list[torch.Tensor | None] = field(default_factory=list)
    reported: list[torch.cuda.Event] = field(default_factory=list)
    """After these, every count and status can be read."""
    kept: list[object] = field(default_factory=list)
    """What one stream made and another reads. Freed, it would be reused too early."""

    def next_capacity(self) -> int:
        return self.capacities[len(self.rows)]

    def own_capacity(self, most: int) -> int:
        """One that no other level has, so that a result's length tells which level it is of."""
        while most in self.rows and most > 0:
            most -= 1
        return most

    def add(self, rows: int, count: torch.Tensor | None) -> None:
        self.rows.append(rows)
        self.counts.append(count)


@contextlib.contextmanager
def aside(*needs: torch.cuda.Event) -> Iterator[torch.cuda.Event]:
    """Runs the body once these events have passed, and not after the current stream's work."""
    main, side, done = (
        torch.cuda.current_stream(),
        torch.cuda.Stream(priority=-1),
        torch.cuda.Event(),
    )
    for event in needs:
        side.wait_event(event)
    with torch.cuda.stream(side):
        yield done
    done.record(side)
    main.wait_event(done)
