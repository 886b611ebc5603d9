"""The benchmarks of sparse convolution."""

import functools
import importlib
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from hotlayers._cli.bench import sparse_recorded as recorded
from hotlayers._cli.bench.cases import Call, Case, kernel_time
from hotlayers._cli.devices import inference_dtype
from hotlayers._sparse.geometry import Kind, Window
from hotlayers._sparse.maps import Sites, build_map
from hotlayers._workloads.reference import TOLERANCE, relative_error, submanifold_conv
from hotlayers._workloads.scenes import SCAN_FILES, Scene, load_scene

MODULES = {
    "hotlayers": "hotlayers.spconv",
    "spconv-triton": "spconv_triton.pytorch",
    "spconv": "spconv.pytorch",
}
WINDOWS = {
    "submanifold 3x3x3": Window.submanifold((3, 3, 3), (1, 1, 1)),
    "3x3x3, stride 2": Window(Kind.REGULAR, (3, 3, 3), (2, 2, 2), (1, 1, 1), (1, 1, 1)),
}


class Bench:
    def __init__(self, device: torch.device, scans: Path | None) -> None:
        self.device = device
        self.dtype = inference_dtype(device)
        self.load_scene = functools.cache(functools.partial(load_scene, scans=scans))

    def scene(self, name: str, batch_size: int) -> Scene:
        scene = self.load_scene(name, batch_size)
        return scene._replace(indices=scene.indices.to(self.device))

    def layer(self, sp: ModuleType, name: str, channels: int) -> tuple[Any, Any]:
        """A layer, and an input that already has its map."""
        torch.manual_seed(0)
        scene = self.scene(name, 4)
        layer = sp.SubMConv3d(channels, channels, 3, bias=False, indice_key="map")
        layer = layer.to(self.device, self.dtype)
        features = torch.randn(len(scene.indices), channels, device=self.device, dtype=self.dtype)
        with torch.no_grad():
            return layer, layer(sp.SparseConvTensor(features, *scene)).replace_feature(features)

    def check(self, library: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        # Peers may sum in 16 bits.
        tolerance = TOLERANCE[self.dtype] * (1 if library == "hotlayers" else 20)
        if not (error := relative_error(actual, expected)) < tolerance:
            raise ValueError(f"{library} differs from the reference by {error:.1e}")

    def forward(self, name: str, channels: int, library: str) -> Call:
        layer, x = self.layer(importlib.import_module(MODULES[library]), name, channels)
        call = torch.no_grad()(lambda: layer.eval()(x).features)
        self.check(library, call(), submanifold_conv(x.features, x.indices, layer.weight.detach()))
        return call

    def map(self, name: str, batch_size: int, window: Window, library: str) -> Call:
        scene = self.scene(name, batch_size)
        shape = tuple(scene.spatial_shape)
        return lambda: build_map(Sites(scene.indices, shape, batch_size), window)


def cases(device: torch.device, scans: Path | None) -> Iterator[Case]:
    if scans is None:
        print(
            "Without --scans, the scene is generated and no recorded time applies.", file=sys.stderr
        )
    elif missing := [name for name in SCAN_FILES.values() if not (scans / name).is_file()]:
        raise ValueError(f"--scans: {scans} lacks {', '.join(missing)}")
    libraries = [name for name, path in MODULES.items() if find_spec(path.split(".")[0])]
    bench = Bench(device, scans)
    scenes = ["nuscenes", "room"] if scans else ["generated"]

    for scene in scenes:
        for channels in (16, 32, 64, 128, 256):
            yield Case(
                "Layer, forward",
                f"{scene}, {channels} channels",
                libraries,
                functools.partial(bench.forward, scene, channels),
                kernel_time,
                recorded.LAYER_FORWARD.get((scene, channels)),
            )
    for scene in scenes:
        for kind, window in WINDOWS.items():
            for batch_size in (1, 4):
                prepare = functools.partial(bench.map, scene, batch_size, window)
                name = f"{scene}, batch {batch_size}, {kind}"
                yield Case("Building a map", name, libraries[:1], prepare, kernel_time)
