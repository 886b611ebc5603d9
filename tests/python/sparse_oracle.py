"""Random sparse tensors, and what torch's dense operators make of them in float64."""

import math

import torch
import torch.nn.functional as F
from comparison import error

from hotlayers import spconv

TOLERANCE = {torch.float16: 6e-4, torch.bfloat16: 5e-3, torch.float32: 2e-6, torch.float64: 1e-13}


def assert_close(actual, expected, dtype=None, roundings=1):
    """By relative norm, within a few roundings of `dtype`."""
    assert error(actual, expected) <= roundings * TOLERANCE[dtype or actual.dtype]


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


def conv_nd(grid, weight, bias, stride, padding, dilation, groups=1):
    """torch stops at three axes, so a fourth is a sum over the kernel's slices."""
    axes = grid.ndim - 2
    if axes < 4:
        return getattr(F, f"conv{axes}d")(grid, weight, bias, stride, padding, dilation, groups)
    grid = F.pad(grid, (0, 0) * 3 + (padding[0],) * 2)
    length = grid.shape[2] - (weight.shape[2] - 1) * dilation[0]
    result = 0 if bias is None else bias.view(-1, 1, 1, 1, 1)
    for tap in range(weight.shape[2]):
        slices = grid[:, :, tap * dilation[0] :][:, :, : length : stride[0]].transpose(1, 2)
        part = F.conv3d(
            slices.flatten(0, 1),
            weight[:, :, tap],
            None,
            stride[1:],
            padding[1:],
            dilation[1:],
            groups,
        )
        result = result + part.unflatten(0, slices.shape[:2]).transpose(1, 2)
    return result


def conv_transpose_nd(grid, weight, bias, stride, padding, dilation, groups=1, extra=(0,) * 4):
    """As a plain convolution, by the flipped kernel, of the grid spread out by the stride."""
    spread = grid.new_zeros(
        *grid.shape[:2], *((n - 1) * s + 1 for n, s in zip(grid.shape[2:], stride, strict=True))
    )
    spread[(..., *(slice(None, None, s) for s in stride))] = grid
    edges = [(k - 1) * d - p for k, d, p in zip(weight.shape[2:], dilation, padding, strict=True)]
    pads = [
        side
        for axis in reversed(range(len(edges)))
        for side in (edges[axis], edges[axis] + extra[axis])
    ]
    ones = [1] * len(edges)
    flipped = weight.flip(list(range(2, weight.ndim)))
    return conv_nd(F.pad(spread, pads), flipped, bias, ones, [0] * len(edges), dilation, groups)


def dense_conv(layer, x):
    """The indices, features and spatial shape that `layer(x)` should have."""
    conv = conv_transpose_nd if layer.transposed else conv_nd
    window = (layer.stride, layer.padding, layer.dilation)
    if layer.subm:
        centred = [k // 2 * d for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
        window = ([1] * layer.ndim, centred, layer.dilation)
    bias = None if layer.bias is None else layer.bias.cpu().double()
    grid = conv(to_grid(x.features, x), dense_weight(layer), bias, *window, layer.groups)
    if layer.subm or layer.conv1x1:
        indices = x.indices.cpu()
    else:
        ones = torch.ones(1, 1, *layer.kernel_size, dtype=torch.float64)
        indices = conv(occupancy(x), ones, None, *window)[:, 0].nonzero()
    return indices, at_sites(grid, indices), list(grid.shape[2:])


def plain_pool(pool, features, samples, batch_size):
    def reduce(rows):
        if len(rows) == 0:
            return rows.sum(0)
        return rows.max(0).values if isinstance(pool, spconv.SparseGlobalMaxPool) else rows.mean(0)

    return torch.stack([reduce(features[samples == sample]) for sample in range(batch_size)])


def assert_same_gradients(actual, expected, inputs):
    """Within the rounding of the actual result's type, or of an input's if that is coarser."""
    output_grad = torch.randn_like(actual)
    ours = torch.autograd.grad(actual, inputs, output_grad)
    theirs = torch.autograd.grad(expected, inputs, output_grad.cpu().double())
    for input, one, other in zip(inputs, ours, theirs, strict=True):
        assert one.dtype == input.dtype
        # The oracle's gradient is rounded too, on its way back to the input's type.
        assert_close(one, other, max(input.dtype, actual.dtype, key=TOLERANCE.get), roundings=2)


def assert_matches_dense(layer, x):
    y = layer(x)
    indices, features, shape = dense_conv(layer, x)
    assert y.spatial_shape == shape
    assert y.indices.tolist() == indices.tolist()
    assert_close(y.features, features)
    if x.features.requires_grad:
        assert_same_gradients(y.features, features, [x.features, *layer.parameters()])
    return y
