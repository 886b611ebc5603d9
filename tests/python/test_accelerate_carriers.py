"""An NCHW model stays channels-last between its fused layers, and nobody can tell."""

import copy
from unittest import mock

import pytest
import torch
from accelerate_oracle import returns_to_nchw
from outcomes import assert_same_outcome, outcome_of
from torch import nn
from torch.nn import functional

from hotlayers import accelerate
from hotlayers._accelerate import devices, rules
from hotlayers._accelerate.lowering import carriers, formats

pytestmark = pytest.mark.usefixtures("no_tf32")
LAST = torch.channels_last


def unit(inputs=8, groups=1):
    conv = nn.Conv2d(inputs, 8, 3, padding=1, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(8), nn.ReLU())


class Around(nn.Module):
    """`step` gets this module, a fused layer's output and another tensor."""

    def __init__(self, step, has_end=True):
        super().__init__()
        self.first, self.step, self.last = unit(), step, unit() if has_end else nn.Identity()
        self.depthwise, self.conv, self.single = (
            unit(groups=8),
            nn.Conv2d(8, 8, 3),
            nn.Conv2d(8, 1, 1),
        )
        self.squeeze, self.merge, self.norm = nn.Conv2d(8, 8, 1), unit(16), nn.BatchNorm2d(8)
        self.max, self.average = nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2)
        self.padded, self.whole = nn.AvgPool2d(3, 1, 1), nn.AdaptiveAvgPool2d(1)
        self.dilated, self.dropout = nn.Conv2d(8, 8, 2, dilation=2, groups=8), nn.Dropout()

    def forward(self, x, other):
        return self.last(self.step(self, self.first(x), other))


def drop_path(m, y, other):
    return y * y.new_empty((y.shape[0],) + (1,) * (y.ndim - 1)).bernoulli_(0.5)


CARRIED = {
    "a depthwise layer": lambda m, y, other: m.depthwise(y),
    "a convolution alone": lambda m, y, other: m.conv(y).tanh(),
    "a norm alone": lambda m, y, other: m.norm(y) + y,
    "a max pool": lambda m, y, other: m.max(y),
    "an average pool": lambda m, y, other: functional.avg_pool2d(m.average(y), 1),
    "a gate by a mean": lambda m, y, other: y * m.squeeze(y.mean((2, 3), keepdim=True)).sigmoid(),
    "a gate by a pool": lambda m, y, other: m.squeeze(m.whole(y)).sigmoid() * y,
    "a gate of one channel": lambda m, y, other: m.single(y) * y * 2,
    "a change in place": lambda m, y, other: functional.silu(m.conv(y).mul_(3), inplace=True),
    "a cat": lambda m, y, other: m.merge(torch.cat([y, m.squeeze(y)], 1)),
    "a resize": lambda m, y, other: y + functional.interpolate(m.whole(y), size=y.shape[2:]),
    "stochastic depth": drop_path,
}


def changes_a_tensor_in_use(m, y, other):
    y = m.squeeze(y)
    functional.relu(y, inplace=True).view(-1).mul_(2)
    return y + 1


def adds_to_a_tensor_in_use(m, y, other):
    y = m.squeeze(y)
    y.add_(1).view(-1).mul_(2)
    return y + 1


OTHERS = {
    "dropout": lambda m, y, other: m.dropout(m.max(y)),
    "a view": lambda m, y, other: m.max(y).view(3, 8, -1, 1),
    "strides": lambda m, y, other: y * y.stride(1),
    "one pixel": lambda m, y, other: m.squeeze(m.whole(y)),
    "one channel": lambda m, y, other: m.single(y),
    "a mean over channels": lambda m, y, other: y * y.mean((1, 2), keepdim=True),
    "a padded average": lambda m, y, other: m.padded(y) + functional.avg_pool2d(y, 3, 1, 1),
    "indices": lambda m, y, other: functional.max_pool2d(y, 2, return_indices=True)[0],
    "a change of a tensor in use": changes_a_tensor_in_use,
    "an add to a tensor in use": adds_to_a_tensor_in_use,
    "an add to another tensor": lambda m, y, other: m.max(other.add_(y)),
    "a result as an option": lambda m, y, other: functional.leaky_relu(y * 1, y),
    "a wrong size": lambda m, y, other: functional.max_pool2d(y, 9),
}


