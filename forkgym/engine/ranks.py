"""A learner on several processes. The first runs the training loop, and the others follow it."""

import dataclasses
from collections.abc import Callable, Sequence

from forkgym.core.batch import Path
from forkgym.core.protocols import Loss, Scores
from forkgym.core.tree import Turn
from forkgym.engine.learner import PackedLearner, Scored
from forkgym.engine.orders import Orders
from forkgym.engine.trie import in_order_of_extension


class Ranks:
    """A learner that spans several processes. Each rank makes one."""

    def __init__(self, learner: PackedLearner, orders: Orders) -> None:
        self._learner, self._orders = learner, orders
        self.after_update: Callable[[], None] = lambda: None
        orders.register("score", lambda _, turns, loss: learner.score(turns, loss))
        orders.register(
            "update",
            lambda _, paths, loss, old, moved: learner.update(paths, loss, old, moved=moved),
        )
        orders.register("begin_step", learner.begin_step)

    @property
    def pack_tokens(self) -> int:
        """The token budget of the latest batch's packs."""
        return self._learner.pack_tokens

    def score(self, turns: Sequence[Turn], loss: Loss | None = None) -> Scores:
        """Run `PackedLearner.score` on all ranks, and return the scores on the CPU."""
        copies = _slim(turns)
        scored = self._orders.give("score", [*copies.values()], [copies[t] for t in turns], loss)
        return _rekeyed(scored, {copies[turn]: turn for turn in turns})

    def update(
        self, paths: Sequence[Path], loss: Loss, old: Scores | None = None, *, moved: bool = False
    ) -> dict[str, float]:
        """Run `PackedLearner.update` on all ranks, and return its metrics."""
        copies = _slim([turn for path in paths for turn in path.turns])
        slim = [dataclasses.replace(path, turns=[copies[t] for t in path.turns]) for path in paths]
        earlier = None if old is None else _rekeyed(old, copies)
        metrics: dict[str, float] = self._orders.give(
            "update", [*copies.values()], slim, loss, earlier, moved
        )
        self.after_update()
        return metrics

    def begin_step(self) -> None:
        """Run `PackedLearner.begin_step` on all ranks."""
        self._orders.give("begin_step")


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
