"""Convolution and batch norm among torch's other machinery."""

import copy
import pickle

import pytest
import torch
from comparison import wide, with_gradients
from conv_oracle import (
    TOLERANCE,
    assert_all_close,
    check_unit,
    in_torch,
    make_unit,
    random_images,
    twin,
)
from processes import in_processes
from torch import distributed, nn

from hotlayers._ops.native import flags
from hotlayers.nn import ConvBatchNorm2d, ConvBatchNormChain

pytestmark = pytest.mark.usefixtures("no_tf32")


def make_block():
    units = [make_unit(8, 16, 3, padding=1, bias=True), make_unit(16, 8, 1)]
    return ConvBatchNormChain(*units, shortcut=nn.Identity())


def results_of(model, x, run=None):
    return [
        *with_gradients([(model if run is None else run)(x)], [x, *model.parameters()]),
        *model.buffers(),
    ]


def test_it_shares_the_modules_and_follows_the_norms_mode():
    conv, bn = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)
    unit = ConvBatchNorm2d(conv, bn)
    assert [*map(id, unit.parameters())] == [*map(id, [*conv.parameters(), *bn.parameters()])]
    unit(torch.randn(2, 3, 4, 4))
    bn.eval()
    unit(torch.randn(2, 3, 4, 4))
    assert bn.num_batches_tracked == 1


@pytest.mark.parametrize("weight_last", [False, True])
@pytest.mark.parametrize("input_last", [False, True])
def test_the_memory_format_is_torchs(device, input_last, weight_last):
    layout = torch.channels_last if weight_last else torch.contiguous_format
    unit = make_unit(8, 8, 3).to(device, memory_format=layout)
    x = random_images(2, 8, 5, 6, device=device, channels_last=input_last)
    output = unit(x)
    assert output.stride() == in_torch(unit, x).stride()
    output.sum().backward()
    assert unit.conv.weight.grad.stride() == unit.conv.weight.stride()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_output_is_no_view(device, bias, training):
    """One made without gradients could not be changed in place with them, as torch's can."""
    unit = make_unit(8, 8, 1, bias=bias).to(device).train(training)
    x = random_images(2, 8, 5, 6, device=device)
    with torch.no_grad():
        output = unit(x)
    assert torch.equal(torch.autograd.grad(output.add_(x).sum(), x)[0], torch.ones_like(x))
    assert not unit(x)._is_view()


def test_the_output_may_change_in_place(device):
    unit = make_unit(8, 8, 1, relu=False).to(device)
    x = random_images(2, 8, 5, 6, device=device)
    check_unit(unit, x, x.detach().requires_grad_(), run=lambda x, other: unit(x).add_(other))


@pytest.mark.parametrize("trains_norm", [True, False])
@pytest.mark.parametrize("create_graph", [False, True])
def test_what_torch_does_not_save_may_change_in_place(device, trains_norm, create_graph):
    ours = make_unit(8, 8, 1, bias=True).to(device, torch.float64).requires_grad_(False)
    ours.bn.requires_grad_(trains_norm)
    images, residual = (random_images(2, 8, 3, 3, dtype=torch.float64) for _ in range(2))
    found = []
    for unit, run in (twin(ours), in_torch), (ours, ConvBatchNorm2d.forward):
        x = images.detach().to(unit.bn.weight.device, copy=True)
        output = run(unit, x, residual.to(x.device))
        for each in x, *unit.parameters():
            if not each.requires_grad:
                each.relu_()
        sources = [residual, *unit.parameters()]
        found.append(with_gradients([output], sources, create_graph=create_graph))
    assert_all_close(*found, 1e-12)


@pytest.mark.parametrize("frozen", ["conv", "bn"])
@pytest.mark.parametrize("training", [True, False])
def test_frozen_parts(device, frozen, training):
    block = make_block().to(device).train(training)
    for unit in block.units:
        getattr(unit, frozen).requires_grad_(False)
    reference, x = twin(block), random_images(2, 8, 5, 6, device=device).detach()

    def in_torch_alone(x):
        return in_torch(reference.units[1], in_torch(reference.units[0], x), x)

    expected = results_of(reference, wide(x).detach(), in_torch_alone)
    assert_all_close(results_of(block, x), expected, 1e-4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype, training):
    unit = make_unit(8, 16, 3).to(device).train(training)
    x, residual = (
        random_images(3, 8, 9, 9, device=device),
        random_images(3, 16, 7, 7, device=device),
    )
    run = torch.autocast(device.type, dtype)(unit)
    assert check_unit(unit, x, residual, TOLERANCE[dtype], run).dtype == dtype
    with torch.no_grad():
        assert run(x).dtype == dtype


