"""The LSTM beside the rest of torch."""

import copy
import inspect
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from comparison import assert_all_close, error, wide
from lstm_oracle import TOLERANCE, random_state, twin, with_gradients
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_sequence

from hotlayers._ops.recurrent import Sizes
from hotlayers.nn import LSTM

pytestmark = pytest.mark.usefixtures("no_tf32")
EXACT = TOLERANCE[torch.float32]


def test_arguments_initialisation_and_state_dict_are_torchs():
    assert (
        list(inspect.signature(LSTM).parameters)
        == list(inspect.signature(torch.nn.RNNBase).parameters)[1:]
    )
    modules = []
    for kind in (LSTM, torch.nn.LSTM):
        torch.manual_seed(3)
        modules.append(kind(3, 5, 2, True, True, 0.1, True, 4))
    ours, theirs = (each.state_dict() for each in modules)
    assert list(ours) == list(theirs)
    assert all(map(torch.equal, ours.values(), theirs.values()))
    assert repr(modules[0]) == repr(modules[1])


def test_copies_and_pickles_work(device):
    lstm, x = LSTM(3, 5, 2).to(device), torch.randn(4, 2, 3, device=device)
    lstm.flatten_parameters()
    for other in (copy.deepcopy(lstm), pickle.loads(pickle.dumps(lstm))):
        assert torch.equal(other(x)[0], lstm(x)[0])


def test_weights_are_never_stale(device):
    lstm, x = LSTM(3, 8).to(device), torch.randn(4, 2, 3, device=device)
    lstm(x)
    lstm.weight_hh_l0.data.mul_(2)
    lstm.weight_ih_l0 = torch.nn.Parameter(torch.randn(32, 3, device=device))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        output, _ = lstm(x)
    assert error(output, twin(lstm)(wide(x))[0]) < EXACT


def test_weight_drop(device):
    ours = LSTM(3, 8).to(device)
    x, masks = torch.randn(4, 2, 3), torch.rand(2, 32, 8) < 0.5

    def gradients(lstm):
        raw = lstm._parameters.pop("weight_hh_l0")
        for mask in masks:
            lstm.weight_hh_l0 = raw * mask.to(raw)
            yield torch.autograd.grad(lstm(x.to(raw))[0].sum(), raw)[0]

    expected = list(gradients(twin(ours)))
    assert_all_close(gradients(ours), expected, EXACT)


def test_eval_has_gradients_and_no_dropout(device):
    ours = LSTM(3, 8, 2, dropout=0.5).to(device).eval()
    reference, x = twin(ours), torch.randn(4, 2, 3, device=device)
    assert_all_close(
        with_gradients(ours(x), list(ours.parameters())),
        with_gradients(reference(wide(x)), list(reference.parameters())),
        EXACT,
    )


