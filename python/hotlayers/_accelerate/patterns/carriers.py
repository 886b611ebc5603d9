"""Finds the steps between chains that can stay channels-last, so that a model converts once."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from hotlayers._accelerate.lowering import carriers
from hotlayers._accelerate.lowering.batch_norm import BatchNorm
from hotlayers._accelerate.lowering.carriers import Function
from hotlayers._accelerate.lowering.dense import Chain
from hotlayers._accelerate.lowering.members import (
    Carrier,
    Dense,
    Link,
    Member,
    connected,
    lasting_links,
)
from hotlayers._accelerate.lowering.regions import Region
from hotlayers._accelerate.lowering.resize import with_quick_gradient
from hotlayers._accelerate.lowering.units import pair, shrink_of
from hotlayers._accelerate.patterns.nodes import only_user
from hotlayers._accelerate.patterns.unit import RELUS
from hotlayers._accelerate.trace import known
from hotlayers._accelerate.trace.effects import is_one_of

# Nothing that draws a number for each element belongs here: its draws follow the memory's order.
_ACTIVATIONS = (
    *(nn.Sigmoid, nn.Tanh, nn.GELU, torch.sigmoid, torch.tanh, functional.gelu),
    *(functional.sigmoid, "sigmoid", "tanh"),
)
_MAY_BE_IN_PLACE = (
    *(*RELUS, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.Hardswish, nn.Hardsigmoid, nn.Mish, nn.ELU),
    *(functional.relu6, functional.leaky_relu, functional.silu, functional.hardswish),
    *(functional.hardsigmoid, functional.mish, functional.elu),
)
_ARITHMETIC = (operator.add, operator.mul, operator.truediv, torch.add, torch.mul, "add", "mul")
_ARITHMETIC_IN_PLACE = (operator.iadd, operator.imul, "add_", "mul_")
_RESIZES = (nn.Upsample, functional.interpolate)
_METHODS_OF_SHAPE = ("size", "dim", "numel", "new_empty")
_ATTRIBUTES_OF_SHAPE = ("shape", "ndim", "dtype", "device")


class _Found(NamedTuple):
    member: Member
    operands: tuple[Any, ...]
    """The arguments that it may be given channels-last."""
    lower: Callable[[Function, bool], Function] | None = None
    """For a carrier. It takes the node's own function, and whether the carrier is inner."""
    writes: bool = True
    """Its result may be channels-last."""


def lower_regions(graph: fx.Graph) -> None:
    """Gives chains and carriers their code. It comes last, as it hides what their nodes call."""
    found = {node: each for node in graph.nodes if (each := _member_at(node))}
    for node in found:
        if is_one_of(node, _RESIZES) and _argument(node, 3, "mode") == "bilinear":
            node.target = with_quick_gradient(node.target)
    links = []
    for node, each in found.items():
        if each.writes and all(_reads(user, found.get(user), node) for user in node.users):
            for reader in map(found.__getitem__, node.users):
                is_chain = isinstance(reader.member, Dense)
                places = [i for i, operand in enumerate(reader.operands) if operand is node]
                links += [Link(each.member, reader.member, is_chain and i > 0) for i in places]
    links = lasting_links(links)
    regions: dict[Member, Region] = {}
    for members in connected((each.member for each in found.values()), links):
        regions |= dict.fromkeys(members, Region(members, links))
    for node, (member, _, lower, _) in found.items():
        if isinstance(member, Dense):
            chain = Chain(member, regions[member])
            node.target, node.meta["plain"] = chain.run, (node.op, chain.run_plain)
        elif member in regions and lower is not None:
            node.meta.setdefault("plain", (node.op, node.target))
            function: Any = _method(node.target) if node.op == "call_method" else node.target
            node.op, node.target = (
                "call_function",
                lower(function, regions[member].is_inner(member)),
            )


def _reads(user: fx.Node, found: _Found | None, node: fx.Node) -> bool:
    """The user takes the node as an operand, and in no other way."""
    uses: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), uses.append)
    return found is not None and uses.count(node) == found.operands.count(node)


def _method(name: Any) -> Function:
    return lambda owner, /, *args, **kwargs: getattr(owner, name)(*args, **kwargs)


