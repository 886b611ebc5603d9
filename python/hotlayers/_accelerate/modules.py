"""Gives a module a forward that runs its plans, and leaves all else about it as it is."""

import abc
import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.utils import parametrize

from hotlayers._accelerate import rules
from hotlayers._accelerate.inspection import STATE, Overlay, class_of, is_library
from hotlayers._accelerate.lowering.norm_gate import Entry
from hotlayers._accelerate.observers import is_observed
from hotlayers._accelerate.plans import Findings, Plan, make_plans
from hotlayers._accelerate.replay.replayer import Replayer
from hotlayers._accelerate.trace.standins import CONTAINERS
from hotlayers._settings import settings

_KEPT = ("__module__", "__qualname__", "__doc__", "__firstlineno__")
"""These keep the original class's name, and the place of its source."""


@dataclass(slots=True, eq=False)
class State:
    module: Module
    """A replica, as DataParallel makes them, shares this state but is another module."""
    skipped: frozenset[Module] = frozenset()
    plans: list[Plan] | None = None
    """None in a copy, until its first call: plans refer to the very modules that were traced."""
    replayer: Replayer | None = None
    entry: Entry | None = None
    """The plans' own `entry`, if they agree on its argument."""

    def make_plans(self, findings: Findings) -> list[Plan]:
        self.plans = make_plans(self.module, self.skipped, findings)
        indices = {plan.entry and plan.entry.argument for plan in self.plans}
        self.entry = self.plans[0].entry if len(indices) == 1 else None
        return self.plans

    def __reduce__(self) -> tuple[Any, ...]:
        """Code that copies or pickles a module's attributes by itself gets None."""
        return type(None), ()


def plan(module: Module, skipped: frozenset[Module], findings: Findings) -> None:
    """Gives the module new plans, or its own class back if there is nothing to fuse."""
    if objection := _objection(module):
        findings.failed[module] = f"{type(module).__name__} {objection}"
        if state := vars(module).get(STATE):
            state.plans = []
        return
    state = adopt(module)  # First, since the guards hold the module to its class.
    state.skipped = skipped
    if not state.make_plans(findings) and state.replayer is None:
        release(module)


def _objection(module: Module) -> str | None:
    """Why another class or another forward would not go unnoticed."""
    kind = class_of(module)
    if "forward" in vars(module) or (type(module) is not kind and not _is_adopted(module)):
        return "has a patched forward"
    if parametrize.is_parametrized(module):
        return "is parametrized"
    if is_library(kind) and kind not in CONTAINERS:
        return "is a library's own code, or code that torch generated"
    is_watched = kind.__init_subclass__.__module__ not in (None, "typing")
    if is_watched or type(kind) not in (type, abc.ABCMeta):
        return "keeps track of its subclasses, by a metaclass or by __init_subclass__"
    if (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__):
        return "is pickled by a __reduce__ of its own"
    methods = (
        each for base in kind.__mro__ if not is_library(base) for each in vars(base).values()
    )
    if any(map(_finds_its_base_by_the_instance, methods)):
        return "has a method that gives super() the instance's class"
    return None


def _finds_its_base_by_the_instance(method: object) -> bool:
    """In a subclass, `super(type(self), self)` leads back to the same method."""
    if not isinstance(method, types.FunctionType) or method.__name__ == "__init__":
        return False
    code = method.__code__
    return "super" in code.co_names and not {"type", "__class__"}.isdisjoint(code.co_names)


def adopt(module: Module) -> State:
    # Past the module's own __setattr__, which may hand everything on to a module that it wraps.
    object.__setattr__(module, "__class__", _subclass(class_of(module)))
    state = vars(module).get(STATE)
    if state is None or state.module is not module:
        state = vars(module)[STATE] = State(module)
    return state


def release(module: Module) -> None:
    """Undoes `adopt`, and does nothing to any other module."""
    vars(module).pop(STATE, None)
    if _is_adopted(module):
        object.__setattr__(module, "__class__", class_of(module))


