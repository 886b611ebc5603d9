"""Packed batches, and padded ones that are packed on the way, cost only their real steps."""

import pytest
import torch
from comparison import assert_all_close, wide, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from lstm_oracle import TOLERANCE, call, check_against_torch, random_state, twin
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from hotlayers import nn, onnx

pytestmark = pytest.mark.usefixtures("no_tf32")
ONE_LONG = [300] + [5] * 63


def saved_bytes(run):
    sizes = {}

    def keep(tensor):
        sizes[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run()
    return sum(sizes.values())


@given(data=st.data())
@settings(max_examples=60)
def test_a_packed_batch_matches_torch(device, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    dtype, kind = draw(st.sampled_from(list(TOLERANCE))), draw(st.sampled_from([nn.LSTM, nn.GRU]))
    hidden = draw(st.integers(12, 40) | st.sampled_from([64, 136]))
    options = {"proj_size": 9} if kind is nn.LSTM and draw(st.booleans()) else {}
    sizes = draw(st.sampled_from([8, 11])), hidden, draw(st.integers(1, 3))
    ours = kind(*sizes, bidirectional=draw(st.booleans()), **options).to(device, dtype)
    lengths = draw(st.lists(st.integers(1, 9), min_size=1, max_size=40))
    padded = torch.randn(9, len(lengths), ours.input_size).to(device, dtype)
    packed = pack_padded_sequence(padded, lengths, enforce_sorted=False)
    rows = packed.data.t().contiguous().t() if draw(st.booleans()) else packed.data
    state = random_state(ours, len(lengths), device=device, dtype=dtype)

    def results(layer, rows, state):
        orders = (each.to(rows.device) for each in packed[2:])
        output, final = call(layer, PackedSequence(rows, packed.batch_sizes, *orders), state)
        return with_gradients((output.data, *final), [rows, *state, *layer.parameters()])

    expected = results(twin(ours), wide(rows), tuple(map(wide, state)))
    assert_all_close(results(ours, rows.requires_grad_(), state), expected, TOLERANCE[dtype])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("form", ["packed", "padded"])
def test_one_long_sequence_keeps_memory_for_real_steps_alone(device, kind, form):
    layer, x = kind(8, 256).to(device), torch.randn(300, 64, 8, device=device)
    packed = pack_padded_sequence(x, ONE_LONG)
    kept = saved_bytes(lambda: layer(packed) if form == "packed" else layer(x, lengths=ONE_LONG))
    weights = sum(each.nbytes for each in layer.parameters())
    floats_per_row = 8 + 6 * 256  # The input, four gates, a state and the output.
    assert kept - weights <= 1.01 * 4 * floats_per_row * sum(ONE_LONG)


def test_a_wide_inputs_padding_is_not_kept_even_beside_a_narrow_layer(device):
    layer, x = nn.LSTM(1024, 8).to(device), torch.randn(8, 512, 1024, device=device)
    assert saved_bytes(lambda: layer(x, lengths=[8] + [2] * 511)) < x.nbytes / 3


def test_a_quarter_of_padding_takes_no_room_in_the_reserve(device):
    layer, x = nn.LSTM(8, 16).to(device), torch.randn(10, 4, 8, device=device)
    full, short = (saved_bytes(lambda n=n: layer(x, lengths=[10, n, 10, 10])) for n in (10, 0))
    assert full - short == 10 * 5 * 16 * 4  # Each step has four gates and a state.


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_that_may_size_by_values_keeps_no_padding_in_the_reserve(device, backend):
    layer, x = nn.LSTM(8, 16).to(device), torch.randn(10, 4, 8, device=device, requires_grad=True)
    inputs, kept = [x, *layer.parameters()], []
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for lengths in torch.tensor([[10, 10, 10, 10], [10, 7, 10, 10], [0, 0, 0, 0]]):
            kept.append(saved_bytes(lambda lengths=lengths: compiled(x, lengths=lengths)))
            actual, expected = (
                with_gradients(each(x, lengths=lengths)[:1], inputs) for each in (compiled, layer)
            )
            assert_all_close(actual, expected, TOLERANCE[torch.float32])
        with pytest.raises((ValueError, RuntimeError), match=r"lengths\[1\] is -99"):
            compiled(x, lengths=torch.tensor([1, -99, 1, 1]))
    assert [(kept[0] - each) / (5 * 16 * 4) for each in kept] == [0, 3, 40]


@pytest.mark.parametrize("lengths", [[4, 5, 5], [5, 5, 5]])
def test_the_formula_draws_the_mask_of_a_reserve_without_padding(lengths):
    layer, x = nn.LSTM(4, 8, 2, dropout=0.5).double(), torch.randn(5, 3, 4).double()
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(layer, backend="eager", fullgraph=True)
        loss = compiled(x.requires_grad_(), lengths=torch.tensor(lengths))[0].sin().sum()
    by_formula = torch.autograd.grad(loss, x, create_graph=True)
    assert_all_close(by_formula, torch.autograd.grad(loss, x), 1e-12)


def test_the_meta_device_and_an_export_size_nothing_by_the_lengths():
    x, lengths = torch.randn(5, 3, 4), torch.tensor([5, 1, 2])
    assert nn.LSTM(4, 8, device="meta")(x.to("meta"), lengths=lengths)[0].shape == (5, 3, 8)
    assert not torch.export.export(nn.LSTM(4, 8), (x,), {"lengths": lengths}).range_constraints


@pytest.fixture
def packs_any_padding(monkeypatch):
    monkeypatch.setattr("hotlayers._ops.packed_batch._LEAST_PADDING", {"cpu": 0, "cuda": 0})


@pytest.mark.usefixtures("packs_any_padding")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("lengths", [[2, 0, 7, 2, 1], [1, 0, 5, 2, 1], [0, 0], [2], [3]])
def test_a_padded_batch_that_is_packed_on_the_way(device, kind, lengths):
    layer = kind(5, 12, 2, bidirectional=True).to(device)
    x = torch.randn(len(lengths), 8, 5, device=device).transpose(0, 1).requires_grad_()
    state = random_state(layer, len(lengths), device=device)
    if any(lengths):
        check_against_torch(layer, x, state, TOLERANCE[torch.float32], lengths)
    output, final = call(layer, x, state, lengths=lengths)
    for sequence, length in enumerate(lengths):
        assert not output[length:, sequence].any()
        assert torch.equal(final[0][:, sequence], state[0][:, sequence]) == (length == 0)


@pytest.mark.usefixtures("packs_any_padding")
@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([0, 0, 9], r"lengths\[2\] is 9"),
        ([1, -1, 0], r"lengths\[1\] is -1"),
        ([1, 1], r"shape \[2\], expected \[3\]"),
        ([1.5, 1, 1], "float32"),
        ([1j, 1, 1], "(?i)complex"),
    ],
)
def test_bad_lengths_are_named_before_any_packing(lengths, message):
    with pytest.raises(ValueError, match=message):
        nn.LSTM(2, 3)(torch.zeros(8, 3, 2), lengths=lengths)


