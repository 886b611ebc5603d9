"""All that a trace took for granted, as one test that runs before every call."""

import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module, ModuleDict
from torch.nn.modules import module as torch_module

from hotlayers._accelerate.inspection import ABSENT, HOOKS, METHODS, TABLES, Overlay, class_member
from hotlayers._accelerate.trace.source import Source

_HAS_NO_GLOBAL_HOOKS = " and ".join(f"not {{0}}['_global{name}']" for name in HOOKS)
_KEEPS_ITS_CLASS = "type({0}) is {1}"


class _Guard(NamedTuple):
    test: str
    objects: tuple[object, ...]
    is_first: bool


class Guards:
    """Each guard is a Python expression. They compare by identity, so no user's code runs."""

    def __init__(self) -> None:
        self._guards: dict[tuple[object, ...], _Guard] = {}
        self._namespaces: dict[type, Mapping[str, Any]] = {}
        self.require(_HAS_NO_GLOBAL_HOOKS, vars(torch_module))

    def require(self, test: str, *objects: object, first: bool = False) -> None:
        """The objects take the places of the test's braces, and `args` are the call's arguments.

        A test that is likely to fail should come first. One that raises KeyError has failed.
        """
        self._guards.setdefault((test, *map(id, objects)), _Guard(test, objects, first))

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that drops the guards that are added from now on."""
        count = len(self._guards)

        def restore() -> None:
            while len(self._guards) > count:
                self._guards.popitem()

        return restore

    @property
    def modules(self) -> int:
        """How many the plan does the work of, without calling them."""
        return sum(each.test.startswith(_KEEPS_ITS_CLASS) for each in self._guards.values())

    def compile(self) -> Callable[[tuple[Any, ...]], bool]:
        """Guards of one form share a loop, which runs faster than thousands of lines would."""
        rows: dict[str, list[tuple[object, ...]]] = {}
        for guard in sorted(self._guards.values(), key=lambda each: not each.is_first):
            rows.setdefault(guard.test, []).append(guard.objects)
        source, lines = Source(), []
        for test, objects in rows.items():
            if len(objects) == 1:
                lines.append(f"if not ({test.format(*map(source.name, objects[0]))}): return False")
            else:
                names = [f"each_{i}" for i in range(len(objects[0]))]
                lines.append(f"for {', '.join(names)}, in {source.name(objects)}:")
                lines.append(f"    if not ({test.format(*names)}): return False")
        lines = ["try:", *(f"    {each}" for each in lines), "except KeyError: return False"]
        return source.define("guards_hold", ["args"], [*lines, "return True"])

    def arguments(self, count: int) -> None:
        """There are this many, and none is None."""
        self.require(f"len(args) == {count}", first=True)
        for index in range(count):
            self.require(f"args[{index}] is not None", first=True)

    def entry(self, namespace: Mapping[str, Any], name: str) -> Any:
        """The name keeps its value, or stays ABSENT. Returns that."""
        value, name = namespace.get(name, ABSENT), sys.intern(name)
        if value is ABSENT:
            self.require("{} not in {}", name, namespace)
        elif type(value) in (int, float, str, tuple):
            test = "({0}[{1}] is {2} or {3}({0}[{1}], {2}))"
            self.require(test, namespace, name, value, _is_equal_constant)
        else:
            self.require("{}[{}] is {}", namespace, name, value)
        return value

    def present(self, namespace: Mapping[str, Any], name: str) -> None:
        """The name stands for something other than None."""
        self.require("{}[{}] is not None", namespace, name)

    def code(self, function: types.FunctionType) -> None:
        """It keeps its code and its defaults, which IPython's autoreload replaces in place."""
        self.require("{}.__code__ is {}", function, function.__code__)
        if function.__defaults__:  # Otherwise the trace passed every argument itself.
            self.require("{}.__defaults__ is {}", function, function.__defaults__)
        if function.__kwdefaults__:
            self.require("{}.__kwdefaults__ is {}", function, function.__kwdefaults__)
            for name in function.__kwdefaults__:
                self.entry(function.__kwdefaults__, name)

    # Modules.

    def mode(self, module: Module, training: bool) -> None:
        self.require("{}['training'] is {}", vars(module), training, first=True)

    def member(self, module: Module, name: str, after: type | None = None) -> Any:
        """It keeps its class, and the class keeps this member. Returns that, or ABSENT.

        With `after`, the member is that of `super(after, module)`.
        """
        self.require("type({}) is {}", module, type(module))
        kinds = type(module).__mro__[:-1]  # Nobody can change `object`.
        for kind in kinds if after is None else kinds[kinds.index(after) + 1 :]:
            found = self.entry(self._namespaces.setdefault(kind, vars(kind)), name)
            if found is not ABSENT and not isinstance(found, Overlay):
                return found
        return ABSENT

    def stored(self, module: Module, table: str, name: str, is_fixed: bool) -> None:
        """The name stays in this table, unhidden. It keeps its value, or at least is not None."""
        value = vars(module)[table][name] if is_fixed else None
        test = f"{{0}}['{table}'][{{1}}] {'is' if is_fixed else 'is not'} {{2}}"
        self.require(f"{{1}} not in {{0}} and {test}", vars(module), sys.intern(name), value)

    def parameter_type(self, module: Module, name: str) -> torch.dtype:
        """The parameter, which is guarded as `stored`, keeps its type. Returns that."""
        dtype: torch.dtype = vars(module)["_parameters"][name].dtype
        self.require("{}['_parameters'][{}].dtype is {}", vars(module), name, dtype)
        return dtype

    def lacks(self, module: Module, name: str) -> None:
        tables = " and ".join(f"{{1}} not in {{0}}['{table}']" for table in TABLES)
        self.require(f"{{1}} not in {{0}} and {tables}", vars(module), sys.intern(name))

    def children(self, module: Module) -> None:
        """It keeps its children in their order, and if it is a dict, their names."""
        view = "items" if isinstance(module, ModuleDict) else "values"
        children = list(getattr(module._modules, view)())
        self.require(f"[*{{}}['_modules'].{view}()] == {{}}", vars(module), children)

    def unhooked(self, module: Module) -> None:
        """It stays free of hooks and patches, so the plan may do its work without calling it."""
        kind = type(module)
        methods = [name for name in METHODS if hasattr(kind, name)]
        tests = [f"not {{2}}['{name}']" for name in HOOKS]  # By name, as a table may be replaced.
        tests += [f"'{name}' not in {{2}}" for name in ("_compiled_call_impl", *methods)]
        self.require(" and ".join([_KEEPS_ITS_CLASS, *tests]), module, kind, vars(module))
        for name in ("__call__", *methods):
            self.require(f"{{}}.{name} is {{}}", kind, getattr(kind, name))
        if isinstance(forward := class_member(kind, "forward"), types.FunctionType):
            self.require("{}.__code__ is {}", forward, forward.__code__)


def _is_equal_constant(found: object, expected: object) -> bool:
    """Stricter than `==`, which takes 1 for 1.0 and 0.0 for -0.0."""
    return type(found) is type(expected) and repr(found) == repr(expected)
