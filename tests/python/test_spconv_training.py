import runpy
import sys
from pathlib import Path

import torch
from processes import PROCESSES, in_processes
from sparse_oracle import assert_close, random_input
from torch import nn

from hotlayers import spconv


def make_network():
    torch.manual_seed(0)
    return spconv.SparseSequential(
        spconv.SubMConv3d(3, 8, 3, indice_key="same"),
        nn.Tanh(),
        spconv.SparseConv3d(8, 8, 2, 2, indice_key="down"),
        nn.Tanh(),
        spconv.SparseInverseConv3d(8, 8, 2, "down"),
        spconv.SubMConv3d(8, 2, 1),
    ).double()


def train(network, samples):
    """The second step gives the last sample no rows, as a sparse batch may."""
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9)
    for step in range(3):
        torch.manual_seed(step)
        x = random_input([6, 6, 6], 120, 3, "cpu", torch.float64, PROCESSES)
        present = [sample for sample in samples if (step, sample) != (1, PROCESSES - 1)]
        x = x.select_by_index(torch.isin(x.indices[:, 0], torch.tensor(present)))
        optimizer.zero_grad()
        (network(x).features.square().sum() / len(samples)).backward()
        optimizer.step()


def train_one_share(rank):
    network = make_network()
    train(nn.parallel.DistributedDataParallel(network), [rank])
    return network.state_dict()


def test_two_processes_equal_one():
    network = make_network()
    train(network, range(PROCESSES))
    for weights in in_processes(train_one_share):
        for name, weight in weights.items():
            assert_close(weight, network.get_parameter(name))
            assert not torch.equal(weight, make_network().get_parameter(name))


def test_example_trains_and_draws(tmp_path, monkeypatch, capsys):
    script, picture = Path(__file__).parents[2] / "examples/train_unet.py", tmp_path / "unet.png"
    flags = ["--steps=2", "--beams=4", "--scans=1", "--held-out=1", "--batch-size=1"]
    monkeypatch.setattr(sys, "argv", [script.name, *flags, f"--output={picture}"])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.count("mean IoU") == 2
    assert picture.read_bytes().startswith(b"\x89PNG")
