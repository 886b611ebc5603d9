"""timm's BatchNormAct2d is torch's batch norm, and then its children `drop` and `act`.

Its forward formats a message from its input, which no stand-in can follow, so it is known by name.
"""

import functools
from typing import TYPE_CHECKING, Any

from torch import nn

from hotlayers._accelerate.inspection import class_member, class_of, is_patched
from hotlayers._accelerate.lowering.units import run_norm
from hotlayers._accelerate.trace.known import NORM_ACT

if TYPE_CHECKING:
    from hotlayers._accelerate.trace.tracer import Tracer

_CHILDREN = ("drop", "act")


def is_norm_act(module: nn.Module) -> bool:
    kind = class_of(module)
    return (
        (kind.__module__, kind.__qualname__) == (NORM_ACT.home, "BatchNormAct2d")
        and NORM_ACT.matches(class_member(kind, "forward"))
        and all(module._modules.get(name) is not None for name in _CHILDREN)
        and not is_patched(nn.BatchNorm2d, "forward")
    )


def follow(tracer: "Tracer", module: nn.Module, input: Any) -> Any:
    tracer.guards.unhooked(module)
    tracer.guards.require("{}.forward is {}", nn.BatchNorm2d, nn.BatchNorm2d.forward)
    value = tracer.record(functools.partial(run_norm, module), input)
    value._node.meta.update(module=module, kind=nn.BatchNorm2d, is_present=True)
    for name in _CHILDREN:
        value = tracer.reader.attribute(module, name)(value)
    return value
