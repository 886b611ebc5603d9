"""Gives a module another forward, and leaves all else about it as it is."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_module

METHODS = ("forward", "_conv_forward")
"""Those that fused layers stand in for."""
_LIBRARIES = ("torch.", "hotlayers.")
_STATE = "_hotlayers"
_GLOBAL_HOOKS = [
    torch_module._global_forward_hooks,
    torch_module._global_forward_pre_hooks,
    torch_module._global_backward_hooks,
    torch_module._global_backward_pre_hooks,
]


def hooks_of(module: Module) -> list[dict[int, Any]]:
    return [
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    ]


def _is_patched(module: Module) -> bool:
    """One of its methods was replaced: on the module itself, or in a library's class."""
    kind = class_of(module)
    if any(callable(getattr(kind, name, None)) for name in vars(module)):
        return True
    homes = (getattr(getattr(kind, name, None), "__globals__", {}) for name in METHODS)
    return kind.__module__.startswith(_LIBRARIES) and not all(
        each.get("__name__", "torch.").startswith(_LIBRARIES) for each in homes
    )


def has_hooks(module: Module) -> bool:
    has_own_call = type(module).__call__ is not Module.__call__
    return any(hooks_of(module)) or has_own_call or _is_patched(module)


class Plan(NamedTuple):
    """A forward with fused layers, and the test of all that it takes for granted."""

    holds: Callable[[Module, tuple[Any, ...]], bool]
    run: Callable[..., Any]


@dataclass
class State:
    plans: list[Plan] = field(default_factory=list)
    replayer: Any = None


def class_of(module: Module) -> Any:
    """The one that the user gave it."""
    return vars(type(module)).get("_original", type(module))


def state_of(module: Module) -> State | None:
    return vars(module).get(_STATE)


def _is_transformed() -> bool:
    """By the TorchScript tracer, which the older ONNX exporter uses, or by torch.func."""
    return bool(torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active())


def adopt(module: Module) -> State:
    module.__class__ = _subclass(class_of(module))
    state: State = vars(module).setdefault(_STATE, State())
    return state


@functools.cache
def _subclass(original: Any) -> type[Module]:
    def run(self: Module, state: State, args: tuple[Any, ...]) -> Any:
        for plan in state.plans:
            if plan.holds(self, args):
                return plan.run(*args)
        return original.forward(self, *args)

    @functools.wraps(original.forward)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        state = None if torch.compiler.is_compiling() else state_of(self)
        if state is None or kwargs or any(_GLOBAL_HOOKS) or _is_transformed():
            return original.forward(self, *args, **kwargs)
        if state.replayer is not None and state.replayer.serves(self, args):
            return state.replayer.run(self, lambda x: run(self, state, (x,)), *args)
        return run(self, state, args)

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        """Plans refer to these very modules, so a copy makes its own."""
        saved = dict(original.__getstate__(self))
        state = saved.pop(_STATE, None)
        max_rows = state and state.replayer and state.replayer.max_rows
        return restore, (original,), (saved, max_rows)

    def set_state(self: Module, state: tuple[dict[str, Any], int | None]) -> None:
        from hotlayers._accelerate.graph import Replayer
        from hotlayers._accelerate.plans import Planner

        saved, max_rows = state
        original.__setstate__(self, saved)
        adopt(self).replayer = max_rows and Replayer(max_rows)
        Planner().plan(self)

    members = {"forward": forward, "__reduce_ex__": reduce, "__setstate__": set_state}
    names = {"_original": original, "__module__": original.__module__}
    return type(original)(original.__name__, (original,), members | names)  # type: ignore[no-any-return]


def restore(original: Any) -> Module:
    """Pickles name this function."""
    return object.__new__(_subclass(original))
