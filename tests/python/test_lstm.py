"""Results and gradients."""

import pytest
import torch
from comparison import assert_all_close, error, wide
from hypothesis import given
from hypothesis import strategies as st
from lstm_oracle import (
    TF32_TOLERANCE,
    TOLERANCE,
    call,
    check_against_torch,
    random_state,
    twin,
    with_gradients,
)
from torch.nn.utils.rnn import pack_padded_sequence

from hotlayers.nn import GRU, LSTM

pytestmark = pytest.mark.usefixtures("no_tf32")


def random_input(steps, batch, size, device, dtype=torch.float32):
    return torch.randn(steps, batch, size).to(device, dtype).requires_grad_()


@given(data=st.data())
def test_matches_torch(device, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from(list(TOLERANCE)))
    # A handful of 16-bit values can cancel, which says nothing about the code.
    least = 1 if dtype == torch.float64 else 8
    hidden = draw(st.integers(least, 40) | st.sampled_from([64, 100, 128, 136, 200]))
    lstm = LSTM(
        draw(st.integers(least, 24)),
        hidden,
        num_layers=draw(st.integers(1, 3)),
        bias=draw(st.booleans()),
        bidirectional=draw(st.booleans()),
        proj_size=draw(st.sampled_from([0, 0, hidden * 3 // 4])),
    ).to(device, dtype)
    steps, batch = draw(st.integers(1, 12)), draw(st.integers(1, 11))
    lengths = draw(st.none() | st.lists(st.integers(0, steps), min_size=batch, max_size=batch))
    if lengths is not None:
        lengths = torch.tensor(
            lengths,
            dtype=draw(st.sampled_from([torch.int32, torch.int64])),
            device=draw(st.sampled_from(["cpu", device])),
        )
    x = random_input(steps, batch, lstm.input_size, device, dtype)
    state = random_state(lstm, batch, device=device, dtype=dtype)
    check_against_torch(lstm, x, state, TOLERANCE[dtype], lengths)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("steps", "batch"), [(8, 256), (7, 293), (1, 1031), (3, 171)])
def test_weight_gradients_that_are_split_along_the_rows(device, dtype, steps, batch):
    for options in {}, {"bidirectional": True}, {"bidirectional": True, "proj_size": 9}:
        lstm = LSTM(10, 20, 2, **options).to(device, dtype)
        x = random_input(steps, batch, 10, device, dtype)
        state = random_state(lstm, batch, device=device, dtype=dtype)
        check_against_torch(lstm, x, state, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("kind", "inputs", "hidden", "options"),
    [
        (LSTM, 11, 901, {}),
        (GRU, 11, 1101, {}),
        (GRU, 1603, 301, {"bidirectional": True}),
        (LSTM, 11, 701, {"bidirectional": True, "proj_size": 500}),
    ],
)
def test_weight_gradients_that_are_found_in_pieces(device, dtype, kind, inputs, hidden, options):
    layer = kind(inputs, hidden, **options).to(device, dtype)
    x = random_input(3, 4, inputs, device, dtype)
    state = random_state(layer, 4, device=device, dtype=dtype)
    check_against_torch(layer, x, state, TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("mode", ["float16", "bfloat16", "float32", "tf32"])
@pytest.mark.parametrize(
    ("steps", "batch", "hidden"),
    [(40, 1, 256), (9, 1100, 128), (12, 136, 392), (40, 16, 512), (6, 32, 1024), (3, 5, 2050)],
)
def test_matches_torch_at_scale(monkeypatch, portable, mode, steps, batch, hidden):
    monkeypatch.setattr("hotlayers.settings.portable", portable)
    dtype, tolerance = torch.float32, TF32_TOLERANCE
    if mode == "tf32":
        torch.backends.cudnn.rnn.fp32_precision = "tf32"
    else:
        dtype = getattr(torch, mode)
        tolerance = TOLERANCE[dtype]
    lstm = LSTM(24, hidden, bidirectional=True).to("cuda", dtype)
    x = random_input(steps, batch, 24, "cuda", dtype)
    check_against_torch(lstm, x, random_state(lstm, batch, device="cuda", dtype=dtype), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths_on", [None, "cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("kind", "options"), [(LSTM, {}), (LSTM, {"proj_size": 20}), (GRU, {})])
def test_a_stack_that_is_long_enough_to_overlap_matches_torch(kind, options, dtype, lengths_on):
    layer = kind(13, 48, 3, **options).to("cuda", dtype)
    lengths = lengths_on and torch.tensor([90, 2000, 1111], device=lengths_on)
    state = random_state(layer, 3, device="cuda", dtype=dtype)
    x = random_input(2000, 3, 13, "cuda", dtype)
    check_against_torch(layer, x, state, TOLERANCE[dtype], lengths)


def errors_beside_cudnn(dtype, hidden, forget_bias):
    """Ours over cuDNN's, at 1000 steps, for each output and gradient."""
    ours = LSTM(64, hidden).to("cuda", dtype)
    ours.bias_hh_l0.data[hidden : 2 * hidden] += forget_bias
    x = random_input(1000, 8, 64, "cuda", dtype)

    def results(lstm):
        own = x.detach().to(lstm.weight_hh_l0.dtype).requires_grad_()
        return with_gradients(lstm(own), [own, *lstm.parameters()])

    exact, cudnn = (
        results(twin(ours, device="cuda")),
        results(twin(ours, device="cuda", dtype=dtype)),
    )
    ratios = []
    for actual, peer, expected in zip(results(ours), cudnn, exact, strict=True):
        fits = expected.abs() < torch.finfo(dtype).max / 2  # An exploding gradient may not.
        ratios.append(error(actual[fits], expected[fits]) / error(peer[fits], expected[fits]))
    return ratios


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("hidden", [128, 384])
def test_a_long_sequence_is_about_as_accurate_as_cudnn(dtype, hidden):
    ratios = errors_beside_cudnn(dtype, hidden, forget_bias=0)
    assert all(each <= 1.5 for each in ratios), ratios


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_exploding_gradients_are_about_as_accurate_as_cudnns(dtype):
    """One sequence's rounding decides each error here, so a single draw's ratio is luck."""
    draws = torch.tensor([errors_beside_cudnn(dtype, 128, forget_bias=3) for _ in range(8)])
    print("error beside cuDNN's:", draws)
    assert (draws[:, :3] <= 1.5).all()
    assert (draws.log().mean(0).exp() <= 1.5).all()


@pytest.mark.gpu
def test_more_than_four_billion_gates():
    lstm = LSTM(8, 128).cuda().half()
    x = torch.randn(1100, 8192, 8, device="cuda", dtype=torch.float16, requires_grad=True)
    output, _ = lstm(x)
    (gradient,) = torch.autograd.grad(output, x, output.new_ones(()).expand_as(output))
    last = wide(x[:, -2:])
    expected, _ = twin(lstm)(last)
    assert error(output[:, -2:], expected) < TOLERANCE[torch.float16]
    assert (
        error(gradient[:, -2:], *torch.autograd.grad(expected.sum(), last))
        < TOLERANCE[torch.float16]
    )


@pytest.mark.parametrize("lengths", [[12, 32, 4, 52], [3, 0, 2], [0], [7] * 600])
def test_each_sequence_is_as_if_alone(device, lengths):
    lstm = LSTM(5, 12, 2, bidirectional=True).to(device)
    x = random_input(max(lengths) + 1, len(lengths), 5, device)
    state = random_state(lstm, len(lengths), device=device)
    check_against_torch(lstm, x, state, TOLERANCE[torch.float32], lengths)


def test_an_empty_sequence_returns_its_initial_state(device):
    lstm = LSTM(4, 6, bidirectional=True).to(device)
    state = random_state(lstm, 3, device=device)
    output, final = lstm(random_input(3, 3, 4, device), state, lengths=[3, 0, 2])
    assert not output[:, 1].any()
    assert all(torch.equal(a[:, 1], b[:, 1]) for a, b in zip(final, state, strict=True))


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0)])
def test_no_rows_give_zero_gradients(device, steps, batch):
    lstm = LSTM(4, 6, 2, proj_size=3).to(device)
    state = random_state(lstm, batch, device=device)
    output, final = result = lstm(random_input(steps, batch, 4, device), state)
    assert output.shape == (steps, batch, 3)
    assert all(map(torch.equal, final, state))
    assert not any(each.any() for each in with_gradients(result, list(lstm.parameters()))[3:])


