"""Sparse networks after `accelerate`, against the plain ones."""

import copy

import pytest
import torch
from comparison import as_if_trained, penalty_gradients, with_gradients
from conv_oracle import assert_all_close
from processes import in_processes
from sparse_models import NETWORKS, BasicBlock, counted_calls, scan
from torch import nn

from hotlayers import accelerate, spconv
from hotlayers._cli.workloads.networks import detector_backbone


@pytest.mark.parametrize("training", [False, True])
def test_a_gradient_penalty_is_the_same(device, training):
    plain = as_if_trained(NETWORKS["block"][0]()).to(device, torch.float64).train(training)
    model, x = accelerate(copy.deepcopy(plain)), scan(60, 8, device)
    x.features.requires_grad_()
    ours, theirs = (
        [*penalty_gradients([m(x).features], [x.features, *m.parameters()]), *m.buffers()]
        for m in (model, plain)
    )
    assert_all_close(ours, theirs, 1e-9)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_gives_the_same(device, name):
    make, channels = NETWORKS[name]
    plain = as_if_trained(make()).to(device, torch.float64)
    lines, x = [], scan(150, channels, device, spread=3)
    model = accelerate(copy.deepcopy(plain), report=lines.append)
    assert all("fused" in line for line in lines)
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
    with torch.no_grad(), counted_calls() as calls:
        actual = model(x)
    assert not {"aten::batch_norm", "aten::relu", "aten::cat", "sparse_conv"} & calls.keys()
    assert calls["sparse_network"] == {"detector": 5, "unet": 9, "block": 1}[name]
    assert calls["find_pyramid_sites"] == calls["build_pyramid_maps"] == 1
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


def train_a_share(rank, block, scans):
    block = accelerate(nn.SyncBatchNorm.convert_sync_batchnorm(block))
    output = block(scans[rank]).features
    gradients = torch.autograd.grad(output.square().sum(), [*block.parameters()])
    for each in gradients:
        torch.distributed.all_reduce(each)
    return [*gradients, *block.buffers()]


class Shortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = spconv.SubMConv3d(8, 8, 3, bias=False), nn.BatchNorm1d(8)

    def forward(self, x):
        return x.replace_feature((self.bn(self.conv(x).features) + x.features).relu())


@pytest.mark.parametrize("has_empty_share", [False, True])
def test_two_processes_equal_one(has_empty_share):
    block, x = as_if_trained(Shortcut()).double(), scan(900, 8, "cpu")
    is_first = x.indices[:, 0] < (0 if has_empty_share else 1)
    scans = [x.select_by_index(is_first), x.select_by_index(~is_first)]
    first, _ = in_processes(train_a_share, block, scans)
    gradients = torch.autograd.grad(block(x).features.square().sum(), [*block.parameters()])
    assert_all_close(first, [*gradients, *block.buffers()], 1e-10)


def add_if_alike(pair):
    return pair[0] + pair[1] if len(pair[0].indices) == len(pair[1].indices) else pair[0]


def test_sparse_tensors_in_a_tuple_reach_code_that_cannot_be_traced():
    class Block(BasicBlock):
        def forward(self, x):
            return add_if_alike((self.bn2(self.conv2(x)), x))

    plain, x = Block(8).double(), scan(50, 8, "cpu")
    assert_all_close([accelerate(copy.deepcopy(plain))(x).features], [plain(x).features], 1e-12)