def pair(step, device="cpu", **options):
    plain = Around(step, **options).to(device, torch.float64)
    return accelerate(copy.deepcopy(plain)), plain


def images(device="cpu"):
    return torch.randn(3, 8, 5, 6, dtype=torch.float64, device=device, requires_grad=True)


def assert_alike(model, plain, x, other):
    def outcome(each):
        torch.manual_seed(0)
        return outcome_of(
            each, x, given := other if type(other) is Marked else copy.deepcopy(other)
        ), given

    (ours, ours_given), (theirs, theirs_given) = outcome(model), outcome(plain)
    assert_same_outcome(ours, theirs)
    torch.testing.assert_close(ours_given, theirs_given)


@pytest.mark.parametrize("name", CARRIED)
def test_a_model_returns_to_its_format_once(name):
    assert returns_to_nchw(pair(CARRIED[name])[0], images(), images()) == 1


@pytest.mark.parametrize("has_end", [True, False])
@pytest.mark.parametrize("name", CARRIED | OTHERS)
def test_a_step_gives_what_it_did(device, name, has_end):
    model, plain = pair((CARRIED | OTHERS)[name], device, has_end=has_end)
    assert_alike(model, plain, images(device), images(device).detach())
    with torch.no_grad():
        assert_alike(model.eval(), plain.eval(), images(device), images(device).detach())


class Marked(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        """It looks at the strides of the tensors that it meets."""
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if function.__name__ in ("detach", "batch_norm"):
                return result.as_subclass(cls)
            is_seen = function.__name__ in ("conv2d", "mul")
            return result + args[0].is_contiguous() if is_seen else result


@pytest.mark.parametrize(
    "step",
    [
        lambda m, y, other: m.max(y * other),
        lambda m, y, other: other + y,
        lambda m, y, other: (other * m.whole(y)).tanh(),
        lambda m, y, other: (other + y).tanh(),
        lambda m, y, other: m.max(m.norm(y) + other),
        lambda m, y, other: m.max(torch.cat((other, y))),
    ],
)
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=LAST),
        lambda x: x.mT.contiguous().mT,
        lambda x: x[:, :, :1, :1].clone(memory_format=LAST),
        lambda x: x[0],
        lambda x: x[0].mT.contiguous().mT,
        lambda x: x[:, None, :, :1, :1].clone(memory_format=torch.channels_last_3d),
        lambda x: x.expand(2, *x.shape).contiguous(),
        lambda x: x.as_subclass(Marked),
        lambda x: 2,
    ],
)
def test_an_operand_from_outside(step, change):
    assert_alike(*pair(step, has_end=False), images(), change(images().detach()))


def test_an_operand_that_is_channels_last_by_its_strides_alone():
    other = torch.randn(1, 8, 1, 1, dtype=torch.float64).clone(memory_format=LAST)
    assert_alike(*pair(lambda m, y, other: other * m.whole(y), has_end=False), images(), other)


def test_a_result_that_is_given_keeps_its_strides():
    models = pair(lambda m, y, other: torch.tanh(y, out=other), has_end=False)
    with torch.no_grad():
        assert_alike(*models, images(), images().detach().contiguous(memory_format=LAST))


@pytest.mark.parametrize(
    "change",
    [
        lambda conv: conv.to(memory_format=LAST),
        lambda conv: setattr(conv, "weight", nn.Parameter(conv.weight.as_subclass(Marked))),
        lambda conv: setattr(conv, "bias", nn.Parameter(conv.bias.as_subclass(Marked))),
        lambda conv: conv.register_forward_hook(lambda _, args, y: y + args[0].is_contiguous()),
    ],
)
def test_a_convolution_that_changes(change):
    model, plain = pair(CARRIED["a convolution alone"], has_end=False)
    x = images()
    for each in (model, plain):
        each(x, x)
        change(each.conv)
    assert_alike(model, plain, images(), images())


def test_a_subclass_in_a_norm_sees_torchs_strides():
    model, plain = pair(lambda m, y, other: m.norm(y) * 2, has_end=False)
    for each in (model, plain):
        each.norm.bias = nn.Parameter(each.norm.bias.as_subclass(Marked))
    assert_alike(model, plain, images(), images())


