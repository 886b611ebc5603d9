"""The rules' choices for problems whose winner has been timed, and a GPU that we cannot use."""

import copy
import warnings

import pytest
import torch
from torch import nn

from hotlayers import accelerate
from hotlayers._accelerate import devices, rules
from hotlayers._accelerate.rules import (
    Card,
    Carrier,
    Conv,
    Lstm,
    Mode,
    Norm,
    choose_convs,
    lstm_pays,
    norm_pays,
)
from hotlayers._ops.native import ops

H100, PORTABLE, ORIN = Card(True, 132), Card(False, 132), Card(False, 16)
phases = pytest.mark.parametrize("training", [False, True])


def stage(images, side, width, blocks=3):
    """Of ResNet-50."""
    pixels = images * side**2
    first = Conv(images, pixels, 4 * width, width, relu=True)
    middle = Conv(images, pixels, width, width, taps=9, relu=True, continues=True)
    last = Conv(images, pixels, width, 4 * width, adds=True, relu=True, continues=True)
    convs = [first, middle, last] * blocks
    return [first._replace(is_entry=True), *convs[1:-1], last._replace(is_exit=True)]


@phases
@pytest.mark.parametrize("is_last", [False, True])
def test_hopper_takes_a_resnet_in_16_bits(training, is_last):
    assert all(choose_convs(stage(128, 28, 128), Mode("bfloat16", training, True), H100, is_last))


@phases
@pytest.mark.parametrize(("precision", "card"), [("bfloat16", PORTABLE), ("tf32", H100)])
def test_the_portable_kernels_leave_3x3_layers_to_torch(training, precision, card):
    convs = stage(128, 14, 256, blocks=6)
    for is_last in (False, True):
        choices = choose_convs(convs, Mode(precision, training, False), card, is_last) or ()
        assert not any(choices[1::3])


def test_float32_takes_only_the_layers_that_memory_bounds():
    mode = Mode("tf32", False, False)
    assert choose_convs(stage(128, 56, 64), mode, H100, True)[2]
    assert choose_convs([Conv(8, 8 * 64**2, 2048, 512, relu=True)], mode, H100, True) is None
    assert choose_convs(stage(128, 56, 64), mode._replace(precision="float32"), H100, True) is None


def test_a_lone_layer_does_not_change_its_format_twice():
    conv, mode = Conv(256, 256 * 112**2, 16, 64), Mode("bfloat16", False, True)
    lone = conv._replace(is_entry=True, is_exit=True)
    assert choose_convs([lone], mode, H100, True) == (True,)
    assert choose_convs([lone], mode, H100, False) is None


def test_a_small_gain_is_not_worth_a_loss_on_a_slow_host(monkeypatch):
    convs, mode = [Conv(44, 44 * 56**2, 64, 64)], Mode("tf32", False, False)
    assert choose_convs(convs, mode, H100, True) is None
    monkeypatch.setattr(rules.conv, "_SLOW_HOST", 1)
    assert choose_convs(convs, mode, H100, True) == (True,)


def test_frozen_norms_keep_torchs_layers_in_their_format(monkeypatch):
    monkeypatch.setattr(rules.conv, "batch_norm_pays", lambda *_: False)
    convs, mode = stage(128, 28, 128, blocks=12), Mode("tf32", True, False)
    assert choose_convs(convs, mode, H100, False) is not None
    assert choose_convs(convs, mode._replace(is_frozen=True), H100, False) is None


def mobile_stage(images, side, width, blocks=3):
    """Of MobileNetV2. Returns the fused layers, and the depthwise ones with their norms."""
    pixels, wide = images * side**2, 6 * width
    convs = [
        Conv(images, pixels, width, wide, relu=True),
        Conv(images, pixels, wide, width),
    ] * blocks
    depthwise = Carrier("conv", Conv(images, pixels, wide, wide, taps=9, groups=wide))
    norm = Carrier("norm", Conv(images, pixels, wide, wide, relu=True))
    ends = convs[0]._replace(is_entry=True), convs[-1]._replace(is_exit=True)
    return [ends[0], *convs[1:-1], ends[1]], [depthwise, norm] * blocks


@phases
@pytest.mark.parametrize("card", [H100, PORTABLE])
def test_large_depthwise_layers_go_channels_last(training, card):
    convs, carriers = mobile_stage(128, 56, 24)
    assert choose_convs(convs, Mode("bfloat16", training, True), card, False, carriers)
    convs, carriers = mobile_stage(1, 56, 24)
    assert choose_convs(convs, Mode("tf32", training, False), card, False, carriers) is None


def test_the_host_decides_for_small_inputs():
    assert choose_convs(stage(1, 28, 128), Mode("tf32", False, False), H100, False) is None
    assert all(choose_convs(stage(1, 28, 128), Mode("bfloat16", False, True), H100, True))


@phases
def test_norms(training):
    def pays(rows, width, card=H100, is_rms=False, element_bytes=2):
        return norm_pays(Norm(is_rms, rows, width, element_bytes, False), training, card)

    assert pays(32768, 1024)
    assert pays(262144, 64)
    assert not pays(8, 256)
    assert not pays(2048, 768)
    assert not pays(32768, 1024, element_bytes=8)
    assert pays(8192, 16384)
    assert not pays(8192, 16384, PORTABLE, is_rms=True)
    assert pays(65536, 1024, is_rms=True, element_bytes=4) == training


@phases
@pytest.mark.parametrize("card", [H100, PORTABLE])
def test_written_out_norms(training, card):
    def pays(rows, width, **options):
        return norm_pays(Norm(True, rows, width, 4, False, True, **options), training, card)

    assert pays(5000, 1024)
    assert not pays(4000, 1024)
    assert not pays(2**20, 32)
    assert not pays(2**16, 1023)
    assert not pays(5000, 1024, copies=True)
    assert pays(2**16, 1024, copies=True)


