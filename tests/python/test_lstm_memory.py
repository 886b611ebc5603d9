"""A training step requests no more memory than torch's on cuDNN."""

import gc

import pytest
import torch
from comparison import assert_all_close
from lstm_oracle import TOLERANCE, call, random_state, twin, with_gradients
from torch.nn.utils.rnn import pack_padded_sequence

from hotlayers.nn import GRU, LSTM

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_tf32")]


@pytest.fixture(autouse=True)
def no_late_frees():
    """Whatever the collector or autograd's thread frees meanwhile would hide a part of a peak."""
    gc.disable()
    with torch.autograd.set_multithreading_enabled(False):
        yield
    gc.enable()


def peak(layer, x, packed):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    output = layer(x)[0] if packed is None else layer(packed._replace(data=x))[0].data
    torch.autograd.grad(output, [x, *layer.parameters()], output.detach())
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "projected"])
@pytest.mark.parametrize(
    ("steps", "batch", "inputs", "hidden"),
    [
        (32, 1, 1024, 1024),
        (64, 8, 512, 512),
        (4, 256, 1024, 1024),
        (500, 64, 40, 384),
        (8, 128, 40, 384),
        (8, 32, 40, 512),
        (500, 8, 256, 512),
        (128, 1, 40, 2048),
        (8, 256, 40, 2048),
        (4, 8, 7000, 896),
        (200, 1024, 64, 64),
        (2000, 32, 160, 160),
    ],
)
def test_training_peaks_no_higher_than_torch(is_packed, kind, dtype, steps, batch, inputs, hidden):
    options = {"proj_size": hidden // 4} if kind == "projected" else {}
    ours = (GRU if kind == "GRU" else LSTM)(inputs, hidden, device="cuda", dtype=dtype, **options)
    x, packed = torch.randn(steps, batch, inputs, device="cuda", dtype=dtype), None
    if is_packed:
        packed = pack_padded_sequence(x, [steps - i * steps // batch for i in range(batch)])
        x = packed.data
    x.requires_grad_()
    assert peak(ours, x, packed) <= peak(twin(ours, device="cuda", dtype=dtype), x, packed)


@pytest.mark.parametrize(
    ("kind", "dtype", "steps", "batch", "sizes", "options"),
    [
        (LSTM, torch.float32, 400, 1024, (10, 10), {}),
        (GRU, torch.float16, 400, 512, (8, 9), {"bidirectional": True}),
        (LSTM, torch.float32, 400, 512, (8, 9), {"proj_size": 3, "num_layers": 2}),
        (LSTM, torch.float32, 1000, 128, (40, 50), {"num_layers": 2}),
        (LSTM, torch.float32, 2000, 1, (256, 1024), {}),
        (GRU, torch.float16, 2, 4096, (40, 1024), {}),
    ],
)
def test_a_packed_batch_without_room_for_its_gates(kind, dtype, steps, batch, sizes, options):
    ours = kind(*sizes, device="cuda", dtype=dtype, **options)
    lengths = [steps - i * steps // batch for i in range(batch)]
    packed = pack_padded_sequence(torch.randn(steps, batch, sizes[0]).to("cuda", dtype), lengths)
    x = packed.data.requires_grad_()
    assert peak(ours, x, packed) <= peak(twin(ours, device="cuda", dtype=dtype), x, packed)

    state = random_state(ours, batch, device="cuda", dtype=dtype)
    results = []
    for layer in (ours, twin(ours, device="cuda")):
        own = [each.detach().to(layer.weight_ih_l0.dtype).requires_grad_() for each in (x, *state)]
        result = call(layer, packed._replace(data=own[0]), own[1:])
        results.append(with_gradients(result, [*own, *layer.parameters()]))
    assert_all_close(*results, TOLERANCE[dtype])


def test_a_compiled_layer_keeps_the_gates_that_an_eager_one_leaves_out():
    lstm = LSTM(8, 9, 3, proj_size=4, device="cuda")
    x = torch.randn(400, 512, 8, device="cuda", requires_grad=True)
    widths, gradients = [], []
    for layer in (lstm, torch.compile(lstm, backend="aot_eager", fullgraph=True)):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved, shapes=shapes: shapes.append(saved.shape) or saved, lambda saved: saved
        ):
            output = layer(x)[0]
        widths.append(max(shape[-1] for shape in shapes if len(shape) == 3))
        gradients.append(torch.autograd.grad(output.sum(), [x, *lstm.parameters()]))
    assert widths == [64, 256]
    assert_all_close(*gradients, TOLERANCE[torch.float32])
