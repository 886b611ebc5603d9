"""Sparse networks after `accelerate`, eagerly and as a CUDA graph."""

import copy
import types

import pytest
import torch
from comparison import as_if_trained, with_gradients
from conv_oracle import assert_all_close
from torch import nn

from hotlayers import accelerate, spconv
from hotlayers._workloads.networks import SegmentationUNet, Unit, detector_backbone

SHAPE = [41, 48, 48]


def scan(rows, channels, device, dtype=torch.float64, spread=1):
    """`spread` sets how far apart the cells are, and so the rows of deeper levels."""
    side = 16 if spread == 1 else 11
    cells = torch.randperm(2 * side**3)[:rows]
    indices = torch.stack(torch.unravel_index(cells, (2, side, side, side)), 1)
    indices[:, 1:] *= spread
    features = torch.randn(rows, channels, device=device, dtype=dtype)
    return spconv.SparseConvTensor(features, indices.int().to(device), SHAPE, 2)


def replace_feature(out, new_features):
    if "replace_feature" in out.__dir__():
        return out.replace_feature(new_features)
    out.features = new_features
    return out


class BasicBlock(spconv.SparseModule):
    """In the manner of OpenPCDet, with biases."""

    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (
            spconv.SubMConv3d(width, width, 3, indice_key="a") for _ in range(2)
        )
        self.bn1, self.bn2 = nn.BatchNorm1d(width, 1e-3, 0.01), spconv.SparseBatchNorm(width)
        self.relu, self.downsample = nn.ReLU(), None

    def forward(self, x):
        out = self.conv1(x)
        out = replace_feature(out, self.bn1(out.features))
        out.features = self.relu(out.features)
        out = self.bn2(self.conv2(out)) + (x if self.downsample is None else self.downsample(x))
        return replace_feature(out, self.relu(out.features))


