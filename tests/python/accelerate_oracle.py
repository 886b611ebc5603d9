"""A residual block, and its comparison with itself after `accelerate`."""

import random
import types

import torch
from conv_oracle import assert_all_close, random_images
from torch import nn

from hotlayers import accelerate


def outcomes(model):
    lines = []
    assert accelerate(model, report=lines.append) is model
    return dict(line.split(": ", 1) for line in lines)


def torch_norms_in(model, x):
    """How many of torch's own batch norms a call runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x * 1)
    return sum(event.name == "aten::batch_norm" for event in profile.events())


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
