"""The sending end of a NCCL group whose other members are vLLM's workers.

vLLM joins such a group by NCCL's own unique id, which `torch.distributed` cannot do. torch's
`torch.cuda.nccl` can, but it cannot abort a broadcast whose receiver has died. So this module calls
the library itself. The signatures and the numbers below are those of `nccl.h`.
"""

import ctypes
import os
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_int, c_size_t, c_void_p

import torch
from torch import Tensor

from forkgym.core.errors import ForkgymError

_SUM = 0
_SENDER = 0
_SECONDS_TO_ENQUEUE = 5
DTYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}


class NcclError(ForkgymError):
    """NCCL is missing, or one of its calls failed."""


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def load_library() -> ctypes.CDLL:
    """Load the NCCL that torch uses, or the one that `VLLM_NCCL_SO_PATH` names, as vLLM does."""
    try:
        library = ctypes.CDLL(os.environ.get("VLLM_NCCL_SO_PATH") or "libnccl.so.2")
    except OSError as error:
        raise NcclError(f"NCCL cannot be loaded: {error}") from None
    # A collective takes its source, its target, a count, a type, one more number, the group and
    # a stream. That number is the operation of a reduction, or the root of a broadcast.
    collective = (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
    library.ncclAllReduce.argtypes = collective
    library.ncclBroadcast.argtypes = collective
    library.ncclGetUniqueId.argtypes = [POINTER(UniqueId)]
    library.ncclCommInitRank.argtypes = [POINTER(c_void_p), c_int, UniqueId, c_int]
    library.ncclCommAbort.argtypes = [c_void_p]
    library.ncclGetErrorString.argtypes = [c_int]
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


class Broadcaster:
    """Rank 0 of a new NCCL group.

    `join` and `broadcast` block until the other members take part, so give them a thread of their
    own. `abort` is called from any other thread.
    """

    def __init__(self, device: torch.device) -> None:
        self._library = load_library()
        self._device = device
        self._id = UniqueId()
        self._check(self._library.ncclGetUniqueId(ctypes.byref(self._id)))
        self._group: c_void_p | None = None
        self._is_aborted = False
        self._in_library = threading.Lock()
        # A broadcast to a dead server never ends, and on a shared stream it would hold up all else.
        self._stream = torch.cuda.Stream(device)

    @property
    def unique_id(self) -> bytes:
        """What the other members need to join. It holds this process's address."""
        return bytes(self._id)

    def join(self, size: int) -> None:
        """Form the group, which has `size` members with this one."""
        group = c_void_p()
        with torch.cuda.device(self._device):
            self._check(
                self._library.ncclCommInitRank(ctypes.byref(group), size, self._id, _SENDER)
            )
            self._group = group
            # vLLM's workers test a new group by adding up one number, and wait for all to do so.
            number = torch.zeros(1, dtype=torch.float32, device=self._device)
            torch.cuda.current_stream(self._device).synchronize()
            self._enqueue(self._library.ncclAllReduce, number, _SUM)
            self._stream.synchronize()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Send tensors one by one, and wait until they have gone. Their values must be ready."""
        with torch.cuda.device(self._device):
            for tensor in tensors:
                self._enqueue(self._library.ncclBroadcast, tensor, _SENDER)
            self._stream.synchronize()

    def abort(self) -> None:
        """Leave the group, and break off any broadcast that is under way."""
        self._is_aborted = True
        # Aborting frees the group, so a call that is using it should return first. One that does
        # not is waiting for a dead member, and only the abort can end it.
        is_idle = self._in_library.acquire(timeout=_SECONDS_TO_ENQUEUE)
        group, self._group = self._group, None
        if is_idle:
            self._in_library.release()
        if group is not None:
            with torch.cuda.device(self._device):
                self._library.ncclCommAbort(group)

    def _enqueue(self, collective: "ctypes._NamedFuncPointer", tensor: Tensor, number: int) -> None:
        # NCCL reads raw memory, so it would notice neither of these mistakes.
        assert tensor.is_contiguous() and tensor.device == self._device
        address, kind = tensor.data_ptr(), DTYPES[tensor.dtype]
        with self._in_library:
            if self._is_aborted:
                raise NcclError("The NCCL group has been given up.")
            stream = self._stream.cuda_stream
            status = collective(address, address, tensor.numel(), kind, number, self._group, stream)
        self._check(status)

    def _check(self, status: int) -> None:
        if status:
            said = self._library.ncclGetErrorString(status).decode(errors="replace")
            raise NcclError(f"NCCL failed: {said}")
