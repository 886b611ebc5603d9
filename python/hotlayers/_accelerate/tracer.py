"""Turns a module's forward into a graph that does exactly the same, or says why it cannot.

torch.fx's own tracer freezes attributes, globals, `isinstance` and random numbers without a word,
and turns `+=` into `+`. Here the code sees only stand-ins: what it reads is guarded, what it calls
is recorded, and a decision that rests on neither ends the trace.
"""

import builtins
import copy
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn

from hotlayers._accelerate import bytecode, fused
from hotlayers._accelerate.guards import Guards
from hotlayers._accelerate.modules import class_of, has_hooks
from hotlayers._accelerate.values import (
    SparseValue,
    UnprovableError,
    Value,
    has_container,
    unpacked,
)
from hotlayers.spconv.conv import SparseConvolution
from hotlayers.spconv.modules import SparseSequential, _OnFeatures, is_spconv_module

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.memory_format, type(...))
_PURE_BUILTINS = (len, range, zip, enumerate, reversed, list, tuple, sum, getattr, hasattr)
_FRAME_BUILTINS = (super, locals, globals, vars, dir, eval, exec)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, SparseSequential)
_WINDOW = ("subm", "inverse", "transposed", "indice_key", "kernel_size", "dilation")
_CONTAINER_METHODS = ("children", "items", "keys", "values")


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def _is_library(function: object) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == "torch"


def _is_plain_layer(module: nn.Module) -> bool:
    """Only torch's own code runs when it is called."""
    return _is_library(class_of(module)) and not has_hooks(module)


def _is_present(node: fx.Node) -> bool:
    """It is never None."""
    module = node.meta.get("module")
    is_layer = module is not None and _is_plain_layer(module)
    return is_layer or node.op == "placeholder" or "is_present" in node.meta


class Standin:
    """A module, a Python module or a function, as the traced code sees it."""

    _tracer: "Tracer"
    _real: Any

    def __init__(self, tracer: "Tracer", real: Any) -> None:
        vars(self).update(_tracer=tracer, _real=real)

    def __getattr__(self, name: str) -> Any:
        return self._tracer.read(self._real, name)

    def __setattr__(self, name: str, value: object = None) -> None:
        raise UnprovableError(f"sets the attribute {name}")

    __delattr__ = __setattr__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._real, nn.Module):
            return self._tracer.call_module(self._real, args, kwargs)
        return self._tracer.call_function(self._real, args, kwargs)

    def _contents(self) -> Any:
        self._tracer.guards.structure(self._real)
        if class_of(self._real) not in _CONTAINERS:
            raise UnprovableError(f"looks into a {type(self._real).__name__}")
        return self._real

    def __bool__(self) -> bool:
        return not hasattr(self._real, "__len__") or len(self) > 0

    def __len__(self) -> int:
        return len(self._contents())

    def __iter__(self) -> Iterator[Any]:
        return map(self._tracer.wrap, self._contents())

    def __getitem__(self, index: Any) -> Any:
        contents = self._contents()
        if isinstance(index, slice) and isinstance(contents, nn.ModuleList):
            return self._tracer.wrap(list(contents)[index])
        if isinstance(index, slice):
            raise UnprovableError("slices a Sequential")
        return self._tracer.wrap(contents[index])

    def __eq__(self, other: object) -> bool:
        raise UnprovableError("compares modules or functions")

    __hash__ = None  # type: ignore[assignment]


