"""Fast CUDA layers for what stock frameworks run badly."""

from importlib.metadata import version

from hotlayers import functional, spconv
from hotlayers._settings import settings

__all__ = ["functional", "settings", "spconv"]
__version__ = version("hotlayers")
