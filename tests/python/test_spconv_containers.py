"""The sparse tensor's methods, and the modules that hold or merge others."""

import copy
import pickle

import pytest
import torch
from sparse_oracle import assert_close, random_input, to_grid
from torch import nn

from hotlayers import spconv
from hotlayers.spconv.functional import sparse_add


def test_row_arithmetic(device):
    x = random_input([4, 5], 12, 3, device)
    before = x.features.clone()
    for doubled in (x + x, x + x.features, x.features + x, sum([x, x])):
        assert torch.equal(doubled.features, 2 * before)
    y = x.shadow_copy()
    y += x.minus()
    assert not y.features.any()
    assert torch.equal(x.features, before)
    assert x.spatial_size == 20


def test_selecting_rows_leaves_the_maps_behind(device):
    layer = spconv.SubMConv2d(3, 3, 3, indice_key="a").to(device)
    x = layer(random_input([4, 5], 20, 3, device))
    mask = x.indices[:, 1] > 1
    for choice in (mask, mask.nonzero()[:, 0]):
        y = x.select_by_index(choice)
        assert y.find_indice_pair("a") is None
        fresh = spconv.SparseConvTensor(x.features[mask], x.indices[mask], [4, 5], 2)
        assert torch.equal(layer(y).features, layer(fresh).features)
    assert x.find_indice_pair("a") is not None
    assert x.find_indice_pair(None) is None


def test_dense_round_trip(device):
    x = random_input([4, 5, 3], 30, 3, device)
    assert_close(spconv.ToDense()(spconv.RemoveGrid()(x)), to_grid(x.features, x))
    y = spconv.SparseConvTensor.from_dense(x.dense(channels_first=False))
    assert y.indices.tolist() == sorted(x.indices.tolist())
    assert torch.equal(y.dense(), x.dense())


def test_tensor_survives_copying():
    layer = spconv.SubMConv2d(3, 3, 3, indice_key="a").requires_grad_(False)
    x = layer(random_input([4, 5], 20, 3, "cpu"))
    for other in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert torch.equal(layer(other).features, layer(x).features)


@pytest.mark.parametrize(
    ("sparse", "dense"),
    [
        (spconv.SparseBatchNorm(3), nn.BatchNorm1d(3)),
        (spconv.SparseSyncBatchNorm(3), nn.BatchNorm1d(3)),
        (spconv.SparseReLU(), nn.ReLU()),
        (spconv.SparseIdentity(), nn.Identity()),
        (spconv.Identity(), nn.Identity()),
    ],
)
def test_dense_modules_take_either_tensor(sparse, dense):
    x = random_input([4, 5], 12, 3, "cpu")
    assert sparse.state_dict().keys() == dense.state_dict().keys()
    for features in (
        sparse(x).features,
        sparse(x.features),
        spconv.SparseSequential(sparse)(x).features,
    ):
        assert torch.equal(features, dense(x.features))


def test_names_are_assigned():
    network = spconv.SparseSequential(block=spconv.SparseSequential(spconv.SubMConv2d(1, 1, 3)))
    spconv.assign_name_for_sparse_modules(network)
    assert network.block[0]._sparse_unique_name == "block.0"


def test_tables_branch_and_merge(device):
    layer = spconv.SubMConv2d(3, 3, 3).to(device)
    branches = spconv.ConcatTable().add(layer).add(spconv.Identity()).add(layer)
    x = random_input([4, 5], 20, 3, device)
    a, b = layer(x).features, x.features
    joined = spconv.SparseSequential(branches, spconv.JoinTable())(x)
    assert torch.equal(joined.features, torch.cat([a, b, a], 1))
    for add in (spconv.AddTable(), spconv.AddTableMisaligned()):
        assert_close(add(branches(x)).dense(), to_grid(a + b + a, x))


def test_tables_refuse_unlike_tensors():
    x = random_input([4, 5], 20, 3, "cpu")
    for table in (spconv.AddTable(), spconv.JoinTable()):
        for unlike in ([], [x, random_input([4, 5], 19, 3, "cpu")]):
            with pytest.raises(ValueError, match="expected tensors with the same sites"):
                table(unlike)
    with pytest.raises(ValueError, match=r"\[3, 1\] channels"):
        spconv.AddTable()([x, x.replace_feature(x.features[:, :1])])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows", [(40, 25, 60), (0, 9), (0, 0), (9,)])
def test_sparse_add(device, dtype, rows):
    operands = [random_input([4, 5, 3], count, 3, device, dtype) for count in rows]
    total = sparse_add(*operands)
    cells = {tuple(cell) for x in operands for cell in x.indices.tolist()}
    assert total.indices.tolist() == sorted(map(list, cells))
    assert total.features.dtype is dtype
    assert_close(
        to_grid(total.features, total), sum(to_grid(x.features, x) for x in operands), dtype
    )


def test_sparse_add_gradient(device):
    x, y = (random_input([3, 3], 10, 2, device, torch.float64) for _ in range(2))
    torch.autograd.gradcheck(
        lambda a, b: sparse_add(x.replace_feature(a), y.replace_feature(b)).features,
        (x.features.requires_grad_(), y.features.requires_grad_()),
    )


def test_sparse_add_keeps_maps_only_where_they_hold(device):
    x = random_input([8, 8], 30, 3, device)
    coarse = spconv.SparseConv2d(3, 3, 2, 2, indice_key="down").to(device)(x)
    part = coarse.select_by_index(torch.tensor([4, 1], device=device))
    assert "down" in sparse_add(part, coarse).indice_dict
    unsorted = spconv.SubMConv2d(3, 3, 3, indice_key="same").to(device)(x)
    assert not sparse_add(unsorted, unsorted).indice_dict


def test_sparse_add_skips_spare_rows(device):
    x = random_input([8, 8], 30, 3, device)
    used = x.select_by_index(torch.arange(20, device=device))
    x.indices[20:] = -1
    x.voxel_num = torch.tensor([20], dtype=torch.int32, device=device)
    assert torch.equal(sparse_add(x, used).dense(), 2 * used.dense())


def test_sparse_add_refuses_bad_operands():
    x = random_input([4, 5], 20, 3, "cpu")
    with pytest.raises(ValueError, match="no operand"):
        sparse_add()
    for unlike in (random_input([4, 6], 20, 3, "cpu"), random_input([4, 5], 20, 2, "cpu")):
        with pytest.raises(ValueError, match="operand 1"):
            sparse_add(x, unlike)
    x.indices[3] = torch.tensor([0, 0, 5])
    with pytest.raises(ValueError, match=r"\[0, 0, 5\]"):
        sparse_add(x, x)
