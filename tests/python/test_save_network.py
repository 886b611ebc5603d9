"""`save_network`: what C++ computes from the file, and what is refused."""

import dataclasses

import pytest
import torch
from comparison import as_if_trained, error
from network_runtime import run_network
from sparse_models import NETWORKS, SHAPE, BasicBlock, Head, scan
from torch import nn

import hotlayers
from hotlayers import spconv
from hotlayers._cli.workloads.clients import DictDetector, KeylessEncoder, PointSegmenter
from hotlayers._cli.workloads.reference import TOLERANCE


@pytest.fixture
def path(tmp_path):
    return tmp_path / "network.safetensors"


def trained(model, device="cpu", dtype=torch.float64):
    return as_if_trained(model).to(device, dtype).eval()


def assert_same(ran, name, expected, tolerance=1e-11):
    if isinstance(expected, spconv.SparseConvTensor):
        assert torch.equal(ran.indices[name], expected.indices)
        expected = expected.features
    assert ran.results[name].dtype == expected.dtype
    assert expected.any()
    assert error(ran.results[name].reshape(expected.shape), expected) < tolerance


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("name", ["detector", "unet"])
def test_a_saved_network_gives_the_models_result_on_another_scan(device, path, name, accelerated):
    make, channels = NETWORKS[name]
    model = trained(make(), device)
    if accelerated:
        model = hotlayers.accelerate(model)
    hotlayers.save_network(model, (scan(3, channels, device),), path)
    x = scan(60, channels, device)
    assert_same(run_network(path, x.features, x.indices), "output", model(x))


