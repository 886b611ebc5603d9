"""What a sparse stage takes in, what it leaves to the model's code, and how it fits into torch."""

import copy

import pytest
import torch
from comparison import as_if_trained, with_gradients
from conv_oracle import assert_all_close
from processes import in_processes
from sparse_models import NETWORKS, Asserting, Toolbox, as_batch, counted_calls, scan
from torch import nn
from torch.utils.checkpoint import checkpoint

from hotlayers import accelerate, spconv

TORCH_STEPS = {"aten::batch_norm", "aten::relu", "aten::relu_", "aten::add", "aten::cat"}


class Parts(spconv.SparseModule):
    """Layers of 8 channels, for a forward to put together."""

    def __init__(self):
        super().__init__()
        self.conv, self.other = (spconv.SubMConv3d(8, 8, 3) for _ in range(2))
        self.wide = spconv.SubMConv3d(16, 8, 1)
        self.norm, self.second = nn.BatchNorm1d(8), nn.BatchNorm1d(16)
        self.shortcut, self.relu = spconv.SparseSequential(nn.Identity()), nn.ReLU(inplace=True)
        self.gate = nn.Parameter(torch.randn(8))


class EmptyShortcut(Parts):
    def forward(self, x):
        y = self.conv(x)
        y = y.replace_feature(self.norm(y.features))
        return self.relu(y.features + self.shortcut(x).features)


class NoNorm(Parts):
    def forward(self, x):
        y = self.conv(x)
        y = self.other(y.replace_feature(self.relu(y.features)))
        return (y.features + x.features).relu()


class Branches(Parts):
    def forward(self, x):
        y = self.conv(x)
        both = torch.cat((y.features, x.features), dim=1)
        z = self.wide(y.replace_feature(self.second(both).relu()))
        return torch.relu(y.features + z.features) + y.features


class Broadcasting(Parts):
    def forward(self, x):
        return (self.norm(self.conv(x).features) + self.gate).relu()


class OneColumn(Parts):
    def forward(self, x):
        return (self.norm(self.conv(x).features) + x.features[:, :1]).relu()


class TwoResults(Parts):
    def forward(self, x):
        return self.norm(self.conv(x).features), self.other(x).features


def pair(model, device="cpu"):
    plain = as_if_trained(model).to(device, torch.float64)
    return accelerate(copy.deepcopy(plain)), plain


def assert_same(model, plain, x, pick=lambda result: result):
    ours, theirs = (
        [*with_gradients([pick(m(x))], [x.features, *used_parameters(m, x, pick)]), *m.buffers()]
        for m in (model, plain)
    )
    assert_all_close(ours, theirs, 1e-9)


def used_parameters(model, x, pick):
    """Found on a copy, whose averages do not count."""
    trial = copy.deepcopy(model)
    pick(trial(x)).sum().backward()
    pairs = zip(model.parameters(), trial.parameters(), strict=True)
    return [own for own, other in pairs if other.grad is not None]


def trainable_scan(device="cpu", rows=200):
    x = scan(rows, 8, device)
    x.features.requires_grad_()
    return x


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("make", [EmptyShortcut, NoNorm, Branches, lambda: Asserting(8)])
def test_a_stage_takes_in(device, make, training):
    model, plain = pair(make().train(training), device)
    assert_same(model, plain, x := trainable_scan(device))
    with counted_calls() as calls:
        model(x)
    assert calls["sparse_network"] == 1
    assert not {"sparse_conv", *TORCH_STEPS} & calls.keys()


@pytest.mark.parametrize("make", [Broadcasting, OneColumn])
def test_a_residual_that_broadcasts_is_added_by_torch(make):
    assert_same(*pair(make()), trainable_scan())


def test_the_report_names_a_bias_and_a_relu():
    lines = []
    accelerate(NoNorm(), report=lines.append)
    assert lines[:2] == ["conv: fused with bias, ReLU", "other: fused with bias, add, ReLU"]


def test_an_unused_result_leaves_its_parameters_without_gradients():
    model, plain = pair(TwoResults())
    assert_same(model, plain, x := trainable_scan(), lambda results: results[1])
    model(x)[1].sum().backward()
    assert model.conv.weight.grad is None
    assert model.other.weight.grad is not None


def test_a_frozen_branch_needs_no_gradient():
    model, _ = pair(TwoResults())
    model.other.requires_grad_(False)
    assert [each.requires_grad for each in model(scan(50, 8, "cpu"))] == [True, False]


def test_results_may_be_changed_in_place_where_torch_allows_it():
    assert_same(*pair(TwoResults()), trainable_scan(), lambda results: results[0].mul_(2))


@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_var"])
def test_a_norm_that_does_not_fit_raises_torchs_error(device, name):
    for model in pair(EmptyShortcut()):
        tensor = getattr(model.to(device).norm, name)
        tensor.data = tensor.data[:3]
        with pytest.raises(RuntimeError, match=f"{name} should contain 8 elements not 3"):
            model(scan(50, 8, device))


def test_a_retained_graph_gives_its_gradients_again():
    make, channels = NETWORKS["block"]
    model, x = pair(make())[0], scan(200, channels, "cpu")
    loss, parameters = model(x).features.square().sum(), list(model.parameters())
    first = torch.autograd.grad(loss, parameters, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, parameters)))


