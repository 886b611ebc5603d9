"""Whichever convolutions take our kernels, a model gives what the plain one does."""

import copy
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from outcomes import assert_same_outcome, our_operators, outcome_of
from torch import nn

import hotlayers
from hotlayers import accelerate
from hotlayers._accelerate import devices, rules
from hotlayers._accelerate.lowering import dense

pytestmark = pytest.mark.usefixtures("no_tf32")
FORMATS = st.sampled_from([torch.contiguous_format, torch.channels_last])


def unit(inputs, outputs, kernel=1, stride=1, relu=True, bias=False, **options):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias, **options)
    norm = nn.BatchNorm2d(outputs)
    for each in norm.parameters():
        nn.init.normal_(each)
    return nn.Sequential(conv, norm, *[nn.ReLU()] * relu)


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride=1, groups=1, bias=False):
        super().__init__()
        middle = unit(4, 4, 3, stride, bias=bias, groups=groups)
        self.body = nn.Sequential(unit(inputs, 4), middle, unit(4, outputs, relu=False))
        is_alike = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if is_alike else unit(inputs, outputs, 1, stride, relu=False)

    def forward(self, x):
        out = self.body(x)
        out += self.shortcut(x)
        return out.relu()


class ShortcutFirst(Bottleneck):
    def forward(self, x):
        return self.shortcut(x) + self.body(x)


class Broadcasts(Bottleneck):
    def forward(self, x):
        return (self.shortcut(x).mean((2, 3), keepdim=True) + self.body(x)).relu()


class Transposes(Bottleneck):
    def forward(self, x):
        return self.shortcut(x).mT.contiguous().mT + self.body(x)


@pytest.fixture
def chooser(shipped_rules, monkeypatch):
    """Takes the CPU for an H100. Call it with a function to stand in for the rules."""
    monkeypatch.setattr(devices, "may_take", torch.is_tensor)
    monkeypatch.setattr(devices, "card_of", lambda device: rules.Card(True, 132))
    monkeypatch.setattr(rules, "choose_convs", None)
    return lambda choose: setattr(rules, "choose_convs", choose)


def fused_count(model, x):
    return our_operators(lambda: model(x)).count("hotlayers::conv_batch_norm")


@given(st.data())
def test_any_choice_gives_the_same(chooser, device, data):
    picks = random.Random(data.draw(st.integers(0, 99)))
    share = data.draw(st.sampled_from([0.5, 0.5, 0, 1]))
    chooser(
        lambda convs, *_: picks.choice([*[tuple(picks.random() < share for _ in convs)] * 5, None])
    )
    blocks, channels = [], data.draw(st.sampled_from([1, 3, 6]))
    shape = (3, channels, *data.draw(st.sampled_from([(7, 6), (7, 6), (2, 2), (1, 5)])))
    for _ in range(data.draw(st.integers(1, 3))):
        kind = data.draw(st.sampled_from([Bottleneck, ShortcutFirst, Broadcasts, Transposes]))
        outputs, stride = data.draw(st.sampled_from([(6, 1), (6, 1), (6, 2), (1, 1)]))
        blocks.append(
            kind(channels, outputs, stride, *data.draw(st.sampled_from([(1,), (1, True), (2,)])))
        )
        channels = outputs
    plain = nn.Sequential(*blocks).to(device, torch.float64, memory_format=data.draw(FORMATS))
    model = accelerate(copy.deepcopy(plain.train(data.draw(st.booleans()))))
    x = torch.randn(shape).to(device, torch.float64, memory_format=data.draw(FORMATS))
    with torch.set_grad_enabled(data.draw(st.booleans())):
        assert_same_outcome(outcome_of(model, x.requires_grad_()), outcome_of(plain, x))


@pytest.mark.parametrize("kind", [Bottleneck, ShortcutFirst, Broadcasts])
def test_the_cpu_runs_the_modules_own_code(shipped_rules, kind):
    plain = nn.Sequential(kind(3, 6, 2), kind(6, 6))
    model, x = accelerate(copy.deepcopy(plain)), torch.randn(2, 3, 8, 8, requires_grad=True)
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x), is_exact=True)
    assert fused_count(model, x) == 0


@pytest.mark.parametrize("inplace", [False, True])
def test_a_relu_that_stays_torchs_is_called_as_the_model_calls_it(chooser, inplace):
    chooser(lambda *_: None)
    model = nn.Sequential(unit(4, 4, groups=2), unit(4, 4), unit(4, 4))
    for each in model:
        each[2].inplace = inplace
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        accelerate(model)(torch.randn(2, 4, 3, 3))
    assert sum(event.name == "aten::relu_" for event in profile.events()) == 3 * inplace


