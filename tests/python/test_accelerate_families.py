"""Small models of timm's and transformers' families, with random weights, after `accelerate`."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from accelerate_oracle import outcomes, returns_to_nchw, unfused_norms_in
from comparison import assert_all_close
from outcomes import assert_same_outcome, our_operators, outcome_of
from torch import nn

import hotlayers
from hotlayers._accelerate import devices

# timm and transformers take seconds to import, and a run of the GPU's tests has no use for them.

_SIZES = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}


class Last(nn.Module):
    def __init__(self, family):
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(family, **_SIZES)
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, tokens):
        return self.model(input_ids=tokens, use_cache=False).last_hidden_state


def pair(plain):
    """No norm is the identity. Returns the report too."""
    for each in plain.parameters():
        if each.dim() == 1:
            nn.init.uniform_(each, 0.5, 1.5)
    model = copy.deepcopy(plain)
    return model, plain, list(outcomes(model).values())


def assert_alike(model, plain, input):
    """Returns how many of our norms ran."""

    def outcome(each):
        torch.manual_seed(0)
        return outcome_of(each, input)

    results = []
    devices.runs_kernels(input.device)  # Its first call runs a norm.
    operators = our_operators(lambda: results.append(outcome(model)))
    assert isinstance(results[0][0], list), results
    assert_same_outcome(results[0], outcome(plain))
    return operators.count("hotlayers::normalize_eager")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "norms"),
    [("llama", 3), ("qwen3", 5), ("gemma2", 5), ("olmo", 3), ("cohere", 2), ("deberta", 3)],
)
def test_transformers(family, norms, dtype):
    model, plain, report = pair(Last(family).to(dtype))
    assert [each.startswith("replaced") for each in report] == [True] * norms
    assert assert_alike(model, plain, torch.randint(1, 16, (2, 5))) == norms


def from_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=4, **options).double()


def images():
    return torch.randn(3, 3, 32, 32, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    ("name", "options", "norms", "adds"),
    [("test_vit", {"img_size": 32, "depth": 2}, 5, 3), ("test_convnext3", {}, 9, 0)],
)
def test_timms_layer_norms(name, options, norms, adds):
    model, plain, report = pair(from_timm(name, **options))
    assert sum(each.endswith("with the add before it") for each in report) == adds
    assert assert_alike(model, plain, images()) == norms


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["test_byobnet", "test_efficientnet"])
def test_timms_batch_norms(name, training):
    model, plain, report = pair(from_timm(name).train(training))
    assert_alike(model, plain, images())
    grouped = sum("it has groups" in each for each in report)
    assert unfused_norms_in(model, images()) == grouped < unfused_norms_in(plain, images())
    assert sum(each.startswith("replaced by our batch norm") for each in report) == grouped


def mobile_blocks():
    from torchvision.models.efficientnet import MBConv, MBConvConfig

    blocks = (MBConv(MBConvConfig(2, 3, 1, 8, 8, 1), 0.5, nn.BatchNorm2d) for _ in range(2))
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), *blocks).double()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        mobile_blocks,
        lambda: from_timm("test_efficientnet", drop_path_rate=0.5, pad_type="same"),
        lambda: from_timm("regnety_002"),
    ],
)
def test_a_whole_model_stays_channels_last(build, training):
    model, plain, _ = pair(build().train(training))
    x = torch.randn(3, 3, 64, 64, dtype=torch.float64, requires_grad=True)
    assert_alike(model, plain, x)
    assert returns_to_nchw(model, x) <= 1


def layer_getter():
    from torchvision.models._utils import IntermediateLayerGetter

    units = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)) for _ in range(4)]
    return IntermediateLayerGetter(nn.Sequential(*units), {"1": "aux", "3": "out"}).double()


class Renames(nn.Sequential):
    def forward(self, x):
        self[0].return_layers["2"] = "new"
        return self[0](x)


def rename_in_a_hook(getter):
    names = getter.return_layers
    getter["0"].register_forward_hook(lambda *_: names.update({"2": "new"}))
    return getter


@pytest.mark.parametrize("before", [lambda getter: getter, Renames, rename_in_a_hook])
@pytest.mark.parametrize("after", [dict, dict.popitem])
def test_torchvisions_layer_getter(before, after):
    results = []
    for change in (hotlayers.accelerate, hotlayers.revert):
        torch.manual_seed(0)
        model = change(before(getter := layer_getter()))
        after(getter.return_layers)
        results.append(model(images()))
    assert [(type(each), list(each)) for each in results] == [(OrderedDict, list(results[1]))] * 2
    torch.testing.assert_close(*results, check_stride=True)


def test_a_layer_getter_converts_only_its_outputs():
    assert returns_to_nchw(hotlayers.accelerate(layer_getter()), images()) == 2


def test_a_module_that_lists_its_children_in_its_own_way():
    class Reverses(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

        def forward(self, x):
            for child in self.children():
                x = child(x)
            return x

    model, plain, report = pair(Reverses().double())
    assert report == ["fused with batch norm"]
    Reverses.named_children = lambda self: reversed(self._modules.items())
    assert_alike(model, plain, images())


def conv_norm_act(**options):
    from timm.layers import ConvNormAct

    return pair(ConvNormAct(3, 4, 3, **options).double())


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, "batch norm, ReLU"),
        ({"apply_act": False}, "batch norm"),
        ({"act_layer": nn.ReLU6}, "batch norm, ReLU6"),
        ({"act_layer": nn.GELU}, "batch norm"),
        ({"drop_layer": nn.Dropout}, "batch norm"),
        ({"stride": 2, "aa_layer": "blur"}, "batch norm, ReLU"),
    ],
)
def test_a_conv_norm_act(options, steps):
    model, plain, report = conv_norm_act(**options)
    assert report == [f"fused with {steps}"]
    assert_alike(model, plain, images())
    assert unfused_norms_in(model, images()) == 0


def test_a_conv_norm_act_that_runs_torchs_code_has_one_activation():
    model, plain, _ = conv_norm_act(act_layer=nn.Sigmoid)
    for each in (model, plain):
        each.bn.eps = 1  # Our kernels take only a float.
    assert_alike(model, plain, images())
    assert unfused_norms_in(model, images()) == 1
    assert outcome_of(model, images()[0]) == outcome_of(plain, images()[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: setattr(norm, "act", nn.Tanh()),
        lambda norm: norm.register_forward_hook(lambda _, args, output: output + args[0]),
        lambda norm: norm.act.register_forward_hook(lambda _, args, output: output - 1),
    ],
)
def test_a_conv_norm_act_that_changes_later(change):
    model, plain, _ = conv_norm_act()
    change(model.bn), change(plain.bn)
    assert_alike(model, plain, images())


def test_a_version_of_timms_norm_that_computes_something_else(monkeypatch):
    from timm.layers import norm_act

    scope = {}
    exec("def forward(self, x): return self.act(x)", vars(norm_act).copy(), scope)
    monkeypatch.setattr(norm_act.BatchNormAct2d, "forward", scope["forward"])
    model, plain, report = conv_norm_act()
    assert report[0].startswith("left alone")
    assert_alike(model, plain, images())


class Both(nn.Module):
    """Its second half is a Llama."""

    def __init__(self):
        from timm.layers import ConvNormAct, LayerNorm2d

        super().__init__()
        self.stem = nn.Sequential(ConvNormAct(3, 16, 3, stride=4), LayerNorm2d(16))
        self.model = Last("llama").model

    def forward(self, images):
        rows = self.stem(images).flatten(2).transpose(1, 2)
        return self.model(inputs_embeds=rows, use_cache=False).last_hidden_state


def in_onnxruntime(model, x):
    program = hotlayers.onnx.export(model, (x,), verbose=False)
    assert not any(node.domain for node in program.model.graph)
    return program(x)[0]


@pytest.mark.parametrize(
    "tool",
    [
        lambda model, x: pickle.loads(pickle.dumps(model))(x),
        lambda model, x: hotlayers.revert(copy.deepcopy(model))(x),
        lambda model, x: torch.compile(model, fullgraph=True, backend="eager")(x),
        in_onnxruntime,
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_torchs_tools(tool):
    (model, plain, _), x = pair(Both().eval()), torch.randn(2, 3, 8, 8)
    model.load_state_dict(plain.state_dict())
    assert_all_close([tool(model, x)], [plain(x)], 1e-5)