@pytest.mark.usefixtures("packs_any_padding")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_and_transforms_do_not_freeze_the_lengths():
    layer, x = nn.GRU(2, 3).requires_grad_(False), torch.randn(8, 3, 2)
    first, second = lengths = torch.tensor([[1, 2, 0], [4, 1, 3]])

    def run(lengths):
        return layer(x, lengths=lengths)[0]

    expected = run(second)
    assert_all_close([make_fx(run)(first)(second)], [expected], 1e-6)
    assert_all_close([trace(run, first)(second)], [expected], 1e-6)
    assert_all_close([torch.vmap(run)(lengths)[1]], [expected], 1e-6)
    compiled = torch.compile(run, backend="eager", fullgraph=True)
    assert_all_close([[compiled(first), compiled(second)][1]], [expected], 1e-6)


@pytest.mark.parametrize("form", ["packed", "host lengths", "device lengths"])
@pytest.mark.parametrize("lengths", [[2, 4, 2, 4], [3, 4, 2, 4], [1, 2, 2, 1], [4, 4, 4, 4]])
def test_the_formula_draws_the_kernels_dropout_mask(device, form, lengths):
    layer = nn.LSTM(3, 5, 3, dropout=0.4, bidirectional=True).to(device).double()
    x = torch.randn(4, 4, 3, device=device, dtype=torch.float64, requires_grad=True)
    if form == "packed":
        output = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0].data
    else:
        on = "cpu" if form == "host lengths" else device
        output = layer(x, lengths=torch.tensor(lengths, device=on))[0]
    loss = output.sin().sum()
    by_formula = torch.autograd.grad(loss, x, create_graph=True)
    assert_all_close(by_formula, torch.autograd.grad(loss, x), 1e-12)


def test_opcheck_of_a_packed_batch(device):
    layer = nn.LSTM(3, 5).to(device)
    rows = torch.randn(6, 3, device=device, requires_grad=True)
    tensors = (rows, list(layer.parameters()), None, None, torch.tensor([3, 2, 1]), None)
    report = torch.library.opcheck(
        torch.ops.hotlayers.lstm.default, (*tensors, [3, 5, 0, 1, 1, 1], 0.0, 0, True)
    )
    assert set(report.values()) == {"SUCCESS"}


