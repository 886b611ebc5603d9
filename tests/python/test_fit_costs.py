import re
import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "fit_costs.py"))
LOG = "".join(
    f"hotlayers: sparse_conv of 9 rows, 27 taps, {width} to {width} channels, float16: {line}\n"
    for width, line in [
        (32, "resident 32x32, 3 steps of 64 B, 16 warps, 1 splits [2]: 5 us (the rules' choice)"),
        (32, "streamed 128x96, 2 steps of 64 B, 4 warps, 1 splits [1]: 7 us"),
        (32, "portable 16x16, 3 steps of 128 pairs, 4 warps [0]: 8 us"),
        (32, "narrow 32x32, 3 steps of 32 pairs, 10 warps [3]: 9 us"),
        (384, "streamed 128x96, 2 steps of 64 B, 4 warps, 1 splits [1]: 960 us"),
        (384, "hopper 128x128, 5 steps of 32 pairs, 4 warps [2]: 90.9 us (the rules' choice)"),
    ]
)


def rows_of(table):
    return re.findall(r"Costs{(\d+), (.*?})},\n", table, re.DOTALL)


def test_a_cost_is_that_of_one_step_or_one_tile_of_the_widest_layer():
    assert SCRIPT["costs_in"](LOG) == ({1: 20}, {0: 2, 2: pytest.approx(10.1)})


def test_a_card_adds_its_row_or_replaces_it():
    shipped = SCRIPT["TABLE"].read_text()
    added = SCRIPT["with_row"](shipped, 1, {0: 5}, {0: 6})
    replaced = SCRIPT["with_row"](added, 1, *SCRIPT["costs_in"](LOG))
    assert rows_of(added)[:-1] == rows_of(replaced)[:-1] == rows_of(shipped) != []
    architecture, lists = rows_of(replaced)[-1]
    assert (architecture, "".join(lists.split())) == ("1", "{0,20},{2,0,10.1}")


@pytest.mark.gpu
def test_every_kernel_that_the_costs_rank_is_timed():
    steps, tiles = SCRIPT["measure"]()
    assert sorted(steps) == list(range(5, 11))
    assert set(range(7)) <= tiles.keys()
