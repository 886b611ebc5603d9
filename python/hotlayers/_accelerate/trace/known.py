"""Code of torchvision and timm that no stand-in can follow, and that is known by its name.

A version that reads other names computes something else, and is left alone.
"""

import types
from typing import Any, NamedTuple

from torch import nn

from hotlayers._accelerate.inspection import class_member, class_of


class Known(NamedTuple):
    home: str
    name: str
    names_read: str

    def matches(self, function: Any) -> bool:
        return (
            type(function) is types.FunctionType
            and (function.__globals__.get("__name__"), function.__qualname__) == self[:2]
            and set(function.__code__.co_names) == set(self.names_read.split())
        )


NORM_ACT = Known(
    "timm.layers.norm_act",
    "BatchNormAct2d.forward",
    "_assert ndim F batch_norm weight bias eps momentum training track_running_stats running_mean "
    "running_var num_batches_tracked add_ float drop act",
)
STOCHASTIC_DEPTH = Known(
    "torchvision.ops.stochastic_depth",
    "stochastic_depth",
    "torch jit is_scripting is_tracing _log_api_usage_once stochastic_depth ValueError shape ndim "
    "empty dtype device bernoulli_ div_",
)
"""It returns its input, or that times a random number for each image."""
SAME_CONVOLUTION = Known(
    "timm.layers.conv2d_same",
    "Conv2dSame.forward",
    "conv2d_same weight bias stride padding dilation groups",
)
"""It pads its input by an amount that depends on the size."""
LAYER_GETTER = Known(
    "torchvision.models._utils",
    "IntermediateLayerGetter.forward",
    "OrderedDict items return_layers",
)
"""It calls its children in turn, and returns the outputs of those in `return_layers`."""


def is_same_convolution(module: nn.Module) -> bool:
    return SAME_CONVOLUTION.matches(class_member(class_of(module), "forward"))
