"""What a forward sees in place of its modules, functions and globals while it is traced."""

import sys
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

from hotlayers._accelerate.inspection import class_of, is_patched
from hotlayers._accelerate.trace.effects import is_among
from hotlayers._accelerate.trace.sparse import SEQUENTIAL
from hotlayers._accelerate.trace.values import UnprovableError, as_read_by

if TYPE_CHECKING:
    from hotlayers._accelerate.trace.tracer import Tracer

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, SEQUENTIAL)
VIEWS = ("children", "items", "keys", "values")
"""The methods of containers that list their contents."""


class Standin:
    """A module, a Python module or anything that can be called."""

    _tracer: "Tracer"
    _real: Any

    def __init__(self, tracer: "Tracer", real: Any) -> None:
        vars(self).update(_tracer=tracer, _real=real)

    def __getattr__(self, name: str) -> Any:
        _keep(sys._getframe(1))
        return as_read_by(sys._getframe(1), self._tracer.reader.attribute(self._real, name))

    def __setattr__(self, name: str, value: object = None) -> None:
        raise UnprovableError(f"sets the attribute {name}")

    __delattr__ = __setattr__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._real is super and not kwargs:
            return _Super(self._tracer, *(args or _implicit_arguments(sys._getframe(1))))
        if isinstance(self._real, nn.Module):
            return self._tracer.call_module(self._real, args, kwargs)
        return self._tracer.call_function(self._real, args, kwargs)

    def __bool__(self) -> bool:
        kind = type(self._real)
        if hasattr(kind, "__bool__"):
            raise UnprovableError(f"asks whether a {kind.__name__} is true")
        return not hasattr(kind, "__len__") or len(self) > 0

    def __len__(self) -> int:
        return len(contents(self, "__len__"))

    def __iter__(self) -> Iterator[Any]:
        return map(self._tracer.reader.wrap, contents(self, "__iter__"))

    def __getitem__(self, index: Any) -> Any:
        container = contents(self, "__getitem__")
        if isinstance(index, slice) and class_of(container) not in (nn.ModuleList, nn.Sequential):
            raise UnprovableError(f"slices a {type(container).__name__}, which runs its __init__")
        return self._tracer.reader.wrap(container[index])

    def __eq__(self, other: object) -> bool:
        raise UnprovableError("compares modules or functions")

    def __repr__(self) -> NoReturn:
        raise UnprovableError("makes a string of a module or a function")

    __hash__ = None  # type: ignore[assignment]


class _Super:
    """What `super()` gives in a module's method. It has only the methods of the bases."""

    def __init__(self, tracer: "Tracer", kind: object = None, module: object = None) -> None:
        self._tracer = tracer
        self._real = [each._real if type(each) is Standin else None for each in (kind, module)]

    def __getattr__(self, name: str) -> Standin:
        (kind, module), method = self._real, None
        if isinstance(module, nn.Module) and module not in self._tracer.exposed:
            is_base = is_among(kind, type(module).__mro__)
            method = self._tracer.guards.member(module, name, after=kind) if is_base else None
        if type(method) is not types.FunctionType:
            raise UnprovableError(f"reads {name} from super()")
        return Standin(self._tracer, types.MethodType(method, module))


def _implicit_arguments(frame: types.FrameType) -> list[object]:
    names = ("__class__", *frame.f_code.co_varnames[: min(frame.f_code.co_argcount, 1)])
    return [frame.f_locals.get(name) for name in names]


def is_container_method(tracer: "Tracer", module: object, name: str) -> bool:
    """It is the container's own, so that its result follows from the children alone."""
    if not isinstance(module, nn.Module) or module in tracer.exposed:
        return False
    if name == "children":  # Any module has these, and lists them by `named_children`.
        if tracer.guards.member(module, "named_children") is not nn.Module.named_children:
            return False
    elif not isinstance(module, CONTAINERS):
        return False
    method = tracer.guards.member(module, name)
    is_own = is_among(method, (getattr(each, name, None) for each in CONTAINERS))
    return is_own and not is_patched(class_of(module), name)


def contents(standin: Standin, method: str) -> Any:
    """The real container, for a call of this method."""
    tracer, real = standin._tracer, standin._real
    if not is_container_method(tracer, real, method):
        raise UnprovableError(f"looks into a {type(real).__name__}")
    tracer.guards.children(real)
    return real


class Globals(dict[str, Any]):
    """Stays empty, so that each read of a global is seen as it happens."""

    def __init__(self, tracer: "Tracer", function: types.FunctionType) -> None:
        self._tracer = tracer
        self._function: Any = function  # mypy's cache forgets a function's `__builtins__`.
        self.frame: types.FrameType | None = None
        """The function's own, once it has read anything. Its variables outlast the call."""

    def __missing__(self, name: str) -> Any:
        _keep(sys._getframe(1))
        scope = self._function.__globals__
        if name not in scope:
            self._tracer.guards.entry(scope, name)
            scope = self._function.__builtins__
        if name not in scope:
            raise UnprovableError(f"reads {name}, which is not defined")
        return as_read_by(sys._getframe(1), self._tracer.reader.global_variable(scope, name))


def _keep(frame: types.FrameType) -> None:
    scope = frame.f_globals
    if type(scope) is Globals and frame.f_code is scope._function.__code__:
        scope.frame = frame
