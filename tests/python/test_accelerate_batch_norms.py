"""Activations that join a batch norm, and batch norms whose convolution stays torch's."""

import copy
import functools
import random

import pytest
import torch
from accelerate_oracle import outcomes, torch_norms_in
from comparison import assert_all_close, penalty_gradients, wide, with_gradients
from conv_oracle import TOLERANCE, random_images, twin
from hypothesis import given
from hypothesis import strategies as st
from outcomes import assert_same_outcome, odd_tensor, our_operators, outcome_of
from torch import nn
from torch.nn import functional

from hotlayers import accelerate
from hotlayers._accelerate import devices, rules

pytestmark = pytest.mark.usefixtures("no_tf32")
LAST = torch.channels_last
ACTIVATIONS = {
    "ReLU6": nn.ReLU6,
    "LeakyReLU": functools.partial(nn.LeakyReLU, 0.2),
    "SiLU": nn.SiLU,
    "Hardswish": nn.Hardswish,
}
activations = pytest.mark.parametrize("name", ACTIVATIONS)
first_layers = pytest.mark.parametrize("groups", [1, 8])
modes = pytest.mark.parametrize("training", [True, False])


@pytest.fixture
def exact_hardswish(device, monkeypatch):
    """torch's GPU kernel multiplies by a sixth in float32, even in float64. Its CPU's divides."""

    def on_cpu(x, function=torch._C._nn.hardswish):
        return function(x.cpu()).to(x.device)

    if device.type == "cuda":
        monkeypatch.setattr(torch._C._nn, "hardswish", on_cpu)
        monkeypatch.setattr(torch._C._nn, "hardswish_", lambda x: x.copy_(on_cpu(x)))


def norm(channels=8, **options):
    """Its outputs lie beyond every kink."""
    layer = nn.BatchNorm2d(channels, **options)
    for each in layer.parameters():
        nn.init.uniform_(each, 2, 4)
    return layer


def block(activation, groups=1):
    return nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=groups, bias=False), norm(), activation)


def pair(plain):
    plain = plain.double()
    return accelerate(copy.deepcopy(plain)), plain


def images(**options):
    return random_images(3, 8, 5, 6, **{"dtype": torch.float64} | options)


def torch_operators(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name.removeprefix("aten::").rstrip("_") for event in profile.events()}


class Ends(nn.Module):
    """A norm with no convolution before it."""

    def __init__(self, end, **options):
        super().__init__()
        self.norm, self.end = norm(**options), end

    def forward(self, x, other):
        return self.end(self.norm(x), other)


# Activations.


@activations
@first_layers
@modes
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.usefixtures("exact_hardswish")
def test_an_activation_joins_its_norm(device, name, groups, training, inplace):
    model, plain = pair(
        block(ACTIVATIONS[name](inplace=inplace), groups).to(device).train(training)
    )
    line = (
        f"fused with batch norm, {name}"
        if groups == 1
        else f"replaced by our batch norm, with {name}"
    )
    assert [each for each in outcomes(model).values() if "groups" not in each] == [line]
    x = images(device=device)
    for has_gradients in (True, False):
        with torch.set_grad_enabled(has_gradients):
            assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))
    ran = torch_operators(lambda: model(x))
    assert not ran & {"batch_norm", "relu6", "hardtanh", "leaky_relu", "silu", "hardswish"}


@activations
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("channels", [5, 24])
def test_each_type_is_near_float64(device, name, dtype, channels):
    plain = nn.Sequential(norm(channels), ACTIVATIONS[name]())
    model, reference = accelerate(copy.deepcopy(plain).to(device)), twin(plain)
    x = random_images(3, channels, 9, 7, device=device, dtype=dtype)
    output, wide_x = model(x), wide(x)
    assert (output.dtype, output.stride()) == (dtype, x.stride())
    assert_all_close(
        [*with_gradients([output], [x, *model.parameters()]), *model.buffers()],
        [
            *with_gradients([reference(wide_x)], [wide_x, *reference.parameters()]),
            *reference.buffers(),
        ],
        TOLERANCE[dtype],
    )