@pytest.mark.parametrize("proj_size", [0, 5])
def test_nan_in_the_padding_reaches_nothing(device, proj_size):
    lstm = LSTM(8, 12, 2, bidirectional=True, proj_size=proj_size).to(device)
    lengths = torch.tensor([5, 0, 3, 6])
    padding = (torch.arange(6)[:, None] >= lengths)[..., None].to(device)
    x = random_input(6, 4, 8, device)

    def results(filler):
        own = x.detach().masked_fill(padding, filler).requires_grad_()
        output, _ = lstm(own, lengths=lengths)
        gradient = torch.ones_like(output).masked_fill(padding, filler)
        return [output, *torch.autograd.grad(output, [own, *lstm.parameters()], gradient)]

    assert all(map(torch.equal, results(torch.nan), results(0)))


@pytest.mark.parametrize("hidden", [12, 300])
def test_nan_and_infinity_stay_in_their_sequence(device, hidden):
    lstm = LSTM(3, hidden).to(device).half()
    x = torch.randn(5, 3, 3).half()
    x[2, 0, 0] = torch.tensor(-1, dtype=torch.int16).view(torch.float16)  # The NaN of all ones.
    x[1, 1, 0] = torch.inf
    output, _ = lstm(x.to(device))
    assert output[2:, 0].isnan().all()
    assert error(output[:, 1:], twin(lstm)(x[:, 1:].double())[0]) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("enforce_sorted", [False, True])
