"""Turns a module's forward into a graph that does exactly the same, or says why it cannot.

torch.fx's own tracer freezes attributes, globals, `isinstance` and random numbers without a word,
and turns `+=` into `+`. Here the code sees only stand-ins: what it reads is guarded, what it calls
is recorded, and a decision that rests on neither ends the trace.

A call that cannot be followed is recorded whole. Such *unseen code* may change any attribute or
global, so later ones are read at run time. The modules that it holds are *exposed*: it may also
hook them or replace their children, so they are no longer followed or fused.

A node's `meta` says what is known of it:
    module      the module that it calls
    kind        the class whose work it does, if that is not the module's own
    callers     the modules in whose forwards it lies, from the root inwards
    obstacle    why it is not just that module's class, in words that continue "it ..."
    is_pure     it changes no tensor
    is_present  its result is never None
    is_object   its result may be no tensor, whatever its methods are named
    origin      the attribute or global that it reads, as it was during the trace
    parameter   the name of the root's parameter that it reads
    late_name   the name of that, if unseen code may have changed it since
    is_look_up  it reads an attribute of a Value, and is_called if that was a method of tensors
    is_check    it only raises what the traced code would, as for an `assert`
"""

import functools
import inspect
import operator
import os
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hotlayers._accelerate.inspection import interference
from hotlayers._accelerate.trace import bytecode, effects, known, norm_act, sparse
from hotlayers._accelerate.trace.effects import is_among
from hotlayers._accelerate.trace.guards import Guards
from hotlayers._accelerate.trace.reads import Reader
from hotlayers._accelerate.trace.standins import CONTAINERS, Globals, Standin, contents
from hotlayers._accelerate.trace.values import (
    CONSTANTS,
    UnprovableError,
    Value,
    check_identity_test,
    has_container,
    is_constant,
    unpacked,
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_SEQUENCE_BUILTINS = (len, range, zip, enumerate, reversed, list, tuple, sum)
"""They need only a sequence's length, so they can work on one that holds stand-ins."""
_FRAME_BUILTINS = (super, locals, globals, vars, dir, eval, exec, breakpoint)
_TAKE_SIZES = ("view", "reshape", "permute", "expand", "repeat", "tile", "flip", "roll", "split")
_TAKE_AXES = ("sum", "mean", "var", "std", "amax", "amin", "new_zeros", "new_ones", "new_empty")


class _Call(NamedTuple):
    """A function that is being followed, with its arguments as they were when it began."""

    function: types.FunctionType
    parts: list[Args]
    """What `sparse.parts` gave for each argument."""
    keywords: list[str]
    start: int
    """The number of nodes before it."""


class Tracer:
    def __init__(self, root: nn.Module, training: bool, skipped: frozenset[nn.Module]) -> None:
        """Modules are taken to be in this mode. Those in `skipped` are called, and no more."""
        self.graph, self.guards = fx.Graph(), Guards()
        self.root, self.training, self.skipped = root, training, skipped
        self.reader = Reader(self)
        self.reads_mode = self.has_unseen_code = False
        self.exposed: frozenset[nn.Module] = frozenset()
        self.assigned: frozenset[str] = frozenset()
        """The names that unseen code may have given to other functions."""
        self.read_buffers: set[nn.Module] = set()
        """The owners of the buffers that the traced code reads."""
        self.hidden: dict[nn.Module, str] = {}
        """For an exposed module, the code that keeps the trace from seeing its calls."""
        self.arity = 0
        self._calls: list[_Call] = []
        self._callers: tuple[nn.Module, ...] = ()

    def trace(self) -> None:
        """Optional arguments keep their defaults."""
        forward = self.guards.member(self.root, "forward")
        _check(forward)
        if forward.__code__.co_flags & inspect.CO_VARARGS:
            raise UnprovableError("takes *args")
        self.arity = max(forward.__code__.co_argcount - len(forward.__defaults__ or ()) - 1, 0)
        inputs = [self._add_node("placeholder", "input", (), {}) for _ in range(self.arity)]
        for each in inputs:
            each._node.meta["is_present"] = True
        self.guards.arguments(self.arity)
        result = self._enter(self.root, tuple(inputs), {})
        containers = list(_containers_in(result))
        if len(set(map(id, containers))) < len(containers):
            raise UnprovableError("returns one list or dict twice")
        self.graph.output(self._argument(result))

    # Nodes.

    def _add_node(self, op: str, target: Any, args: Args, kwargs: Kwargs) -> Value:
        args, kwargs = self._argument(args), self._argument(kwargs)
        node = self.graph.create_node(op, target, args, kwargs, name="value")
        node.meta["callers"] = self._callers
        return Value(self, node)

    def record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        return self._add_node("call_function", function, args, kwargs)

    def record_unseen(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        if has_container(*args, *kwargs.values()):
            raise UnprovableError("hands over a list or a dict that it might change later")
        value = self.record(function, *args, **kwargs)
        value._node.meta["obstacle"] = "cannot be followed"
        given = [each._real for each in unpacked(*args, *kwargs.values()) if type(each) is Standin]
        reach = effects.reach_of(function, *given, *_origins(value._node))
        self.exposed |= reach.modules
        self.assigned |= reach.assigned
        if self.root in reach.modules:
            reason = "is held by a hook or other code that cannot be followed, which may change it"
            self.hidden.setdefault(self.root, f"{type(self.root).__name__} {reason}")
        self.has_unseen_code = True
        return value

    def record_check(self, condition: Value, check: bytecode.Check) -> None:
        """If the check fails, the exception is that of the model's own code, message and all."""
        if check.message is not None:
            value = self.record(_assert, condition, check.passes, check.message)
        else:
            call = self._calls[-1]
            is_repeatable = all(map(effects.is_repeatable, list(self.graph.nodes)[call.start :]))
            if not is_repeatable or has_container(*call.parts):
                raise UnprovableError("may raise after it has begun, other than by a plain assert")
            repeat = functools.partial(_repeat_unless, call.function, call.keywords)
            value = self.record(repeat, condition, check.passes, *call.parts)
        value._node.meta.update(is_pure=True, is_check=True)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Value):
            return value._node
        if type(value) in (tuple, list):
            return type(value)(map(self._argument, value))
        if type(value) is dict and is_constant(tuple(value)):
            return {key: self._argument(each) for key, each in value.items()}
        if type(value) is slice:
            return slice(*self._argument((value.start, value.stop, value.step)))
        if type(value) is Standin:
            return value._real
        if type(value) in (*CONSTANTS, fx.Node):
            return value
        raise UnprovableError(f"passes a {type(value).__name__} to code that cannot be followed")

    # Following code.

    def run(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs a function's own code on stand-ins for all that it can reach."""
        _check(function)
        self.guards.code(function)
        code = function.__code__
        # The only cell that `_check` allows is the class, which `super()` reads.
        cells = [types.CellType(Standin(self, c.cell_contents)) for c in function.__closure__ or ()]
        scope = Globals(self, function)
        sandboxed = types.FunctionType(code, scope, None, function.__defaults__, tuple(cells))
        sandboxed.__kwdefaults__ = function.__kwdefaults__
        if tests := [each for each in bytecode.identity_tests(code) if each.argument]:
            given = inspect.signature(sandboxed).bind(*args, **kwargs).arguments
            for test in tests:
                check_identity_test(test, given.get(str(test.argument)))
        parts = list(map(sparse.parts, (*args, *kwargs.values())))
        self._calls.append(_Call(function, parts, list(kwargs), len(self.graph.nodes)))
        try:
            result = sandboxed(*args, **kwargs)
            _check_locals(code, scope.frame)
            return result
        finally:
            scope.frame = None
            self._calls.pop()

    def attempt(
        self, follow: Callable[[], Any], *given: Any, otherwise: Callable[[Exception], Any]
    ) -> Any:
        """If following a call with these arguments fails, it leaves no trace."""
        if has_container(*given):
            return follow()  # What it did to them could not be undone.
        nodes, state = len(self.graph.nodes), (self.has_unseen_code, self.exposed, self.assigned)
        restores = (self.guards.checkpoint(), sparse.checkpoint(*unpacked(*given)))
        try:
            return follow()
        except Exception as error:
            for node in reversed(list(self.graph.nodes)[nodes:]):
                self.graph.erase_node(node)
            for restore in restores:
                restore()
            self.has_unseen_code, self.exposed, self.assigned = state
            return otherwise(error)

    def _enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        self._callers += (module,)
        try:
            return self._run_forward(module, args, kwargs)
        finally:
            self._callers = self._callers[:-1]

    def _run_forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        forward = self.guards.member(module, "forward")
        if known.LAYER_GETTER.matches(forward) and len(args) == 1 and not kwargs:
            self.guards.code(forward)
            return self._get_layers(module, *args)
        if not sparse.is_sequential(module):
            return self.run(forward, (Standin(self, module), *args), kwargs)
        (result,) = *args, *kwargs.values()
        self.guards.code(forward)
        for child in contents(Standin(self, module), "__iter__"):
            result = sparse.call_in_sequence(self, child, result)
        return result

    def _get_layers(self, module: nn.Module, value: Any) -> Value:
        """What the forward of torchvision's IntermediateLayerGetter does."""
        names, outputs = self.guards.entry(vars(module), "return_layers"), []
        if type(names) is not dict or not is_constant((*names, *names.values())):
            raise UnprovableError("has return_layers that are no dict of names")
        if any(node.meta.get("origin") is names for node in self.graph.nodes):
            raise UnprovableError("reads return_layers, which its caller might change")
        self.guards.require("{} == {}", names, dict(names))
        for name, child in contents(Standin(self, module), "items").items():
            value = self.call_module(child, (value,), {})
            if self.has_unseen_code:
                raise UnprovableError("reads return_layers, which code that it calls might change")
            outputs += [(names[name], value)] if name in names else []
        result = self.record(OrderedDict, tuple(outputs))
        result._node.meta.update(is_object=True, is_present=True)
        return result

    # Calls.

    def call_function(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        given = (*args, *kwargs.values())
        has_value = any(isinstance(each, Value) for each in given)
        if is_among(function, _FRAME_BUILTINS):
            raise UnprovableError(f"calls {function.__name__}()")
        if function is torch._jit_internal.is_scripting and not given:
            return False  # TorchScript never runs a plan.
        if is_among(function, (getattr, hasattr)) and type(args[0]) is Standin:
            if type(args[1]) is str:
                read = self.reader.attribute if function is getattr else self.reader.has_attribute
                return read(args[0]._real, *args[1:], **kwargs)
        elif is_among(function, _SEQUENCE_BUILTINS) and not has_value:
            return function(*args, **kwargs)
        elif function is isinstance and not kwargs and _asks_if_a_sequence_is_a_tensor(args):
            return False
        if effects.is_known_function(function) or function is sparse.TENSOR:
            is_query = is_among(function, (isinstance, type))
            if is_query or _is_plain_data(*given):
                return self.record(function, *args, **kwargs)

        def record(error: Exception) -> Value:
            held = (each._real for each in given if type(each) is Standin)
            for each in (getattr(function, "__self__", None), *held):
                if isinstance(each, nn.Module):
                    self.hidden[each] = explain(function.__qualname__, error)
            return self.record_unseen(function, *args, **kwargs)

        if inspect.ismethod(function) and inspect.isfunction(function.__func__):
            own = (function.__func__, (Standin(self, function.__self__), *args), kwargs)
            return self.attempt(lambda: self.run(*own), *given, otherwise=record)
        if inspect.isfunction(function):
            return self.attempt(lambda: self.run(function, args, kwargs), *given, otherwise=record)
        return self.record_unseen(function, *args, **kwargs)

    def call_value(self, callee: Value, args: Args, kwargs: Kwargs) -> Value:
        node, given = callee._node, (*args, *kwargs.values())
        if "is_look_up" in node.meta:
            owner: Any
            owner, name = node.args
            is_known = hasattr(torch.Tensor, str(name)) or name in sparse.METHODS
            keeps_no_list = name in _TAKE_SIZES + _TAKE_AXES or not has_container(*given)
            is_known = is_known and "is_object" not in owner.meta
            if is_known and keeps_no_list and _is_plain_data(*given):
                node.meta["is_called"] = True
                return self._add_node("call_method", name, (owner, *args), kwargs)
        return self.record_unseen(_call, callee, *args, **kwargs)

    def call_module(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        def follow() -> Any:
            self.guards.unhooked(module)
            return self._enter(module, args, kwargs)

        def record(error: Exception) -> Value:
            value = self.leaf(module, args, kwargs)
            reason = explain(f"the forward of {type(module).__name__}", error)
            value._node.meta["obstacle"] = f"cannot be followed: {reason}"
            return value

        if self.obstacle(module) is not None:
            return self.leaf(module, args, kwargs)
        is_simple = len(args) == 1 and not kwargs
        if is_simple and (result := sparse.call_layer(self, module, args[0])) is not None:
            return result
        if is_simple and type(args[0]) is Value and norm_act.is_norm_act(module):
            return self.attempt(lambda: norm_act.follow(self, module, *args), otherwise=record)
        if _is_layer(module):
            return self.leaf(module, args, kwargs)
        return self.attempt(follow, *args, *kwargs.values(), otherwise=record)

    def obstacle(self, module: nn.Module) -> str | None:
        """Why the module must be called, and neither followed nor fused."""
        if found := interference(module):
            return found
        if module in self.skipped:
            return "is skipped"
        return "may be changed by code that runs before it" if module in self.exposed else None

    def leaf(
        self,
        module: nn.Module,
        args: Args,
        kwargs: Kwargs,
        through: Callable[..., Any] | None = None,
    ) -> Value:
        """Records the module's call as one node: `module(*args)`, or `through(module, *args)`."""
        obstacle = self.obstacle(module)
        is_known = effects.is_known_layer(module) and _is_plain_data(*args, *kwargs.values())
        is_known = is_known and interference(module) is None and module not in self.exposed
        call = module.forward if is_known else module  # With no hooks, that is all of a call.
        record = self.record if is_known else self.record_unseen
        value = record(
            call if through is None else functools.partial(through, call), *args, **kwargs
        )
        value._node.meta["module"] = module
        if is_known:
            self.guards.unhooked(module)
            value._node.meta["is_present"] = True
        if obstacle or not is_known:
            value._node.meta["obstacle"] = (
                obstacle or f"is a {type(module).__name__}, a class of its own"
            )
        return value


def explain(subject: str, error: Exception) -> str:
    """Why a trace ended, with the file and the line of the traced code."""
    place, reason = None, f"raises {error!r}"
    step = error.__traceback__
    while step is not None:
        if type(step.tb_frame.f_globals) is Globals:
            place = step.tb_frame.f_code.co_filename, step.tb_lineno
            if bytecode.is_raising(step.tb_frame, step.tb_lasti):
                reason = "raises an exception"
        step = step.tb_next
    if isinstance(error, UnprovableError):
        place, reason = error.place or place, str(error)
    where = "" if place is None else f" ({os.path.basename(place[0])}, line {place[1]})"
    return f"{subject}{where} {reason}"


def _check(function: Any) -> None:
    """Raises unless the function can run on stand-ins."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        name = getattr(function, "__name__", "forward")
        raise UnprovableError(
            "is decorated" if name == "forward" else f"needs the decorated {name}"
        )
    code = function.__code__
    if objection := bytecode.objection(code):
        raise UnprovableError(objection.reason, (code.co_filename, objection.line))
    if not is_constant((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())):
        place = code.co_filename, code.co_firstlineno
        raise UnprovableError("has a default argument that is no constant", place)


def _check_locals(code: types.CodeType, frame: types.FrameType | None) -> None:
    """After a function has returned, its variables tell whether its `is` tests were right."""
    for test in bytecode.identity_tests(code):
        if test.local is None:
            continue
        try:
            if frame is None:
                raise UnprovableError("tests whether a result is None")
            check_identity_test(test, frame.f_locals.get(test.local))
        except UnprovableError as error:
            error.place = code.co_filename, bytecode.line_of(code, test)
            raise


def _is_layer(module: nn.Module) -> bool:
    """There is nothing to fuse inside it, and patterns may want to see it whole."""
    if isinstance(module, (nn.Conv2d, _BatchNorm, sparse.CONVOLUTION)):
        return True
    return effects.is_known_layer(module) and not isinstance(module, (nn.Identity, *CONTAINERS))


def _asks_if_a_sequence_is_a_tensor(args: Args) -> bool:
    """The traced code's lists and tuples are real, so the answer needs no guard."""
    is_asked = list(map(type, args)) in ([list, Standin], [tuple, Standin])
    return is_asked and args[1]._real is torch.Tensor


def _is_plain_data(*values: Any) -> bool:
    """They hold no code that a callee could run, and no dict that it could keep."""
    return all(
        _is_plain_data(*each) if type(each) in (tuple, list) else type(each) not in (Standin, dict)
        for each in values
    )


def _origins(node: fx.Node) -> Iterator[object]:
    """The attributes and globals that the node's arguments are, or are parts of."""
    for each in node.all_input_nodes:
        if "origin" in each.meta:
            yield each.meta["origin"]
        elif each.target in (getattr, operator.getitem):
            yield from _origins(each)


def _containers_in(value: Any) -> Iterator[object]:
    if type(value) in (list, dict):
        yield value
    if type(value) in (list, dict, tuple):
        for each in value.values() if type(value) is dict else value:
            yield from _containers_in(each)


# What graphs call.


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _assert(condition: object, passes: bool, message: Args) -> None:
    if bool(condition) is not passes:
        raise AssertionError(*message)


def _repeat_unless(
    function: Any, keywords: list[str], condition: object, passes: bool, *parts: Args
) -> None:
    """The function has changed nothing yet, so it can run again, and raise for itself."""
    if bool(condition) is not passes:
        given = [sparse.whole(*each) for each in parts]
        count = len(given) - len(keywords)
        function(*given[:count], **dict(zip(keywords, given[count:], strict=True)))
        raise AssertionError(f"a check in {function.__qualname__} failed, but not a second time")