def test_batch_sizes_that_do_not_fit_the_data_are_refused():
    with pytest.raises(ValueError, match="add up to 5, expected the input's 6 rows"):
        nn.LSTM(2, 3)(PackedSequence(torch.zeros(6, 2), torch.tensor([3, 2])))


def test_export_names_a_packed_batch():
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(2, 3)

        def forward(self, rows, batch_sizes):
            return self.lstm(PackedSequence(rows, batch_sizes))[0].data

    with pytest.raises(Exception, match="expected a padded one with lengths="):
        onnx.export(Tagger().eval(), (torch.zeros(5, 2), torch.tensor([3, 2])), verbose=False)


@pytest.mark.gpu
def test_a_large_batch_is_packed_by_its_clamped_lengths_on_the_gpu():
    layer, x = nn.LSTM(8, 1024, 2).cuda(), torch.randn(300, 64, 8, device="cuda")
    lengths = torch.tensor([-1, 2**40, *ONE_LONG[2:]], device="cuda")
    clamped = lengths.clamp(0, 300).cpu()
    kept = saved_bytes(lambda: layer(x, lengths=lengths))
    assert kept == saved_bytes(lambda: layer(x, lengths=clamped)) < 2 * 4 * 1024 * 300 * 64
    assert torch.equal(layer(x, lengths=lengths)[0], layer(x, lengths=clamped)[0])


@pytest.mark.gpu
@pytest.mark.usefixtures("packs_any_padding")
def test_a_small_batch_does_not_wait_for_its_lengths():
    layer, x = nn.LSTM(8, 16).cuda(), torch.randn(8, 3, 8, device="cuda")
    lengths = torch.tensor([2, 5, 1], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x, lengths=lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.usefixtures("packs_any_padding")
def test_a_graph_does_not_read_lengths_back(monkeypatch):
    monkeypatch.setattr("hotlayers._ops.packed_batch._LEAST_TO_READ_BACK", {False: 0, True: 0})
    layer, x = nn.LSTM(8, 16).cuda().requires_grad_(False), torch.randn(8, 3, 8, device="cuda")
    lengths = torch.tensor([8, 8, 8], device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output, _ = layer(x, lengths=lengths)
    graph.replay()
    lengths.copy_(torch.tensor([2, 5, 1]))
    graph.replay()
    assert_all_close([output], [layer(x, lengths=lengths)[0]], TOLERANCE[torch.float32])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("kind", "options"), [(nn.GRU, {}), (nn.LSTM, {"proj_size": 100})])
def test_each_replay_of_a_large_batch_follows_its_own_lengths(kind, options, dtype):
    layer = kind(300, 256, 2, bidirectional=True, **options).to("cuda", dtype)
    x = torch.randn(24, 700, 300, device="cuda", dtype=dtype, requires_grad=True)
    lengths, weights = torch.full((700,), 24, device="cuda"), list(layer.parameters())

    def step(lengths):
        output, _ = layer(x, lengths=lengths)
        return output.detach(), *torch.autograd.grad(output.sin().sum(), [x, *weights])

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = step(lengths)
    for least, most in [(24, 24), (0, 24), (0, 2)]:
        lengths.random_(least, most + 1)
        graph.replay()
        assert_all_close(actual, step(lengths.cpu()), TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.usefixtures("packs_any_padding")
def test_lengths_on_another_device_are_named(monkeypatch):
    monkeypatch.setattr("hotlayers._ops.packed_batch._LEAST_TO_READ_BACK", {False: 0, True: 0})
    with pytest.raises(ValueError, match="lengths"):
        nn.LSTM(2, 3)(torch.zeros(8, 3, 2), lengths=torch.tensor([2, 5, 1], device="cuda"))


@pytest.mark.gpu
@pytest.mark.usefixtures("packs_any_padding")
def test_a_graph_captures_lengths_from_the_host():
    layer, x = nn.LSTM(8, 16).cuda().requires_grad_(False), torch.randn(8, 3, 8, device="cuda")
    packed = pack_padded_sequence(x, [5, 2, 1])
    expected = layer(x, lengths=[2, 5, 1])[0], layer(packed)[0].data
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = layer(x, lengths=[2, 5, 1])[0], layer(packed)[0].data
    graph.replay()
    assert_all_close(actual, expected, TOLERANCE[torch.float32])