def test_packed_sequences(device, enforce_sorted):
    ours = LSTM(5, 9, 2, batch_first=True, bidirectional=True).to(device)
    lengths = [7, 4, 4, 1] if enforce_sorted else [4, 7, 1, 4]
    x, state = random_input(7, 4, 5, device), random_state(ours, 4, device=device)

    def results(lstm, x, state):
        packed = pack_padded_sequence(x, lengths, enforce_sorted=enforce_sorted)
        output, final = lstm(packed, state)
        assert all(a is b for a, b in zip(output[1:], packed[1:], strict=True))
        return with_gradients((output, final), [x, *state, *lstm.parameters()])

    expected = results(twin(ours), wide(x), tuple(map(wide, state)))
    assert_all_close(results(ours, x, state), expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(6, 8), (6, 3, 8)])
def test_layouts_without_a_state(device, batch_first, shape):
    ours = LSTM(8, 10, 2, batch_first=batch_first).to(device)
    reference = twin(ours)
    x = torch.randn(shape, device=device, requires_grad=True)
    exact = wide(x)
    assert_all_close(
        with_gradients(ours(x), [x, *ours.parameters()]),
        with_gradients(reference(exact), [exact, *reference.parameters()]),
        TOLERANCE[torch.float32],
    )


def test_strided_and_misaligned_tensors(device):
    def scattered(tensor):
        room = tensor.new_empty(2 * tensor.numel() + 1)[1::2]
        return (
            room.view(tensor.shape[::-1]).permute(*range(tensor.dim())[::-1]).copy_(tensor.detach())
        )

    lstm = LSTM(8, 16, bidirectional=True).to(device).half()
    for weight in lstm.parameters():
        weight.data = scattered(weight)
    state = random_state(lstm, 3, device=device, dtype=torch.float16)
    state = tuple(scattered(each).requires_grad_() for each in state)
    shifted = torch.randn(1 + 5 * 3 * 8).to(device).half()[1:].view(5, 3, 8)
    lengths = scattered(torch.tensor([5, 2, 4], device=device))
    for x in (shifted, scattered(shifted)):
        check_against_torch(lstm, x.requires_grad_(), state, TOLERANCE[torch.float16], lengths)


