"""Sparse layers among the rest of PyTorch: shared maps, copies, streams, graphs and flags."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from sparse_oracle import assert_close, assert_matches_dense, dense_conv, random_input

import hotlayers
from hotlayers import spconv
from hotlayers._cli.workloads.networks import SegmentationUNet, detector_backbone

SHAPE = [41, 24, 24]


def detector(device):
    return detector_backbone(spconv).to(device).eval().requires_grad_(False)


def padded(x, capacity, **options):
    """The same tensor with fixed shapes, and garbage past its rows."""
    spare = (0, 0, 0, capacity - len(x.indices))
    features, indices = F.pad(x.features, spare, value=torch.nan), F.pad(x.indices, spare, value=-9)
    count = indices.new_tensor([len(x.indices)])
    return spconv.SparseConvTensor(
        features, indices, x.spatial_shape, 2, voxel_num=count, **options
    )


def assert_same_rows(fixed, eager):
    fixed.check()
    rows = int(fixed.voxel_num)
    assert torch.equal(fixed.indices[:rows], eager.indices)
    assert_close(fixed.features[:rows], eager.features)


def test_layers_that_share_a_key_share_a_map(device):
    first, second = (spconv.SubMConv3d(4, 4, 3, indice_key="a").to(device) for _ in range(2))
    x = random_input([8, 8, 8], 200, 4, device)
    y = first(x)
    assert assert_matches_dense(second, y).indice_dict["a"] is y.indice_dict["a"]
    assert x.indice_dict == {}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_indices_edited_in_place_are_noticed(device, mode):
    down, layer = spconv.SparseConv3d(4, 4, 2, 2).to(device), spconv.SubMConv3d(4, 4, 3).to(device)
    with mode():
        y = down(random_input([8, 8, 8], 200, 4, device))
        y.indices[:, 1] = 3 - y.indices[:, 1]
        assert_matches_dense(layer, y)
        y = layer(random_input([8, 8, 8], 200, 4, device))
        y.indices[3, 1] = 8
        with pytest.raises(ValueError, match="row 3"):
            layer(y)


def test_pickle_and_deepcopy(device):
    network, x = detector(device), random_input(SHAPE, 300, 5, device)
    y = network(x)
    for duplicate in copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)):
        assert torch.equal(duplicate(network)(duplicate(x)).features, y.features)
        assert torch.equal(duplicate(y).features, y.features)


def test_threads_on_their_own_streams(device):
    network = detector(device)
    inputs = [random_input(SHAPE, 500 * rows, 5, device) for rows in (1, 2, 3, 4)]
    expected = [network(x).features.cpu() for x in inputs]
    module = torch.get_device_module(device)

    def run(x):
        with module.stream(module.Stream()):
            return network(x).features.cpu()

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, inputs), expected))


def test_fixed_shapes_give_the_eager_result(device):
    network, x = detector(device), random_input(SHAPE, 400, 5, device)
    assert_same_rows(network(padded(x, 600, max_rows=3000)), network(x))
    assert_same_rows(network(padded(x, 600)), network(x))


@pytest.mark.parametrize("make", [detector_backbone, lambda sp: SegmentationUNet(sp, cin=5)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fixed_shapes_report_problems_on_check(device, make, mode):
    network, x = make(spconv).to(device).eval(), random_input(SHAPE, 40, 5, device)
    with mode():
        y = network(static := padded(x, 600, max_rows=20))
        static.indices[:40] = x.indices  # As before a graph's replay.
    with pytest.raises(ValueError, match="max_rows is 20, but a layer needs"):
        y.check()
    x.indices[7, 1] = 41
    with mode(), pytest.raises(ValueError, match="row 7 of indices"):
        network(padded(x, 600)).check()
    with pytest.raises(ValueError, match="row 7 of indices"):
        padded(x, 600).check()


def test_the_operator_passes_opcheck(device):
    layer, x = (
        spconv.SubMConv3d(4, 6, 3, indice_key="a").to(device),
        random_input([8, 8, 8], 50, 4, device),
    )
    storage = layer(x).indice_dict["a"].storage
    args = (x.features, layer.weight.detach(), 1, layer.bias.detach(), storage, 50, 1, 0)
    results = torch.library.opcheck(torch.ops.hotlayers.sparse_conv.default, args)
    assert set(results.values()) == {"SUCCESS"}


def test_torch_compile_gives_the_eager_result(device):
    layers = (spconv.SubMConv3d(4, 4, 3), torch.nn.ReLU(), spconv.SparseConv3d(4, 4, 2, 2))
    network = spconv.SparseSequential(*layers, spconv.SparseMaxPool3d(2), spconv.ToDense()).to(
        device
    )
    compiled = torch.compile(network, backend="aot_eager")
    for rows in 50, 70:
        x = random_input([8, 8, 8], rows, 4, device)
        results = [each(x) for each in (compiled, network)]
        gradients = [torch.autograd.grad(y.sum(), layers[0].weight)[0] for y in results]
        assert torch.equal(*results)
        assert torch.equal(*gradients)
        with torch.no_grad():
            assert torch.equal(compiled(x), results[1])


@torch.no_grad()
def test_inference_follows_autocast(device):
    layer, x = spconv.SubMConv3d(4, 4, 3).to(device), random_input([8, 8, 8], 50, 4, device)
    with torch.autocast(device.type, torch.bfloat16):
        assert layer(x).features.dtype is torch.bfloat16


@torch.no_grad()
def test_inference_keeps_a_subclass_of_tensor():
    class Tagged(torch.Tensor):
        pass

    x = random_input([8, 8, 8], 50, 4, "cpu")
    y = spconv.SubMConv3d(4, 4, 3)(x.replace_feature(x.features.as_subclass(Tagged)))
    assert type(y.features) is Tagged


@pytest.mark.gpu
def test_a_captured_network_replays_on_other_scans():
    network = detector("cuda")
    static = padded(random_input(SHAPE, 400, 5, "cuda"), 2000, max_rows=8000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = network(static)
    for rows in 1500, 30, 2000:
        x = random_input(SHAPE, rows, 5, "cuda")
        static.features[:rows], static.indices[:rows] = x.features, x.indices
        static.voxel_num.fill_(rows)
        graph.replay()
        assert_same_rows(output, network(x))


@pytest.mark.gpu
def test_tf32_follows_the_matmul_flag(monkeypatch):
    layer, x = spconv.SubMConv3d(32, 32, 3).cuda(), random_input([8, 8, 8], 500, 32, "cuda")
    exact = assert_matches_dense(layer, x).features
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert not torch.equal(layer(x).features, exact)
    assert_close(layer(x).features, dense_conv(layer, x)[1], torch.float16)


@pytest.mark.gpu
def test_the_autotuner_times_each_kind_of_problem_once(monkeypatch, capfd):
    monkeypatch.setattr(hotlayers.settings, "autotune", True)
    monkeypatch.setenv("HOTLAYERS_LOG_TUNING", "1")
    layer = spconv.SubMConv3d(48, 40, 3).cuda().half()
    # Each has a forward pass and two gradients.
    for rows, kinds in (700, 3), (600, 0), (100, 3):
        x = random_input([8, 8, 8], rows, 48, "cuda", torch.half)
        x.features.requires_grad_()
        assert_matches_dense(layer, x)
        assert capfd.readouterr().err.count("the rules' choice") == kinds


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "channels"), [(7_342_720, 192), (17_000_000, 256)])
@pytest.mark.parametrize("portable", [False, True])
def test_the_last_of_very_many_rows(monkeypatch, rows, channels, portable):
    if torch.cuda.mem_get_info()[1] < 5 * rows * channels * 2:
        pytest.skip("the GPU is too small")
    monkeypatch.setattr(hotlayers.settings, "portable", portable)
    row = torch.arange(rows, device="cuda", dtype=torch.int32)
    indices = torch.stack([row // 64, row // 8 % 8, row % 8], 1)
    features = torch.randn(rows, channels, device="cuda", dtype=torch.half)
    layer = spconv.SubMConv2d(channels, channels, 3).cuda().half()
    with torch.no_grad():
        y = layer(spconv.SparseConvTensor(features, indices, [8, 8], rows // 64))
    last_sample = spconv.SparseConvTensor(features[-64:], indices[:64], [8, 8], 1)
    assert_close(y.features[-64:], dense_conv(layer, last_sample)[1])
