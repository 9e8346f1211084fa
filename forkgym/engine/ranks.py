"""A learner on several processes. The first runs the training loop, and the others follow it."""

import contextlib
import dataclasses
import pickle
from collections.abc import Sequence
from pathlib import Path as Folder
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from forkgym.core.batch import Path
from forkgym.core.errors import ForkgymError, MismatchError
from forkgym.core.protocols import Loss, Scores
from forkgym.core.tree import Turn
from forkgym.engine import weights
from forkgym.engine.learner import PackedLearner, Scored
from forkgym.engine.network import Network
from forkgym.engine.trie import in_order_of_extension


class Ranks:
    """A learner that spans several processes.

    The first rank broadcasts each call as an *order*, and the other ranks wait for orders in
    `follow`. Every rank carries out each order on the whole batch, and computes its share of the
    packs.
    """

    def __init__(self, learner: PackedLearner, orders: Any, network: Network | None) -> None:
        """Wrap this rank's learner. `orders` is the process group over which orders are sent.

        `network` is the first rank's whole model, which is the learner's own unless that is
        sharded. It is None on the other ranks.
        """
        self._learner, self._orders, self._network = learner, orders, network
        self._is_broken = False
        """Whether an order failed here. The other ranks may then be waiting inside a pass, and
        would never hear another order."""

    @property
    def pack_tokens(self) -> int:
        """The token budget of the latest batch's packs."""
        return self._learner.pack_tokens

    def score(self, turns: Sequence[Turn], loss: Loss | None = None) -> Scores:
        """Run `PackedLearner.score` on all ranks, and return the scores on the CPU."""
        copies = _slim(turns)
        scored = self._order("_score", [copies[turn] for turn in turns], loss, copies=copies)
        return _rekeyed(scored, {copies[turn]: turn for turn in turns})

    def update(
        self, paths: Sequence[Path], loss: Loss, old: Scores | None = None, *, moved: bool = False
    ) -> dict[str, float]:
        """Run `PackedLearner.update` on all ranks, and return its metrics."""
        copies = _slim([turn for path in paths for turn in path.turns])
        slim = [dataclasses.replace(path, turns=[copies[t] for t in path.turns]) for path in paths]
        earlier = None if old is None else _rekeyed(old, copies)
        metrics: dict[str, float] = self._order(
            "_update", slim, loss, earlier, moved, copies=copies
        )
        return metrics

    def begin_step(self) -> None:
        """Run `PackedLearner.begin_step` on all ranks."""
        self._order("_begin_step")

    def save(self, folder: Folder) -> None:
        """Save the first rank's whole weights, and the ranks' optimiser state."""
        assert self._network is not None
        weights.save_weights(self._network.model, folder)
        self._order("_save", folder)

    def restore(self, folder: Folder, version: int) -> None:
        """Load a checkpoint's weights and optimiser state on all ranks, and set the version."""
        assert self._network is not None
        weights.restore_weights(self._network.model, folder)
        self._network.version = version
        self._order("_restore", folder, version)

    def dismiss(self) -> None:
        """Tell the other ranks to return from `follow`, unless they can no longer hear orders."""
        with contextlib.suppress(RuntimeError):  # a rank has died, which is the error to show
            if not self._is_broken:
                self._broadcast(None)

    def follow(self) -> None:
        """Carry out the first rank's orders until it calls `dismiss`. The other ranks run this."""
        while (order := self._broadcast(None)) is not None:
            _, name, arguments = pickle.loads(order)  # from the first rank of this very job
            # Every rank raises a `MismatchError` alike, so they stay in step. After any other
            # error, the launcher must end the job.
            with contextlib.suppress(MismatchError):
                getattr(self, name)(*arguments)

    def _order(self, name: str, *arguments: Any, copies: dict[Turn, Turn] | None = None) -> Any:
        """Have all ranks call a method. `copies` has the turns that its arguments refer to."""
        if self._is_broken:
            raise ForkgymError("The ranks are out of step, so nothing more can be saved.")
        self._broadcast(cloudpickle.dumps(([*(copies or {}).values()], name, arguments)))
        try:
            return getattr(self, name)(*arguments)
        except Exception as error:
            self._is_broken = not isinstance(error, MismatchError)
            raise

    def _broadcast(self, order: bytes | None) -> bytes | None:
        dist.broadcast_object_list(box := [order], 0, self._orders)
        return box[0]

    def _score(self, turns: list[Turn], loss: Loss | None) -> Scores:
        return self._learner.score(turns, loss)

    def _begin_step(self) -> None:
        self._learner.begin_step()

    def _update(self, paths: list[Path], loss: Loss, old: Scores | None, moved: bool) -> Any:
        learner, version = self._learner, self._learner.network.version
        metrics = learner.update(paths, loss, old, moved=moved)
        if learner.team.is_sharded and learner.network.version != version:
            own = dict(self._network.model.named_parameters()) if self._network else {}
            for name, parameter in learner.parameters.items():
                whole = learner.team.whole(parameter.detach())
                if own:
                    own[name].detach().copy_(whole)
            if self._network:
                self._network.version = learner.network.version
        return metrics

    def _save(self, folder: Folder) -> None:
        weights.save_moments(self._learner, folder)
        dist.barrier(self._orders)

    @torch.no_grad()
    def _restore(self, folder: Folder, version: int) -> None:
        learner = self._learner
        own = dict(self._network.model.named_parameters()) if self._network else {}
        for name, parameter in learner.parameters.items():
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
            dist.broadcast(whole.copy_(own[name]) if own else whole, 0)
            parameter.copy_(learner.team.like(parameter, whole))
        learner.network.version = version
        weights.restore_moments(learner, folder)


def _slim(turns: Sequence[Turn]) -> dict[Turn, Turn]:
    """Copy the turns and all the turns that they extend, keeping only what the learner reads.

    An extended turn comes first. Pickled in this order, a long episode needs no deep recursion.
    """
    copies: dict[Turn, Turn] = {}
    for turn in in_order_of_extension(turns):
        copies[turn] = Turn(
            extends=turn.extends and copies[turn.extends],
            context_ids=turn.context_ids,
            action_ids=turn.action_ids,
            logprobs=turn.logprobs,
            versions=turn.versions,
            message=turn.message,
        )
    return copies


def _rekeyed(scores: Scores, keys: dict[Turn, Turn]) -> Scored:
    """Copy scores under the new turns that `keys` maps their turns to.

    The copies are on the CPU, since a tensor is unpickled on the device that it came from.
    """
    reduced = scores.reduced if isinstance(scores, Scored) else {}
    made = Scored([*reduced])
    for source, target in zip(
        (scores, *reduced.values()), (made, *made.reduced.values()), strict=True
    ):
        target.update((new, source[old].cpu()) for old, new in keys.items() if old in source)
    return made