@activations
def test_kinks_and_extremes_are_torchs(device, name):
    plain = nn.Sequential(nn.BatchNorm2d(8, eps=0.25), ACTIVATIONS[name]()).to(device).eval()
    plain[0].running_var.fill_(0.75)
    values = torch.tensor([-1e30, -200, -88, -3, 0, 3, 6, 200, 1e30, torch.nan], device=device)
    x = values.repeat(1, 8, 2, 1).contiguous(memory_format=LAST).requires_grad_()
    found = []
    for each in (accelerate(copy.deepcopy(plain)), plain):
        output = each(x)
        # torch's gradient at a NaN depends on the device.
        found.append((output, torch.autograd.grad(output.sum(), x)[0][..., :-1]))
    torch.testing.assert_close(*found, equal_nan=True)


@activations
@first_layers
@modes
def test_second_derivatives(name, groups, training):
    model, plain = pair(block(ACTIVATIONS[name](inplace=True), groups).train(training))
    x = images()
    found = [penalty_gradients([each(x)], [x, *each.parameters()]) for each in (model, plain)]
    assert_all_close(*found, 1e-9)


class Calls(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: functional.silu(x), "SiLU"),
        (lambda x: functional.hardswish(x, True), "Hardswish"),
        (lambda x: functional.relu6(x, inplace=True), "ReLU6"),
        (lambda x: functional.leaky_relu(x), "LeakyReLU"),
        (lambda x: functional.leaky_relu(x, -2), "LeakyReLU"),
        (lambda x: functional.leaky_relu(x, inplace=True, negative_slope=0.3), "LeakyReLU"),
        (lambda x: functional.leaky_relu(x, 0.3, negative_slope=0.3), None),
        (lambda x: functional.leaky_relu(x, None), None),
        (lambda x: functional.silu(x, False, 1), None),
        (lambda x: functional.silu(x, beta=1), None),
        (lambda x: functional.silu(x) + x, None),
        (nn.Hardtanh(0, 6), None),
        (lambda x: functional.leaky_relu(x.relu(), 0.3), "ReLU"),
    ],
)
def test_a_function_counts_as_its_layer_does(call, name):
    (model, plain), x = pair(block(Calls(call))), images()
    assert outcomes(model)["0"] == "fused with batch norm" + f", {name}" * bool(name)
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


def test_an_activation_that_is_called_wrongly():
    class CallsWrongly(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x), True)

    (model, plain), x = pair(CallsWrongly(norm(), nn.SiLU())), images()
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("LeakyReLU", lambda layer, _: setattr(layer, "negative_slope", 0.5)),
        ("ReLU6", lambda layer, _: setattr(layer, "max_val", 4)),
        ("ReLU6", lambda layer, _: setattr(layer, "min_val", -1.0)),
        ("ReLU6", lambda layer, _: setattr(layer, "max_val", torch.tensor([6, 6]))),
        ("ReLU6", lambda _, patch: patch.setattr(functional, "hardtanh", lambda x, *_: x * 2)),
        ("SiLU", lambda _, patch: patch.setattr(functional, "silu", lambda x, **_: x * 2)),
        ("SiLU", lambda layer, _: layer.register_forward_hook(lambda _, args, output: -output)),
    ],
)
@first_layers
def test_an_activation_that_changes(monkeypatch, name, change, groups):
    (model, plain), x = pair(block(ACTIVATIONS[name](), groups)), images()
    for each in (model, plain):
        change(each[2], monkeypatch)
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))
    assert_same_outcome(outcome_of(accelerate(model), x), outcome_of(plain, x))


def test_an_activation_does_not_move_past_a_change_of_the_input():
    class Changes(nn.Sequential):
        def forward(self, x):
            x = x * 1
            output = self[0](x)
            x.mul_(2)
            return self[1](output)

    (model, plain), x = pair(Changes(norm(), nn.SiLU())), images()
    with torch.no_grad():
        assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