def test_dropout_follows_the_generator(device):
    lstm, x = LSTM(3, 8, 3, dropout=0.5).to(device), torch.randn(4, 2, 3, device=device)

    def results(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return with_gradients(lstm(x), list(lstm.parameters()))

    first, second = results(1), results()
    assert all(map(torch.equal, first, results(1)))
    assert not torch.equal(first[0], second[0])


@pytest.mark.parametrize("share", [0.25, 1.0])
def test_dropout_drops_its_share_and_scales_the_rest(device, share):
    lstm = LSTM(4, 10, 2, dropout=share).to(device).double().requires_grad_(False)
    # The second layer becomes tanh(tanh(its input)), which shows the mask.
    lstm.weight_hh_l1.zero_()
    lstm.weight_ih_l1.zero_()[20:30] = torch.eye(10)
    lstm.bias_hh_l1.zero_()
    lstm.bias_ih_l1.view(4, 10).copy_(torch.tensor([[99], [-99], [0], [99]]))
    x = torch.randn(50, 40, 4, dtype=torch.float64, device=device)
    dropped, whole = (lstm.train(mode)(x)[0].atanh().atanh() for mode in (True, False))
    kept = dropped.abs() > 1e-12
    assert kept.double().mean().item() == pytest.approx(1 - share, abs=0.015)
    assert torch.allclose(dropped[kept] * (1 - share), whole[kept])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("training", [False, True])
def test_autocast(device, dtype, training):
    ours = LSTM(8, 16, 2).to(device).train(training)
    reference, x = twin(ours), torch.randn(6, 3, 8, device=device)
    state = random_state(ours, 3, device=device)
    exact = tuple(map(wide, state))
    with torch.autocast(device.type, dtype):
        result = ours(x, state)
        assert ours(x, result[1])[0].dtype == dtype
    actual = with_gradients(result, [*state, *ours.parameters()])
    assert [each.dtype for each in actual] == [dtype] * 3 + [torch.float32] * 10
    expected = with_gradients(reference(wide(x), exact), [*exact, *reference.parameters()])
    assert_all_close(actual, expected, TOLERANCE[dtype])


def test_backward_twice_and_checkpointing(device):
    lstm = LSTM(3, 8, 2, dropout=0.5).to(device)
    x = torch.randn(4, 2, 3, device=device, requires_grad=True)
    torch.manual_seed(1)
    loss = lstm(x)[0].square().sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    torch.manual_seed(1)
    again = torch.utils.checkpoint.checkpoint(lstm, x, use_reentrant=False)[0].square().sum()
    assert torch.equal(first, second)
    assert torch.equal(first, torch.autograd.grad(again, x)[0])


def test_compiles_to_one_operator(device):
    lstm = LSTM(8, 16, 6, batch_first=True, dropout=0.1).to(device).eval()
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(lstm, backend=backend, fullgraph=True)
    for steps in (64, 30, 17):
        x = torch.randn(3, steps, 8, device=device, requires_grad=True)
        lengths, inputs = torch.tensor([steps, 2, 9]), [x, *lstm.parameters()]
        results = (with_gradients(each(x, lengths=lengths), inputs) for each in (lstm, compiled))
        assert all(map(torch.equal, *results))
    assert len(graphs) == 2, "one for the first length, and one for any"
    assert sum("hotlayers.lstm" in target for target in graphs[0]) == 1


def test_compiled_code_follows_the_tf32_setting():
    seen = []

    def backend(graph, inputs):
        seen.extend(node.args[8] for node in graph.graph.nodes if "hotlayers" in str(node.target))
        return graph

    torch.compiler.reset()
    for precision in ("ieee", "tf32"):
        torch.backends.cudnn.rnn.fp32_precision = precision
        torch.compile(LSTM(2, 3), backend=backend, fullgraph=True)(torch.randn(2, 1, 2))
    assert [flags & 1 for flags in seen] == [0, 1]


def test_opcheck(device):
    lstm = LSTM(3, 5, 2, bidirectional=True).to(device)
    x = torch.randn(4, 2, 3, device=device, requires_grad=True)
    lengths, seed = torch.tensor([[4, 2], [7, 9]], device=device)
    tensors = (x, list(lstm.parameters()), *random_state(lstm, 2, device=device), lengths, seed)
    report = torch.library.opcheck(
        torch.ops.hotlayers.lstm.default, (*tensors, [3, 5, 0, 2, 2, 1], 0.2, 0, True)
    )
    assert set(report.values()) == {"SUCCESS"}


def test_only_an_eager_call_leaves_the_reserves_width_to_the_operator():
    lstm, x = LSTM(3, 5), torch.randn(4, 2, 3)

    def flag_in(graph):
        (call,) = (node for node in graph.graph.nodes if "hotlayers.lstm" in str(node.target))
        return Sizes(*call.args[6]).may_recompute

    def trace(mode):
        return make_fx(lambda x: lstm(x)[0], tracing_mode=mode, _allow_non_fake_inputs=True)(x)

    compiled = []
    torch.compile(lstm, backend=lambda graph, _: compiled.append(graph) or graph)(x)
    assert [flag_in(each) for each in (trace("real"), trace("fake"), *compiled)] == [1, 0, 0]


def test_shapes_on_the_meta_device():
    output, (hidden, cell) = LSTM(3, 5, proj_size=2, device="meta")(
        torch.empty(4, 6, 3, device="meta")
    )
    assert (output.shape, hidden.shape, cell.shape) == ((4, 6, 2), (1, 6, 2), (1, 6, 5))


X = torch.zeros(4, 2, 3)
H = torch.zeros(1, 2, 5)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"lengths": [4, 5]}, ValueError, r"lengths\[1\] is 5, expected 0 to the input's 4 steps"),
        ({"lengths": [-1, 2]}, ValueError, r"lengths\[0\] is -1"),
        ({"lengths": [1]}, ValueError, r"lengths has shape \[1\], expected \[2\]"),
        ({"lengths": [1.5, 2]}, ValueError, "lengths is float32, expected int32 or int64"),
        ({"input": X[..., :2]}, RuntimeError, "2 features, expected input_size 3"),
        ({"input": X[None]}, ValueError, "4 axes, expected 2 or 3"),
        ({"input": X.double()}, ValueError, "float64, expected the weights' torch.float32"),
        ({"input": X.long()}, ValueError, "int64, expected the weights'"),
        ({"hx": H}, RuntimeError, r"a pair \(h_0, c_0\)"),
        ({"hx": (H, H[0])}, RuntimeError, r"c_0 has shape \[2, 5\], expected \[1, 2, 5\]"),
        ({"hx": (H.double(), H)}, ValueError, "initial_hidden is float64, expected float32"),
        ({"input": pack_sequence([X[0]]), "lengths": [1]}, ValueError, "its own lengths"),
    ],
)
def test_bad_input_is_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        LSTM(3, 5)(**{"input": X} | arguments)


