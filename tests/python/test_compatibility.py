"""What `info`, the demo and `accelerate` say on machines that cannot run our GPU code."""

import subprocess
import sys

import pytest
import torch

from hotlayers._accelerate import compatibility, devices
from hotlayers._cli import info, main
from hotlayers._cli.devices import best_device
from hotlayers._ops.native import ops

EVERY_CARD = "80 90-real 100-real 120-real 90a-real"
CUDA_13, CUDA_12 = (f"with CUDA {each} for {EVERY_CARD}" for each in ("13.0.88", "12.9.86"))
CPU_ONLY = "CPU only (built without CUDA)"


@pytest.fixture
def machine(monkeypatch):
    """Pretends to be one. Launches fail unless `launches`, and torch sees any `card`."""

    def pretend(build, driver, card, torch_cuda="13.0", launches=False):
        monkeypatch.setattr(ops, "describe_build", lambda: f"hotlayers 0.2.0, {build}")
        monkeypatch.setattr(compatibility, "read_driver", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: card is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(card, 10))
        monkeypatch.setattr(devices, "_error_of", lambda _: None if launches else "CUDA's error")
        monkeypatch.setattr(info, "describe", str)

    return pretend


def verdict(capsys):
    assert main(["info"]) == 0
    lines, rest = capsys.readouterr().out.split("GPU code:")[1].split("Device:")
    return [each.strip(" -") for each in lines.strip().splitlines()], rest.split()[0]


@pytest.mark.parametrize(
    ("facts", "reasons"),
    [
        ((CUDA_13, None, None), ["no NVIDIA driver"]),
        ((CPU_ONLY, None, None), ["no NVIDIA driver"]),
        ((CUDA_13, (13, 0), None, None), ["torch is built without CUDA"]),
        ((CUDA_13, (13, 0), None), ["CUDA_VISIBLE_DEVICES"]),
        ((CUDA_12, (12, 2), None), ["580 or newer, or install a torch that is built for CUDA 12"]),
        ((CUDA_13, (12, 2), None), ["this torch is built for CUDA 13", "this hotlayers is built"]),
        ((CUDA_13, (12, 8), 86, "12.8"), ["or install a hotlayers that is built for CUDA 12"]),
        ((CUDA_12, (11, 8), 86, "11.8"), ["Update the driver to 525 or newer$"]),
        ((CPU_ONLY, (13, 0), 86), ["built without CUDA. Build it again with nvcc"]),
        ((CUDA_13, (13, 0), 75), ["the card is sm_75, expected sm_80"]),
        (("with CUDA 13.0.88 for 86-real", (13, 0), 90), ["no code for sm_90"]),
        ((CUDA_12, (12, 6), 87, "12.6"), ["only PTX for sm_87, and a driver for CUDA 12.6 cannot"]),
        ((CUDA_12, (12, 2), 89, "12.6"), ["CUDA's error"]),
    ],
)
def test_info_says_why_the_gpu_code_cannot_run(machine, capsys, facts, reasons):
    machine(*facts)
    (headline, *lines), device = verdict(capsys)
    assert (headline, device) == ("cannot run here", "cpu")
    for line, reason in zip(lines, reasons, strict=True):
        assert reason in f"{line}$"


def test_info_says_that_it_runs_and_what_falls_short(machine, monkeypatch, capsys):
    machine(CUDA_13, (13, 0), 100, launches=True)
    assert verdict(capsys) == (["runs here"], "cuda")

    machine(CUDA_13, (13, 0), 110, launches=True)
    monkeypatch.setattr(info, "why_no_lstm", lambda _: "no cuBLAS")
    (headline, slow, recurrent), device = verdict(capsys)
    assert (headline, device) == ("runs here", "cuda")
    assert "only PTX for sm_110, which the driver compiles in the first call" in slow
    assert recurrent == "but not for recurrent layers: no cuBLAS"


def test_accelerate_and_the_commands_give_the_same_reason(machine, capsys):
    machine(CUDA_13, (12, 8), 86, "12.8")
    (_, reason), _ = verdict(capsys)
    with pytest.warns(RuntimeWarning) as caught:
        assert not devices.runs_kernels.__wrapped__(torch.device("cuda"))
    assert str(caught[0].message).endswith(reason)
    assert best_device().type == "cpu"
    assert capsys.readouterr().err == f"hotlayers: using the CPU, since {reason}\n"


def test_a_machine_without_a_driver_uses_the_cpu_without_a_word(machine, capsys):
    machine(CUDA_13, None, None)
    assert best_device().type == "cpu"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("architectures", "machine_code", "ptx"),
    [
        (EVERY_CARD, {80, 86, 89, 90, 100, 103, 120, 121}, range(80, 130)),
        ("86-real", {86, 89}, ()),
        ("87-real 110-real", {87, 110}, ()),
        ("80-virtual 90a-real", (), range(80, 130)),
        ("100a 120f-real", {100, 120, 121}, ()),
        ("120", {120, 121}, {120, 121}),
    ],
)
def test_which_cards_a_build_serves(machine, architectures, machine_code, ptx):
    machine(f"with CUDA 13.0.88 for {architectures}", None, None)
    build = compatibility.read_build()
    for card in 80, 86, 87, 89, 90, 100, 103, 110, 120, 121:
        assert (build.has_machine_code(card), build.has_ptx(card)) == (
            card in machine_code,
            card in ptx,
        )


def test_this_builds_description_is_understood():
    build = compatibility.read_build()
    assert (build is None) == ("CPU only" in ops.describe_build())
    assert build is None or (build.cuda >= (12, 6) and build.architectures)


@pytest.mark.parametrize(("status", "expected"), [(0, "(12, 8)"), (34, "None")])
def test_the_drivers_version_is_read_from_its_library(tmp_path, status, expected):
    source = f"int cuDriverGetVersion(int* version) {{ *version = 12080; return {status}; }}"
    library = tmp_path / "driver.so"
    command = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    program = (
        f"import ctypes; ctypes.CDLL('{library}')\n"
        "from hotlayers._accelerate.compatibility import read_driver; print(read_driver())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == expected


@pytest.mark.gpu
def test_the_trial_of_an_lstm_calls_cublas():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        assert info.why_no_lstm(torch.device("cuda")) is None
    kernels = [each.name.lower() for each in profile.events()]
    assert any(word in name for name in kernels for word in ("gemm", "gemv", "nvjet"))