def test_streaming_equals_one_call(device):
    lstm = LSTM(6, 20, 2).to(device)
    x = random_input(9, 2, 6, device)
    outputs, state = [], None
    for frame in x.split(1):
        output, state = lstm(frame, state)
        outputs.append(output)
    whole, final = lstm(x)
    assert_all_close([torch.cat(outputs), *state], [whole, *final], TOLERANCE[torch.float32])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batch", [1, 6, 40])
@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_single_steps_match_torch_and_read_the_weights_anew(device, kind, batch, batch_first):
    ours = kind(8, 24, 2, batch_first=batch_first).to(device)
    theirs = getattr(torch.nn, kind.__name__)(8, 24, 2, batch_first=batch_first).double()
    state = expected_state = None
    for _ in range(3):
        ours.weight_hh_l1.data.neg_()
        theirs.load_state_dict(ours.state_dict())
        x = torch.randn((batch, 1, 8) if batch_first else (1, batch, 8), device=device)
        actual, expected = ours(x, state), theirs(x.cpu().double(), expected_state)
        assert_all_close(
            with_gradients(actual, list(ours.parameters())),
            with_gradients(expected, list(theirs.parameters())),
            TOLERANCE[torch.float32],
        )
        with torch.no_grad():
            output, state = ours(x, state)
            expected_state = theirs(x.cpu().double(), expected_state)[1]
        assert torch.equal(output, actual[0])


@pytest.mark.parametrize("state_type", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("inputs", "hidden", "batch"), [(8, 24, 3), (257, 20, 1), (13, 264, 18)])
@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_a_single_step_under_autocast_gives_what_a_longer_call_starts_with(
    device, kind, inputs, hidden, batch, state_type
):
    layer = kind(inputs, hidden, 2).to(device)
    x = torch.randn(2, batch, inputs, device=device, requires_grad=True)
    state = random_state(layer, batch, device=device, dtype=state_type)

    def first_output(steps):
        with torch.autocast(x.device.type, torch.bfloat16):
            output, _ = call(layer, x[:steps], state)
        return with_gradients((output[:1], ()), [x, *state, *layer.parameters()])

    for _ in range(2):
        layer.weight_hh_l1.data.neg_()
        assert_all_close(first_output(1), first_output(2), TOLERANCE[torch.bfloat16])


def test_inference_and_training_give_the_same_bits_every_time(device):
    lstm = LSTM(16, 160, 2, bidirectional=True).to(device).half()
    x = random_input(20, 9, 16, device, torch.float16)
    first, second = (with_gradients(lstm(x), [x, *lstm.parameters()]) for _ in range(2))
    assert all(map(torch.equal, first, second))
    with torch.no_grad():
        assert torch.equal(lstm(x)[0], first[0])


@pytest.mark.parametrize("which", range(3))
def test_a_loss_on_one_result(device, which):
    ours = LSTM(4, 7, 2).to(device).requires_grad_(False)
    x = random_input(5, 2, 4, device)

    def gradient(lstm, x):
        output, state = lstm(x)
        return torch.autograd.grad((output, *state)[which].sum(), x)

    assert_all_close(gradient(ours, x), gradient(twin(ours), wide(x)), TOLERANCE[torch.float32])


def test_gradcheck_with_dropout(device):
    lstm = LSTM(2, 3, 3, dropout=0.3, bidirectional=True, proj_size=2).to(device).double()
    weights = {name: getattr(lstm, name) for name in ("weight_ih_l1", "weight_hr_l0_reverse")}

    def run(x, *values):
        torch.manual_seed(5)
        named = dict(zip(weights, values, strict=True))
        return torch.func.functional_call(lstm, named, x, {"lengths": [3, 2]})[0]

    x = random_input(3, 2, 2, device, torch.float64)
    assert torch.autograd.gradcheck(run, (x, *weights.values()), check_batched_grad=False)
