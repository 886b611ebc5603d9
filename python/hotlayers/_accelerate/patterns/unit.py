"""A convolution with the batch norm, add and ReLU that follow it, dense or sparse."""

import inspect
import operator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from hotlayers._accelerate.lowering.epilogue import Add, add_to_residual
from hotlayers._accelerate.patterns.nodes import can_join, only_user
from hotlayers._accelerate.trace.effects import is_known_function, is_one_of
from hotlayers._accelerate.trace.guards import Guards
from hotlayers._ops.activations import ActivationFunction

NO_NORM = "no batch norm follows it"
RETURNED = "its output is returned"
"""Then the batch norm may be in the caller."""

RELUS = (nn.ReLU, torch.relu, torch.relu_, functional.relu, "relu", "relu_")
Functions = tuple[tuple[Any, str], ...]
_FUNCTIONS: Functions = (
    *((functional, name) for name in ("conv2d", "batch_norm", "relu")),
    *((torch, name) for name in ("batch_norm", "relu", "relu_")),
    *((torch.Tensor, name) for name in ("__add__", "__iadd__", "add", "add_", "relu", "relu_")),
)
"""What the members of a unit call. Profilers and counters of operations patch them."""


class Match(NamedTuple):
    members: list[fx.Node]
    """The nodes of the convolution, the norm, the add and the activation, where there are any."""
    add: Add | None
    residual: tuple[Any, ...]
    """One value if there is an add."""
    relu: bool
    activation: ActivationFunction | None = None
    """One other than ReLU."""

    @property
    def relu_copies(self) -> bool:
        """The model's ReLU makes a new tensor, which for one pixel may get other strides."""
        last = self.members[-1]
        is_asked = getattr(last.meta.get("module"), "inplace", False) or last.kwargs.get("inplace")
        is_in_place = is_asked or any(last.args[1:]) or is_one_of(last, (torch.relu_, "relu_"))
        return self.relu and not is_in_place

    @property
    def tail(self) -> list[str]:
        """The names of the steps after the norm."""
        steps = ["add"] * (self.add is not None) + ["ReLU"] * self.relu
        return steps if self.activation is None else [*steps, self.activation.name]

    @property
    def steps(self) -> str:
        modules: list[Any] = [each.meta.get("module") for each in self.members]
        has_norm = any(isinstance(each, _BatchNorm) for each in modules)
        steps = ["batch norm"] if has_norm else ["bias"] * (modules[0].bias is not None)
        return ", ".join(steps + self.tail) or "the rest of its stage"


def guard_functions(guards: Guards, functions: Functions = _FUNCTIONS) -> str | None:
    """Returns the name of one that is patched already."""
    for owner, name in functions:
        function = getattr(owner, name)
        is_own = is_known_function(function) or inspect.ismethoddescriptor(function)
        if not (is_own and getattr(function, "__name__", None) == name):
            return f"{owner.__name__}.{name}"
        guards.require(f"{{}}.{name} is {{}}", owner, function)
    return None


def match(
    node: fx.Node,
    norms: tuple[Any, ...],
    relus: tuple[Any, ...],
    read_buffers: set[nn.Module],
    adds_numbers: bool = True,
) -> Match | str:
    """What may run as one with the convolution at `node`, or the reason why nothing may."""
    following = [each for each in node.users if isinstance(each.meta.get("module"), _BatchNorm)]
    if not following:
        return _why_no_norm(node)
    if len(node.users) > 1:
        return "its output is also used elsewhere"
    members = [node, following[0]]
    if objection := norm_objection(following[0], norms, read_buffers):
        return objection
    if not can_join(members):
        return "code before its batch norm might change its input"
    return match_tail(members, relus, adds_numbers=adds_numbers)


def norm_objection(
    node: fx.Node, norms: tuple[Any, ...], read_buffers: set[nn.Module]
) -> str | None:
    """Why the batch norm at `node` cannot be fused, in the words of its convolution's line."""
    norm = node.meta["module"]
    if obstacle := node.meta.get("obstacle"):
        return f"its batch norm {obstacle}"
    if not is_one_of(node, norms):
        return f"its batch norm is a {type(norm).__name__}"
    if node.kwargs or len(node.args) != 1:
        return "its batch norm is called with keywords"
    return "its batch norm's averages are read elsewhere" if norm in read_buffers else None


def match_tail(
    members: list[fx.Node],
    relus: tuple[Any, ...],
    own_add: tuple[Add, tuple[Any, ...]] | None = None,
    adds_numbers: bool = True,
) -> Match:
    """With the add that follows the members, unless the last is one, and with the ReLU."""
    add, residual = own_add or _find_add(members, adds_numbers)
    if add is not None and own_add is None:
        members = [*members, next(iter(members[-1].users))]
    user = only_user(members[-1])
    is_relu = user is not None and is_one_of(user, relus) and len(user.all_input_nodes) == 1
    if user is not None and is_relu and can_join([*members, user]):
        return Match([*members, user], add, residual, relu=True)
    return Match(members, add, residual, relu=False)


def _why_no_norm(node: fx.Node) -> str:
    for user in node.users:
        if "obstacle" in user.meta and (module := user.meta.get("module")) is not None:
            first = next((each for each in module.modules() if each._parameters), None)
            if isinstance(first, _BatchNorm):
                return f"its batch norm is inside a module that {user.meta['obstacle']}"
    return RETURNED if any(each.op == "output" for each in node.users) else NO_NORM


def _find_add(members: list[fx.Node], adds_numbers: bool) -> tuple[Add | None, tuple[Any, ...]]:
    """The model's add, as a function of (output, residual), and the residual."""
    output, user = members[-1], only_user(members[-1])
    if user is None or user.kwargs or len(user.args) != 2 or not can_join([*members, user]):
        return None, ()
    first, second = user.args
    terms = (fx.Node, int, float) if adds_numbers else (fx.Node,)
    if first is second or not all(isinstance(each, terms) for each in user.args):
        return None, ()
    if first is output and is_one_of(user, (operator.iadd, "add_")):
        return operator.iadd, (second,)
    if first is output and is_one_of(user, (operator.add, torch.add, "add")):
        return operator.add, (second,)
    if is_one_of(user, (operator.add, torch.add)):  # Not the method, which a set has too.
        return add_to_residual, (first,)
    return None, ()
