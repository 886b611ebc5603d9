"""Times sparse convolution's kernels on this card, and writes its row of src/gpu/cost_table.h.

Run it with hotlayers built from this checkout, and then build again. It takes a few seconds.
"""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

TABLE = Path(__file__).parents[1] / "src" / "gpu" / "cost_table.h"
LAYERS = """
import torch
from hotlayers import spconv
from hotlayers._cli.workloads.scenes import load_scene

scene = load_scene("generated", 8, None).to("cuda")
for channels in (32, 384):
    features = torch.randn(len(scene.indices), channels, device="cuda").half()
    layer = spconv.SubMConv3d(channels, channels, 3).cuda().half()
    output = layer(spconv.SparseConvTensor(features, *scene)).features
    output.backward(torch.randn_like(output))
"""
"""A kernel's cost is from the widest of these that the autotuner tries it on."""
TIMING = re.compile(
    r"(?P<channels>\d+) channels, float16: (?P<kernel>\w+) \d+x(?P<columns>\d+), \d+ steps of "
    r"(?P<step>\d+) (?P<unit>B|pairs).*\[(?P<index>\d+)\]: (?P<time>[\d.]+) us"
)


def measure() -> tuple[dict[int, float], dict[int, float]]:
    """By a config's index: the microseconds for a step of the layer, and for a weights' tile."""
    settings = {"HOTLAYERS_AUTOTUNE": "1", "HOTLAYERS_LOG_TUNING": "1", "HOTLAYERS_PORTABLE": "0"}
    run = subprocess.run(
        [sys.executable, "-c", LAYERS], env=os.environ | settings, capture_output=True, text=True
    )
    if run.returncode != 0:
        sys.exit(run.stderr)
    return costs_in(run.stderr)


def costs_in(log: str) -> tuple[dict[int, float], dict[int, float]]:
    steps, tiles = {}, {}
    for found in TIMING.finditer(log):
        channels, index, time = int(found["channels"]), int(found["index"]), float(found["time"])
        across = math.ceil(channels / int(found["columns"]))
        if found["kernel"] == "streamed":
            steps[index] = time / across / math.ceil(2 * channels / int(found["step"]))
        elif found["unit"] == "pairs" and found["kernel"] != "narrow":
            tiles[index] = time / across**2
    return steps, tiles


def with_row(table: str, architecture: int, *lists: dict[int, float]) -> str:
    texts = (", ".join(f"{each.get(i, 0):.3g}" for i in range(max(each) + 1)) for each in lists)
    row = f"    Costs{{{architecture}, " + ",\n          ".join(f"{{{e}}}" for e in texts) + "},\n"
    table, replaced = re.subn(rf"    Costs{{{architecture},.*?}}}},\n", row, table, flags=re.DOTALL)
    return table if replaced else table.replace("};\n// clang-format", f"{row}}};\n// clang-format")


if __name__ == "__main__":
    major, minor = torch.cuda.get_device_capability()
    TABLE.write_text(with_row(TABLE.read_text(), 10 * major + minor, *measure()))
    print(f"Wrote the row of sm_{major}{minor} in {TABLE}")
