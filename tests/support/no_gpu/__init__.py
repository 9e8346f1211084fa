"""What the transfer of weights needs of a GPU, stood in for on a CPU: NCCL and a little of CUDA.

A vLLM server imports this too, so it needs nothing but torch.
"""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

CPU = torch.device("cpu")
_DEVICE_ARGUMENT = 6  # where torch's IPC handle has the index of its card


def build_nccl(folder):
    """Compile `nccl.c`, and return the value for `VLLM_NCCL_SO_PATH`."""
    library = Path(folder, "libnccl.so")
    source = Path(__file__).with_name("nccl.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return str(library)


def stream(*_):
    return SimpleNamespace(cuda_stream=0, synchronize=lambda: None)


def export(tensor):
    """As `reduce_tensor` of a GPU's tensor, with a file for the shared memory."""
    descriptor, path = tempfile.mkstemp(".ipc", dir=".")
    with os.fdopen(descriptor, "wb") as file:
        torch.save(tensor, file)
    return rebuild, (os.path.abspath(path), *[None] * _DEVICE_ARGUMENT)


def rebuild(path, *_):
    """Each handle must be read exactly once, or torch would free its memory early or never."""
    tensor = torch.load(path)
    os.remove(path)
    return tensor


CUDA = SimpleNamespace(
    Stream=stream,
    current_stream=stream,
    device=contextlib.nullcontext,
    get_device_properties=lambda _: SimpleNamespace(uuid="the one card"),
    ipc_collect=lambda: None,
)


class Torch:
    """What a module gets in the place of torch. Patching torch itself would break its compiler."""

    cuda = CUDA
    accelerator = SimpleNamespace(current_device_index=lambda: CPU, current_stream=stream)

    def __getattr__(self, name):
        return getattr(torch, name)


def patch_sender(patch=setattr):
    """Let a learner on the CPU send weights as one on a GPU does."""
    from forkgym.harness.backends import sync_choice
    from forkgym.harness.backends.gpu_sync import links, nccl, sync

    for module in (links, nccl, sync):
        patch(module, "torch", Torch())
    patch(links, "reduce_tensor", export)
    patch(sync_choice, "_is_gpu", lambda _: True)
    patch(sync, "BUCKET_BYTES", 2**14)  # so that a layer of a tiny model spans several buckets
    patch(nccl, "_SECONDS_TO_ENQUEUE", 0.1)  # the stand-in waits inside the call, not on a stream