@pytest.mark.gpu
def test_tf32_follows_torchs_flag(monkeypatch):
    unit = make_unit(32, 32, 3).cuda()
    x = random_images(3, 32, 9, 9, device="cuda")
    exact = check_unit(unit, x)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert not torch.equal(check_unit(unit, x, tolerance=TOLERANCE[torch.float16]), exact)


@pytest.mark.parametrize("family", ["conv", "rnn"])
def test_without_cudnn_tf32_follows_the_flag_of_matrix_products(family):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert flags(torch.float32, family) & 1
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert not flags(torch.float32, family) & 1


@pytest.mark.parametrize("training", [True, False])
def test_compile(device, training):
    block = make_block().to(device, torch.float64).train(training)
    eager = copy.deepcopy(block)
    torch.compiler.reset()
    run = torch.compile(block, fullgraph=True, backend="aot_eager")
    for batch in (2, 3):
        x = random_images(batch, 8, 5, 6, device=device, dtype=torch.float64)
        assert_all_close(results_of(block, x, run), results_of(eager, x), 1e-12)
    with torch.no_grad():
        assert_all_close([run(x)], [eager(x)], 1e-12)


def test_inductor(device):
    unit = make_unit(8, 8, 3, padding=1).to(device)
    x, residual = (random_images(2, 8, 5, 6, device=device) for _ in range(2))
    torch.compiler.reset()
    check_unit(unit, x, residual, run=torch.compile(unit, fullgraph=True))


def test_an_exported_program_has_gradients():
    unit = make_unit(8, 8, 3).eval()
    x = random_images(2, 8, 5, 6)
    program = torch.export.export(unit, (x,)).module()
    assert_all_close(with_gradients([program(x)], [x]), with_gradients([unit(x)], [x]), 1e-5)


def test_opcheck(device):
    x, weight = (torch.randn(2, 3, 3, 8, device=device, requires_grad=True) for _ in range(2))
    options, ops = [1, 1, 1, 1, 1, 1, 1], torch.ops.hotlayers
    torch.library.opcheck(ops.convolve, (x, weight, *[None] * 4, options, False, True))
    x, weight, y = x.detach(), weight.detach(), torch.randn(2, 3, 3, 2, device=device)
    gradients = (torch.zeros_like(x), torch.zeros_like(weight))
    table, sums = torch.rand(4, 8, device=device), ops.batch_norm_sums(x, flags())
    running = (table[0].clone(), table[1].clone(), torch.tensor(0, device=device))
    frozen = (x.movedim(3, 1), weight.movedim(3, 1), *[None] * 4, *table[:2, :2], 1e-5)
    for operator, *arguments in [
        (ops.conv2d_backward, x, weight, None, y, *gradients, options, True, *[None] * 4, False),
        (ops.conv_batch_norm_inference, *frozen, options, True),
        (ops.batch_norm_sums, x),
        (ops.batch_norm_coefficients, x, sums, None, None, None, *running, 1e-5, None),
        (ops.batch_norm_apply, x, table, x, True),
        (ops.batch_norm_grad_sums, x, table, x, x, True, torch.float16, None),
        (ops.batch_norm_backward, x, table, x, table[:2], None, True),
    ]:
        torch.library.opcheck(operator, (*arguments, flags()))


def test_pickling_and_checkpointing(device):
    block = make_block().to(device)
    other = pickle.loads(pickle.dumps(block))
    x = random_images(2, 8, 5, 6, device=device)
    again = torch.utils.checkpoint.checkpoint(other, x, use_reentrant=False)
    assert all(map(torch.equal, with_gradients([again], [x]), with_gradients([block(x)], [x])))


def test_a_parametrized_weight(device):
    unit = make_unit(8, 8, 3).to(device).eval()
    nn.utils.parametrizations.weight_norm(unit.conv)
    check_unit(unit, random_images(2, 8, 5, 6, device=device))


