"""Random valid and invalid calls of every operator, also from threads and short of memory.

HOTLAYERS_STRESS_CASES is the number of cases for each backend, and HOTLAYERS_STRESS_SEED the first
seed. HOTLAYERS_STRESS_WORK bounds the size of a case, in multiply-adds.
"""

import contextlib
import ctypes
import gc
import math
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from stress import OPERATORS

import hotlayers

CASES = int(os.environ.get("HOTLAYERS_STRESS_CASES", "520"))
FIRST_SEED = int(os.environ.get("HOTLAYERS_STRESS_SEED", "0"))
WORK = int(os.environ.get("HOTLAYERS_STRESS_WORK", "20_000_000"))
SEEDS = range(FIRST_SEED, FIRST_SEED + math.ceil(CASES / len(OPERATORS)))
SHARDS = [SEEDS[start : start + 25] for start in range(0, len(SEEDS), 25)]
MIB = 2**20


@pytest.fixture(autouse=True)
def _settings(device, no_tf32):
    threads, precision = torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision
    # The oracles are small, and several workers share the cores.
    torch.set_num_threads(1 if device.type == "cuda" else threads)
    yield
    torch.set_num_threads(threads)
    torch.backends.cuda.matmul.fp32_precision = precision


def make_case(operator, seed, device, work):
    """The GPU's two paths get different cases."""
    return OPERATORS[operator](~seed if hotlayers.settings.portable else seed, device, work)


def assert_refused(description, call):
    try:
        call()
    except Exception as error:
        # The LSTM and the GRU raise what torch does, which for a wrong shape is a RuntimeError.
        is_refusal = isinstance(error, ValueError | TypeError) or str(error).startswith(
            ("LSTM: ", "GRU: ")
        )
        if is_refusal and re.search("expected|must be|outside", str(error)):
            return
        raise AssertionError(f"{description} gave no clear refusal, but {error!r}") from error
    raise AssertionError(f"{description} was not refused")


@pytest.mark.parametrize("seeds", SHARDS, ids=lambda seeds: str(seeds[0]))
@pytest.mark.parametrize("operator", OPERATORS)
def test_random_cases(request, device, operator, seeds):
    """Each valid call follows a refused one on the same tensors."""
    for seed in seeds:
        case = None
        try:
            case = make_case(operator, seed, device, WORK)
            torch.backends.cudnn.allow_tf32 = case.allows_tf32
            torch.backends.cuda.matmul.fp32_precision = "tf32" if case.allows_tf32 else "ieee"
            assert_refused(*case.invalid_call())
            case.check()
        except Exception as error:
            item = request.node.nodeid.replace(f"-{seeds[0]}]", f"-{seed}]")
            raise AssertionError(
                f"{error}\n{case}\nTo reproduce: HOTLAYERS_STRESS_SEED={seed} "
                f"HOTLAYERS_STRESS_CASES=1 HOTLAYERS_STRESS_WORK={WORK} pytest '{item}'"
            ) from error


def results_of(case):
    return [each.detach() for part in case.run() for each in part]


def assert_same_bits(case, actual, expected):
    same = [torch.equal(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(same), f"{type(case).__name__}: {same}\n{case}"


def test_four_threads_agree_with_serial_runs(device):
    is_gpu = device.type == "cuda"
    # Kernels must be long to overlap, and here no oracle has to keep up.
    work, rounds = (50 * WORK, 6) if is_gpu else (WORK, 2)
    shares = [[make_case(each, seed, device, work) for each in OPERATORS] for seed in range(4)]
    serial = {case: results_of(case) for share in shares for case in share}
    if is_gpu:
        torch.cuda.synchronize()
    start = threading.Barrier(len(shares), timeout=60)

    def run(share):
        with torch.cuda.stream(torch.cuda.Stream()) if is_gpu else contextlib.nullcontext():
            start.wait()
            runs = [(case, results_of(case)) for case in share for _ in range(rounds)]
            for case, results in runs:
                assert_same_bits(case, results, serial[case])

    with ThreadPoolExecutor(len(shares)) as threads:
        list(threads.map(run, shares))


class HeapUsage(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (
        ("_before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    )


def memory_in_use(device):
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapUsage
    heap = mallinfo()
    return {
        "heap": heap.mapped + heap.allocated,
        "objects": sys.getallocatedblocks(),
        "device": torch.cuda.memory_allocated() if device.type == "cuda" else 0,
    }


def test_a_thousand_steps_of_changing_sizes_leave_nothing_behind(device):
    if not hasattr(ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    names = list(OPERATORS)

    def growth_over(steps):
        before = memory_in_use(device)
        for step in steps:
            make_case(names[step % len(names)], step, device, WORK // 20).run()
        return {name: used - before[name] for name, used in memory_in_use(device).items()}

    growth_over(range(500))  # Fills the caches of Python objects, and loads code.
    with_new_sizes, with_known_sizes = growth_over(range(500, 1000)), growth_over(range(700, 1000))
    print(with_new_sizes, with_known_sizes)
    for growth in (with_new_sizes, with_known_sizes):
        assert growth["device"] <= 0
        assert growth["objects"] < 2000
    assert with_known_sizes["heap"] < MIB
    # For a new size, CUDA may load a kernel and cuBLAS may keep a plan.
    assert device.type == "cuda" or with_new_sizes["heap"] < MIB


@contextlib.contextmanager
def spare_gpu_memory(spare):
    """Limits this process alone, since others may share the card."""
    gc.collect()  # A large tensor that was freed later would be refilled 512 bytes at a time.
    torch.cuda.empty_cache()
    reserved, total, ballast = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1], []
    try:
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        for size in (16 * MIB, MIB + 512, MIB // 4, MIB // 64, 512):  # Fills the cached gaps.
            with contextlib.suppress(torch.OutOfMemoryError):
                while torch.cuda.memory_reserved() <= reserved:
                    ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction((reserved + spare) / total)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def runs_out_of_memory(case, spare):
    with spare_gpu_memory(spare):
        try:
            case.run()
        except torch.OutOfMemoryError:
            return True
    return False


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cuda-portable"], indirect=True)
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_call_after_running_out_of_memory_works(device, operator):
    failures = 0
    for seed in range(3):
        case = make_case(operator, seed, device, 50 * WORK)
        expected = results_of(case)
        # With more to spare, the call fails at a later allocation.
        for spare in (0, 3 * MIB, 7 * MIB, 25 * MIB, 49 * MIB):
            if not runs_out_of_memory(case, spare):
                break
            failures += 1
            assert_same_bits(case, results_of(case), expected)
    assert failures > 0
