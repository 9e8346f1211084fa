"""Run a model over all packs of a packing, with or without a gradient."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from forkgym.engine.arrays import upload
from forkgym.engine.model_runner import ModelRunner
from forkgym.engine.packing import Pack, Packing, Pass, SharedPacking, idle_pack
from forkgym.engine.prefixes import Prefixes
from forkgym.engine.team import Team

Read = Callable[..., Tensor]
"""A function from a pack and each network's `Plan` to [outputs, the pack's predictions]."""
Slopes = Callable[[Tensor], Tensor]
"""A function from some columns to the loss's gradient for their scores, as [outputs, columns]."""


class Traversal:
    """Runs a packing's passes in order, and writes their results into a table of scores.

    The table has a row for each output, such as the log-probability, and a column for each action
    id.
    """

    def __init__(
        self,
        packing: Packing,
        networks: Sequence[ModelRunner],
        read: Read,
        team: Team | None = None,
        *,
        unmerged: bool = False,
    ) -> None:
        """The first of `networks` is the one that is scored. A second, if given, is its teacher.

        With `unmerged`, `read` is given packs that have a prediction for each column.
        """
        self._unmerged = unmerged
        self._packing, self._networks, self._read = packing, networks, read
        self._team = team or Team()
        self._is_shared = isinstance(packing, SharedPacking)

    def forward(self, scores: Tensor) -> None:
        """Write the packing's columns of `scores`, without a gradient."""
        self._run(self._packing.forward_passes(), scores, None)

    def backward(self, scores: Tensor, slopes: Slopes) -> None:
        """Write the packing's columns of `scores`, and add the loss's gradient to the parameters.

        When `slopes` is asked about a column, all columns of that column's turn have been written.
        """
        self._run(self._packing.backward_passes(), scores, slopes)

    def _run(self, passes: Sequence[Pass], scores: Tensor, slopes: Slopes | None) -> None:
        prefixes = self._no_prefixes()
        with ExitStack() as stack:
            for network in self._networks if self._is_shared else ():
                stack.enter_context(network.trie_attention())
            for each in self._team.in_step(passes):
                with torch.set_grad_enabled(each.has_gradient):
                    if each.pack:
                        self._pass(each.pack(), prefixes, scores, slopes)
                    else:
                        idle = idle_pack(shared=self._is_shared)
                        self._pass(idle, self._no_prefixes(), scores, slopes)

    def _pass(
        self, pack: Pack, prefixes: Sequence[Prefixes], scores: Tensor, slopes: Slopes | None
    ) -> None:
        if self._unmerged:
            pack = pack.unmerged()
        plans: Sequence[object] = [None] * len(prefixes)
        if pack.segment and pack.ancestry:
            plans = [own.plan(pack.segment, pack.ancestry, pack.rows) for own in prefixes]
        distinct = self._team.run(partial(self._read, pack, *plans))
        found = distinct.index_select(1, upload(pack.predictions, scores.device))
        columns = upload(pack.columns, scores.device)
        scores.index_copy_(1, columns, found.detach())
        if slopes and torch.is_grad_enabled():
            # Sharded ranks ask for their slopes together, so none may leave its turn out.
            must_ask = len(columns) or self._team.is_sharded
            gradient = slopes(columns) if must_ask else torch.zeros_like(found)
            found.backward(gradient * self._team.size)  # the ranks' gradients are averaged

    def _no_prefixes(self) -> list[Prefixes]:
        return [
            Prefixes(each.device, each.dtype, each.config.num_hidden_layers, flex=each.flex)
            for each in self._networks
        ]
