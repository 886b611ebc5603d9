"""A training step requests no more memory than torch's on cuDNN."""

import gc

import pytest
import torch
from lstm_oracle import twin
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
