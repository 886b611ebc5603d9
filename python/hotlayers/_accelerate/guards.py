import itertools
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from hotlayers._accelerate.modules import METHODS, class_of, hooks_of

_ABSENT = object()


def _equal(found: list[Any], values: list[Any]) -> bool:
    try:
        return found == values
    except Exception:  # An array or a tensor has taken a value's place.
        return False


class Guards:
    """All that a trace took for granted."""

    def __init__(self) -> None:
        self._modules: dict[Module, None] = {}
        self._unhooked: dict[Module, None] = {}
        self._values: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._tests: list[Callable[[], bool]] = []

    def present(self, fetch: Callable[[], Any]) -> None:
        self._tests.append(lambda: fetch() is not None)

    def constant(self, fetch: Callable[[], Any]) -> None:
        value = fetch()
        self._tests.append(lambda: fetch() is value)

    def structure(self, module: Module) -> None:
        """It keeps its class and its children."""
        self._modules[module] = None

    def unhooked(self, module: Module) -> None:
        """It stays free of hooks and patches, so the plan may do its work without calling it."""
        self.structure(module)
        for name in METHODS:
            if hasattr(module, name):
                self.value(vars(module), name)
        self._unhooked[module] = None

    def value(self, namespace: dict[str, Any], name: str, value: Any = _ABSENT) -> None:
        """The name stands for this value, or by default stays as it is, even if that is absent."""
        value = namespace.get(name, _ABSENT) if value is _ABSENT else value
        self._values[id(namespace), name] = namespace, value

    def freeze(self, root: Module, arity: int) -> Callable[[Module, tuple[Any, ...]], bool]:
        """The test runs on every call, so it is a few comparisons of whole lists."""
        modules = list(self._modules)
        classes = list(map(type, modules))
        children = [each._modules for each in modules]
        same_children = [dict(each) for each in children]
        hooks = [table for each in self._unhooked for table in hooks_of(each)]
        names = [name for _, name in self._values]
        namespaces = [namespace for namespace, _ in self._values.values()]
        values = [value for _, value in self._values.values()]
        kinds = {class_of(each) for each in (root, *self._unhooked)}
        places = [(kind, name) for kind in kinds for name in METHODS if hasattr(kind, name)]
        methods = list(itertools.starmap(getattr, places))
        absent = itertools.repeat(_ABSENT)

        def holds(module: Module, args: tuple[Any, ...]) -> bool:
            return (
                module is root
                and len(args) == arity
                and all(each is not None for each in args)
                and not any(hooks)
                and children == same_children
                and list(map(type, modules)) == classes
                and _equal(list(map(dict.get, namespaces, names, absent)), values)
                and list(itertools.starmap(getattr, places)) == methods
                and all(test() for test in self._tests)
            )

        return holds
