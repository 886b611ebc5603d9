"""What a call may change, which decides what a trace may assume after it and move past it."""

import gc
import inspect
import operator
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from hotlayers._accelerate.inspection import STATE, class_member, class_of, is_library
from hotlayers._accelerate.trace import known
from hotlayers._accelerate.trace.bytecode import assigned_names, read_globals

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
BITWISE = ("and", "or", "xor", "lshift", "rshift")
QUERIES = ("getitem", "neg", "pos", "invert", "eq", "ne", "lt", "le", "gt", "ge")

_PURE_BUILTINS = (abs, bool, divmod, float, int, isinstance, len, max, min, pow, round, slice, type)
_OTHER_BUILTINS = (dict, enumerate, getattr, hasattr, list, range, reversed, str, sum, tuple, zip)
_TORCH_HOMES = ("torch", "torch.functional", "torch.nn.functional", "torch._jit_internal")
_PURE = (
    *(nn.Conv2d, nn.AvgPool2d, nn.MaxPool2d, nn.Upsample, nn.Identity),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm),
    *(getattr(operator, f"__{name}__") for name in (*ARITHMETIC, *BITWISE, *QUERIES)),
    *(functional.pad, functional.avg_pool2d, functional.max_pool2d, functional.interpolate),
    *(*_PURE_BUILTINS, getattr, torch.cat, torch.add, torch.is_tensor),
    *("add", "clone", "contiguous", "dim", "is_contiguous", "is_floating_point", "numel"),
    *("size", "to", "float", "half", "bfloat16", "type", "type_as", "view", "reshape"),
)
_REACH = 6
"""References to follow: from a module to its hooks, a hook, its closure, an object and a model."""


def is_among(value: object, values: Iterable[object]) -> bool:
    """Compares by identity, so that no `__eq__` runs."""
    return any(value is each for each in values)


def is_known_function(function: object) -> bool:
    """It may change the tensors that it is given, but no module and no global."""
    if inspect.isfunction(function):  # A wrapper may take a function's name, but not its globals.
        is_torchs = function.__globals__.get("__name__") in _TORCH_HOMES
        return is_torchs or known.STOCHASTIC_DEPTH.matches(function)
    if inspect.isbuiltin(function) and str(function.__module__).split(".")[0] in ("torch", "math"):
        return True
    return is_among(function, (*_PURE_BUILTINS, *_OTHER_BUILTINS))


def is_known_layer(module: nn.Module) -> bool:
    """The same for a module, as long as it has no hooks or patches."""
    kind = class_of(module)
    is_layer = kind.__module__.startswith(("torch.nn.modules.", "hotlayers."))
    return (
        (is_layer and is_library(kind)) or known.is_same_convolution(module)
    ) and not module._modules


def is_one_of(node: fx.Node, kinds: tuple[Any, ...]) -> bool:
    """A kind is the class of a known layer, a function, or the name of a tensor's method."""
    if "obstacle" in node.meta:
        return False
    if node.op == "call_method":
        return node.target in [each for each in kinds if isinstance(each, str)]
    module = node.meta.get("module")
    kind = node.target if module is None else node.meta.get("kind", class_of(module))
    return is_among(kind, kinds)


def is_pure(node: fx.Node) -> bool:
    """It changes no tensor that it is given, and draws no random number."""
    return ("is_pure" in node.meta or is_one_of(node, _PURE)) and "out" not in node.kwargs


def is_repeatable(node: fx.Node) -> bool:
    """It changes nothing at all, not even a batch norm's averages."""
    return is_pure(node) and not isinstance(node.meta.get("module"), _BatchNorm)


class Reach(NamedTuple):
    """What some code can get at, beyond the values of attributes and globals."""

    modules: set[nn.Module]
    """Those that it holds, such as the model in a hook's closure."""
    assigned: set[str]
    """The names that its functions assign to."""


def reach_of(*start: object) -> Reach:
    found = Reach(set(), set())
    seen: dict[int, object] = {}
    level: list[Any] = list(start)
    for _ in range(_REACH):
        fresh = {id(each): each for each in level if id(each) not in seen}
        seen |= fresh
        level = []
        for each in fresh.values():
            if type(each) is types.FunctionType:
                found.assigned.update(assigned_names(each.__code__))
            if issubclass(type(each), nn.Module):
                modules = set(each.modules()) - found.modules
                found.modules.update(modules)
                level += [class_member(type(module), "forward") for module in modules]
                level += [v for module in modules for k, v in vars(module).items() if k != STATE]
            else:
                level += _held_by(each)
    return found


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        named = map(value.__globals__.get, read_globals(value.__code__))
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *named]
    if kind is weakref.ref:
        return [value()]
    is_opaque = issubclass(kind, torch.Tensor | type | types.ModuleType)
    return [] if is_opaque else gc.get_referents(value)
