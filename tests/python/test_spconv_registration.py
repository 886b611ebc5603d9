"""Each case has a process of its own, since registering changes what `import` finds."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import importlib.util, sys
import numpy as np
import hotlayers.spconv as ours
"""
VOXELIZE_AS_OPENPCDET = """
import cumm.tensorview as tv
from spconv.utils import Point2VoxelCPU3d

generator = Point2VoxelCPU3d(
    vsize_xyz=[1, 1, 1], coors_range_xyz=np.float32([0, 0, 0, 4, 4, 4]), num_point_features=3,
    max_num_points_per_voxel=2, max_num_voxels=9,
)
points = tv.from_numpy(np.float32([[0.5, 1.5, 2.5], [0.6, 1.6, 2.6]]))
voxels, cells, counts = (each.numpy() for each in generator.point_to_voxel(points))
assert (voxels.shape, cells.tolist(), counts.tolist()) == ((1, 2, 3), [[2, 1, 0]], [2])
"""


def run(*parts):
    script = "\n".join(map(textwrap.dedent, (PRELUDE, *parts)))
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_every_import_finds_hotlayers():
    imports = """
        sys.modules["cumm"] = None  # As if it were not installed.
        ours.register_as_spconv()
        import spconv
        ours.register_as_spconv()
        assert sys.modules["spconv"] is spconv
        assert importlib.util.find_spec("spconv").name == "spconv"
        assert importlib.util.find_spec("spconv.pytorch") is not None
        assert float(spconv.__version__[2:]) >= 2.2 and spconv.__version__ >= "2.0.0"
        spconv.constants.SPCONV_USE_DIRECT_TABLE = False

        import spconv.pytorch as sp
        import spconv.constants, spconv.pytorch.functional
        from spconv.core import ConvAlgo
        from spconv.pytorch import SparseConv4d, SubMConv4d
        assert sp is ours and ConvAlgo is ours.ConvAlgo is spconv.ConvAlgo
        for name in "constants conv core functional identity modules ops pool tables utils".split():
            assert importlib.import_module(f"spconv.pytorch.{name}") is getattr(ours, name)
        assert not hasattr(spconv.utils, "VoxelGenerator")  # OpenPCDet would take us for 1.x.
        assert importlib.util.find_spec("spconv.pytorch.quantization") is None
    """
    result = run(imports, VOXELIZE_AS_OPENPCDET)
    assert result.returncode == 0, result.stderr


def test_an_installed_cumm_is_kept():
    pytest.importorskip("cumm")
    result = run("ours.register_as_spconv()", VOXELIZE_AS_OPENPCDET, "assert tv.__file__")
    assert result.returncode == 0, result.stderr


def test_registering_after_the_real_import_raises():
    pytest.importorskip("spconv")
    result = run("import spconv", "ours.register_as_spconv()")
    assert "RuntimeError: register_as_spconv" in result.stderr
    assert "already imported" in result.stderr
