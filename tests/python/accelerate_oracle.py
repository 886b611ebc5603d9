"""A residual block, and its comparison with itself after `accelerate`."""

import random
import types
from unittest import mock

import torch
from conv_oracle import assert_all_close, random_images
from torch import nn

from hotlayers import accelerate, spconv
from hotlayers._accelerate.lowering import formats


def outcomes(model, **options):
    lines = []
    assert accelerate(model, report=lines.append, **options) is model
    return dict(line.split(": ", 1) for line in lines)


def torch_norms_in(model, x):
    """How many of torch's own batch norms a call runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x * 1)
    return sum(event.name == "aten::batch_norm" for event in profile.events())


def unfused_norms_in(model, x):
    """How many batch norms a call runs apart from a convolution, whether torch's or ours."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x * 1)
    names = ("aten::batch_norm", "hotlayers::image_batch_norm")
    return sum(event.name in names for event in profile.events())


def returns_to_nchw(model, *args):
    """How often a call gives a tensor torch's format again."""
    with mock.patch.object(formats, "convert", wraps=formats.convert) as convert:
        model(*args)
    return sum(call.args[1] is torch.contiguous_format for call in convert.call_args_list)


def assert_alike(model, plain, x):
    def results(each):
        random.seed(0)
        torch.manual_seed(0)
        given = x * 1
        output = each(given)
        mix = torch.randn(output.shape).to(output)
        inputs = [x, *each.parameters()]
        gradients = torch.autograd.grad(output, inputs, mix, materialize_grads=True)
        return [output, given, *gradients, *each.buffers()]

    assert_all_close(results(model), results(plain), 1e-10)


def behaviour(model, *args, **kwargs):
    """All that a caller can see of one call: a sketch of its objects, and the tensors in them."""
    random.seed(0)
    torch.manual_seed(0)
    tensors, seen = [], {}

    def sketch(value):
        if isinstance(value, spconv.SparseConvTensor):
            parts = value.features, value.indices.tolist(), value.spatial_shape
            return "sparse", sketch(parts[0]), *parts[1:], sorted(value.indice_dict)
        if isinstance(value, torch.Tensor | list | dict):  # Which are one object counts too.
            if id(value) in seen:
                return "the same as", seen[id(value)][0]
            seen[id(value)] = len(seen), value
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return "tensor", value.shape, value.dtype, value.requires_grad
        if isinstance(value, list | tuple | types.GeneratorType):
            return type(value), *map(sketch, value)
        if isinstance(value, dict):
            return type(value), *((key, sketch(each)) for key, each in value.items())
        return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__

    try:
        output = sketch(model(*args, **kwargs))
    except Exception as error:
        return (type(error), str(error)), []
    losses = [t.flatten() @ torch.arange(t.numel()).cos().to(t) for t in tensors if t.requires_grad]
    if losses:
        learned = [each for each in model.parameters() if each.requires_grad]
        tensors += torch.autograd.grad(sum(losses), learned, materialize_grads=True)
    public = {name: value for name, value in vars(model).items() if not name.startswith("_")}
    state = sketch((args, public, [*model.buffers()]))
    return (output, state), [each.detach().clone() for each in tensors]


def is_same_behaviour(ours, theirs):
    close = (torch.allclose(a, b, 1e-8, 1e-8) for a, b in zip(ours[1], theirs[1], strict=True))
    return ours[0] == theirs[0] and all(close)


def assert_same_behaviour(ours, theirs):
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], rtol=1e-8, atol=1e-8, equal_nan=True)


class Block(nn.Module):
    """Its attributes are in another order than its data flow."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn2 = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.conv2, self.bn1 = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
        self.relu, self.downsample, self.scale = nn.ReLU(inplace=True), None, 2
        self.settings, self.store = types.SimpleNamespace(clip=None), {}
        for norm in (self.bn1, self.bn2):
            nn.init.normal_(norm.weight)
            nn.init.normal_(norm.bias)

    @property
    def first_norm(self):
        return self.bn1

    def forward(self, x):
        identity = x
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


def residual_first(self, x):
    return torch.add(x, self.bn1(self.conv1(x))).relu_()


def block_with(forward, device="cpu"):
    return type("Custom", (Block,), {"forward": forward})().to(device, torch.float64)


def images(device="cpu"):
    return random_images(3, 8, 5, 6, device=device, dtype=torch.float64)
