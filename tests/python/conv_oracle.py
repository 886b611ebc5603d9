"""torch's own convolution and batch norm, in float64 on the CPU."""

import copy

import comparison
import torch
from comparison import wide, with_gradients
from torch import nn

from hotlayers.nn import ConvBatchNorm2d

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-12}


def make_unit(inputs, outputs, kernel, relu=True, norm=None, **options):
    conv = nn.Conv2d(inputs, outputs, kernel, **{"bias": False} | options)
    # The raw output is rounded, as in torch, so a faint one would drown in its bias.
    conv.weight.data /= conv.weight.data.flatten(1).norm(dim=1)[:, None, None, None]
    bn = nn.BatchNorm2d(outputs, **norm or {})
    for tensor in (bn.weight, bn.bias, bn.running_mean):
        if tensor is not None:
            nn.init.normal_(tensor)
    if bn.running_var is not None:
        nn.init.uniform_(bn.running_var, 0.5, 2)
    return ConvBatchNorm2d(conv, bn, relu)


def random_images(*shape, device="cpu", dtype=torch.float32, channels_last=True):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.randn(shape).to(device, dtype, memory_format=layout).requires_grad_()


def twin(module):
    return copy.deepcopy(module).to("cpu", torch.float64)


def masked_relu(y, mask):
    """`mask` stands in for the ReLU's own, as a value next to 0 may fall on either side."""
    return y.relu().detach() + (y - y.detach()) * mask.cpu()


def in_torch(unit, x, residual=None, mask=None):
    y = unit.bn(unit.conv(x))
    y = y if residual is None else y + residual
    if not unit.relu:
        return y
    return y.relu() if mask is None else masked_relu(y, mask)


def assert_all_close(actual, expected, tolerance):
    """A bias before a batch's norm has a gradient of 0, which torch only comes near."""
    comparison.assert_all_close(actual, expected, tolerance, least_norm=0.1)


def check_unit(unit, x, residual=None, tolerance=None, run=None):
    """The output, every gradient and the running statistics."""
    reference, wide_x, wide_residual = twin(unit), wide(x), wide(residual)
    output = (unit if run is None else run)(x, residual)
    expected = in_torch(reference, wide_x, wide_residual, output > 0)
    assert_all_close(
        [*with_gradients([output], [x, residual, *unit.parameters()]), *unit.buffers()],
        [
            *with_gradients([expected], [wide_x, wide_residual, *reference.parameters()]),
            *reference.buffers(),
        ],
        tolerance or TOLERANCE[x.dtype],
    )
    return output
