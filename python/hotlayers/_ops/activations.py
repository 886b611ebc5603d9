"""The activations other than ReLU that batch norm's kernels apply."""

from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn import functional

Name = Literal["ReLU6", "LeakyReLU", "SiLU", "Hardswish"]

FUNCTIONS: dict[Name, str] = {
    "ReLU6": "relu6",
    "LeakyReLU": "leaky_relu",
    "SiLU": "silu",
    "Hardswish": "hardswish",
}
"""For the name of each class in torch.nn, that of its function."""
_KINDS = {name: kind for kind, name in enumerate(FUNCTIONS, start=2)}
"""These are the values of BatchNormActivation::Kind in the C++ API."""


class ActivationFunction(NamedTuple):
    name: Name
    inplace: bool = False
    negative_slope: float = 0.01

    @property
    def arguments(self) -> tuple[int, float]:
        """The last two of each operator that applies it."""
        return _KINDS[self.name], self.negative_slope

    def __call__(self, input: Tensor) -> Tensor:
        """Runs torch's own function."""
        name, inplace, slope = self
        options = (slope, inplace) if name == "LeakyReLU" else (inplace,)
        output: Tensor = getattr(functional, FUNCTIONS[name])(input, *options)
        return output


def kind_of(relu: bool, activation: ActivationFunction | None) -> tuple[int, float]:
    """For the operators that number ReLU with the others."""
    return (int(relu), 0.0) if activation is None else activation.arguments


def arguments_of(activation: ActivationFunction | None) -> tuple[float, ...]:
    return () if activation is None else activation.arguments
