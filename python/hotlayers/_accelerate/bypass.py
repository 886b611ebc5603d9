"""Spares a plan's layers their choices, for the inputs on which all of them stay torch's."""

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from hotlayers._accelerate import devices
from hotlayers._accelerate.lowering.choices import Choices, taken
from hotlayers._accelerate.lowering.operands import is_plain
from hotlayers._accelerate.trace.source import compile_graph


def compile_with_bypass(graph: fx.Graph, module: nn.Module) -> Callable[..., Any]:
    """A node's `plain` is the `op` and the `target` by which it runs torch's code, unasked.

    The first call with each kind of input decides, and the results are the same either way.
    """
    choosing = compile_graph(graph)
    nodes = [node for node in graph.nodes if "plain" in node.meta]
    if not nodes:
        return choosing
    for node in nodes:
        node.op, node.target = node.meta["plain"]
    plain = compile_graph(graph)
    runs: Choices[Callable[..., Any]] = Choices()

    def run(*args: Any) -> Any:
        key: tuple[Any, ...] = (module.training, devices.switches("conv"))
        for each in args:
            if not is_plain(each):
                return choosing(*args)
            key += (each.shape, each.stride(), each.dtype, each.device, each.requires_grad)
        if known := runs.get(key):
            return known(*args)
        before = taken.count
        result = choosing(*args)
        runs.keep(key, plain if taken.count == before else choosing)
        return result

    return run
