"""An accelerated model among torch's tools: copies, pickles, compilers, autocast and DDP."""

import copy
import pickle
import pickletools

import pytest
import torch
from accelerate_oracle import (
    Block,
    assert_alike,
    block_with,
    images,
    outcomes,
    residual_first,
    torch_norms_in,
)
from comparison import with_gradients
from conv_oracle import assert_all_close, random_images
from torch import nn

import hotlayers
from hotlayers import accelerate

pytestmark = pytest.mark.usefixtures("no_tf32")


def test_swapped_layers_keep_their_parameters(device):
    model = nn.ModuleList([nn.LSTM(6, 6, 2), nn.LayerNorm(6), nn.RMSNorm(6)]).to(device)
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    accelerate(model)
    for layer, name in zip(model, ["LSTM", "LayerNorm", "RMSNorm"], strict=True):
        assert isinstance(layer, getattr(hotlayers.nn, name))
        assert isinstance(layer, getattr(nn, name))
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    x = torch.randn(5, 2, 6, device=device)
    ours, theirs = (
        with_gradients([m[2](m[1](m[0](x)[0]))], m.parameters()) for m in (model, plain)
    )
    assert_all_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_has_its_own_weights(duplicate):
    plain = nn.Sequential(Block(), Block()).double()
    model = accelerate(copy.deepcopy(plain))
    other = duplicate(model)
    model[0].conv1.weight.data.zero_()
    assert isinstance(other[0], Block)
    assert list(other.state_dict()) == list(plain.state_dict())
    assert_alike(other, plain, images())
    assert torch_norms_in(other, images()) == 0


def test_pickles_name_only_what_will_stay():
    model = accelerate(nn.ModuleList([Block(), nn.LSTM(2, 2), nn.LayerNorm(2)]))
    steps = pickletools.genops(stored := pickle.dumps(model, 2))
    assert {name for _, name, _ in steps if str(name).startswith("hotlayers")} == {
        "hotlayers._accelerate LSTM",
        "hotlayers._accelerate.modules restore",
        "hotlayers.nn LayerNorm",
    }
    assert isinstance(pickle.loads(stored)[1], hotlayers.nn.LSTM)


def test_it_still_compiles_and_exports():
    model, x = accelerate(Block().double().eval()), images()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_all_close(
        [compiled(x), torch.export.export(model, (x,)).module()(x)], [model(x)] * 2, 1e-12
    )


def test_torch_func_sees_the_original_forward():
    model, x = accelerate(Block().double().eval()), images()
    expected = torch.autograd.grad(model(x).sum(), x)
    assert_all_close([torch.func.grad(lambda x: model(x).sum())(x)], expected, 1e-12)


def test_autocast_keeps_the_types(device):
    for forward in (Block.forward, residual_first):
        model = block_with(forward, device).float()
        plain, x = copy.deepcopy(model), images(device).float()
        with torch.autocast(device.type, torch.bfloat16):
            actual, expected = accelerate(model)(x), plain(x)
        assert actual.dtype == expected.dtype
        assert_all_close([actual], [expected], 2e-2)


def test_torchvisions_resnet(device):
    plain = (
        pytest.importorskip("torchvision").models.resnet50(num_classes=5).to(device, torch.float64)
    )
    model, x = copy.deepcopy(plain), random_images(3, 3, 48, 48, device=device, dtype=torch.float64)
    assert all(each.startswith("fused") for each in outcomes(model).values())
    ours, theirs = ([*with_gradients([m(x)], m.parameters()), *m.buffers()] for m in (model, plain))
    assert_all_close(ours, theirs, 1e-8)
    assert torch_norms_in(model, x) == 0


def train_in_step(rank, folder, model, x):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    wrapped = nn.parallel.DistributedDataParallel(accelerate(copy.deepcopy(model)))
    wrapped(x[rank]).square().sum().backward()
    torch.save([each.grad for each in wrapped.parameters()], f"{folder}/{rank}")
    torch.distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path):
    model = nn.Sequential(Block(), nn.LayerNorm(6)).double()
    x = torch.randn(2, 3, 8, 5, 6, dtype=torch.float64)
    torch.multiprocessing.spawn(train_in_step, (tmp_path, model, x), 2)
    loss = sum(model(share).square().sum() for share in x) / 2
    assert_all_close(
        torch.load(tmp_path / "1"), torch.autograd.grad(loss, [*model.parameters()]), 1e-10
    )
