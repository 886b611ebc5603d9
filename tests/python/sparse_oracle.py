"""Random sparse tensors, and what torch's dense operators make of them in float64."""

import math

import torch
import torch.nn.functional as F
from hotlayers import spconv

TOLERANCE = {torch.float16: 6e-4, torch.bfloat16: 5e-3, torch.float32: 2e-6, torch.float64: 1e-13}


def assert_close(actual, expected, dtype=None):
    """By relative norm, within a few roundings of `dtype`."""
    assert actual.shape == expected.shape
    tolerance = TOLERANCE[dtype or actual.dtype]
    actual, expected = (each.detach().cpu().double() for each in (actual, expected))
    assert (actual - expected).norm() <= tolerance * expected.norm()


def random_input(shape, rows, channels, device, dtype=torch.float32, batch_size=2):
    """Distinct cells, in no order."""
    cells = torch.randperm(batch_size * math.prod(shape))[:rows]
    indices = torch.stack(torch.unravel_index(cells, (batch_size, *shape)), 1).int()
    features = torch.randn(len(cells), channels).to(device, dtype)
    return spconv.SparseConvTensor(features, indices.to(device), shape, batch_size)


def to_grid(features, x):
    """[N, C, *spatial] in float64 on the CPU."""
    grid = torch.zeros(x.batch_size, *x.spatial_shape, features.shape[1], dtype=torch.float64)
    return grid.index_put(x.indices.cpu().long().unbind(1), features.cpu().double()).movedim(-1, 1)


def at_sites(grid, indices):
    return grid.movedim(1, -1)[indices.cpu().long().unbind(1)]


def occupancy(x):
    return to_grid(torch.ones(len(x.indices), 1), x)


def dense_weight(layer):
    """[Cout, Cin / groups, *kernel], as the layer means it."""
    weight = layer.weight.cpu().double()
    if layer.conv1x1 and layer.groups == 1:
        return weight.reshape(layer.in_channels, -1).T.reshape(weight.movedim(-1, 1).shape)
    return weight.movedim(-1, 1)


def dense_conv(layer, x):
    """The indices and features that `layer(x)` should have."""
    conv = getattr(F, f"conv{layer.ndim}d")
    window = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    if layer.subm:
        centred = [k // 2 * d for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
        window |= {"stride": 1, "padding": centred}
    bias = None if layer.bias is None else layer.bias.cpu().double()
    grid = conv(to_grid(x.features, x), dense_weight(layer), bias, groups=layer.groups, **window)
    if layer.subm or layer.conv1x1:
        indices = x.indices.cpu()
    else:
        ones = torch.ones(1, 1, *layer.kernel_size, dtype=torch.float64)
        indices = conv(occupancy(x), ones, **window)[:, 0].nonzero()
    return indices, at_sites(grid, indices), list(grid.shape[2:])


def assert_matches_dense(layer, x):
    y = layer(x)
    indices, features, shape = dense_conv(layer, x)
    assert y.spatial_shape == shape
    assert y.indices.tolist() == indices.tolist()
    assert_close(y.features, features)
    return y