LSTMS = {
    "stream": Lstm(1000, 1, 128, 2),
    "tts": Lstm(256, 1, 256, 1, 2),
    "diarize": Lstm(589, 32, 128, 4, 2),
    "ocr": Lstm(150, 32, 256, 2, 2),
    "hydro": Lstm(365, 256, 128),
    "codec": Lstm(750, 16, 512, 2),
    "basecall": Lstm(1000, 512, 384),
    "dprnn": Lstm(250, 256, 128, 1, 2),
    "bsrnn": Lstm(201, 136, 392, 1, 2),
    "rnnt": Lstm(256, 32, 1024, 2),
    "speaker": Lstm(128, 32, 768, 3, projects=True),
    "acoustic, at batch 16": Lstm(200, 16, 2048, 2, projects=True),
}


@pytest.mark.parametrize("name", LSTMS)
@pytest.mark.parametrize(
    "mode",
    [Mode("float16", False, False), Mode("bfloat16", True, True), Mode("tf32", False, False)],
)
def test_the_benchmarks_lstms_are_ours(name, mode):
    assert lstm_pays(LSTMS[name], mode, H100)


@pytest.mark.parametrize(
    ("precision", "hidden"), [("float16", 2048), ("tf32", 1536), ("float32", 1024)]
)
def test_a_few_sequences_of_a_wide_lstm_are_ours(precision, hidden):
    assert lstm_pays(Lstm(200, 8, hidden, 2), Mode(precision, True, False), H100)


@pytest.mark.parametrize("precision", ["float16", "tf32", "float32"])
@pytest.mark.parametrize("lstm", [Lstm(250, 1056, 16), Lstm(168, 256, 64, 2)])
def test_narrow_lstms_train_on_our_kernels(lstm, precision):
    assert lstm_pays(lstm, Mode(precision, True, False), H100)


@pytest.mark.parametrize(
    ("lstm", "precision", "training", "card"),
    [
        pytest.param(Lstm(48, 256, 2048, projects=True), "float16", True, H100, id="projected"),
        pytest.param(Lstm(48, 16384, 128, projects=True), "float16", True, H100, id="and narrow"),
        pytest.param(Lstm(200, 8, 3072, 2), "float16", True, H100, id="too wide"),
        pytest.param(Lstm(1, 1, 128), "float16", False, H100, id="one step"),
        pytest.param(Lstm(1, 1, 128), "float16", True, H100, id="one step of a policy"),
        pytest.param(Lstm(8, 32, 640, is_packed=True), "float16", False, H100, id="short, packed"),
        pytest.param(Lstm(1, 16, 640, 2), "tf32", False, H100, id="one step, two layers"),
        pytest.param(Lstm(2, 256, 1536), "float16", True, H100, id="packs more than it runs"),
        pytest.param(Lstm(16, 1024, 640, 1, 2), "float16", False, H100, id="fills the card"),
        pytest.param(Lstm(128, 1, 2048, 2), "tf32", False, H100, id="off the chip"),
        pytest.param(LSTMS["rnnt"], "float16", False, ORIN, id="off a small chip"),
        pytest.param(LSTMS["ocr"], "float64", False, H100, id="float64"),
    ],
)
def test_where_cudnn_wins(lstm, precision, training, card):
    assert not lstm_pays(lstm, Mode(precision, training, False), card)


@pytest.mark.parametrize("lstm", [Lstm(128, 512, 512), Lstm(8, 1, 256), Lstm(8, 1, 1440, 2, 2)])
def test_a_gru_needs_a_wider_margin_than_an_lstm(lstm):
    mode = Mode("float16", False, False)
    assert lstm_pays(lstm, mode, H100)
    assert not lstm_pays(lstm._replace(is_gru=True), mode, H100)
    assert lstm_pays(Lstm(1000, 1, 256, 2, is_gru=True), mode, H100)


@pytest.fixture
def break_operators(monkeypatch):
    """As an old driver or a missing library would."""

    def fail(*args):
        raise RuntimeError("hotlayers: the driver is too old")

    def forget_trials():
        devices.runs_kernels.cache_clear()
        devices.runs_lstm.cache_clear()

    forget_trials()
    yield lambda *names: [monkeypatch.setattr(ops, name, fail) for name in names]
    forget_trials()


@pytest.mark.parametrize(
    ("broken", "what"), [(("normalize_eager", "conv2d", "lstm"), "layers"), (("lstm",), "LSTMs")]
)
def test_code_that_cannot_run_warns_once_and_the_model_works(device, break_operators, broken, what):
    layers = [nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Flatten(2), nn.LayerNorm(4), nn.LSTM(4, 4)]
    plain, x = (
        nn.Sequential(*layers).to(device).double(),
        torch.randn(3, 2, 2, 2).to(device).double(),
    )
    break_operators(*broken)
    state = torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        model = accelerate(copy.deepcopy(plain))
        assert len(caught) == (device.type == "cuda")
        for _ in range(2):
            torch.testing.assert_close(model(x)[0], plain(x)[0])
    assert [str(each.message) for each in caught] == [
        f"hotlayers cannot run its {what} on this GPU, so torch's own will: the driver is too old"
    ]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_cpu_model_leaves_cuda_alone(shipped_rules, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", pytest.fail)
    monkeypatch.setattr(devices, "runs_kernels", pytest.fail)
    layers = [nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Flatten(2), nn.LayerNorm(4), nn.LSTM(4, 4)]
    assert accelerate(nn.Sequential(*layers))(torch.randn(3, 2, 2, 2))[0].shape == (3, 2, 4)