class Tracer:
    def __init__(self, root: nn.Module, training: bool) -> None:
        """Modules are taken to be in this mode."""
        self.graph, self.guards = fx.Graph(), Guards()
        self.root, self.training = root, training
        self.reads_mode = False
        self._exposed: set[nn.Module] = set()
        """Code that the trace cannot see may have changed their attributes."""
        self._calls_unseen_code = False
        self.read_buffers: set[nn.Module] = set()
        """The owners of the buffers that the traced code reads."""

    def trace(self) -> int:
        """Returns the number of arguments. Optional ones keep their defaults."""
        forward = class_of(self.root).forward
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        if any(each.kind is each.VAR_POSITIONAL for each in parameters):
            raise UnprovableError("takes *args")
        required = [
            each
            for each in parameters
            if each.default is each.empty and each.kind is not each.VAR_KEYWORD
        ]
        inputs = [Value(self, self.graph.placeholder(f"input_{i}")) for i in range(len(required))]
        self.guards.structure(self.root)
        self.graph.output(self._argument(self._enter(self.root, inputs, {})))
        return len(inputs)

    # Nodes.

    def add_node(
        self, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Value:
        node = self.graph.create_node(op, target, self._argument(args), self._argument(kwargs))
        return Value(self, node)

    def record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        return self.add_node("call_function", function, args, kwargs)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Value):
            return value._node
        if type(value) in (tuple, list):
            return type(value)(map(self._argument, value))
        if type(value) is dict and _is_constant(tuple(value)):
            return {key: self._argument(each) for key, each in value.items()}
        if type(value) is slice:
            return slice(*self._argument((value.start, value.stop, value.step)))
        if type(value) is Standin:
            real = value._real
            self._expose(getattr(real, "__self__", real))
            return self.graph.call_function(lambda: real)
        if type(value) in (*_CONSTANTS, fx.Node):
            return value
        raise UnprovableError(f"passes on a {type(value).__name__}")

    def _expose(self, owner: object) -> None:
        if isinstance(owner, nn.Module):
            self._exposed.update(owner.modules())

    # Reads.

    def wrap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.wrap, value))
        return value if _is_constant(value) else Standin(self, value)

    def _look_up(
        self, namespace: dict[str, Any], name: str, value: Any, fetch: Callable[[], Any]
    ) -> Any:
        """`value` is what the name stands for now, and `fetch` reads it at run time."""
        if isinstance(value, torch.Tensor):
            self.guards.present(fetch)
        else:
            self.guards.value(namespace, name)
        if _is_constant(value) or callable(value) or inspect.ismodule(value):
            return self.wrap(value)
        fetched = self.record(fetch)
        fetched._node.meta.update(is_pure=True, is_present=True)
        return fetched

    def read(self, owner: Any, name: str) -> Any:
        def fetch() -> Any:
            return getattr(owner, name)

        if inspect.ismodule(owner):
            return self._look_up(vars(owner), name, fetch(), fetch)
        if not isinstance(owner, nn.Module):
            self.guards.constant(functools.partial(hasattr, owner, name))
            fetch()  # Or raise now, for a getattr with a default.
            return self.record(fetch)
        self.guards.structure(owner)
        if name in owner._buffers:
            self.read_buffers.add(owner)
        if name in owner._modules:
            return self.wrap(owner._modules[name])
        if name in _CONTAINER_METHODS and class_of(owner) in _CONTAINERS:
            return lambda: self.wrap(list(fetch()()))
        if name == "training":
            self.reads_mode = True
            self.guards.value(vars(owner), name, self.training)
            return self.training
        if isinstance(found := inspect.getattr_static(owner, name, None), property):
            getter = functools.partial(self._run, found.fget, (Standin(self, owner),), {})
            return (self._attempt(getter, (), {}) or [self.record(fetch)])[0]
        if not hasattr(owner, name) and owner not in self._exposed:
            for namespace in (vars(owner), owner._parameters, owner._buffers):
                self.guards.value(namespace, name)
            raise AttributeError(name)
        if not hasattr(owner, name):
            raise UnprovableError(f"looks for {name}, which an earlier call may have set")
        if owner in self._exposed and not callable(fetch()):
            if fetch() is None:
                raise UnprovableError(f"reads {name}, which an earlier call may have set")
            return self.record(fetch)
        if name not in vars(owner):
            for kind in class_of(owner).__mro__:
                if name in vars(kind):
                    self.guards.constant(functools.partial(vars(kind).get, name))
                    break
        tables = (owner._parameters, owner._buffers)
        namespace = next((each for each in tables if name in each), vars(owner))
        return self._look_up(namespace, name, fetch(), fetch)

    # Calls.

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a function's own code on stand-ins for all that it can reach."""
        if not isinstance(function, types.FunctionType) or hasattr(function, "__wrapped__"):
            raise UnprovableError("is decorated")
        code = function.__code__
        if problem := bytecode.objection(code):
            raise UnprovableError(problem)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if code.co_freevars or not _is_constant(defaults):
            raise UnprovableError("uses super(), a closure or a default that may change")
        scope, seen = function.__globals__, {}
        for name in bytecode.global_names(code):
            if name in scope:
                fetch = lambda name=name: scope[name]  # noqa: E731
                seen[name] = self._look_up(scope, name, scope[name], fetch)
            elif hasattr(builtins, name):
                seen[name] = self.wrap(getattr(builtins, name))
        read = list(seen.values())
        sandboxed = types.FunctionType(code, seen, argdefs=function.__defaults__)
        sandboxed.__kwdefaults__ = function.__kwdefaults__
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        for name, path, is_none in filter(None, bytecode.identity_tests(code)):
            operand = functools.reduce(getattr, path, bound.arguments[name])
            if type(operand) is Value and not (is_none and _is_present(operand._node)):
                raise UnprovableError("tests whether a result is None")
        result = sandboxed(*args, **kwargs)
        # They were read as the function began.
        if self._calls_unseen_code and any(type(each) is not Standin for each in read):
            raise UnprovableError("reads a global, which code that it calls might change")
        return result

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        forward = class_of(module).forward
        if forward is nn.Identity.forward:
            (result,) = args
        elif forward in (nn.Sequential.forward, SparseSequential.forward):
            (result,) = args
            for child in module._modules.values():
                assert child is not None
                if forward is nn.Sequential.forward or is_spconv_module(child):
                    result = self.call_module(child, (result,), {})
                else:
                    result = self._on_features(child, result, skips_empty=True)
        else:
            result = self._run(forward, (Standin(self, module), *args), kwargs)
        return result

    def _attempt(self, inline: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """The result, if the call can be traced. Otherwise nothing, and the graph is as it was."""
        if has_container(*args, *kwargs.values()):
            return [inline()]  # What it did to them could not be undone.
        nodes = len(self.graph.nodes)
        given = unpacked(*args, *kwargs.values())
        sparse = [(each, dict(vars(each))) for each in given if type(each) is SparseValue]
        try:
            return [inline()]
        except Exception:
            for node in reversed(list(self.graph.nodes)[nodes:]):
                self.graph.erase_node(node)
            for each, state in sparse:
                object.__setattr__(each, "__class__", SparseValue)
                object.__setattr__(each, "__dict__", state)
            return []

    def call_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(function is each for each in _FRAME_BUILTINS):
            raise UnprovableError(f"calls {function.__name__}()")
        if any(function is each for each in _PURE_BUILTINS):
            if not any(isinstance(each, Value) for each in args):
                return function(*args, **kwargs)
        elif inspect.ismethod(function) and isinstance(function.__self__, nn.Module):
            owner = Standin(self, function.__self__)
            return self._run(function.__func__, (owner, *args), kwargs)
        elif isinstance(function, types.FunctionType) and not _is_library(function):
            for result in self._attempt(lambda: self._run(function, args, kwargs), args, kwargs):
                return result
        value = self._record_call(function, args, kwargs, is_trusted=_is_library(function))
        value._node.meta["function"] = function
        return value

    def _record_call(
        self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any], is_trusted: bool
    ) -> Value:
        if not is_trusted and has_container(*args, *kwargs.values()):
            raise UnprovableError("passes a list or a dict to code that might change it")
        self._calls_unseen_code |= not is_trusted and not (
            inspect.isbuiltin(call) or isinstance(call, type)
        )
        return self.record(lambda *args, **kwargs: call(*args, **kwargs), *args, **kwargs)

    def call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        kind, is_plain = class_of(module), len(args) == 1 and not kwargs and not has_hooks(module)
        if is_plain and kind.forward is SparseConvolution.forward and isinstance(args[0], Value):
            return self._convolve(module, args[0])
        if is_plain and kind.forward is _OnFeatures.forward and type(args[0]) is SparseValue:
            return self._on_features(module, args[0], skips_empty=False)
        if not has_hooks(module) and (
            kind is nn.Identity or kind in _CONTAINERS or has_convolution(module)
        ):
            for result in self._attempt(lambda: self._enter(module, args, kwargs), args, kwargs):
                self.guards.unhooked(module)
                return result
        return self._leaf(module, module, args, kwargs)

    def _leaf(
        self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Value:
        is_trusted = _is_plain_layer(module)
        if not is_trusted:
            self._expose(self.root if any(map(has_hooks, module.modules())) else module)
        if not has_hooks(module):
            self.guards.unhooked(module)
        value = self._record_call(call, args, kwargs, is_trusted)
        value._node.meta["module"] = module
        return value

    def _on_features(self, module: nn.Module, input: Any, skips_empty: bool) -> Any:
        """A dense module on a sparse tensor. SparseSequential spares it a tensor of no rows."""
        if type(input) is not SparseValue:
            self._expose(module)
            return self.record(lambda x: SparseSequential.forward((module,), x), input)  # type: ignore[arg-type]

        def call(features: torch.Tensor) -> Any:
            return features if skips_empty and len(features) == 0 else module(features)

        features = self._leaf(module, call, (input.features,), {})
        features._node.meta["skips_empty"] = skips_empty
        return input.replace_feature(features)

    def _convolve(self, conv: Any, input: Value) -> SparseValue:
        self.guards.unhooked(conv)
        sites = input.sites if type(input) is SparseValue else input
        window = [copy.copy(vars(conv)[name]) for name in _WINDOW]
        for name, value in zip(_WINDOW, window, strict=True):
            self.guards.value(vars(conv), name, value)
        earlier, sparse_map = sites._node.meta.get("found_by", (None, None))
        # A submanifold layer after its like would find the very same map by its key.
        if not (conv.subm and conv.indice_key is not None and window == earlier):
            found = self.record(lambda x: fused.find_map(conv, x), sites)
            found._node.meta["is_pure"] = True
            sites, sparse_map = (self.record(operator.getitem, found, i) for i in range(2))
            sites._node.meta["found_by"] = window, sparse_map
        features = self.record(lambda *args: conv._convolve(*args), input.features, sparse_map)
        features._node.meta.update(module=conv, is_pure=True, is_traced=True)
        return SparseValue(sites, features)


def has_convolution(module: nn.Module) -> bool:
    """Among its descendants, and its forward is the user's own or a container's."""
    is_library = class_of(module).__module__.startswith(
        ("torch.", "hotlayers.nn", "hotlayers.spconv")
    )
    if is_library and class_of(module) not in _CONTAINERS:
        return False
    return any(
        isinstance(each, nn.Conv2d | SparseConvolution)
        for each in module.modules()
        if each is not module
    )
