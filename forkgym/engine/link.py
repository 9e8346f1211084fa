"""Send tensors from one rank to another, through the host's memory."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_DTYPES = (torch.int32, torch.float32)
_MOST_DIMENSIONS = 2


class Link:
    """This rank's connection to one other rank. One thread at a time may use it."""

    def __init__(self, group: Any, peer: int) -> None:
        """`group` is a gloo process group."""
        self._group, self._peer = group, peer

    def send(self, *tensors: Tensor) -> None:
        """Send tensors of 32-bit numbers, which have one or two dimensions."""
        for tensor in tensors:
            shape = [*tensor.shape, 0][:_MOST_DIMENSIONS]
            header = torch.tensor([_DTYPES.index(tensor.dtype), tensor.dim(), *shape])
            dist.send(header, self._peer, self._group)
            if tensor.numel():
                dist.send(tensor.cpu().contiguous(), self._peer, self._group)

    def receive(self) -> Tensor:
        """Wait for the peer's next tensor, and return it on the CPU."""
        header = torch.empty(2 + _MOST_DIMENSIONS, dtype=torch.int64)
        dist.recv(header, self._peer, self._group)
        dtype, dimensions, *shape = header.tolist()
        tensor = torch.empty(shape[:dimensions], dtype=_DTYPES[dtype])
        if tensor.numel():
            dist.recv(tensor, self._peer, self._group)
        return tensor
