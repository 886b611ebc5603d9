"""Of spconv's low-level module, the one name that models import."""

from hotlayers.spconv.core import ConvAlgo

__all__ = ["ConvAlgo"]
