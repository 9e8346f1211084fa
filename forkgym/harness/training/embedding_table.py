"""A sharded model's input embeddings, for a growth rule that reads them on the event loop."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from forkgym.engine.network import Network
from forkgym.harness.backends.backend import Backend


class EmbeddingTable:
    """A copy of the embeddings in the first rank's host memory, made when they are first read.

    Only the model's thread may ask the other ranks for their slices.
    """

    def __init__(self, backend: Backend, network: Network, size: int) -> None:
        """`size` is the number of token ids."""
        self._backend, self._network, self._size = backend, network, size
        self._table: Any = None
        self._version = network.version

    def embed(self, ids: Sequence[int]) -> Any:
        """Return the embeddings of token ids, as a NumPy array."""
        if self._table is None:
            # The caller cannot await, so a second event loop waits for the model's thread.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(asyncio.run, self._backend.run(self._copy)).result()
        return self._table[list(ids)]

    async def refresh(self) -> None:
        """Bring the copy up to date, if there is one."""
        if self._table is not None and self._version != self._network.version:
            await self._backend.run(self._copy)

    def _copy(self) -> None:
        self._table = self._network.embed(range(self._size))
        self._version = self._network.version
