"""Finds convolution, batch norm, add and ReLU in a graph, and makes them one node."""

import operator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from hotlayers._accelerate.fused import Add, Dense, Sparse, add_to_residual
from hotlayers._accelerate.modules import class_of, has_hooks
from hotlayers._accelerate.tracer import Tracer
from hotlayers._accelerate.values import features_of
from hotlayers._conv.unit import Unit
from hotlayers.spconv import SparseBatchNorm, SparseConvTensor, SparseReLU, SparseSyncBatchNorm
from hotlayers.spconv.conv import SparseConvolution

_DENSE_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)
_SPARSE_NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm, SparseBatchNorm, SparseSyncBatchNorm)
_RELUS = (nn.ReLU, SparseReLU, torch.relu, torch.relu_, functional.relu, "relu", "relu_")
_ADDS = (operator.add, torch.add, "add")
_ADDS_IN_PLACE = (operator.iadd, "add_")
_PURE = (
    *(nn.Conv2d, nn.AvgPool2d, nn.MaxPool2d, nn.Upsample, *_DENSE_NORMS, *_SPARSE_NORMS),
    *(getattr, operator.getitem, operator.mul, features_of, SparseConvTensor.replace_feature),
    *(functional.pad, functional.avg_pool2d, functional.max_pool2d, functional.interpolate),
    *(torch.cat, "size", "contiguous", "to", "clone", *_ADDS),
)


def _kind(node: fx.Node) -> Any:
    """The class of a module without hooks, a function, or a method's name."""
    if (module := node.meta.get("module")) is not None:
        return None if has_hooks(module) else class_of(module)
    return node.meta.get("function", node.target)


def _is_one_of(node: fx.Node, kinds: tuple[Any, ...]) -> bool:
    kind = _kind(node)
    return any(kind is each or (isinstance(kind, str) and kind == each) for each in kinds)


def _is_pure(node: fx.Node) -> bool:
    """It changes no tensor that it is given."""
    return ("is_pure" in node.meta or _is_one_of(node, _PURE)) and "out" not in node.kwargs


def _can_join(members: list[fx.Node]) -> bool:
    """They will all run where the last one does, so nothing between them may interfere."""
    norms = {norm for each in members for norm in _norms_of(each)}
    node = min(members)
    while (node := node.next) is not max(members):
        if node not in members and (not _is_pure(node) or norms & _norms_of(node)):
            return False
    return True


def _norms_of(node: fx.Node) -> set[nn.Module]:
    modules = (*node.meta.get("norms", ()), node.meta.get("module"))
    return {each for each in modules if isinstance(each, _DENSE_NORMS + _SPARSE_NORMS)}


def _is_dense(node: fx.Node) -> bool:
    return isinstance(node.meta.get("chain"), Dense)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