def skipped_in(model: Module) -> set[Module]:
    """The modules that earlier calls of `accelerate` were told to leave alone."""
    states = filter(None, (vars(each).get(STATE) for each in model.modules()))
    return {module for state in states for module in state.skipped}


def restore(original: Any) -> Module:
    """Pickles name this function."""
    module: Module = object.__new__(_subclass(original))
    adopt(module)
    return module


def _is_adopted(module: Module) -> bool:
    return isinstance(vars(type(module)).get("forward"), _Forward)


@functools.cache
def _subclass(original: Any) -> type[Module]:
    def reduce(self: Module, protocol: int) -> Any:
        if type(self) is not kind:
            return original.__reduce_ex__(self, protocol)
        saved, state = original.__getstate__(self), vars(self).get(STATE) or State(self)
        if type(saved) is dict:
            saved = {name: value for name, value in saved.items() if name != STATE}
        max_rows = state.replayer and state.replayer.max_rows
        skipped = [each for each in self.modules() if each in state.skipped]
        return restore, (original,), (saved, max_rows, *skipped)

    def set_state(self: Module, given: Any) -> None:
        if vars(self).keys() != {STATE}:  # It does not come from `restore`.
            original.__setstate__(self, given)
            return
        saved, max_rows, *skipped = given
        original.__setstate__(self, saved)
        vars(self)[STATE] = State(self, frozenset(skipped), None, max_rows and Replayer(max_rows))

    def apply(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        """`to()` and its like come here. The plans of a leaf may rest on its parameters' types."""
        if not self._modules and (state := vars(self).get(STATE)) and state.plans:
            state.plans = None
        return original._apply(self, *args, **kwargs)

    members = {"forward": _Forward(), "__reduce_ex__": reduce, "__setstate__": set_state}
    members["_apply"] = apply
    members |= {name: getattr(original, name) for name in _KEPT if hasattr(original, name)}
    kind: type[Module] = type(original)(
        original.__name__, (original,), members | {"_original": original}
    )
    return kind


class _Forward(Overlay):
    """The class shows the original function, which is what torch.fx and torch.compile read."""

    def __set_name__(self, owner: Any, name: str) -> None:
        self._owner, self._original = owner, owner._original

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        function = self._original.forward
        if module is None:
            return function
        if is_dynamo_compiling():
            return super(self._owner, module).forward  # type: ignore[misc]
        return types.MethodType(_with_plans(function), module)


@functools.lru_cache(maxsize=1024)
def _with_plans(function: Any) -> Callable[..., Any]:
    """TorchScript compiles the wrapped source, and looks its names up in the wrapper's globals."""
    run, name, switches, limits = _run, STATE, settings, rules
    tensor, strided = torch.Tensor, torch.strided

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        state = None if kwargs else self.__dict__.get(name)
        if state is None:
            return function(self, *args, **kwargs)
        if state.entry is not None and state.replayer is None and not switches.force:
            may_pay, index = state.entry
            value: Any = args[index] if args[index:] else None
            # The gate would turn a small input away too, but each call of a function counts here.
            is_dense = type(value) is tensor and value.layout is strided
            if not is_dense or value.nbytes < limits.LEAST_NORM_BYTES or not may_pay(value):
                return function(self, *args)
        return run(function, self, state, args)

    home = getattr(function, "__globals__", {})
    wrapper = types.FunctionType(forward.__code__, home, closure=forward.__closure__)
    with contextlib.suppress(NameError):  # From Python 3.14 on, this evaluates the annotations.
        vars(wrapper)["__signature__"] = inspect.signature(function)  # For `getfullargspec`.
    return functools.wraps(function)(wrapper)


def _run(function: Any, module: Module, state: State, args: tuple[Any, ...]) -> Any:
    if is_observed() or state.module is not module:
        return function(module, *args)
    if state.plans is None:
        state.make_plans(Findings())
    if state.replayer is not None:
        return state.replayer.run(module, functools.partial(_first_plan, function, state), args)
    return _first_plan(function, state, args)


def _first_plan(function: Any, state: Any, args: tuple[Any, ...]) -> Any:
    for plan in state.plans:
        if plan.holds(args):
            return plan.run(*args)
    return function(state.module, *args)
