"""A learner's passes, spread over several processes.

The first rank runs the training loop, holds the batch and evaluates the loss. Each rank, the first
among them, is given only the tokens of its own share, and runs the model over those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forkgym.core.tree import Turn
from forkgym.engine import slope_service
from forkgym.engine.arrays import ranges
from forkgym.engine.link import Link
from forkgym.engine.orders import Orders
from forkgym.engine.shares import Assignment, Share
from forkgym.engine.slope_service import Question, SlopeService
from forkgym.engine.team import Team
from forkgym.engine.traversal import Slopes
from forkgym.engine.trie import RunTrie
from forkgym.engine.work import LocalWork

Prepare = Callable[[RunTrie, Any], LocalWork]
"""Packs a trie for this rank's model, given what each pass is to read."""


@dataclass
class _OwnShare:
    """The share that a rank is working on."""

    share: Share
    prepare: Callable[[RunTrie], LocalWork]
    device: torch.device

    def rounds(self) -> list[LocalWork]:
        """Cut the share into packs. Each use does so anew, since the budget may have fallen."""
        return [self.prepare(trie) for trie in self.share.tries()]

    def table(self, outputs: int) -> Tensor:
        """Make a table for the share's scores."""
        return torch.zeros(outputs, int(self.share.action_lengths.sum()), device=self.device)

    def question(self, table: Tensor, columns: Tensor) -> Question:
        """Make the request for some columns' slopes."""
        asked = columns.cpu()
        ends = self.share.action_lengths.cumsum()
        turns = np.unique(ends.searchsorted(asked.numpy(), side="right"))
        lengths = self.share.action_lengths[turns]
        known = torch.from_numpy(ranges(ends[turns] - lengths, lengths))
        return Question(asked, known, table[:, known.to(self.device)].cpu())


class Ranks:
    """One learner's work on all ranks. Every rank makes one, and the first calls its methods.

    After `share_out`, it is the `Work` of the whole batch.
    """

    def __init__(
        self,
        name: str,
        orders: Orders,
        team: Team,
        parameters: Sequence[Tensor],
        prepare: Prepare,
        retrying: Callable[[Callable[[], None]], None],
    ) -> None:
        """`name` tells this learner's orders from another's.

        `retrying` calls a function again, with a lower budget, if memory runs out.
        """
        self._retrying = retrying
        self._name, self._orders, self._team = name, orders, team
        self._parameters, self._prepare = parameters, prepare
        peers = [0] if team.rank else range(1, team.size)
        self._links = [Link(orders.group, peer) for peer in peers]
        self.packed_tokens = self.prefix_tokens = self.packs = 0
        self.turns: list[list[Turn]] = []
        """On the first rank: each rank's turns of the latest batch, in its columns' order."""
        self._own: _OwnShare | None = None
        # An order's arguments go to all ranks, so those that only the first needs wait here.
        self._shares: list[Share] = []
        self._columns: list[Tensor] = []
        self._service: SlopeService | None = None
        orders.register(f"{name}.take", self._take)
        orders.register(f"{name}.forward", self._forward)
        orders.register(f"{name}.backward", self._backward)

    def share_out(self, assignments: Sequence[Assignment], reading: Any) -> None:
        """Send each rank its share, and have it cut that into packs."""
        self._shares = [each.share for each in assignments]
        self.turns = [each.turns for each in assignments]
        self._columns = [torch.from_numpy(each.columns) for each in assignments]
        self._orders.give(f"{self._name}.take", reading)

    def forward(self, scores: Tensor) -> None:
        """Write all shares' columns of `scores`, without a gradient."""
        self._fill(scores, self._orders.give(f"{self._name}.forward", len(scores)))

    def backward(self, scores: Tensor, slopes: Slopes) -> None:
        """Write all shares' columns of `scores`, and give each rank the whole batch's gradient."""
        self._service = service = SlopeService(scores, slopes, self._links, self._columns[1:])
        try:
            tables = self._orders.give(f"{self._name}.backward", len(scores))
        finally:
            self._service = None
        service.raise_any_error()
        self._fill(scores, tables)

    def _fill(self, scores: Tensor, tables: Sequence[Tensor]) -> None:
        for columns, table in zip(self._columns, tables, strict=True):
            scores.index_copy_(1, columns.to(scores.device), table.to(scores.device))

    def _take(self, reading: Any) -> None:
        if self._team.rank:
            share = Share(*(self._links[0].receive().numpy() for _ in Share._fields))
        else:
            (share, *others), self._shares = self._shares, []
            for link, other in zip(self._links, others, strict=True):
                link.send(*map(torch.from_numpy, other))
        device = self._parameters[0].device
        self._own = _OwnShare(share, lambda trie: self._prepare(trie, reading), device)
        rounds = self._own.rounds()
        self.packs = self._team.total(sum(work.packs for work in rounds))
        self.packed_tokens = self._team.total(sum(work.packed_tokens for work in rounds))
        self.prefix_tokens = self._team.total(sum(work.prefix_tokens for work in rounds))

    def _forward(self, outputs: int) -> list[Tensor]:
        own = self._own
        assert own is not None
        table = own.table(outputs)

        def make_passes() -> None:
            for work in own.rounds():
                work.forward(table)

        self._retrying(make_passes)
        return self._gathered(table)

    def _backward(self, outputs: int) -> list[Tensor]:
        assert self._own is not None
        table = self._own.table(outputs)
        for parameter in self._parameters:  # the first rank may have refused the last gradient
            parameter.grad = None
        if self._team.rank:
            self._make_passes(table, lambda question: slope_service.ask(self._links[0], question))
            if not self._team.is_sharded:
                slope_service.stop_asking(self._links[0])
        else:
            self._make_passes_and_answer(table)
        tables = self._gathered(table)
        self._team.average_gradients(self._parameters)
        return tables

    def _make_passes_and_answer(self, table: Tensor) -> None:
        service, columns = self._service, self._columns[0]
        assert service is not None
        if self._team.is_sharded:
            self._make_passes(table, lambda own: service.answer_in_step(own.in_batch(columns)))
        else:
            with service.listening():
                self._make_passes(table, lambda own: service.answer(own.in_batch(columns)))

    def _make_passes(self, table: Tensor, ask: Callable[[Question], Tensor]) -> None:
        own = self._own
        assert own is not None

        def slopes(columns: Tensor) -> Tensor:
            return ask(own.question(table, columns)).to(own.device)

        def make_passes() -> None:
            for work in own.rounds():
                work.backward(table, slopes)

        self._retrying(make_passes)

    def _gathered(self, table: Tensor) -> list[Tensor]:
        """Bring all ranks' tables to the first rank. The others get an empty list."""
        if self._team.rank:
            self._links[0].send(table)
            return []
        return [table, *(link.receive() for link in self._links)]