class Fusion:
    def __init__(self, tracer: Tracer) -> None:
        graph = self.graph = tracer.graph
        self.guards, self.read_buffers = tracer.guards, tracer.read_buffers
        self.fused: dict[nn.Module, str] = {}
        self.refused: dict[nn.Module, str] = {}
        for node in reversed(graph.nodes):  # A method's look-up is no user of its owner.
            if node.target is getattr and not node.users:
                graph.erase_node(node)
        for node in list(graph.nodes):
            if isinstance(conv := node.meta.get("module"), nn.Conv2d | SparseConvolution):
                if objection := self._object(node, conv):
                    self.refused[conv] = objection
                else:
                    self._fuse(node, conv)
        for node in list(graph.nodes):
            if _is_dense(node):
                self._lengthen(node)
        for node in list(graph.nodes):
            if _is_dense(node) and node.users and all(map(_is_dense, node.users)):
                self._replace([node], node.meta["chain"]._replace(is_inner=True), node.args)

    def _object(self, node: fx.Node, conv: nn.Module) -> str | None:
        is_dense = isinstance(conv, nn.Conv2d)
        if has_hooks(conv):
            return "it has hooks"
        if is_dense and (class_of(conv) is not nn.Conv2d or node.kwargs):
            return f"{type(conv).__name__} is a subclass, or is called with keywords"
        if not is_dense and "is_traced" not in node.meta:
            return "it has a forward of its own, or is given a second input"
        if not is_dense and not {"weight", "bias"} <= conv._parameters.keys():
            return "its weight is computed"
        if is_dense and conv.groups != 1:
            return "it has groups, for which torch is faster"
        norms = _DENSE_NORMS if is_dense else _SPARSE_NORMS
        following = [each for each in node.users if isinstance(each.meta.get("module"), norms)]
        if not following:
            return "no batch norm follows it"
        if len(node.users) > 1:
            return "its output is also used elsewhere"
        norm = following[0].meta["module"]
        if not _is_one_of(following[0], norms) or following[0].kwargs:
            return "its batch norm has hooks, or is a subclass"
        if norm.num_features != conv.out_channels:
            return "its batch norm has other channels"
        if norm in self.read_buffers:
            return "its batch norm's averages are read elsewhere"
        if not _can_join([node, following[0]]):
            return "code before its batch norm might change its input"
        return None

    def _fuse(self, node: fx.Node, conv: Any) -> None:
        members = [node, next(iter(node.users))]
        norm, steps = members[1].meta["module"], ["batch norm"]
        add, residual = self._find_add(members)
        if add is not None:
            members.append(next(iter(members[-1].users)))
            steps.append("add")
        user = _only_user(members[-1])
        relu = user is not None and _is_one_of(user, _RELUS) and _can_join([*members, user])
        if relu and user is not None:
            members.append(user)
            steps.append("ReLU")
        chain: Dense | Sparse
        if isinstance(conv, nn.Conv2d):
            chain = Dense((Unit(conv, norm, relu),), add)
        else:
            chain = Sparse(conv, norm, relu, add, members[1].meta.get("skips_empty", False))
        for module in filter(None, (each.meta.get("module") for each in members)):
            self.guards.unhooked(module)
        self._replace(members, chain, (*node.args, *residual))
        self.fused[conv] = ", ".join(steps)

    def _find_add(self, members: list[fx.Node]) -> tuple[Add | None, tuple[Any, ...]]:
        """The model's add, as a function of (output, residual), and the residual."""
        user = _only_user(members[-1])
        if user is None or user.kwargs or len(user.args) != 2 or user.args[0] is user.args[1]:
            return None, ()
        if not _can_join([*members, user]):
            return None, ()
        if user.args[0] is members[-1] and _is_one_of(user, _ADDS_IN_PLACE):
            return operator.iadd, user.args[1:]
        if _is_one_of(user, _ADDS):
            is_first = user.args[0] is members[-1]
            return (operator.add, user.args[1:]) if is_first else (add_to_residual, user.args[:1])
        return None, ()

    def _lengthen(self, node: fx.Node) -> None:
        """Takes in the dense chain before this one, and a shortcut from that one's input."""
        chain, (input, *residual), members = node.meta["chain"], node.args, [node]

        def plain_chain(other: Any) -> Dense | None:
            found = other.meta.get("chain") if isinstance(other, fx.Node) else None
            fits = isinstance(found, Dense) and found.add is None and _only_user(other) is node
            is_once = fits and node.args.count(other) == 1
            return found if is_once and _can_join([other, *members]) else None

        if earlier := plain_chain(input):
            assert isinstance(input, fx.Node)
            members.insert(0, input)
            chain, input = chain._replace(units=earlier.units + chain.units), input.args[0]
        if residual and residual[0] is input:
            chain, residual = chain._replace(shortcut="input"), []
        elif residual and (side := plain_chain(first := residual[0])):
            assert isinstance(first, fx.Node)
            shares_norm = side.units[0].norm in [unit.norm for unit in chain.units]
            if len(side.units) == 1 and first.args[0] is input and not shares_norm:
                members.insert(0, first)
                chain, residual = chain._replace(shortcut=side.units[0]), []
        self._replace(members, chain, (input, *residual))

    def _replace(
        self, members: list[fx.Node], chain: Dense | Sparse, args: tuple[Any, ...]
    ) -> None:
        with self.graph.inserting_after(members[-1]):
            node = self.graph.call_function(lambda *args: chain(*args), args)
        norms = set().union(*map(_norms_of, members))
        node.meta.update(chain=chain, norms=norms, is_pure=True)
        members[-1].replace_all_uses_with(node)
        for member in sorted(members, reverse=True):
            self.graph.erase_node(member)
