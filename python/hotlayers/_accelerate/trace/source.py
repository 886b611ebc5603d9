"""Writes Python functions, which cost less on every call than interpreting a graph would."""

from collections.abc import Callable
from typing import Any

from torch import fx


class Source:
    """Objects enter the code by reference, so that none needs a faithful `repr`."""

    def __init__(self) -> None:
        self._scope: dict[str, Any] = {}

    def name(self, value: object) -> str:
        # Python 3.12 never frees an identifier, so all functions draw on the same few.
        name = f"_object{len(self._scope)}"
        self._scope[name] = value
        return name

    def define(self, name: str, parameters: list[str], lines: list[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines])
        defined: dict[str, Callable[..., Any]] = {}
        exec(compile(text, "<hotlayers.accelerate>", "exec"), self._scope, defined)
        return defined[name]


def compile_graph(graph: fx.Graph) -> Callable[..., Any]:
    """fx's own generator calls torch's functions by their names, and writes `a += b` for iadd."""
    source = Source()

    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return value.name
        if isinstance(value, tuple | list):
            items = "".join(f"{text(each)}, " for each in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{text(k)}: {text(v)}" for k, v in value.items()) + "}"
        if isinstance(value, slice):
            return f"{source.name(slice)}{text((value.start, value.stop, value.step))}"
        return source.name(value)

    last_users = {used: node for node in graph.nodes for used in node.all_input_nodes}
    parameters, lines = [], []
    for node in graph.nodes:
        arguments = [*map(text, node.args), *[f"**{text(node.kwargs)}"] * bool(node.kwargs)]
        if node.op == "placeholder":
            parameters.append(node.name)
        elif node.op == "output":
            lines.append(f"return {arguments[0]}")
        else:
            is_method = node.op == "call_method"
            callee = f"{arguments.pop(0)}.{node.target}" if is_method else source.name(node.target)
            lines.append(f"{node.name} = " * bool(node.users) + f"{callee}({', '.join(arguments)})")
            # Activations are freed as early as they can be.
            lines += [f"del {n.name}" for n in node.all_input_nodes if last_users[n] is node]
    return source.define("planned_forward", parameters, lines)
