"""An accelerated model among torch's tools: copies, pickles, compilers, autocast and DDP."""

import copy
import cProfile
import inspect
import pickle
import pickletools
from math import sqrt

import pytest
import torch
from accelerate_oracle import (
    Block,
    assert_alike,
    assert_same_behaviour,
    behaviour,
    block_with,
    images,
    outcomes,
    residual_first,
    unfused_norms_in,
)
from comparison import with_gradients
from conv_oracle import assert_all_close, random_images
from processes import in_processes
from torch import nn
from torch.autograd import forward_ad
from torch.jit._script import script
from torch.jit._trace import trace
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hotlayers
from hotlayers import accelerate

pytestmark = pytest.mark.usefixtures("no_tf32")


def test_swapped_layers_keep_their_parameters(device):
    model = nn.ModuleList([nn.LSTM(6, 6, 2), nn.LayerNorm(6), nn.RMSNorm(6)]).to(device)
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    accelerate(model)
    for layer, name in zip(model, ["LSTM", "LayerNorm", "RMSNorm"], strict=True):
        assert isinstance(layer, getattr(hotlayers.nn, name))
        assert isinstance(layer, getattr(nn, name))
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    x = torch.randn(5, 2, 6, device=device)
    ours, theirs = (
        with_gradients([m[2](m[1](m[0](x)[0]))], m.parameters()) for m in (model, plain)
    )
    assert_all_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_has_its_own_weights(duplicate):
    plain = nn.Sequential(Block(), Block()).double()
    model = accelerate(copy.deepcopy(plain))
    other = duplicate(model)
    model[0].conv1.weight.data.zero_()
    assert isinstance(other[0], Block)
    assert list(other.state_dict()) == list(plain.state_dict())
    assert_alike(other, plain, images())
    assert unfused_norms_in(other, images()) == 0


def test_pickles_name_only_what_will_stay():
    model = accelerate(nn.ModuleList([Block(), nn.LSTM(2, 2), nn.LayerNorm(2)]))
    steps = pickletools.genops(stored := pickle.dumps(model, 2))
    assert {name for _, name, _ in steps if str(name).startswith("hotlayers")} == {
        "hotlayers._accelerate.modules restore",
        "hotlayers._accelerate.swaps restore",
    }
    assert isinstance(pickle.loads(stored)[1], hotlayers.nn.LSTM)


def test_it_still_compiles_and_exports():
    model, x = accelerate(Block().double().eval()), images()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_all_close(
        [compiled(x), torch.export.export(model, (x,)).module()(x)], [model(x)] * 2, 1e-12
    )


def test_torch_func_sees_the_original_forward():
    model, x = accelerate(Block().double().eval()), images()
    expected = torch.autograd.grad(model(x).sum(), x)
    assert_all_close([torch.func.grad(lambda x: model(x).sum())(x)], expected, 1e-12)


def pair(kind=Block):
    plain = nn.Sequential(kind(), nn.Sequential(kind(), nn.LayerNorm(6))).double().eval()
    return accelerate(copy.deepcopy(plain)), plain


class UsesMath(Block):
    """torch.fx wraps `sqrt` in the globals of the forward that it finds in the class."""

    def forward(self, x, gain: float = 2.0):
        return self.bn1(self.conv1(x)).relu() * sqrt(x.shape[1]) * gain


@pytest.mark.parametrize("kind", [Block, UsesMath])
def test_torch_fx_sees_the_same_graph(kind):
    model, plain = pair(kind)
    model = copy.deepcopy(model)  # It plans at its first call, which torch.fx's must not be.
    for ours, theirs in ((model, plain), (model[0], plain[0])):
        assert torch.fx.symbolic_trace(ours).code == torch.fx.symbolic_trace(theirs).code
    assert unfused_norms_in(model[0], images()) == 0