@pytest.mark.parametrize("saved", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_any_floating_type_runs_weights_of_any_other(device, path, saved, dtype, no_tf32):
    model = trained(spconv.SparseSequential(BasicBlock(8), spconv.ToDense()), device, saved)
    hotlayers.save_network(model, (scan(3, 8, device, saved),), path)
    x = scan(200, 8, device, dtype)
    ran = run_network(path, x.features, x.indices)
    assert_same(ran, "output", model.to(dtype)(x), 4 * TOLERANCE[dtype])


def test_each_stage_of_a_dict_detector_is_a_result(path):
    model, x = trained(DictDetector(spconv, SHAPE)), scan(80, 5, "cpu")
    batch = {"features": x.features, "coords": x.indices.float(), "size": 2}
    hotlayers.save_network(model, (batch,), path)
    assert batch.keys() == {"features", "coords", "size"}
    ran = run_network(path, x.features, x.indices)
    assert len(ran.results) == 6
    for place, stage in enumerate(model(batch)["stages"]):
        assert_same(ran, f"stages.{place}", stage)
    assert_same(ran, "encoded", batch["encoded"])


def test_a_keyless_encoder_gives_its_dense_tensor(path):
    model, x = trained(KeylessEncoder(spconv, SHAPE)), scan(80, 5, "cpu")
    hotlayers.save_network(model, (x.features, x.indices, 2), path)
    ran = run_network(path, x.features, x.indices)
    assert ran.results["output"].shape == (2, 128, 2, 6, 6)
    assert_same(ran, "output", model(x.features, x.indices, 2))


def test_a_segmenter_runs_on_another_grid_and_batch(path):
    def points(x, size):
        cells = {"sample": x.indices[:, 0], "cells": x.indices[:, 1:]}
        return {"features": x.features, "size": size, **cells}

    model, x = trained(PointSegmenter(spconv, [])), scan(40, 4, "cpu", spread=4)
    hotlayers.save_network(model, (points(scan(3, 4, "cpu"), 2),), path)
    x.indices[0, 0] = 2
    ran = run_network(path, x.features, x.indices, grids=(3, 140, 140, 140))
    assert_same(ran, "output", model(points(x, 3)))


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = spconv.SparseBatchNorm(4)
        self.grouped = spconv.SubMConv3d(4, 6, (1, 3, 3), dilation=2, groups=2)
        self.largest = spconv.SparseMaxPool3d(3, 2, 1, indice_key="pool")
        self.average = spconv.SparseAvgPool3d(3, 2, 1)
        self.back = spconv.SparseInverseConv3d(6, 6, 3, "pool")
        self.spread = spconv.SparseConvTranspose3d(6, 2, 2, 2)
        self.dropout = nn.Dropout()

    def forward(self, x):
        x = self.grouped(self.norm(x))
        largest = self.largest(x)
        features = self.dropout(self.back(largest).features).clone()
        features += x.features
        twice = x.replace_feature(torch.relu_(features + features))
        return twice, self.average(x).dense(False), {"spread": self.spread(largest)}


def test_every_kind_of_node_is_saved(device, path):
    model, x = trained(Assorted(), device), scan(90, 4, device)
    hotlayers.save_network(model, (x,), path)
    ran, (twice, dense, rest) = run_network(path, x.features, x.indices), model(x)
    for name, expected in {"0": twice, "1": dense, "2.spread": rest["spread"]}.items():
        assert_same(ran, name, expected)


def test_one_dense_tensor_may_have_two_names(device, path):
    model, x = trained(Head(lambda x, y: [y.dense()] * 2), device), scan(90, 4, device)
    hotlayers.save_network(model, (x,), path)
    ran = run_network(path, x.features, x.indices)
    for name in "01":
        assert_same(ran, name, model(x)[0])


def test_too_many_rows_and_a_bad_coordinate_are_reported(device, path):
    model, x = trained(Head(lambda x, y: y), device), scan(90, 4, device)
    hotlayers.save_network(model, (x,), path)
    rows = len(model(x).features)
    assert run_network(path, x.features, x.indices, rows).statuses[1, :2].tolist() == [rows, rows]
    kept, needed = run_network(path, x.features, x.indices, 10).statuses[1, :2].tolist()
    assert kept == 10
    assert needed > 10 if device.type == "cuda" else needed == rows  # A GPU only estimates it.
    x.indices[7, 2] = -1
    assert run_network(path, x.features, x.indices).statuses[0, 2] == 7


def test_a_call_that_does_not_fit_the_file_is_refused(path):
    x = scan(9, 4, "cpu")
    hotlayers.save_network(trained(Head(lambda x, y: y)), (x,), path)
    with pytest.raises(ValueError, match=r"features has shape \[9, 3\], expected \[any, 4\]"):
        run_network(path, x.features[:, :3], x.indices)
    with pytest.raises(ValueError, match="max_rows is 0, expected the most rows"):
        run_network(path, x.features, x.indices, 0)


def _assigned(x, y):
    y.features[0] = 0
    return y


def _replaced_data(x, y):
    y.features.data = torch.ones(y.features.shape, dtype=y.features.dtype)
    return y


def _edited_indices(x, y):
    y.indices.data[:, 1] = 0
    return y.dense()


def _shifted(x, y):
    return spconv.SparseConvTensor(y.features, y.indices.flip(0), y.spatial_shape, 2).dense()


REFUSED = {
    "activation": (lambda x, y: y.features.sigmoid(), "cannot hold Head: it calls sigmoid"),
    "constant": (lambda x, y: y.features + 1, "it calls add"),
    "scaled add": (lambda x, y: torch.add(y.features, y.features, alpha=2), "it calls add"),
    "rows joined": (lambda x, y: torch.cat([y.features, y.features]), "it calls cat"),
    "after dense": (lambda x, y: y.dense().relu(), "it calls relu"),
    "columns": (lambda x, y: y.features[:, :2], "it calls __getitem__"),
    "values read": (lambda x, y: y.features.numpy() is not None and y, "it calls numpy"),
    "assignment": (_assigned, "it calls __setitem__"),
    "indices": (_shifted, "own code has changed the indices"),
    "indices' data": (_edited_indices, "own code has changed the indices"),
    "features' data": (_replaced_data, "changed in place"),
    "a cast constant": (
        lambda x, y: y.features + y.indices[:, :1].repeat(1, 8).type_as(y.features),
        "it calls add",
    ),
    "constant result": (
        lambda x, y: (y, y.replace_feature(y.indices.double())),
        "result '1': it reads rows that do not come",
    ),
    "nothing sparse": (lambda x, y: x.features, "returns nothing that a sparse layer"),
    "global pool": (lambda x, y: spconv.SparseGlobalMaxPool()(y), "cannot hold Head"),
}


@pytest.mark.parametrize(("finish", "message"), REFUSED.values(), ids=REFUSED)
def test_a_step_with_no_node_is_refused_and_nothing_is_written(path, finish, message):
    path.write_text("earlier")
    with pytest.raises(ValueError, match=message):
        hotlayers.save_network(trained(Head(finish)), (scan(9, 4, "cpu"),), path)
    assert path.read_text() == "earlier"


class Around(nn.Module):
    """Any code around one layer that keeps its sites, and one that moves them."""

    def __init__(self, forward):
        super().__init__()
        self.same, self.body = spconv.SubMConv3d(4, 4, 3), forward
        self.down = spconv.SparseConv3d(4, 4, 1, 1, padding=1)

    def forward(self, x, other):
        return self.body(self, x, other)


def _edited_through_a_view(layers, x, other):
    x.features[:, 0].clamp_(max=99)  # It changes nothing in this sample.
    return layers.same(x)


def _edited_unseen(layers, x, other):
    x.features.data.mul_(2)
    return layers.same(x)


def _edited_in_inference_mode(layers, x, other):
    with torch.inference_mode():
        features = x.features.clone()
        features[:, 3].div_(255)
        return layers.same(x.replace_feature(features))


def _normalized_by_an_argument(layers, x, other):
    return nn.functional.batch_norm(layers.same(x).features, other[0], other[1].abs())


AROUND = {
    "view": (_edited_through_a_view, "changed in place, through a view"),
    "data": (_edited_unseen, "changed in place"),
    "inference mode": (_edited_in_inference_mode, "changed in place"),
    "parameters": (_normalized_by_an_argument, "Around: it calls batch_norm"),
    "constant rows": (
        lambda layers, x, other: layers.same(x.replace_feature(torch.ones(9, 4).to(x.features))),
        "rows that do not come from the model's arguments",
    ),
    "second input": (
        lambda layers, x, other: layers.same(x).features + other,
        "argument 1: it is a second input, beside argument 0",
    ),
    "other sites": (
        lambda layers, x, other: layers.down(x).features + x.features,
        "rows that lie on different sites",
    ),
}


@pytest.mark.parametrize(("forward", "message"), AROUND.values(), ids=AROUND)
def test_rows_that_a_plan_cannot_follow_are_refused(path, forward, message):
    args = scan(9, 4, "cpu"), torch.randn(9, 4).double()
    with pytest.raises(ValueError, match=message):
        hotlayers.save_network(trained(Around(forward)), args, path)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_sample_that_leaves_a_level_empty_is_refused(path, rows):
    """A SparseSequential then skips its norm and its ReLU."""
    indices = torch.tensor([[0, 11, 11, 11]])[:rows].int()
    x = spconv.SparseConvTensor(torch.ones(rows, 4).double(), indices, [12] * 3, 1)
    with pytest.raises(ValueError, match=r"'unit.layers.0' .* has no rows in this call"):
        hotlayers.save_network(trained(Head(lambda x, y: y)), (x,), path)


def test_a_decoder_without_its_encoder_is_refused(path):
    y = spconv.SparseConv3d(4, 4, 3, 2, indice_key="a").double()(scan(20, 4, "cpu"))
    with pytest.raises(ValueError, match="returns to the sites of a layer that ran before"):
        hotlayers.save_network(spconv.SparseInverseConv3d(4, 4, 3, "a").double(), (y,), path)


@dataclasses.dataclass(slots=True)
class Encoded:
    rows: torch.Tensor


def test_a_compiled_model_may_cast_its_constants_and_return_a_dataclass(path):
    def finish(x, y):
        mean, variance = (torch.full((8,), each).to(y.features) for each in (0.5, 2.0))
        return Encoded(nn.functional.batch_norm(y.features, mean, variance))

    model, x = trained(Head(finish)), scan(30, 4, "cpu")
    hotlayers.save_network(torch.compile(model, backend="eager"), (x,), path)
    assert_same(run_network(path, x.features, x.indices), "rows", model(x).rows)


def test_a_weight_that_is_an_argument_is_refused(path):
    def forward(layers, x, weight):
        return torch.func.functional_call(layers.same, {"weight": weight}, (x,))

    args = scan(9, 4, "cpu"), torch.randn(4, 3, 3, 3, 4).double()
    with pytest.raises(ValueError, match=r"'same' .*: its parameters depend on the model's"):
        hotlayers.save_network(trained(Around(forward)), args, path)


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    "layer",
    [nn.GELU(), nn.LayerNorm(4), nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=False)],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_with_no_node_is_refused_by_name(path, layer, place):
    layers = [spconv.SubMConv3d(4, 4, 3), spconv.SubMConv3d(4, 4, 3)]
    layers.insert(place, layer)
    model = spconv.SparseSequential(*layers).double().eval()
    with pytest.raises(ValueError, match=rf"cannot hold .*'{place}' \({type(layer).__name__}\)"):
        hotlayers.save_network(model, (scan(9, 4, "cpu"),), path)


def test_a_model_in_training_is_refused_and_keeps_its_statistics(path):
    model = Head(lambda x, y: y).double()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"'unit.layers.1' \(BatchNorm1d\).*model.eval\(\)"):
        hotlayers.save_network(model, (scan(9, 4, "cpu"),), path)
    torch.testing.assert_close(model.state_dict(), before)
