"""Probe a model whose ranks fetch its weights together, so that all reach the same verdict.

A probe may fail on only some ranks, and in the middle of a pass, as when FlexAttention does not
compile on one host. So before each fetch and at the end, the ranks tell each other how they fare.
"""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from forkgym.engine import probes
from forkgym.engine.borrowing import Fetch
from forkgym.engine.model_runner import ModelRunner
from forkgym.engine.traversal import Read


class JointProbe:
    """Give `fetch` to `borrow`, and `obstacle` to the `Network`. Every rank does so."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._is_probing = False
        self._failure: str | None = None

    def fetch(self, stand_ins: Sequence[Tensor]) -> Sequence[Tensor]:
        """Fetch weights, unless a probe is running that has failed on another rank."""
        if self._is_probing and self._first_failure(None):
            raise RuntimeError(self._failure)
        return self._fetch(stand_ins)

    def obstacle(self, network: ModelRunner, read: Read) -> str | None:
        """Return why the model cannot run over a trie on some rank, or None if it can on all."""
        self._is_probing, self._failure = True, None
        try:
            return self._first_failure(probes.obstacle(network, read))
        finally:
            self._is_probing = False

    def _first_failure(self, own: str | None) -> str | None:
        """Exchange the ranks' failures. Once one is known, no rank asks again in this probe."""
        if not self._failure:
            by_rank: list[str | None] = [None] * dist.get_world_size()
            dist.all_gather_object(by_rank, own)
            found = (f"{each} (rank {rank})" for rank, each in enumerate(by_rank) if each)
            self._failure = next(found, None)
        return self._failure