def test_torchvisions_feature_extractor():
    models = pytest.importorskip("torchvision").models
    extractor = pytest.importorskip("torchvision.models.feature_extraction")
    plain, x = models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    model, names = accelerate(copy.deepcopy(plain)), ["layer1.0.bn2", "layer4"]
    assert extractor.get_graph_node_names(model) == extractor.get_graph_node_names(plain)
    ours, theirs = (extractor.create_feature_extractor(each, names) for each in (model, plain))
    assert_same_behaviour(behaviour(ours, x), behaviour(theirs, x))
    assert "code that torch generated" in outcomes(ours)["conv1"]
    assert_same_behaviour(behaviour(ours, x), behaviour(theirs, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tool", ["script", "trace"])
@pytest.mark.parametrize("kind", [Block, UsesMath])
def test_torchscript(kind, tool):
    (model, plain), x = pair(kind), images()
    scripted = script(model) if tool == "script" else trace(model, x)
    assert "hotlayers" not in " ".join(each.kind() for each in scripted.inlined_graph.nodes())
    ours, theirs = (
        with_gradients([m(x)], [p for name, p in m.named_parameters() if "2." not in name])
        for m in (scripted, plain)
    )
    assert_all_close(ours, theirs, 1e-12)
    assert unfused_norms_in(model, x) == 0


class FunctionLog(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


class DispatchLog(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


def calls_under(kind):
    def calls(model, x):
        with kind() as mode:
            mode.calls = []
            model(x)
        return [each for each in mode.calls if each != "__get__"]

    return calls


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_flop_counts()


def dual(model, x):
    with forward_ad.dual_level():
        return [*forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.detach().cos())))]


def with_other_weights(model, x):
    weights = {name: each * 2 for name, each in model.named_parameters()}
    return [torch.func.functional_call(model, weights, x)]


def checkpointed(use_reentrant):
    def gradients(model, x):
        checkpoint(model.train(), x, use_reentrant=use_reentrant).sin().sum().backward()
        return [*(each.grad for each in model.parameters()), *model.buffers()]

    return gradients


def pruned(model, x):
    prune.l1_unstructured(model[0].conv1, "weight", 0.5)
    masked = with_gradients([model(x)], model.parameters())
    prune.remove(model[0].conv1, "weight")
    return [*masked, model(x)]


def parametrized(model, x):
    for owner in (model[0].conv1, model[0].bn2):
        parametrize.register_parametrization(owner, "weight", nn.Tanh())
    results = [model(x), accelerate(model)(x) if type(model[0]) is not Block else model(x)]
    parametrize.remove_parametrizations(model[0].conv1, "weight")
    return [*results, model(x)]


def changed_in_place(model, x):
    with torch.no_grad():
        output = model[0](x)
    output += x
    return [output, model[0](x).detach_()]


TOOLS = {
    "function mode": calls_under(FunctionLog),
    "dispatch mode": calls_under(DispatchLog),
    "flop counter": flops,
    "forward mode": dual,
    "vmap": lambda model, x: [torch.func.vmap(model)(x[:, None])],
    "jvp": lambda model, x: [*torch.func.jvp(model, (x,), (x.cos(),))],
    "functional_call": with_other_weights,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "prune": pruned,
    "parametrize": parametrized,
    "slice": lambda model, x: [copy.deepcopy(model[:1])(x)],
    "signature": lambda model, x: inspect.signature(model[0].forward),
    "argument names": lambda model, x: inspect.getfullargspec(model[0].forward),
    "repr": lambda model, x: repr(model),
    "change in place": changed_in_place,
}


@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_gets_what_it_got_before(name):
    x = images()
    actual, expected = (TOOLS[name](each, x) for each in pair())
    if isinstance(expected, list) and torch.is_tensor(expected[0]):
        assert_all_close(actual, expected, 1e-10)
    else:
        assert actual == expected


@pytest.mark.parametrize(
    "child",
    [
        lambda: nn.LazyConv2d(8, 1),
        nn.LazyBatchNorm2d,
        lambda: torch.optim.swa_utils.AveragedModel(Block()),
        lambda: torch.compile(Block(), backend="eager"),
        lambda: torch.fx.symbolic_trace(Block()),
        lambda: script(Block()),
        lambda: nn.utils.spectral_norm(nn.Conv2d(8, 8, 1)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(8, 8, 1)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_child_that_a_tool_made(child):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(child(), nn.BatchNorm2d(8), Block()).double()

    model, plain, x = build(), build(), images()
    assert outcomes(model)["2.conv1"].startswith("fused")
    for _ in range(2):
        assert_same_behaviour(behaviour(model, x), behaviour(plain, x))


@pytest.mark.parametrize("name", ["forward mode", "vmap"])
def test_a_transform_runs_the_models_own_code(name):
    model, _ = pair()
    with cProfile.Profile() as profile:
        TOOLS[name](model, images())
    assert Block.forward.__code__ in [each.code for each in profile.getstats()]


def test_a_default_device_is_no_observer():
    (model, _), x = pair(), images()
    with torch.device("cpu"):
        assert unfused_norms_in(model, x) == 0


def test_autocast_keeps_the_types(device):
    for forward in (Block.forward, residual_first):
        model = block_with(forward, device).float()
        plain, x = copy.deepcopy(model), images(device).float()
        with torch.autocast(device.type, torch.bfloat16):
            actual, expected = accelerate(model)(x), plain(x)
        assert actual.dtype == expected.dtype
        assert_all_close([actual], [expected], 2e-2)


def test_torchvisions_resnet(device):
    plain = (
        pytest.importorskip("torchvision").models.resnet50(num_classes=5).to(device, torch.float64)
    )
    model, x = copy.deepcopy(plain), random_images(3, 3, 48, 48, device=device, dtype=torch.float64)
    assert all(each.startswith("fused") for each in outcomes(model).values())
    ours, theirs = ([*with_gradients([m(x)], m.parameters()), *m.buffers()] for m in (model, plain))
    assert_all_close(ours, theirs, 1e-8)
    assert unfused_norms_in(model, x) == 0


def train_in_step(rank, model, x):
    wrapped = nn.parallel.DistributedDataParallel(accelerate(model))
    wrapped(x[rank]).square().sum().backward()
    return [each.grad for each in wrapped.parameters()]


def test_distributed_data_parallel():
    model = nn.Sequential(Block(), nn.LayerNorm(6)).double()
    x = torch.randn(2, 3, 8, 5, 6, dtype=torch.float64)
    _, second = in_processes(train_in_step, model, x)
    loss = sum(model(share).square().sum() for share in x) / 2
    assert_all_close(second, torch.autograd.grad(loss, [*model.parameters()]), 1e-10)