def test_one_pixel_gets_the_strides_that_torch_gives_it(device):
    plain, x = unit(4, 4, 3, 2).to(device), torch.randn(3, 4, 2, 2, device=device)
    x = x.contiguous(memory_format=torch.channels_last)
    assert accelerate(copy.deepcopy(plain))(x).stride() == plain(x).stride()


def test_the_choice_is_followed_and_kept(chooser, monkeypatch):
    asked = []
    chooser(lambda convs, *_: asked.append(convs) or tuple(each.taps == 1 for each in convs))
    model, x = (
        accelerate(nn.Sequential(Bottleneck(3, 6, 2), Bottleneck(6, 6))),
        torch.randn(2, 3, 8, 8),
    )
    assert [fused_count(model, x), fused_count(model, x), len(asked)] == [5, 5, 1]
    monkeypatch.setattr(hotlayers.settings, "force", True)
    assert fused_count(model, x) == 7


@pytest.mark.parametrize("kind", [Bottleneck, ShortcutFirst, Broadcasts])
def test_an_input_that_stays_torchs_skips_the_choices(chooser, monkeypatch, kind):
    chooser(lambda convs, *_: (True,) * len(convs) if convs[0].images > 2 else None)
    plain = nn.Sequential(kind(3, 6, 2, groups=2), kind(6, 6), nn.MaxPool2d(2))
    model, small = accelerate(copy.deepcopy(plain)), torch.randn(2, 3, 8, 8, requires_grad=True)
    assert_same_outcome(outcome_of(model, small), outcome_of(plain, small), is_exact=True)
    with monkeypatch.context() as patch:
        patch.setattr(dense, "UNSEEN", None)  # A chain that looked for its choice would ask.
        patch.setattr(dense.Chain, "_choose", None)
        assert_same_outcome(outcome_of(model, small), outcome_of(plain, small), is_exact=True)
    assert [fused_count(model, torch.randn(3, 3, 8, 8)) for _ in range(2)] == [6, 6]


def test_a_new_memory_format_is_chosen_anew(chooser):
    chooser(lambda convs, mode, card, is_last, _: None if is_last else (True,) * len(convs))
    model = accelerate(nn.Sequential(Bottleneck(6, 6), Bottleneck(6, 6)))
    x, last = torch.randn(2, 6, 4, 4), torch.channels_last
    assert fused_count(model, x) == 6
    assert fused_count(model.to(memory_format=last), x.to(memory_format=last)) == 0


def test_the_rules_hear_of_all_neighbours(chooser):
    asked = []
    chooser(lambda convs, mode, card, is_last, carriers: asked.append({*convs, *carriers}))
    accelerate(nn.Sequential(Bottleneck(3, 6, 2, groups=2), Bottleneck(6, 6)))(
        torch.randn(2, 3, 8, 8)
    )
    conv = rules.Conv
    expected = {
        conv(2, 128, 3, 4, relu=True, is_entry=True),
        rules.Carrier("conv", conv(2, 32, 4, 4, taps=9, shrink=4, groups=2)),
        rules.Carrier("norm", conv(2, 32, 4, 4, relu=True)),
        conv(2, 32, 3, 6, shrink=4, is_entry=True),
        conv(2, 32, 4, 6, adds=True, relu=True),
        conv(2, 32, 6, 4, relu=True),
        conv(2, 32, 4, 4, taps=9, relu=True, continues=True),
        conv(2, 32, 4, 6, adds=True, relu=True, is_exit=True, continues=True),
    }
    assert asked == [expected]


def test_torchs_layers_get_gradients_in_their_own_format(chooser):
    chooser(lambda convs, *_: (False,) * len(convs))
    model, x = accelerate(Bottleneck(6, 6)), torch.randn(2, 6, 4, 4, requires_grad=True)
    output, formats = model(x), []
    output.grad_fn.register_hook(lambda inner, _: formats.append(inner[0].stride()))
    (gradient,) = torch.autograd.grad(output, x, torch.ones_like(output))
    assert [*formats, gradient.stride()] == [(96, 1, 24, 6), (96, 16, 4, 1)]


def test_processes_that_share_a_norm_do_not_choose(chooser):
    chooser(lambda convs, *_: (True,) * len(convs))
    model = accelerate(nn.SyncBatchNorm.convert_sync_batchnorm(unit(3, 4))).eval()
    x = torch.randn(2, 3, 4, 4)
    assert [fused_count(model, x), fused_count(model.train(), x)] == [1, 0]