def test_a_bad_weight_is_named():
    lstm = LSTM(3, 5, 2, bidirectional=True)
    lstm.weight_hh_l1_reverse.data = torch.zeros(20, 4)
    with pytest.raises(
        ValueError, match=r"weight_hh_l1_reverse has shape \[20, 4\], expected \[20, 5"
    ):
        lstm(X)


@pytest.mark.gpu
def test_lengths_on_the_gpu_are_clamped_without_a_sync():
    lstm, x = LSTM(3, 8).cuda(), torch.randn(5, 3, 3, device="cuda")
    lengths = torch.tensor([2**40, 3, -1], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        output, _ = lstm(x, lengths=lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(output, lstm(x, lengths=[5, 3, 0])[0])


@pytest.mark.gpu
def test_the_first_call_of_a_process_may_be_captured():
    script = """if True:
        import torch, hotlayers
        lstm = hotlayers.nn.LSTM(64, 256).cuda().half().requires_grad_(False)
        x = torch.randn(5, 3, 64, device="cuda", dtype=torch.float16)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output, _ = lstm(x)
        graph.replay()
        print(torch.equal(output, lstm(x)[0]))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "True"


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "proj_size"), [(64, 0), (256, 0), (1024, 0), (64, 8)])
def test_a_graph_replays_with_new_lengths_and_masks(hidden, proj_size):
    lstm = LSTM(8, hidden, 2, dropout=0.5, proj_size=proj_size).cuda().half()
    x = torch.randn(5, 3, 8, device="cuda", dtype=torch.float16)
    lengths = torch.tensor([5, 5, 5], device="cuda")

    def step(training):
        output, _ = lstm.train(training)(x, lengths=lengths)
        return output.detach(), *torch.autograd.grad(output.sum(), lstm.weight_hh_l0)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plain, (dropped, _) = step(False), step(True)
    lengths.copy_(torch.tensor([5, 3, 1]))
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert all(map(torch.equal, plain, step(False)))
    assert not torch.equal(first, dropped)


@pytest.mark.gpu
def test_streams_that_share_the_gpu_agree_with_serial_runs():
    x = torch.randn(100, 32, 16, device="cuda", dtype=torch.float16)
    modules = [LSTM(16, hidden).cuda().half() for hidden in (1024, 1024, 512, 128)]
    busy = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)

    def run(lstm):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(5):
                busy @ busy
                results = with_gradients(lstm(x), list(lstm.parameters()))
            torch.cuda.current_stream().synchronize()
        return results

    torch.cuda.synchronize()
    serial = list(map(run, modules))
    with ThreadPoolExecutor(4) as pool:
        for together, alone in zip(pool.map(run, modules), serial, strict=True):
            assert all(map(torch.equal, together, alone))


def test_the_example_follows_torchs_loss_curve(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "train_lstm.py"
    command = [sys.executable, example, "--steps", "40", "--output", tmp_path / "loss.png"]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert float(text.split("differ by at most ")[1].split()[0]) < 1e-3
    assert (tmp_path / "loss.png").stat().st_size > 0