NETWORKS = {
    "detector": (lambda: detector_backbone(spconv), 5, []),
    "unet": (lambda: SegmentationUNet(spconv), 4, ["head"]),
    "block": (lambda: spconv.SparseSequential(nn.Tanh(), BasicBlock(8), BasicBlock(8)), 8, []),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_gives_the_same(device, name):
    make, channels, unfused = NETWORKS[name]
    plain = as_if_trained(make()).to(device, torch.float64)
    lines, x = [], scan(150, channels, device, spread=3)
    model = accelerate(copy.deepcopy(plain), report=lines.append)
    assert [line.split(":")[0] for line in lines if "fused" not in line] == unfused
    assert any(line.endswith("batch norm, add, ReLU") for line in lines)
    x.features.requires_grad_()
    for training in (True, False):
        ours, theirs = (
            [
                *with_gradients([m.train(training)(x).features], [x.features, *m.parameters()]),
                *m.buffers(),
            ]
            for m in (model, plain)
        )
        assert_all_close(ours, theirs, 1e-9)
    with (
        torch.no_grad(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        actual = model(x)
    assert not any(event.name in ("aten::batch_norm", "aten::relu") for event in profile.events())
    expected = plain(x)
    assert torch.equal(actual.indices, expected.indices)
    assert_all_close([actual.features], [expected.features], 1e-12)


@pytest.mark.parametrize("training", [True, False])
def test_autocast(device, training):
    plain = as_if_trained(NETWORKS["block"][0]()).to(device).train(training)
    model, x = accelerate(copy.deepcopy(plain)), scan(900, 8, device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = model(x).features, plain(x).features
    assert actual.dtype == expected.dtype
    assert_all_close([actual], [expected], 2e-2)


def test_no_rows_reach_the_same_norms(device):
    """SparseSequential skips them, and a hand-written block does not."""
    plain = detector_backbone(spconv).to(device, torch.float64)
    model = accelerate(copy.deepcopy(plain))
    for each in (model, plain):
        output = each(scan(0, 5, device)).features
        assert output.shape == (0, 128)
        output.sum().backward()
    assert all(map(torch.equal, model.buffers(), plain.buffers()))
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)


def train_a_share(rank, folder, block, scans):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    block = accelerate(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(block)))
    output = block(scans[rank]).features
    gradients = torch.autograd.grad(output.square().sum(), [*block.parameters()])
    for each in gradients:
        torch.distributed.all_reduce(each)
    torch.save([*gradients, *block.buffers()], f"{folder}/{rank}")
    torch.distributed.destroy_process_group()


class Shortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = spconv.SubMConv3d(8, 8, 3, bias=False), nn.BatchNorm1d(8)

    def forward(self, x):
        return x.replace_feature((self.bn(self.conv(x).features) + x.features).relu())


@pytest.mark.parametrize("has_empty_share", [False, True])
def test_two_processes_equal_one(tmp_path, has_empty_share):
    block, x = as_if_trained(Shortcut()).double(), scan(900, 8, "cpu")
    is_first = x.indices[:, 0] < (0 if has_empty_share else 1)
    scans = [x.select_by_index(is_first), x.select_by_index(~is_first)]
    torch.multiprocessing.spawn(train_a_share, (tmp_path, block, scans), 2)
    gradients = torch.autograd.grad(block(x).features.square().sum(), [*block.parameters()])
    assert_all_close(torch.load(tmp_path / "0"), [*gradients, *block.buffers()], 1e-10)


def add_if_alike(pair):
    return pair[0] + pair[1] if len(pair[0].indices) == len(pair[1].indices) else pair[0]


def test_sparse_tensors_in_a_tuple_reach_code_that_cannot_be_traced():
    class Block(BasicBlock):
        def forward(self, x):
            return add_if_alike((self.bn2(self.conv2(x)), x))

    plain, x = Block(8).double(), scan(50, 8, "cpu")
    assert_all_close([accelerate(copy.deepcopy(plain))(x).features], [plain(x).features], 1e-12)


def test_the_cpu_has_no_graph_to_replay():
    plain = as_if_trained(NETWORKS["block"][0]()).double().eval()
    model, x = accelerate(copy.deepcopy(plain), max_rows=10), scan(50, 8, "cpu")
    with torch.no_grad():
        assert_all_close([model(x).features], [plain(x).features], 1e-12)


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: seen.append(replay(self)))
    return seen


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_graph_follows_scans_and_weights(name, mode, replays):
    make, channels, _ = NETWORKS[name]
    plain = as_if_trained(make()).cuda().eval()
    model = accelerate(copy.deepcopy(plain), max_rows=2600)
    results = []

    def compare(rows, spread=1, dtype=torch.float32):
        with mode():
            x = scan(rows, channels, "cuda", dtype, spread)
            results.append((model(x), plain(x)))

    for rows in (2500, 2600, 1, 900):
        compare(rows)
    assert len(replays) == 4
    compare(2600, spread=4)  # Deeper levels outgrow their first capacities.
    compare(2000, spread=4)
    for each in (model, plain):
        next(each.parameters()).data.mul_(2)
    compare(700)
    for each in (model, plain):
        weight = next(each.parameters())
        weight.data = weight.data * -1
    compare(700)
    model.double(), plain.double()
    compare(700, dtype=torch.float64)
    compare(800, dtype=torch.float64)
    for actual, expected in results:
        assert torch.equal(actual.indices, expected.indices)
        assert_all_close([actual.features], [expected.features], 1e-5)


@pytest.mark.gpu
def test_a_graph_serves_busy_streams_in_turn(replays):
    def finish(x, y):
        torch.cuda._sleep(20_000_000)  # The next call begins before this one has ended.
        return x.features * 2, y.features

    plain = Head(finish).cuda().double().eval()
    model = accelerate(copy.deepcopy(plain), max_rows=1000)
    scans, results = [scan(rows, 4, "cuda") for rows in (1000, 300, 700, 20, 900)], []
    torch.cuda.synchronize()
    with torch.no_grad():
        for x in scans:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(2_000_000)  # And the host gets ahead of the maps.
                results.append(model(x))
        torch.cuda.synchronize()
        for actual, x in zip(results, scans, strict=True):
            assert_all_close(actual, plain(x), 1e-12)
    assert len(replays) == len(scans)


@pytest.mark.gpu
def test_a_graph_reports_what_it_cannot_hold():
    model = accelerate(detector_backbone(spconv).cuda().double().eval(), max_rows=1000)
    with torch.no_grad():
        x = scan(900, 5, "cuda")
        first = model(x).features
        with pytest.raises(ValueError, match="1001 rows, but max_rows is 1000"):
            model(scan(1001, 5, "cuda"))
        bad = scan(500, 5, "cuda")
        bad.indices[7, 2] = -1
        with pytest.raises(ValueError, match="row 7 of indices"):
            model(bad)
        assert_all_close([model(x).features, model(x).features], [first, first], 1e-12)
    assert model.train()(scan(1001, 5, "cuda")).features.requires_grad


class Head(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.unit, self.finish = Unit(spconv, spconv.SparseConv3d(4, 8, 3, 2), 8), finish

    def forward(self, x):
        return self.finish(x, self.unit(x))


@pytest.mark.gpu
def test_a_graph_returns_tensors_of_the_right_length(replays):
    plain = Head(lambda x, y: {"rows": (x.features * 2, y.features), "dense": y.dense()})
    model = accelerate(copy.deepcopy(plain.cuda().double().eval()), max_rows=1000)
    for rows in (900, 300):
        with torch.no_grad():
            actual, expected = model(x := scan(rows, 4, "cuda")), plain(x)
        assert_all_close(
            [*actual["rows"], actual["dense"]], [*expected["rows"], expected["dense"]], 1e-12
        )
    assert len(replays) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [500, 1000])
def test_a_graph_refuses_a_model_that_mixes_rows(rows):
    model = Head(lambda x, y: x.features.square().mean(0)).cuda().double().eval()
    with torch.no_grad(), pytest.raises(ValueError, match="gives another result"):
        accelerate(model, max_rows=1000)(scan(rows, 4, "cuda"))


@pytest.mark.gpu
def test_a_graph_tells_levels_of_one_size_apart(replays):
    plain = Head(lambda x, y: (x.features, y.features))
    plain.unit = Unit(spconv, spconv.SparseConv3d(4, 8, 2, 2), 8)
    model = accelerate(copy.deepcopy(plain.cuda().double().eval()), max_rows=1000)
    for spread in (4, 1):  # At first no two cells merge.
        with torch.no_grad():
            assert_all_close(model(x := scan(1000, 4, "cuda", spread=spread)), plain(x), 1e-12)
    assert len(replays) == 2


@pytest.mark.gpu
def test_a_graph_follows_attributes_and_refuses_other_results():
    model = Head(lambda x, y: y.features).cuda().double().eval()
    accelerate(model, max_rows=1000)
    with torch.no_grad():
        first = model(x := scan(500, 4, "cuda"))
        model.finish = lambda x, y: -y.features
        assert_all_close([model(x), model(x)], [-first, -first], 1e-12)
        model.finish = lambda x, y: types.SimpleNamespace(features=y.features)
        with pytest.raises(TypeError, match="returns a SimpleNamespace"):
            model(x)
