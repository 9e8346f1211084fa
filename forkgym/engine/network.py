"""A causal language model as the learner and the sampler use it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forkgym.core.batch import Reduction
from forkgym.core.tree import Turn
from forkgym.engine import probes
from forkgym.engine.attention import Plan
from forkgym.engine.head import Head, Taught
from forkgym.engine.model_runner import ModelRunner
from forkgym.engine.packing import Pack, Packing, PlainPacking, SharedPacking
from forkgym.engine.traversal import Traversal
from forkgym.engine.trie import Trie

log = logging.getLogger(__name__)

_TOKENS_WITHOUT_GRADIENT = 4096


class Network(ModelRunner):
    """A model with its output head and the version of its weights.

    It runs over tries if a probe shows that this is exact, and otherwise over plain sequences.
    `packs` is true in the first case.
    """

    holds_weights = True
    """False if the model has stand-ins, and fetches each layer's weights as the layer runs."""

    def __init__(
        self,
        model: Any,
        *,
        packing: bool = True,
        attention: str = "auto",
        dtype: torch.dtype | None = None,
        probe: probes.Probe | None = None,
    ) -> None:
        """`dtype` is the precision of the arithmetic, by default that of the weights.

        `probe` takes the place of `probes.obstacle`.
        """
        super().__init__(model, attention=attention, dtype=dtype)
        self.version = 0
        """How many updates the weights have seen."""
        self.free_sampler_memory: Callable[[], None] = lambda: None
        """A hook that the learner calls before it computes, set by a sampler on this device."""
        self.head = Head(self)
        self.packs = packing and self._can_pack(probe or probes.obstacle)

    def _can_pack(self, probe: probes.Probe) -> bool:
        """Probe whether the model can run over a trie. If FlexAttention fails, try without it."""
        obstacle = probe(self, self.score)
        if obstacle and self.flex:
            self.flex = False
            against_flex, obstacle = obstacle, probe(self, self.score)
            if not obstacle:
                log.warning("FlexAttention is not used: %s.", against_flex)
        if obstacle:
            log.warning("Shared prefixes are computed apart for this model: %s.", obstacle)
        return not obstacle

    def score(
        self,
        pack: Pack,
        plan: Plan | None,
        teacher_plan: Plan | None = None,
        *,
        temperature: float = 1.0,
        reductions: Sequence[Reduction] = (),
        teacher: "Network | None" = None,
        taught: Taught | None = None,
    ) -> Tensor:
        """Score a pack, as [1 + reductions, the pack's predictions].

        The first row holds the log-probabilities, and each further row the result of a reduction.
        A `teacher` reads the same pack. `taught` is from a teacher that has read other contexts.
        """
        if teacher:
            with torch.no_grad():
                rows = teacher.head.inputs(pack, teacher_plan)
            taught = Taught(
                [teacher.head.logits], [rows], rows.new_ones(len(rows), dtype=torch.bool)
            )
        inputs, ids = self.head.inputs(pack, plan), self.tensor(pack.ids)
        return self.head.score(inputs, ids, temperature, reductions, taught)

    def logprobs(self, turn: Turn, temperature: float = 1.0) -> list[float]:
        """Compute the log-probability of each of a turn's action ids, without a gradient."""
        kind = SharedPacking if self.packs else PlainPacking
        packing: Packing = kind(Trie({turn: 0}), _TOKENS_WITHOUT_GRADIENT)
        scores = torch.zeros(1, len(turn.action_ids), device=self.device)
        Traversal(packing, [self], partial(self.score, temperature=temperature)).forward(scores)
        return scores[0].tolist()