def prune(model):
    """As pruning libraries do, with every attribute left alone."""
    conv, norm, _ = model.body[0]
    for module in (conv, norm):
        for each in (*module.parameters(), *module.buffers()):
            each.data = each.data[:3] if each.dim() else each.data
    model.body[1][0].weight.data = model.body[1][0].weight.data[:, :3]


def freeze_as(register):
    def change(model):
        for module in model.body[2]:
            for name, each in list(module.named_parameters()):
                delattr(module, name)
                register(module, name, each.detach())

    return change


class Halved(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        if function.__name__ == "detach":
            return result.as_subclass(cls)
        return result / 2 if function.__name__ in ("conv2d", "batch_norm") else result


def on(index, layer, **values):
    def change(model):
        module = model.body[index][layer]
        for name, value in values.items():
            setattr(module, name, value(module) if callable(value) else value)

    return change


CHANGES = {
    "stride as a number": on(2, 0, stride=1),
    "stride as a list": on(2, 0, stride=[1]),
    "stride of 0": on(2, 0, stride=(0, 0)),
    "dilation and padding": on(1, 0, dilation=2, padding=2),
    "padding by name": on(1, 0, padding="same"),
    "padding by a wrong name": on(1, 0, padding="full"),
    "negative padding": on(1, 0, padding=(-1, -1)),
    "a window beyond the image": on(1, 0, dilation=(9, 9)),
    "reflection": on(1, 0, padding_mode="reflect"),
    "reflection, which ignores a new padding": on(1, 0, padding_mode="reflect", padding=(2, 2)),
    "a smaller kernel": on(1, 0, weight=lambda m: nn.Parameter(m.weight[..., :1]), padding=(1, 0)),
    "a channels-last weight": lambda model: model.body[1][0].to(memory_format=torch.channels_last),
    "groups": on(1, 0, groups=2),
    "pruned": prune,
    "other inputs": on(2, 0, weight=lambda m: nn.Parameter(m.weight[:, :3])),
    "a short bias": on(2, 0, bias=lambda m: nn.Parameter(m.weight[:3, 0, 0, 0])),
    "frozen as buffers": freeze_as(nn.Module.register_buffer),
    "frozen as attributes": freeze_as(setattr),
    "a subclass's weight": on(2, 0, weight=lambda m: nn.Parameter(m.weight.as_subclass(Halved))),
    "a subclass's scale": on(2, 1, weight=lambda m: nn.Parameter(m.weight.as_subclass(Halved))),
    "a convolution in float32": lambda model: model.body[2][0].float(),
    "a norm in float32": lambda model: model.body[2][1].float(),
    "a norm on meta": lambda model: model.body[2][1].to("meta"),
    "a short average": on(2, 1, running_var=lambda m: m.running_var[:3]),
    "no averages": on(2, 1, running_mean=None, running_var=None),
    "no variance": on(2, 1, running_var=None),
    "no count": on(2, 1, num_batches_tracked=None, momentum=None),
    "a count of floats": on(2, 1, num_batches_tracked=lambda m: m.num_batches_tracked.float()),
    "averages with gradients": on(2, 1, running_mean=lambda m: m.running_mean.requires_grad_()),
    "untracked": on(2, 1, track_running_stats=False),
    "a cumulative average": on(2, 1, momentum=None),
    "a momentum of 2": on(2, 1, momentum=2),
    "no epsilon": on(2, 1, eps=0.0),
    "no scale": on(2, 1, weight=None),
    "another epsilon": on(2, 1, eps=0.5),
    "a hidden scale": lambda model: vars(model.body[2][1]).update(weight=torch.ones(6).double()),
    "a hidden weight": lambda model: vars(model.body[0][0]).update(weight=torch.ones(4, 6, 1, 1)),
    "a new bias": on(0, 0, bias=lambda m: nn.Parameter(m.weight[:, 0, 0, 0])),
    "a norm in training": lambda model: model.body[0].train(),
    "two norms in training": lambda model: (model.body[0].train(), on(1, 0, stride=[1])(model)),
}


@pytest.fixture(params=["training", "eval", "inference", "inference apart"])
def training(request, monkeypatch):
    """Without gradients the layers take shorter ways, with checks of their own."""
    if request.param.endswith("apart"):
        request.getfixturevalue("chooser")(lambda convs, *_: (False,) * len(convs))
        monkeypatch.setattr(rules, "batch_norm_pays", lambda *_: True)
    with torch.set_grad_enabled(not request.param.startswith("inference")):
        yield request.param == "training"


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change(change, training):
    plain = Bottleneck(6, 6).double().train(training)
    model, x = accelerate(copy.deepcopy(plain)), torch.randn(2, 6, 5, 5).double().requires_grad_()
    for each in (model, plain):
        each(x)
        CHANGES[change](each)
    if change == "a norm on meta":
        assert outcome_of(model, x)[0] is outcome_of(plain, x)[0] is RuntimeError
    else:
        assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


@pytest.mark.parametrize("change", ["stride as a number", "pruned", "frozen as buffers"])
def test_common_changes_stay_fused(chooser, change):
    chooser(lambda convs, *_: (True,) * len(convs))
    CHANGES[change](model := accelerate(Bottleneck(6, 6)))
    assert fused_count(model, torch.randn(2, 6, 5, 5)) == 3


def test_a_weight_that_is_an_attribute_is_read_on_each_call():
    plain, x = Bottleneck(6, 6).double(), torch.randn(2, 6, 5, 5).double()
    model = accelerate(copy.deepcopy(plain))
    for each in (model, plain):
        CHANGES["frozen as attributes"](each)
        each(x)
        each.body[2][0].weight = each.body[2][0].weight.as_subclass(Halved)
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


INPUTS = {
    "no images": lambda: torch.randn(0, 6, 5, 5),
    "no rows": lambda: torch.randn(2, 6, 0, 5),
    "one pixel": lambda: torch.randn(1, 6, 1, 1),
    "no batch": lambda: torch.randn(6, 5, 5),
    "other channels": lambda: torch.randn(2, 5, 5, 5),
    "float16": lambda: torch.randn(2, 6, 5, 5).half(),
    "integers": lambda: torch.ones(2, 6, 5, 5).int(),
    "expanded": lambda: torch.randn(2, 1, 5, 5).expand(2, 6, 5, 5),
    "a subclass": lambda: torch.randn(2, 6, 5, 5).as_subclass(Halved),
    "sparse": lambda: torch.randn(2, 6, 5, 5).to_sparse(),
    "a list": lambda: [1.0],
}


@pytest.mark.parametrize("input", INPUTS)
def test_an_odd_input(input, training):
    plain, x = Bottleneck(6, 6).train(training), INPUTS[input]()
    assert_same_outcome(outcome_of(accelerate(copy.deepcopy(plain)), x), outcome_of(plain, x))


@pytest.mark.parametrize("kind", [Bottleneck, ShortcutFirst])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_autocast_with_any_choice(chooser, device, kind, share):
    picks = random.Random(0)
    chooser(lambda convs, *_: tuple(picks.random() < share for _ in convs))
    plain = nn.Sequential(kind(6, 6), kind(6, 6, 2)).to(device).eval()
    model, x = accelerate(copy.deepcopy(plain)), torch.randn(2, 6, 8, 8, device=device)
    with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


class AddsToAnother(Bottleneck):
    def forward(self, x, other):
        return other + self.body(x)


@pytest.mark.parametrize("kind", [AddsToAnother, ShortcutFirst])
def test_a_sum_in_inference_has_the_format_of_its_first_term(kind):
    plain, x = kind(6, 6).eval(), torch.randn(2, 6, 4, 4)
    args = (x, x) if kind is AddsToAnother else (x,)
    plain.body.to(memory_format=torch.channels_last)
    model = accelerate(copy.deepcopy(plain))
    with torch.no_grad():
        assert_same_outcome(outcome_of(model, *args), outcome_of(plain, *args))


def test_inference_follows_autocast_from_call_to_call(device):
    plain, x = ShortcutFirst(6, 6).to(device).eval(), torch.randn(2, 6, 4, 4, device=device)
    model = accelerate(copy.deepcopy(plain))
    for is_cast in (False, True, False):
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, is_cast):
            (ours,), (theirs,) = (outcome_of(each, x)[0] for each in (model, plain))
            assert ours.dtype == theirs.dtype
            assert (ours - theirs).norm() <= (0.1 if is_cast else 1e-4) * theirs.norm()
            assert model.body(x).dtype == plain.body(x).dtype
            assert len(our_operators(lambda: model(x))) == 3


@pytest.mark.gpu
def test_without_cudnn_there_is_no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    plain = nn.Sequential(unit(64, 64), nn.Flatten(2), nn.LSTM(64, 64)).cuda()
    model, x = accelerate(copy.deepcopy(plain)), torch.randn(2, 64, 8, 8, device="cuda")
    assert torch.equal(model(x)[0], plain(x)[0])
