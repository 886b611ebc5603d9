"""What the rules of every layer have in common."""

from typing import Literal, NamedTuple

Precision = Literal["float16", "bfloat16", "tf32", "float32", "float64"]
"""The precision of the matrix products. "float32" is without TF32."""


class Card(NamedTuple):
    takes_hopper_path: bool
    multiprocessors: int


class Mode(NamedTuple):
    precision: Precision
    is_training: bool
    is_autocast: bool
    is_frozen: bool = False
    """It trains, but its batch norms use their running averages."""


class Cost(NamedTuple):
    device: float
    host: float

    def wall(self, host_slowdown: float = 1) -> float:
        """Near the larger of the two. The smaller counts too, as other layers may tip the scale."""
        return float((self.device**3 + (self.host * host_slowdown) ** 3) ** (1 / 3))


MARGIN = 1.15
"""Our device times count for this much more, as the estimates are about a tenth off."""
COPY_HOST = {"inference": 14, "training": 30}


def phase_of(is_training: bool) -> str:
    return "training" if is_training else "inference"
