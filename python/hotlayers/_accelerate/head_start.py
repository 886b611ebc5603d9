"""Gives the GPU its first layer before the guards of a large plan run.

A whole model's guards take 0.3 ms, in which the GPU would be idle. In inference its first chain
changes nothing, nor do the graphs of `max_rows`, so those may run first.
If the guards then fail, the result is dropped.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from hotlayers._accelerate import devices
from hotlayers._accelerate.lowering.choices import taken
from hotlayers._accelerate.lowering.formats import Unsettled, settled
from hotlayers._accelerate.lowering.members import Dense
from hotlayers._accelerate.lowering.sparse import find_map
from hotlayers._accelerate.patterns import activations
from hotlayers._accelerate.patterns.unit import guard_functions
from hotlayers._accelerate.replay.replayer import replayer
from hotlayers._accelerate.trace.guards import Guards
from hotlayers.spconv.core import SparseConvTensor

Test = Callable[[tuple[Any, ...]], bool]
_LEAST_NODES = 12
"""A smaller plan's guards are too quick to matter."""


def with_head_start(graph: fx.Graph, holds: Test) -> Test:
    """Returns the guards to use. It may change the graph's first node."""
    input, first = list(graph.nodes)[:2]
    if len(graph.nodes) < _LEAST_NODES or first.args != (input,):
        return holds
    if isinstance(chain := first.meta.get("chain"), Dense):
        is_harmless = _for_chain(chain)
    elif getattr(first.target, "func", None) is find_map:
        is_harmless = _for_graphs(*first.target.args)
    else:
        return holds
    start = _HeadStart(first.target, is_harmless, holds)
    first.target = start.finish
    if "plain" in first.meta:
        first.meta["plain"] = (first.op, lambda input: settled(start.finish(input)))
    return start.holds


def _for_chain(chain: Dense) -> Test:
    guards = Guards()
    guards.arguments(1)
    guard_functions(guards)
    guard_functions(guards, activations.CALLED)
    for conv, norm, *_ in chain.all_units:
        guards.unhooked(conv)
        guards.unhooked(norm)
        guards.require("not {}.training", norm)
    holds = guards.compile()
    return lambda args: holds(args) and type(args[0]) is torch.Tensor and devices.may_take(args[0])


def _for_graphs(conv: Any) -> Test:
    """The first layer's request for its map starts them all."""
    return lambda args: (
        replayer.get() is not None
        and list(map(type, args)) == [SparseConvTensor]
        and not conv.record_voxel_count
    )


class _HeadStart(threading.local):
    def __init__(self, run: Any, is_harmless: Test, holds: Test) -> None:
        self._run, self._is_harmless, self._holds = run, is_harmless, holds
        self._held = False
        """Whether the guards held in the last call. Those that fail once mostly go on failing."""
        self._output: Any = None

    def holds(self, args: tuple[Any, ...]) -> bool:
        output = None
        if self._held and not torch.is_grad_enabled() and self._is_harmless(args):
            with contextlib.suppress(Exception):  # If the error is real, it comes again.
                output = self._run(args[0])
        self._held = self._holds(args)
        self._output = output if self._held else None
        return self._held

    def finish(self, input: Any) -> Any:
        output, self._output = self._output, None
        taken.count += type(output) is Unsettled  # The steps after it then run channels-last.
        return self._run(input) if output is None else output