def test_a_convolution_with_a_wrong_weight_raises_its_own_error(shipped_rules, monkeypatch):
    monkeypatch.setattr(devices, "may_take", torch.is_tensor)
    monkeypatch.setattr(devices, "card_of", lambda device: rules.Card(True, 132))
    monkeypatch.setattr(rules, "choose_convs", lambda convs, *_: [1] * len(convs))
    model, plain = pair(CARRIED["a convolution alone"])
    for each in (model, plain):
        each.conv.weight = nn.Parameter(each.conv.weight[0, 0, 0])
    assert_alike(model, plain, images(), images())


def test_a_channels_last_kernel_may_refuse(monkeypatch):
    def resize(x, *args, function=torch._C._nn.upsample_nearest2d):
        if x.stride(1) == 1:
            raise RuntimeError("too many elements")
        return function(x, *args)

    monkeypatch.setattr(torch._C._nn, "upsample_nearest2d", resize)
    model, plain = pair(lambda m, y, other: functional.interpolate(y, scale_factor=2))
    assert_alike(model, plain, images(), images())


@pytest.mark.parametrize(
    "step",
    [
        lambda m, y, other: m.padded(y),
        lambda m, y, other: functional.avg_pool2d(y, 3, 1, 1),
        lambda m, y, other: functional.interpolate(y, scale_factor=2, mode="bicubic"),
        lambda m, y, other: m.dilated(y),
        lambda m, y, other: y * y.mean(1, keepdim=True),
    ],
)
def test_a_step_that_is_wrong_or_slow_in_channels_last_gets_torchs_format(step):
    assert returns_to_nchw(pair(step)[0], images(), images()) == 2


def test_a_huge_tensor_gets_torchs_format(monkeypatch):
    monkeypatch.setattr(carriers, "_MOST_ELEMENTS", images().numel() - 1)
    assert returns_to_nchw(pair(CARRIED["a max pool"])[0], images(), images()) == 2


def test_a_resize_of_one_pixel_gets_its_gradient_in_channels_last(device, monkeypatch):
    def step(m, y, other):
        return functional.interpolate(m.whole(y), size=(4, 4), mode="bilinear")

    monkeypatch.setattr(rules, "LEAST_RESIZED_ELEMENTS", 1)
    torch.use_deterministic_algorithms(False)  # On a GPU, torch would take other steps.
    (model, plain), x, strides = pair(step, device, has_end=False), images(device), []
    assert_alike(model, plain, x, 0)
    output = model(x, x)
    output.grad_fn.register_hook(lambda _, gradients: strides.append(gradients[0].stride(1)))
    for shape in [(), (2,)]:
        gradient = output.new_ones(*shape, *output.shape)
        torch.autograd.grad(output, x, gradient, retain_graph=True, is_grads_batched=bool(shape))
    assert strides[0] == 1


def test_the_format_changes_before_a_last_resize():
    model, _ = pair(lambda m, y, other: functional.interpolate(y, scale_factor=4), has_end=False)
    with mock.patch.object(formats, "convert", wraps=formats.convert) as convert:
        model(x := images(), x)
    assert [call.args[0].shape for call in convert.call_args_list] == [x.shape]


@pytest.mark.parametrize(
    ("side", "training", "regions"), [(7, False, [2]), (5, True, [2]), (7, True, [1, 1])]
)
def test_a_wide_depthwise_window_trains_float32_in_torchs_format(
    shipped_rules, monkeypatch, side, training, regions
):
    asked, model = [], Around(CARRIED["a depthwise layer"])
    model.depthwise[0] = nn.Conv2d(8, 8, side, padding="same", groups=8)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(devices, "may_take", torch.is_tensor)
    monkeypatch.setattr(devices, "card_of", lambda device: rules.Card(True, 132))
    monkeypatch.setattr(rules, "choose_convs", lambda convs, *_: asked.append(len(convs)) or [1, 1])
    model = accelerate(model.train(training))
    with torch.set_grad_enabled(training):
        assert returns_to_nchw(model, x := images().float(), x) == len(regions)
    assert asked == regions
