"""Weights go over NCCL to another card: first to a bare receiver, and then to a vLLM server."""

import contextlib
import ctypes
import multiprocessing
import threading
import time
from multiprocessing.connection import Connection, wait

import torch

from benchmarks.gpu import served
from benchmarks.gpu.report import Report, Row, require, skip
from forkgym.core.ports import keep_to_loopback
from forkgym.harness.backends.gpu_sync import nccl

NUMBERS = 2**28
SECONDS_TO_ABORT = 30


def run(device: str, report: Report) -> None:
    if device != "cuda":
        skip("A CPU has no NCCL.")
    with report.case(checks="a broadcast, and one to a dead receiver") as row:
        broadcast(torch.device("cuda", 0), torch.device("cuda", 1), NUMBERS, row)
    for way in ("nccl", "disk"):
        with report.case(checks="a run against vLLM", way=way) as row:
            served.train(device, row, {"weight_sync": way})


def broadcast(own: torch.device, other: torch.device, numbers: int, row: Row) -> None:
    keep_to_loopback()
    sender = nccl.Broadcaster(own)
    processes = multiprocessing.get_context("spawn")
    answers, answering = processes.Pipe()
    arguments = (sender.unique_id, other, numbers, answering)
    receiver = processes.Process(target=_receive, args=arguments, daemon=True)
    receiver.start()
    # Joining waits for ever, so the receiver must first say that it has got that far.
    wait([answers, receiver.sentinel])
    require(answers.poll() and answers.recv(), "The receiver ended before it could join.")
    answering.close()  # so that `recv` fails if the receiver dies
    sender.join(2)
    tensor = _pattern(numbers).to(own)
    began = time.monotonic()
    sender.broadcast([tensor])
    row["first_gb_per_second"] = tensor.nbytes / (time.monotonic() - began) / 1e9
    require(answers.recv(), "The receiver got other numbers than were sent.")

    def send_to_the_dead() -> None:
        with contextlib.suppress(nccl.NcclError):
            sender.broadcast([tensor])

    receiver.kill()
    receiver.join()
    threads = [threading.Thread(target=f, daemon=True) for f in (send_to_the_dead, sender.abort)]
    for thread in threads:
        thread.start()
        time.sleep(1)
    for thread in threads:
        thread.join(SECONDS_TO_ABORT)
        require(not thread.is_alive(), "An abort does not end a broadcast to a dead receiver.")
    require(torch.equal(tensor.cpu(), _pattern(numbers)), "The card is unusable after an abort.")


def _pattern(numbers: int) -> torch.Tensor:
    return (torch.arange(numbers, dtype=torch.int32) % 251).to(torch.bfloat16)


def _receive(unique_id: bytes, device: torch.device, numbers: int, answering: Connection) -> None:
    """Do what a vLLM worker does, on the default stream, and then wait to be killed."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    library, group = nccl.load_library(), ctypes.c_void_p()
    answering.send(True)
    library.ncclCommInitRank(ctypes.byref(group), 2, nccl.UniqueId.from_buffer_copy(unique_id), 1)
    number = torch.zeros(1, device=device)
    tensor = torch.zeros(numbers, dtype=torch.bfloat16, device=device)
    for collective, each in ((library.ncclAllReduce, number), (library.ncclBroadcast, tensor)):
        address = each.data_ptr()
        collective(address, address, each.numel(), nccl.DTYPES[each.dtype], 0, group, None)
    answering.send(torch.equal(tensor.cpu(), _pattern(numbers)))
    answering.recv()
