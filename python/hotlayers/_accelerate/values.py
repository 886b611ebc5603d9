"""What a forward sees in place of its tensors while it is traced."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, fx

from hotlayers._accelerate.bytecode import is_asserting, unpacked_length
from hotlayers.spconv.core import SparseConvTensor

if TYPE_CHECKING:
    from hotlayers._accelerate.tracer import Tracer


class UnprovableError(Exception):
    """The trace might differ from a real call. The message continues "its forward ..."."""


class Value:
    """Anything that is only known at run time. Whatever is done with it becomes a node."""

    _tracer: "Tracer"
    _node: fx.Node

    def __init__(self, tracer: "Tracer", node: fx.Node) -> None:
        vars(self).update(_tracer=tracer, _node=node)

    def __getattr__(self, name: str) -> Any:
        return self._tracer.record(getattr, self, name)

    def __setitem__(self, key: Any, value: Any) -> None:
        _refuse_container(value)
        self._tracer.record(operator.setitem, self, key, value)

    def __setattr__(self, name: str, value: object) -> None:
        _refuse_container(value)
        self._tracer.record(setattr, self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        node = self._node
        if node.target is not getattr or not hasattr(Tensor, str(node.args[1])):
            _refuse_container(*args, *kwargs.values())
        if node.target is not getattr:
            return self._tracer.record(_call, self, *args, **kwargs)
        owner, name = node.args
        assert isinstance(name, str)
        return self._tracer.add_node("call_method", name, (owner, *args), kwargs)

    def __iter__(self) -> Iterator[Any]:
        if (length := unpacked_length(sys._getframe(1))) is None:
            raise UnprovableError("loops over a result")
        items = self._tracer.record(_unpack, self, length)
        return iter([self._tracer.record(operator.getitem, items, i) for i in range(length)])

    def _decide(self, *args: object) -> NoReturn:
        raise UnprovableError("depends on a value that only a real call has")

    def __bool__(self) -> bool:
        if not is_asserting(sys._getframe(1)):
            self._decide()
        self._tracer.record(_assert, self)._node.meta["is_pure"] = True
        return True

    __len__ = __index__ = __contains__ = __str__ = __format__ = __dir__ = _decide
    __hash__ = __delattr__ = _decide


def unpacked(*values: Any) -> Iterator[Any]:
    """With each tuple's items in its place."""
    for each in values:
        yield from unpacked(*each) if type(each) is tuple else (each,)


def has_container(*values: Any) -> bool:
    return any(type(each) in (list, dict) for each in unpacked(*values))


def _refuse_container(*values: object) -> None:
    if has_container(*values):
        raise UnprovableError("stores a list or a dict that it might change later")


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _assert(condition: object) -> None:
    assert condition, "an assertion in the model's forward does not hold"


def _unpack(iterable: Any, length: int) -> list[Any]:
    items = list(iterable)
    if len(items) != length:
        raise ValueError(f"expected {length} values to unpack, got {len(items)}")
    return items


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def record(self: Value, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        # Given the function itself, fx would write `a += b`, which also rebinds other uses of `a`.
        value = self._tracer.record(lambda *operands: function(*operands), *operands)
        value._node.meta["function"] = function
        return value

    return record


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
):
    setattr(Value, f"__{_name}__", _operator(_name))
    setattr(Value, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(Value, f"__i{_name}__", _operator(f"i{_name}"))
for _name in ("getitem", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Value, f"__{_name}__", _operator(_name))


class SparseValue(Value):
    """A sparse tensor, held as its sites and its features, so that the features' flow shows.

    Once other code needs the real object, that is made, and this becomes a plain Value of it.
    """

    sites: Value
    features: Any

    def __init__(self, sites: Value, features: Any) -> None:
        vars(self).update(_tracer=sites._tracer, sites=sites, features=features)

    @property
    def _node(self) -> fx.Node:  # type: ignore[override]
        whole = self._tracer.record(SparseConvTensor.replace_feature, self.sites, self.features)
        tracer = self._tracer
        vars(self).clear()
        object.__setattr__(self, "__class__", Value)
        Value.__init__(self, tracer, whole._node)
        return whole._node

    def __setattr__(self, name: str, value: object) -> None:
        if name == "features":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:  # type: ignore[override]
        return dir(SparseConvTensor)

    def replace_feature(self, feature: Any) -> "SparseValue":
        return SparseValue(self.sites, feature)

    def __add__(self, other: Any) -> "SparseValue":
        known = type(other) is SparseValue
        addend = other.features if known else self._tracer.record(features_of, other)
        return SparseValue(self.sites, self.features + addend)

    __radd__ = __iadd__ = __add__


def features_of(value: Any) -> Any:
    return value._features if isinstance(value, SparseConvTensor) else value