def test_an_input_that_only_a_shortcut_reads_may_be_changed_afterwards():
    class Added(Parts):
        def forward(self, x, extra):
            return self.norm(self.conv(x).features) + extra

    x, gradients = trainable_scan(), []
    for each in pair(Added()):
        y = each(x, extra := x.features * 2)
        extra.zero_()
        gradients += torch.autograd.grad(y.square().sum(), x.features, retain_graph=True)
    assert_all_close(gradients[:1], gradients[1:], 1e-9)
    y = pair(Added())[0](x, extra := x.features * 2)
    extra.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), x.features, create_graph=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[1].bn1.eval(),
        lambda model: model[1].requires_grad_(False),
        lambda model: setattr(model[1].bn1, "momentum", None),
        lambda model: setattr(model[2].bn1, "eps", 0.5),
        lambda model: setattr(model[2].bn1, "track_running_stats", False),
        lambda model: setattr(model[1].conv1, "bias", None),
        lambda model: model[2].conv2.weight.data.mul_(2),
        lambda model: setattr(model[2].conv2.weight, "data", model[2].conv2.weight.data.flip(0)),
    ],
)
def test_a_stage_follows_its_layers(change):
    model, plain = pair(NETWORKS["block"][0]())
    for _ in range(2):
        assert_same(model, plain, x := trainable_scan(), lambda y: y.features)
        change(model), change(plain)
    with counted_calls() as calls:
        model(x)
    assert calls["sparse_network"] == 1


def test_one_row_in_training_is_refused_as_by_torch():
    with pytest.raises(ValueError, match="Expected more than 1 value per channel"):
        pair(EmptyShortcut())[0](scan(1, 8, "cpu"))


def test_features_for_other_rows_are_refused():
    class Pointwise(Parts):
        def forward(self, x):
            return self.wide(x).features.relu()

    x = scan(50, 16, "cpu")
    with pytest.raises(ValueError, match="a row for each row of indices"):
        pair(Pointwise())[0](x.replace_feature(x.features[:40]))


def test_a_shortcut_in_float32_promotes_under_autocast():
    model, plain = (each.float() for each in pair(EmptyShortcut()))
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = model(x := scan(90, 8, "cpu", torch.float32)), plain(x)
    assert actual.dtype == expected.dtype == torch.float32
    assert_all_close([actual], [expected], 2e-2)


def test_fixed_shapes_keep_the_spare_rows_out_of_gradients():
    x = trainable_scan()
    x.voxel_num = torch.tensor([150], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="fixed shapes"):
        pair(NoNorm())[0](x).sum().backward()


def test_rows_that_share_a_cell(device):
    x = trainable_scan(device)
    x.indices[100:] = x.indices[50:150].clone()
    assert_same(*pair(NoNorm(), device), x)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    x, gradients = trainable_scan(), []
    for model in pair(Branches()):

        def run(features, model=model):
            return model(x.replace_feature(features))

        checkpoint(run, x.features, use_reentrant=reentrant).square().sum().backward()
        gradients.append([model.conv.weight.grad, model.second.bias.grad, *model.buffers()])
    assert_all_close(*gradients, 1e-9)


def test_a_toolbox_sees_true_rows_on_changing_scans_and_grids(device):
    model, plain = pair(Toolbox().eval(), device)
    seen = []
    model.stages[2].register_forward_hook(lambda *args: seen.append(len(args[2].indices)))
    for turn, rows in enumerate([300, 90, 500]):
        x, shape = scan(rows, 4, device, spread=3), [41, 48 + turn, 48]
        batches = as_batch(x, shape), as_batch(x, shape)
        with torch.no_grad(), counted_calls() as calls:
            actual = model(batches[0])
        assert_all_close([actual], [plain(batches[1])], 1e-12)
        assert batches[0]["rows"] == batches[1]["rows"]
        assert seen[turn] == batches[1]["rows"][2]
    assert (calls["sparse_network"], calls["find_pyramid_sites"]) == (5, 1)


def test_the_first_call_and_later_ones_give_the_same_bits(device):
    """Only later ones build their maps together."""
    model = accelerate(NETWORKS["unet"][0]().to(device))
    x = scan(1200 if device.type == "cuda" else 60, 4, device, torch.float32, spread=3)
    runs = [with_gradients([model(x).features], [*model.parameters()]) for _ in range(2)]
    assert all(map(torch.equal, *runs))


def test_a_bad_coordinate_names_its_row_on_any_call(device):
    model = accelerate(Toolbox().to(device, torch.float64).eval())
    bad = scan(90, 4, device)
    bad.indices[7, 2] = -1
    for _ in range(2):
        with pytest.raises(ValueError, match="row 7 of indices"):
            model(as_batch(bad))
        model(as_batch(scan(90, 4, device)))


def train_with_ddp(rank, model, scans):
    parallel = nn.parallel.DistributedDataParallel(accelerate(model))
    parallel(as_batch(scans[rank])).square().sum().backward()
    return [each.grad for each in parallel.parameters()]


def test_ddp_averages_the_gradients():
    model = as_if_trained(Toolbox()).double()
    scans = [scan(rows, 4, "cpu", spread=3) for rows in (60, 40)]
    first, _ = in_processes(train_with_ddp, model, scans)
    for x in scans:
        (model(as_batch(x)).square().sum() / 2).backward()
    assert_all_close(first, [each.grad for each in model.parameters()], 1e-9)
