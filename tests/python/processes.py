"""Runs a function in each process of a gloo group."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, multiprocessing

PROCESSES = 2


def in_processes(work, *arguments):
    """What `work(rank, *arguments)` returns in each process."""
    finished = multiprocessing.get_context("spawn").Barrier(PROCESSES)
    with tempfile.TemporaryDirectory() as folder:
        # Each process gets a copy, as it would never release a shared CUDA tensor.
        torch.save(arguments, Path(folder, "arguments"))
        multiprocessing.spawn(run_rank, (Path(folder), finished, work), PROCESSES)
        return [torch.load(Path(folder, str(rank))) for rank in range(PROCESSES)]


def run_rank(rank, folder, finished, work):
    arguments = torch.load(folder / "arguments", weights_only=False)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=120), PROCESSES, rank)
    torch.save(work(rank, *arguments), folder / str(rank))
    finished.wait()
    # Gloo's threads outlive destroy_process_group. One that frees a tensor while the interpreter
    # shuts down aborts the process, so the interpreter never shuts down.
    os._exit(0)
