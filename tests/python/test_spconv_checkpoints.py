import pytest
import torch
import torch.nn.functional as F
from sparse_oracle import assert_close, at_sites, random_input, to_grid
from torch import nn

from hotlayers import spconv
from hotlayers.spconv import convert_spconv1_state_dict


@pytest.mark.parametrize(
    ("kind", "kernel", "stride"),
    [
        (spconv.SubMConv3d, (3, 3, 3), 1),
        (spconv.SubMConv3d, (1, 1, 1), 1),
        (spconv.SparseConv3d, (3, 1, 1), 2),
        (spconv.SparseConv3d, (1, 1, 1), 1),
        (spconv.SparseConv3d, (1, 1, 1), 2),
    ],
)
@pytest.mark.parametrize("channels", [(3, 3), (4, 6)])
def test_converted_weight_means_the_same(kind, kernel, stride, channels):
    layer = kind(*channels, kernel, stride)
    weight, bias = torch.randn(*kernel, *channels), torch.randn(channels[1])
    layer.load_state_dict(convert_spconv1_state_dict(layer, {"weight": weight, "bias": bias}))
    x = random_input([6, 6, 6], 90, channels[0], "cpu")
    y = layer(x)
    padding = [extent // 2 for extent in kernel] if layer.subm else 0
    dense = weight.permute(4, 3, 0, 1, 2).double()
    grid = F.conv3d(to_grid(x.features, x), dense, bias.double(), stride, padding)
    assert_close(y.features, at_sites(grid, y.indices))


def test_only_sparse_weights_change():
    shared = spconv.SubMConv2d(4, 4, 3)
    model = nn.Sequential(shared, nn.Conv2d(4, 4, 3), shared)
    old = model.state_dict()
    old["0.weight"] = old["2.weight"] = torch.randn(3, 3, 4, 4)
    new = convert_spconv1_state_dict(model, old)
    assert [key for key in old if new[key] is not old[key]] == ["0.weight", "2.weight"]
    model.load_state_dict(new)


def test_wrong_checkpoints_are_named():
    model = spconv.SparseSequential(spconv.SubMConv2d(4, 5, 3))
    for state, message in [
        (model.state_dict(), r"0.weight has shape \[5, 3, 3, 4\].*2.x layout already"),
        ({"0.weight": torch.ones(3, 3, 5, 4)}, r"expected \[3, 3, 4, 5\]"),
        ({"module.0.weight": torch.ones(3, 3, 4, 5)}, "strip its prefix"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert_spconv1_state_dict(model, state)
    with pytest.raises(ValueError, match="Linear without a convolution"):
        convert_spconv1_state_dict(nn.Linear(2, 2), {})