@first_layers
def test_the_output_and_the_bias_may_change_before_the_backward_pass(groups):
    x, found = images(), []
    for each in pair(block(nn.Hardswish(), groups)):
        output = each(x).mul_(2)
        with torch.no_grad():
            each[1].bias += 1
        found.append(with_gradients([output], [x, *each.parameters()]))
    assert_all_close(*found, 1e-9)


def test_a_chain_goes_on_after_an_activation(shipped_rules, monkeypatch):
    asked = []
    monkeypatch.setattr(devices, "may_take", torch.is_tensor)
    monkeypatch.setattr(devices, "card_of", lambda device: rules.Card(True, 132))
    monkeypatch.setattr(rules, "choose_convs", lambda convs, *_: asked.append(convs))
    accelerate(nn.Sequential(block(nn.SiLU()), block(nn.SiLU())).double())(images())
    assert [[(c.is_entry, c.is_exit) for c in each] for each in asked] == [[(1, 0), (0, 1)]]


# Norms apart from a convolution.

ENDS = {
    "": lambda y, other: y,
    "ReLU": lambda y, other: y.relu(),
    "SiLU": lambda y, other: functional.silu(y),
    "add": lambda y, other: functional.silu(y + other),
    "add, ReLU": lambda y, other: (other + y).relu_(),
}


@pytest.mark.parametrize("steps", ENDS)
@pytest.mark.parametrize("is_last", [True, False])
@modes
def test_a_norm_with_no_convolution(device, steps, is_last, training):
    model, plain = pair(Ends(ENDS[steps]).to(device).train(training))
    assert outcomes(model) == {
        "norm": "replaced by our batch norm" + f", with {steps}" * bool(steps)
    }
    x, other = (images(device=device, channels_last=is_last) for _ in range(2))
    assert_same_outcome(outcome_of(model, x, other), outcome_of(plain, x, other))
    inputs = [[x, other, *each.parameters()] for each in (model, plain)]
    found = map(penalty_gradients, ([each(x, other)] for each in (model, plain)), inputs)
    assert_all_close(*found, 1e-9)
    assert "batch_norm" not in torch_operators(lambda: model(x, other))


@given(st.data())
def test_any_operands_give_the_same(device, data):
    options = {name: data.draw(st.booleans()) for name in ("affine", "track_running_stats")}
    plain = Ends(ENDS[data.draw(st.sampled_from(["SiLU", "add", "add, ReLU"]))], **options)
    plain = plain.to(device, torch.float64).train(data.draw(st.booleans()))
    model = accelerate(copy.deepcopy(plain))
    shape = data.draw(st.sampled_from([(3, 8, 4, 5), (1, 8, 4, 5), (3, 8, 1, 5), (9, 8, 1, 1)]))
    x, other = (
        random_images(*shape, device=device, dtype=torch.float64)
        if data.draw(st.booleans())
        else odd_tensor(data, shape, torch.float64, device)
        for _ in range(2)
    )
    with torch.set_grad_enabled(data.draw(st.booleans())):
        assert_same_outcome(outcome_of(model, x, other), outcome_of(plain, x, other))


@pytest.mark.parametrize(
    "other",
    [
        lambda x: 2.5,
        lambda x: x[:1],
        lambda x: x.contiguous(),
        lambda x: x.double(),
        lambda x: x.to("meta"),
        lambda x: x.cpu(),
    ],
)
def test_a_residual_that_is_unlike_the_input(device, other):
    plain = Ends(ENDS["add, ReLU"]).to(device)
    model, x = accelerate(copy.deepcopy(plain)), images(device=device, dtype=torch.float32).detach()
    assert_same_outcome(outcome_of(model, x, other(x)), outcome_of(plain, x, other(x)))


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[0, 0, 0],
        lambda x: x[:, :, 0],
        lambda x: x[..., None].contiguous(),
        lambda x: x.as_subclass(Marked),
    ],
)
def test_an_input_that_is_no_plain_batch_of_images(change):
    (model, plain), x = pair(nn.Sequential(norm(), nn.SiLU())), change(images())
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))
    assert our_operators(lambda: outcome_of(model, x)) == []