def _member_at(node: fx.Node) -> _Found | None:
    fused = node.meta.get("chain")
    if isinstance(fused, Dense):
        return _Found(fused, node.args)
    if isinstance(fused, BatchNorm):
        lower = functools.partial(carriers.norm, fused.norm)
        return _Found(Carrier("norm", len(node.args), fused), node.args, lower)
    if fused is not None or not node.args or "out" in node.kwargs:
        return None
    return _query_at(node) or _pointwise_at(node) or _window_at(node) or _cat_at(node)


def _unary(node: fx.Node, member: Carrier, accepts: Any = None) -> _Found:
    return _Found(member, node.args[:1], functools.partial(carriers.unary, accepts=accepts))


def _argument(node: fx.Node, index: int, name: str, default: Any = None) -> Any:
    """A layer's attribute or a function's argument, as it is during the trace."""
    if "module" in node.meta:
        return getattr(node.meta["module"], name, default)
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def _query_at(node: fx.Node) -> _Found | None:
    is_attribute = "is_look_up" in node.meta and node.args[1] in _ATTRIBUTES_OF_SHAPE
    if is_attribute or is_one_of(node, _METHODS_OF_SHAPE):
        member = Carrier("query")
    elif is_one_of(node, ("mean", torch.mean)) and _are_both_axes(_argument(node, 1, "dim")):
        member = Carrier("global pool")  # A reduction's result is contiguous.
    else:
        return None
    return _Found(member, node.args[:1], lambda function, _: carriers.query(function), False)


def _are_both_axes(axes: Any) -> bool:
    is_pair = isinstance(axes, tuple | list) and list(map(type, axes)) == [int, int]
    return is_pair and {each % 4 for each in axes} == {2, 3}


def _pointwise_at(node: fx.Node) -> _Found | None:
    """A result may get a copy in torch's format, so no other step may hold what it changes."""
    first = node.args[0]
    is_alone = isinstance(first, fx.Node) and only_user(first) is node
    may_return_it = is_one_of(node, _MAY_BE_IN_PLACE) or known.STOCHASTIC_DEPTH.matches(node.target)
    if is_one_of(node, _ACTIVATIONS) or (is_alone and may_return_it):
        return _unary(node, Carrier("pointwise"))
    is_in_place = is_alone and is_one_of(node, _ARITHMETIC_IN_PLACE)
    if (is_in_place or is_one_of(node, _ARITHMETIC)) and len(node.args) == 2 and not node.kwargs:
        lower = functools.partial(carriers.pointwise, is_in_place=is_in_place)
        return _Found(Carrier("pointwise", 2), node.args, lower)
    return None


def _window_at(node: fx.Node) -> _Found | None:
    module = node.meta.get("module")
    is_same = (
        module is not None and "obstacle" not in node.meta and known.is_same_convolution(module)
    )
    if is_same or is_one_of(node, (nn.Conv2d,)):
        accepts = functools.partial(carriers.conv_accepts, module)
        return _unary(node, Carrier("conv", layer=module), accepts)
    if is_one_of(node, _RESIZES):  # The other modes are several times slower in channels-last.
        is_quick = _argument(node, 3, "mode", "nearest") in ("nearest", "bilinear")
        return _unary(node, Carrier("resize")) if is_quick else None
    if is_one_of(node, (nn.AdaptiveAvgPool2d, functional.adaptive_avg_pool2d)):
        is_global = pair(_argument(node, 1, "output_size")) in [(1, 1), ([1, 1], [1, 1])]
        return _unary(node, Carrier("global pool")) if is_global else None
    is_average = is_one_of(node, (nn.AvgPool2d, functional.avg_pool2d))
    if not (is_average or is_one_of(node, (nn.MaxPool2d, functional.max_pool2d))):
        return None
    stride = _argument(node, 2, "stride") or _argument(node, 1, "kernel_size")
    member = Carrier("pool", shrink=shrink_of(stride))
    if not is_average:
        return _unary(node, member)
    # On a GPU, torch's channels-last gradient of an average leaves out the padding.
    if module is not None:
        return _unary(node, member, lambda _: module.padding == 0)
    return _unary(node, member) if _argument(node, 3, "padding", 0) == 0 else None


def _cat_at(node: fx.Node) -> _Found | None:
    items = node.args[0]
    if is_one_of(node, (torch.cat, torch.concat)) and isinstance(items, tuple | list):
        return _Found(Carrier("cat", len(items)), tuple(items), carriers.cat)
    return None
