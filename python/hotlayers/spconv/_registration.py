import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def register_as_spconv() -> None:
    """Makes `import spconv` and `import spconv.pytorch` find hotlayers, in this process.

    Call it before anything imports spconv. Calling it again does nothing.
    """
    from hotlayers import spconv as ours  # It imports this file.

    if (present := sys.modules.get("spconv")) is not None:
        if getattr(present, "pytorch", None) is ours:
            return
        raise RuntimeError(
            f"register_as_spconv: {present!r} is already imported, and code may hold its classes. "
            "Call register_as_spconv() before anything imports spconv"
        )
    _add_package(
        "spconv",
        __version__=ours.__version__,
        SPCONV_VERSION_NUMBERS=[int(part) for part in ours.__version__.split(".")],
        ConvAlgo=ours.ConvAlgo,
        constants=ours.constants,
        core=ours.core,
        pytorch=ours,
        utils=ours.utils,
    )
    # Otherwise an import under the new name would run the file again, and make second classes.
    _add_submodules("spconv.pytorch", vars(ours))
    if importlib.util.find_spec("cumm") is None:  # OpenPCDet wraps its points with it.
        _add_package("cumm", tensorview=_add_package("cumm.tensorview", from_numpy=_from_numpy))


def _add_package(name: str, **members: object) -> ModuleType:
    package = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(package).update(members)
    sys.modules[name] = package
    _add_submodules(name, members)
    return package


def _add_submodules(package: str, members: dict[str, object]) -> None:
    for name, member in members.items():
        if isinstance(member, ModuleType):
            sys.modules[f"{package}.{name}"] = member


def _from_numpy(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))