def test_a_norm_does_not_move_past_a_read_of_its_averages():
    class Reads(nn.Sequential):
        def forward(self, x):
            output, mean = self[0](x), self[0].running_mean * 1
            return functional.silu(output), mean

    (model, plain), x = pair(Reads(norm())), images()
    assert_all_close(model(x), plain(x), 1e-9)


def test_a_card_that_our_kernels_cannot_run_on(monkeypatch):
    monkeypatch.setattr(devices, "runs_kernels", lambda device: False)
    assert torch_norms_in(pair(nn.Sequential(norm(), nn.SiLU()))[0], images()) == 1


def test_an_input_that_torch_does_not_keep_may_change():
    other, found = images(), []
    for each in pair(Ends(ENDS["add, ReLU"]).requires_grad_(False)):
        torch.manual_seed(1)
        output = each(x := images().detach(), other)
        x.zero_()
        found.append(with_gradients([output], [other]))
    assert_all_close(*found, 1e-9)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.float(),
        lambda layer: setattr(layer, "eps", 0.0),
        lambda layer: setattr(layer, "running_var", None),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight[:3])),
        lambda layer: setattr(layer, "momentum", None),
    ],
)
@modes
def test_a_norm_that_changes(change, training):
    (model, plain), x = pair(block(nn.SiLU(), groups=8).train(training)), images()
    for each in (model, plain):
        each(x)
        change(each[1])
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


@first_layers
def test_saved_tensors_may_come_back_with_other_strides(groups):
    model, plain = pair(Residual(block(nn.SiLU(), groups), block(nn.Identity(), groups), False))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        assert_same_outcome(outcome_of(model, x := images()), outcome_of(plain, x))


@modes
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: None,
        lambda layer: setattr(layer, "momentum", None),
        lambda layer: setattr(layer, "track_running_stats", False),
        lambda layer: setattr(layer, "num_batches_tracked", None),
        lambda layer: delattr(layer, "num_batches_tracked"),
        lambda layer: (setattr(layer, "running_mean", None), setattr(layer, "running_var", None)),
        lambda layer: vars(layer).update(bias=layer.bias.detach() * 2),
    ],
)
def test_a_norm_that_stays_torchs_gives_the_same_bits(asked, change, training):
    (model, plain), x = (
        pair(block(nn.SiLU(), groups=8).train(training)),
        images(channels_last=False),
    )
    for each in (model, plain):
        change(each[1])
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x), is_exact=True)


def test_compiled_autograd_takes_a_norms_backward_pass_whole():
    model, plain = pair(Ends(ENDS["add, ReLU"]))
    x, other = images(), images()
    loss = model(x, other).sin().sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    expected = torch.autograd.grad(plain(x, other).sin().sum(), (x, other))
    assert_all_close([x.grad, other.grad], expected, 1e-9)


def test_a_norm_that_a_convolution_takes_has_no_line_of_its_own():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Sequential(norm(), nn.SiLU()))
    assert outcomes(model) == {"0": "fused with batch norm, SiLU"}


@pytest.mark.parametrize(
    ("test", "is_followed"),
    [
        (lambda x: isinstance([x], torch.Tensor), True),
        (lambda x: isinstance((x, x), torch.Tensor), True),
        (lambda x: isinstance([x], list), False),
        (lambda x: isinstance(x, torch.Tensor), False),
    ],
)
def test_a_forward_that_asks_whether_a_list_is_a_tensor(test, is_followed):
    class Asks(nn.Sequential):
        def forward(self, x):
            return self[0](x) * (2 if self.test(x) else 3)

    plain = Asks(norm())
    plain.test = test
    (model, plain), x = pair(plain), images()
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))
    assert torch_norms_in(model, x) == 1 - is_followed


