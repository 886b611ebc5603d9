"""Fuses each Conv2d with what follows it, and joins those that follow each other into chains."""

import dataclasses
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from hotlayers._accelerate import devices
from hotlayers._accelerate.inspection import class_of
from hotlayers._accelerate.lowering.members import Dense
from hotlayers._accelerate.patterns.activations import with_activation
from hotlayers._accelerate.patterns.nodes import can_join, only_user, replace
from hotlayers._accelerate.patterns.unit import RELUS, Match, match
from hotlayers._accelerate.trace.tracer import Tracer
from hotlayers._ops.conv_batch_norm import Unit

CONVOLUTION = nn.Conv2d
_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)


def objection(conv: Any) -> str | None:
    if parametrize.is_parametrized(conv):
        return "it is parametrized"
    if class_of(conv) is not nn.Conv2d:
        return f"{type(conv).__name__} is a subclass"
    return "it has groups, for which torch is faster" if conv.groups != 1 else None


def fuse(node: fx.Node, tracer: Tracer) -> Match | str:
    """Returns what was fused with the convolution at `node`, or the reason why nothing was."""
    conv = node.meta["module"]
    if node.kwargs or len(node.args) != 1:
        return "it is called with keywords"
    found = match(node, _NORMS, RELUS, tracer.read_buffers)
    if isinstance(found, Match):
        found = with_activation(found, tracer.guards)
        unit = Unit(conv, found.members[1].meta["module"], found.relu, found.activation)
        copying = frozenset([unit] * found.relu_copies)
        replace(
            found.members, Dense((unit,), found.add, None, copying), (*node.args, *found.residual)
        )
    return found


def may_pay(argument: object) -> bool:
    """Given a tensor that the rules leave to torch, the other guards would be wasted."""
    return devices.may_take(argument) or not isinstance(argument, Tensor)


def join(graph: fx.Graph) -> None:
    """After every convolution has been fused."""
    for node in list(graph.nodes):
        if _is_dense(node):
            _lengthen(node)


def _is_dense(node: fx.Node) -> bool:
    return isinstance(node.meta.get("chain"), Dense)


def _lengthen(node: fx.Node) -> None:
    """Takes in the dense chain before this one, and a shortcut from that one's input."""
    chain, (input, *residual), members = node.meta["chain"], node.args, [node]

    def plain_chain(other: Any) -> Dense | None:
        found = other.meta.get("chain") if isinstance(other, fx.Node) else None
        fits = isinstance(found, Dense) and found.add is None and only_user(other) is node
        is_once = fits and node.args.count(other) == 1
        return found if is_once and can_join([other, *members]) else None

    if earlier := plain_chain(input):
        assert isinstance(input, fx.Node)
        members.insert(0, input)
        chain, input = dataclasses.replace(chain, units=earlier.units + chain.units), input.args[0]
    if residual and residual[0] is input:
        chain, residual = dataclasses.replace(chain, shortcut="input"), []
    elif residual and (side := plain_chain(first := residual[0])):
        assert isinstance(first, fx.Node)
        shares_norm = side.units[0].norm in [unit.norm for unit in chain.units]
        if len(side.units) == 1 and first.args[0] is input and not shares_norm:
            members.insert(0, first)
            chain, residual = dataclasses.replace(chain, shortcut=side.units[0]), []
    copying = frozenset().union(*(each.meta["chain"].copying for each in members))
    replace(members, dataclasses.replace(chain, copying=copying), (input, *residual))