@pytest.mark.gpu
def test_a_graph_replays_training():
    block = make_block().to("cuda", torch.float16)
    eager = copy.deepcopy(block)
    x = random_images(4, 8, 9, 9, device="cuda", dtype=torch.float16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gradients = torch.autograd.grad(block(x).square().sum(), [x, *block.parameters()])
    for _ in range(2):
        x.data.normal_()
        graph.replay()
        own = x.detach().requires_grad_()
        expected = torch.autograd.grad(eager(own).square().sum(), [own, *eager.parameters()])
        assert all(map(torch.equal, [*gradients, *block.buffers()], [*expected, *eager.buffers()]))


def first_and_second(block, x, output, mix):
    """The input's gradient and that of a penalty on it, and then the same for the parameters."""
    sources = [x, *block.parameters()]
    first = torch.autograd.grad(output, sources, mix, retain_graph=True)
    penalty = torch.autograd.grad(output, x, mix, create_graph=True)[0].square().sum()
    second = torch.autograd.grad(penalty, sources, materialize_grads=True)
    return [each.contiguous() for each in (first[0], second[0], *first[1:], *second[1:])]


def train_a_share(rank, block, x, mix, first_share):
    block = nn.SyncBatchNorm.convert_sync_batchnorm(block)
    share = slice(first_share) if rank == 0 else slice(first_share, None)
    own = x[share].requires_grad_()
    output = block(own)
    input_grad, input_penalty, *gradients = first_and_second(block, own, output, mix[share])
    for each in gradients:
        distributed.all_reduce(each)
    return [output, input_grad, input_penalty, *gradients, *block.buffers()]


@pytest.mark.parametrize(
    ("place", "first_share"),
    [("cpu", 2), ("cpu", 0), pytest.param("cuda", 2, marks=pytest.mark.gpu)],
)
def test_two_processes_equal_one(place, first_share):
    block = make_block().to(place, torch.float64)
    x, mix = torch.randn(2, 5, 8, 4, 4, device=place, dtype=torch.float64)
    first, second = in_processes(train_a_share, block, x, mix, first_share)

    x = x.clone().requires_grad_()
    output = in_torch(block.units[1], in_torch(block.units[0], x), x)
    expected = [output, *first_and_second(block, x, output, mix), *block.buffers()]
    joined = [torch.cat(pair) for pair in zip(first[:3], second[:3], strict=True)]
    assert_all_close([*joined, *first[3:]], expected, 1e-12)
    assert all(map(torch.equal, first[3:], second[3:]))


@pytest.mark.parametrize(
    ("shape", "dtype", "residual", "message"),
    [
        ((2, 7, 5, 5), torch.float32, None, "input has 7 channels"),
        ((8, 5, 5), torch.float32, None, "expected 4 axes"),
        ((2, 8, 2, 5), torch.float32, None, "spans a height of 3"),
        ((1, 8, 3, 3), torch.float32, None, "1 value for each channel"),
        ((2, 8, 5, 5), torch.float16, None, "expected the weight's torch.float32"),
        ((2, 8, 5, 5), torch.float32, (2, 4, 5, 5), r"residual is .* expected \[2, 4, 3, 3\]"),
        ((2, 8, 5, 5), torch.float32, (4,), r"residual is \[4\]"),
    ],
)
def test_bad_input_changes_nothing(device, shape, dtype, residual, message):
    unit = make_unit(8, 4, 3).to(device)
    before = copy.deepcopy(unit)
    with pytest.raises(ValueError, match=message):
        unit(
            torch.ones(shape, device=device, dtype=dtype),
            residual and torch.ones(residual, device=device),
        )
    assert all(map(torch.equal, unit.buffers(), before.buffers()))


@pytest.mark.parametrize("bias", [False, True])
def test_a_running_mean_without_its_variance_is_refused(bias):
    unit = make_unit(8, 4, 3, bias=bias).eval().requires_grad_(False)
    unit.bn.running_var = None
    with pytest.raises(ValueError, match=r"no running_var|one running average"):
        unit(torch.ones(2, 8, 5, 5))


@pytest.mark.parametrize("training", [False, True])
def test_the_tensors_give_the_sizes_after_pruning(device, training):
    unit = make_unit(8, 8, 3).to(device).train(training)
    for tensor in unit.state_dict(keep_vars=True).values():
        tensor.data = tensor.data[:5] if tensor.dim() else tensor.data
    x, residual = (random_images(2, *each, device=device) for each in [(8, 5, 6), (5, 3, 4)])
    check_unit(unit, x, residual)
    with torch.no_grad():
        assert_all_close([unit.eval()(x, residual)], [in_torch(unit, x, residual)], 1e-5)


def test_modules_that_would_compute_something_else_are_refused():
    class Standardised(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * 2

    with pytest.raises(TypeError, match="conv is a Standardised"):
        ConvBatchNorm2d(Standardised(4, 4, 1), nn.BatchNorm2d(4))
    with pytest.raises(TypeError, match="bn is a GroupNorm"):
        ConvBatchNorm2d(nn.Conv2d(4, 4, 1), nn.GroupNorm(1, 4))
    with pytest.raises(ValueError, match="bn has 5 features"):
        ConvBatchNorm2d(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(5))
    unit = ConvBatchNorm2d(nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)), nn.BatchNorm2d(4))
    with pytest.raises(ValueError, match="pre-hook"):
        unit(torch.ones(2, 4, 3, 3))


def test_a_computed_weight_is_computed_once(device):
    """Each reading of this one in training is a step of its power iteration."""
    unit = make_unit(8, 8, 3).to(device, torch.float64)
    nn.utils.parametrizations.spectral_norm(unit.conv)
    check_unit(unit, random_images(2, 8, 5, 6, device=device, dtype=torch.float64))