@modes
def test_densenet(training):
    from torchvision.models import DenseNet

    model, plain = pair(DenseNet(4, (2, 2), 8, num_classes=3).train(training))
    x = random_images(2, 3, 32, 32, dtype=torch.float64)
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))
    assert torch_norms_in(model, x) == 0


# The choice.


@pytest.fixture
def asked(shipped_rules, monkeypatch):
    """Takes the CPU for a GPU on which every batch norm pays, and no convolution."""
    found = []
    monkeypatch.setattr(devices, "may_take", torch.is_tensor)
    monkeypatch.setattr(devices, "card_of", lambda device: rules.Card(False, 132))
    monkeypatch.setattr(rules, "choose_convs", lambda *_: None)
    monkeypatch.setattr(rules, "batch_norm_pays", lambda *args: found.append(args) or True)
    return found


def test_the_norm_is_ours_where_the_convolution_is_torchs(asked):
    (model, plain), x = pair(block(nn.SiLU())), images()
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))
    ran = our_operators(lambda: model(x))
    assert ran == ["hotlayers::image_batch_norm"]
    with torch.no_grad():
        model.eval()(x)
    problem = rules.BatchNorm(x.numel(), 8, activates=True)
    assert asked == [(problem, "float64", True), (problem, "float64", False)]


def test_the_rules_are_followed(asked, monkeypatch):
    monkeypatch.setattr(rules, "batch_norm_pays", lambda *_: False)
    assert torch_norms_in(pair(block(nn.SiLU(), groups=8))[0], images()) == 1


def test_no_format_changes_for_a_norm_alone(asked):
    model, _ = pair(block(nn.SiLU(), groups=8))
    assert torch_norms_in(model, images(channels_last=False)) == 1
    assert asked == []


def test_processes_that_share_a_norm_all_run_torchs(asked, monkeypatch):
    model, _ = pair(nn.SyncBatchNorm.convert_sync_batchnorm(block(nn.SiLU())))
    assert torch_norms_in(model, images()) == 1
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    with pytest.raises(ValueError, match="GPU"):  # Its own forward refuses the CPU.
        model(images())


class Residual(nn.Module):
    def __init__(self, first, second, has_shortcut):
        super().__init__()
        self.body = nn.Sequential(first, second)
        self.shortcut = block(nn.Identity()) if has_shortcut else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


@pytest.mark.usefixtures("exact_hardswish")
@given(st.data())
def test_any_choice_gives_the_same(asked, monkeypatch, device, data):
    picks = random.Random(data.draw(st.integers(0, 99)))
    monkeypatch.setattr(rules, "batch_norm_pays", lambda *_: picks.random() < 0.7)
    monkeypatch.setattr(
        rules,
        "choose_convs",
        lambda convs, *_: picks.choice([*[tuple(picks.random() < 0.5 for _ in convs)] * 3, None]),
    )

    def any_block():
        kind = data.draw(st.sampled_from([*ACTIVATIONS.values(), nn.ReLU, nn.Identity]))
        return block(kind(), data.draw(st.sampled_from([1, 1, 2])))

    residual = Residual(any_block(), any_block(), data.draw(st.booleans()))
    plain = nn.Sequential(any_block(), residual, any_block()).to(device)
    model, plain = pair(plain.train(data.draw(st.booleans())))
    x = images(device=device, channels_last=data.draw(st.booleans()))
    with torch.set_grad_enabled(data.draw(st.booleans())):
        assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


@modes
def test_the_rule(training):
    def pays(elements, channels=96, precision="bfloat16", activates=True):
        problem = rules.BatchNorm(elements, channels, activates=activates)
        return rules.batch_norm_pays(problem, precision, training)

    assert pays(2**27)
    assert pays(2**27, precision="float32")
    assert pays(2**12) != training  # In bfloat16 inference, our one call costs the host less.
    assert not pays(2**27, channels=58)
    assert not pays(2**27, precision="float64")
    assert not pays(2**27, precision="float32", activates=False)
