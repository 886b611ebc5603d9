"""Bad input gets a message that names the cause, and the next call works."""

import pytest
import torch
from sparse_oracle import assert_matches_dense, random_input

from hotlayers import spconv
from hotlayers.functional import sparse_conv


@pytest.mark.parametrize(
    "bad", [[0, -1, 0, 0], [0, 0, 0, 8], [2, 0, 0, 0], [-1, 0, 0, 0], [0, 2**32, 0, 0]]
)
@pytest.mark.parametrize(
    ("make", "kernel"), [(spconv.SubMConv3d, 3), (spconv.SubMConv3d, 1), (spconv.SparseConv3d, 3)]
)
def test_a_bad_coordinate_names_its_row(device, bad, make, kernel):
    layer, x = make(4, 4, kernel).to(device), random_input([8, 8, 8], 200, 4, device)
    indices = x.indices.long()
    indices[[77, 150]] = indices.new_tensor(bad)
    with pytest.raises(ValueError, match=rf"row 77 of indices is \[{bad[0]}, {bad[1]}, "):
        layer(spconv.SparseConvTensor(x.features, indices, [8, 8, 8], 2))
    assert_matches_dense(layer, x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"features": x.features[:, :3]}, "features has 3 channels, expected .* 4"),
        (lambda x: {"features": x.features[1:]}, r"features has shape \[9, 4\], expected \[10, "),
        (lambda x: {"features": x.features.half()}, "weight is torch.float32, .* torch.float16"),
        (lambda x: {"indices": x.indices.float()}, "indices is float32, expected int32 or int64"),
        (lambda x: {"indices": x.indices.short()}, "indices is of type Short"),
        (
            lambda x: {"indices": x.indices[:, 1:]},
            r"indices has shape \[10, 3\], expected \[rows, 4",
        ),
        (lambda x: {"spatial_shape": [8, 8]}, r"spatial_shape is \[8, 8\], expected 3 axes"),
        (lambda x: {"spatial_shape": [8, 0, 8]}, r"spatial_shape is \[8, 0, 8\], expected values"),
        (lambda x: {"spatial_shape": [2**30] * 3}, r"2\^63 or more"),
        (lambda x: {"batch_size": -1}, "batch_size is -1"),
        (lambda x: {"voxel_num": torch.ones(1)}, "voxel_num must be one int32"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_bad_tensors(device, change, message, mode):
    x = random_input([8, 8, 8], 10, 4, device)
    for name, value in change(x).items():
        setattr(x, name, value)
    with pytest.raises(ValueError, match=message), mode():
        spconv.SubMConv3d(4, 4, 3).to(device)(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spconv.SubMConv3d(4, 4, 2), "expected odd sizes"),
        (lambda: spconv.SubMConv3d(4, 4, (3, 3)), "kernel_size is .* expected one value or 3"),
        (lambda: spconv.SubMConv3d(4, 4, 3.0), "kernel_size is 3.0, expected integers"),
        (lambda: spconv.SubMConv3d(4, 4, 3, groups=3), "groups is 3, expected a divisor"),
        (lambda: spconv.SubMConv3d(4, 1, 41), "expected a volume of at most 65536"),
        (lambda: spconv.SparseConv3d(4, 4, 3, 0), r"stride is \[0, 0, 0\]"),
        (lambda: spconv.SparseConv3d(4, 4, 3, padding=-1), r"padding is \[-1, -1, -1\]"),
        (lambda: spconv.SparseConv3d(4, 4, 9), "kernel spans 9 cells on axis 0"),
    ],
)
def test_bad_layers(make, message):
    with pytest.raises(ValueError, match=message):
        make()(random_input([8, 8, 8], 10, 4, "cpu"))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda: [spconv.SubMConv3d(4, 4, 5, indice_key="a")], r"kernel \(3, 3, 3\).* \(5, 5, 5\)"),
        (lambda: [spconv.SubMConv3d(4, 4, 3, dilation=2, indice_key="a")], r"dilation \(2, 2, 2\)"),
        (lambda: [spconv.SparseConv3d(4, 4, 3, indice_key="a")], "this layer has a regular"),
        (
            lambda: [spconv.SparseConv3d(4, 4, 2, 2), spconv.SubMConv3d(4, 4, 3, indice_key="a")],
            r"is for 50 rows in \[8, 8, 8\], but the input has",
        ),
    ],
)
def test_one_key_on_unlike_layers(second, message):
    network = spconv.SparseSequential(spconv.SubMConv3d(4, 4, 3, indice_key="a"), *second())
    with pytest.raises(ValueError, match=f"indice_key 'a' .*{message}"):
        network(random_input([8, 8, 8], 50, 4, "cpu"))


def test_a_dense_tensor_is_refused():
    with pytest.raises(TypeError, match="input is a Tensor, expected a SparseConvTensor"):
        spconv.SubMConv2d(4, 4, 3)(torch.ones(1, 4, 8, 8))


@pytest.mark.parametrize(("name", "value"), [("indices", [[0, 0, 0]]), ("voxel_num", 5)])
def test_what_must_be_a_tensor(name, value):
    x = random_input([8, 8], 1, 4, "cpu")
    setattr(x, name, value)
    with pytest.raises(TypeError, match=f"{name} is a .* expected a tensor"):
        spconv.SubMConv2d(4, 4, 3)(x)


def test_a_layer_left_on_the_meta_device():
    with pytest.raises(ValueError, match=r"on ..cpu., .meta.., expected one device"):
        spconv.SubMConv2d(4, 4, 3, device="meta")(random_input([8, 8], 5, 4, "cpu"))


def test_bad_functional_arguments():
    dense, weight = torch.ones(1, 4, 4, 2), torch.ones(3, 3, 2, 5)
    x = dense.to_sparse(3)
    outside = torch.sparse_coo_tensor(
        [[0, 0], [1, 0], [0, 4]], torch.ones(2, 2), dense.shape, check_invariants=False
    )
    for call, message in [
        (lambda: sparse_conv(dense, weight), "expected torch.sparse_coo"),
        (lambda: sparse_conv(dense.to_sparse(), weight), "4 sparse and 0 dense"),
        (lambda: sparse_conv(x, weight[0]), "expected 4 dimensions"),
        (lambda: sparse_conv(x, weight, torch.ones(4)), r"bias\) has shape \[4\], expected \[5\]"),
        (lambda: sparse_conv(x, weight, stride=2, submanifold=True), "expected 1 for a subman"),
        (lambda: sparse_conv(outside, weight), r"row 1 of indices is \[0, 0, 4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
def test_mixed_devices():
    x = random_input([8, 8, 8], 10, 4, "cuda")
    with pytest.raises(ValueError, match="weight is on cpu, expected cuda:0"):
        spconv.SubMConv3d(4, 4, 3)(x)
    x.indices = x.indices.cpu()
    with pytest.raises(ValueError, match="is on cpu, expected cuda:0"):
        spconv.SubMConv3d(4, 4, 3).cuda()(x)
