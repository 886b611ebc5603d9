"""A swapped LSTM, GRU or norm gives what torch's does, for any tool and any input."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from conv_oracle import assert_all_close
from hypothesis import given
from hypothesis import strategies as st
from outcomes import assert_same_outcome, odd_tensor, our_operators, outcome_of
from torch import nn
from torch.autograd import forward_ad
from torch.jit._script import script
from torch.jit._trace import trace
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import hotlayers
from hotlayers import accelerate
from hotlayers._accelerate import devices, rules
from hotlayers._accelerate.swaps import unswap

pytestmark = pytest.mark.usefixtures("no_tf32")
KINDS = {
    "LSTM": lambda: nn.LSTM(6, 6),
    "GRU": lambda: nn.GRU(6, 6),
    "LayerNorm": lambda: nn.LayerNorm(6),
    "RMSNorm": lambda: nn.RMSNorm(6),
}
RECURRENT = ("LSTM", "GRU")
TYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
each_kind = pytest.mark.parametrize("kind", KINDS)


class Norm(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x).sin()


class Recurrent(Norm):
    def forward(self, x):
        return self.layer(x)[0].sin()


def pair(kind, device="cpu"):
    """The accelerated model, and the plain one."""
    plain = (Recurrent if kind in RECURRENT else Norm)(KINDS[kind]())
    for each in plain.parameters():
        nn.init.normal_(each, std=0.5)
    return accelerate(copy.deepcopy(plain).to(device)), plain.to(device)


def sequences(device="cpu"):
    return torch.randn(5, 3, 6, device=device, requires_grad=True)


@each_kind
def test_force_takes_our_kernels(kind, device):
    model, plain = pair(kind, device)
    x = sequences(device)
    assert our_operators(lambda: model(x))
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


@each_kind
def test_the_cpu_runs_torchs_code(kind, shipped_rules):
    model, plain = pair(kind)
    x = torch.randn(2**9, 2**10, 6)[
        : 2**9 if kind not in RECURRENT else 200, : None if kind not in RECURRENT else 2
    ]
    assert not our_operators(lambda: model(x))
    assert torch.equal(model(x), plain(x))


@pytest.fixture
def as_on_a_gpu(shipped_rules, monkeypatch):
    monkeypatch.setattr(devices, "may_take", torch.is_tensor)
    monkeypatch.setattr(devices, "card_of", lambda device: rules.Card(True, 132))


def test_a_norm_asks_the_rules(as_on_a_gpu):
    norm = accelerate(nn.LayerNorm(16, elementwise_affine=False))
    del norm.bias
    norm.bias = None  # So that it passes the quick test, which knows the CPU.
    sizes = [2**10, 2**18, 2**10, 2**18]
    taken = [bool(our_operators(partial(norm, torch.ones(rows, 16)))) for rows in sizes]
    assert taken == [False, True, False, True]


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_lstm_asks_the_rules(as_on_a_gpu, batch_first):
    lstm = accelerate(nn.LSTM(2, 4, batch_first=batch_first))
    inputs = [torch.ones(1, 200, 2), torch.ones(200, 1, 2)] * 2
    with torch.no_grad():
        taken = [bool(our_operators(partial(lstm, each))) for each in inputs]
    assert taken == [batch_first, not batch_first] * 2


def with_tangent(model, x):
    with forward_ad.dual_level(), torch.backends.mkldnn.flags(enabled=False):
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def by_torch_func(model, x):
    with torch.backends.mkldnn.flags(enabled=False):
        return torch.func.grad(lambda x: model(x).sum())(x)


def count_flops(model, x):
    with FlopCounterMode(display=False) as counter, torch.backends.mkldnn.flags(enabled=False):
        model(x)
    return torch.tensor(float(counter.get_total_flops()))


def list_functions(model, x):
    class Lister(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    seen = []
    with Lister():
        model(x)
    return torch.tensor(
        float(sum(name in ("lstm", "gru", "layer_norm", "rms_norm") for name in seen))
    )


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function.__name__ in ("lstm", "gru"):
            return (2 * result[0], *result[1:])
        return 2 * result if function.__name__.endswith("_norm") else result


def with_subclass_weights(model, x):
    weights = {name: each.as_subclass(Doubling) for name, each in model.named_parameters()}
    return torch.func.functional_call(model, weights, x).as_subclass(torch.Tensor)


def gradient_of(model, x):
    return torch.autograd.grad(model(x).sum(), x)[0]


def through_fx(model):
    """With a tracer that follows a norm's own forward too. An LSTM's is beyond it."""
    tracer = torch.fx.Tracer()
    tracer.is_leaf_module = lambda module, name: isinstance(module, nn.RNNBase)
    traced = torch.fx.GraphModule(model, tracer.trace(model))
    unswap(traced.layer)
    return traced


TOOLS = {
    "fx": lambda model, x: gradient_of(through_fx(model), x),
    "jit.trace": lambda model, x: gradient_of(trace(model, x, check_trace=False), x * 2),
    "jit.script": lambda model, x: gradient_of(script(model), x),
    "func": by_torch_func,
    "forward mode": with_tangent,
    "dispatch mode": count_flops,
    "function mode": list_functions,
    "subclass": lambda model, x: model(x.as_subclass(Doubling)).as_subclass(torch.Tensor),
    "subclass weights": with_subclass_weights,
    "meta": lambda model, x: torch.tensor(model.to("meta")(x.to("meta")).shape).float(),
}


@each_kind
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.filterwarnings("ignore")
def test_torchs_tools_see_torchs_code(kind, tool):
    (model, plain), x, results = pair(kind), sequences(), []
    assert not our_operators(lambda: results.append(TOOLS[tool](model, x)))
    assert_all_close(results, [TOOLS[tool](plain, x)], 1e-6)


@each_kind
@pytest.mark.filterwarnings("ignore")
def test_tools_keep_the_layer_whole_and_swapped(kind):
    model, plain = pair(kind)
    assert torch.fx.symbolic_trace(model).code == torch.fx.symbolic_trace(plain).code
    script(model)
    assert our_operators(lambda: model(sequences()))
    assert repr(model) == repr(plain)


@each_kind
@pytest.mark.parametrize("force", [False, True])
def test_torch_compile(kind, force, monkeypatch):
    monkeypatch.setattr(hotlayers.settings, "force", force)
    (model, plain), x = pair(kind), sequences()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=kind not in RECURRENT, backend="aot_eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Dynamo")
        assert_all_close([gradient_of(compiled, x)], [gradient_of(plain, x)], 1e-5)
    assert bool(our_operators(lambda: compiled(x))) == force


@each_kind
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_our_operator(kind, strict, shipped_rules):
    (model, plain), x = pair(kind), sequences()
    program = torch.export.export(model, (x,), strict=strict)
    assert "torch.ops.hotlayers" in program.graph_module.code
    assert_all_close([program.module()(x)], [plain(x)], 1e-5)


@each_kind
def test_onnx_gets_our_plugin(kind, shipped_rules):
    pytest.importorskip("onnxscript")
    program = hotlayers.onnx.export(pair(kind)[0].eval(), (sequences().detach(),), verbose=False)
    assert any(node.domain for node in program.model.graph)


def test_our_keywords_still_work(shipped_rules):
    lstm, norm = accelerate(nn.LSTM(6, 6)), accelerate(nn.RMSNorm(6))
    x = sequences()
    assert not lstm(input=x, hx=None, lengths=[5, 2, 0])[0][2:, 1:].any()
    assert_all_close([norm(x, residual=x.cos())], [norm(x=x + x.cos())], 1e-6)


@each_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_swapped_too(kind, duplicate):
    (model, plain), x = pair(kind), sequences()
    other = duplicate(model)
    assert our_operators(lambda: other(x))
    assert_all_close([other(x)], [plain(x)], 1e-5)


@each_kind
def test_unswap(kind):
    model, plain = pair(kind)
    unswap(model.layer)
    assert type(model.layer) is type(plain.layer)
    assert vars(model.layer).keys() == vars(plain.layer).keys()
    unswap(by_name := getattr(hotlayers.nn, kind)(*[6] * (1 + (kind in RECURRENT))))
    assert type(by_name) is getattr(hotlayers.nn, kind)


def test_the_lstm_still_flattens_its_weights_for_cudnn():
    assert type(accelerate(nn.LSTM(2, 2))).flatten_parameters is nn.LSTM.flatten_parameters


def test_a_small_layer_norm_calls_what_torchs_would(shipped_rules, monkeypatch):
    class Records(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.append(function)
            return function(*args, **(kwargs or {}))

    (model, plain), x, called = pair("LayerNorm"), sequences(), []
    with Records():
        model(x)
    assert nn.functional.layer_norm in called
    monkeypatch.setattr(nn.functional, "layer_norm", lambda x, *_: x * 3)
    assert torch.equal(model(x), plain(x))


@each_kind
def test_a_class_that_is_patched_later(kind, monkeypatch):
    (model, plain), x = pair(kind), sequences()
    monkeypatch.setattr(getattr(nn, kind), "forward", lambda self, x, hx=None: x * 3)
    assert torch.equal(model(x), plain(x))


@each_kind
def test_a_parametrization_runs_as_often_as_before(kind):
    class Drifting(nn.Module):
        calls = 0

        def forward(self, weight):
            self.calls += 1
            return weight * (1 + self.calls / 10)

    (model, plain), x = pair(kind), sequences()
    for each in (model, plain):
        name = "weight_hh_l0" if kind in RECURRENT else "weight"
        nn.utils.parametrize.register_parametrization(each.layer, name, Drifting())
    assert_all_close([model(x), model(x)], [plain(x), plain(x)], 1e-5)


def test_an_lstm_reads_the_weights_that_torch_would():
    (model, plain), x = pair("LSTM"), sequences()
    others = {name: each * 2 for name, each in plain.named_parameters()}
    assert our_operators(lambda: torch.func.functional_call(model, others, x))
    for each in (model, plain):  # As libraries for meta-learning do.
        each(x)
        each.layer._flat_weights = list(others.values())
    assert_all_close([model(x)], [plain(x)], 1e-5)


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (1, 0, 2, 3), (0, 1, 3, 2)])
def test_an_rms_norm_keeps_torchs_order_of_axes(order, device):
    (model, plain), x = pair("RMSNorm", device), torch.randn(6, 6, 6, 6, device=device)
    assert model(x.permute(order)).stride() == plain(x.permute(order)).stride()


def test_an_lstm_that_outgrows_the_memory_goes_to_torch(monkeypatch):
    """Our packed weights and padded rows may need more than torch does."""

    def run_out(*args):
        raise torch.OutOfMemoryError

    (model, plain), x = pair("LSTM"), sequences()
    model(x)
    monkeypatch.setattr(hotlayers.nn.LSTM, "forward", run_out)
    assert torch.equal(model(x), plain(x))


@given(st.data())
@pytest.mark.filterwarnings("ignore")
def test_a_norm_on_any_input(device, data):
    kind = data.draw(st.sampled_from([nn.LayerNorm, nn.RMSNorm]))
    row = data.draw(st.sampled_from([(6,), (8,), (3, 4)]))
    dtype, is_affine = data.draw(st.sampled_from(TYPES)), data.draw(st.booleans())
    plain = kind(row, elementwise_affine=is_affine, device=device, dtype=dtype)
    model = accelerate(copy.deepcopy(plain))
    leading = data.draw(st.lists(st.integers(1, 3), max_size=3))
    x = odd_tensor(data, (*leading, *row), dtype, device)
    with torch.autocast(device.type, torch.bfloat16, data.draw(st.booleans())):
        assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


@given(st.data())
@pytest.mark.filterwarnings("ignore")
def test_an_lstm_on_any_input(device, data):
    flags = {name: data.draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    layers, projection = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([0, 0, 3]))
    dtype = data.draw(st.sampled_from(TYPES))
    plain = nn.LSTM(4, 5, layers, proj_size=projection, device=device, dtype=dtype, **flags)
    model = accelerate(copy.deepcopy(plain))
    form = data.draw(st.sampled_from(["batch", "single", "packed"]))
    x = odd_tensor(data, (3, 4) if form == "single" else (3, 3, 4), dtype, device)
    leading = (layers * (1 + flags["bidirectional"]), *[3] * (form != "single"))
    state = [odd_tensor(data, (*leading, width), dtype, device) for width in (projection or 5, 5)]
    # torch does not check the shapes that come with a packed batch, and may crash on them.
    shapes = [(3, 3, 4), (*leading, projection or 5), (*leading, 5)]
    if form == "packed" and [each.shape for each in (x, *state)] == shapes:
        x = pack_padded_sequence(x.detach(), [2, 3, 1], enforce_sorted=False)
    hx = data.draw(st.sampled_from([None, tuple(state), state]))
    with torch.autocast(device.type, torch.bfloat16, data.draw(st.integers(0, 3)) == 2):
        assert_same_outcome(outcome_of(model, x, hx), outcome_of(plain, x, hx))


@given(st.data())
@pytest.mark.filterwarnings("ignore")
def test_a_gru_on_any_input(device, data):
    flags = {name: data.draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    layers, dtype = data.draw(st.integers(1, 2)), data.draw(st.sampled_from(TYPES))
    plain = nn.GRU(4, 5, layers, device=device, dtype=dtype, **flags)
    model = accelerate(copy.deepcopy(plain))
    form = data.draw(st.sampled_from(["batch", "single", "packed"]))
    x = odd_tensor(data, (3, 4) if form == "single" else (3, 3, 4), dtype, device)
    shape = (layers * (1 + flags["bidirectional"]), *[3] * (form != "single"), 5)
    state = odd_tensor(data, shape, dtype, device)
    if form == "packed" and (x.shape, state.shape) == ((3, 3, 4), shape):
        x = pack_padded_sequence(x.detach(), [2, 3, 1], enforce_sorted=False)
    hx = data.draw(st.sampled_from([None, state, state, (state,)]))
    with torch.autocast(device.type, torch.bfloat16, data.draw(st.integers(0, 3)) == 2):
        assert_same_outcome(outcome_of(model, x, hx), outcome_of(plain, x, hx))


@pytest.mark.filterwarnings("ignore")
def test_a_transformers_nested_tensors():
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True)
    plain = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8)).eval()
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)])
    with torch.no_grad():
        actual, expected = accelerate(copy.deepcopy(plain))(x), plain(x)
    assert all(map(torch.equal, actual.unbind(), expected.unbind()))
