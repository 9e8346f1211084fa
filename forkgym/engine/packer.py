"""Choose how many tokens go into one forward pass, and go on with fewer when memory runs out."""

import gc
import logging
import math
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import torch

from forkgym.core.errors import ForkgymError
from forkgym.engine import memory
from forkgym.engine.network import Network
from forkgym.engine.packing import Packing, PlainPacking, SharedPacking
from forkgym.engine.settings import Learning
from forkgym.engine.team import Team
from forkgym.engine.trie import RunTrie

log = logging.getLogger(__name__)

T = TypeVar("T")
_SHORT_PASS = 2048
"""The length in tokens below which recomputing activations is preferred to shortening passes."""
_FEWEST_TOKENS = 32
"""The least budget to fall back to, since smaller packs would save next to no memory."""


class Packer:
    """Cuts a learner's tries into packs that fit into the memory left beside its weights.

    A *pack* is the input of one forward pass.
    """

    def __init__(
        self, network: Network, settings: Learning, team: Team, optimizer: torch.optim.Optimizer
    ) -> None:
        self.network, self.settings, self.team, self.optimizer = network, settings, team, optimizer
        self.budget = 0
        """The token budget of the latest batch's packs."""
        self._most_tokens = math.inf
        """The cap on the budget, which is lowered when memory runs out."""
        self._packing: Packing | None = None
        if settings.recompute:
            network.recompute_activations()

    def choose_budget(self, longest: int, shared: bool) -> None:
        """Set the budget for a batch, given its `longest` sequence. All ranks call this.

        With `shared`, packs will hold each shared prefix once, and without it plain sequences.
        """
        # A plain sequence must fit into one pack. A trie can be cut anywhere, but short passes
        # leave a GPU idle, and compute most tokens twice just as recomputing does.
        wanted = min(longest, _SHORT_PASS) if shared else longest
        if self.team.is_sharded:  # each pass also gathers all the weights, so few are best
            wanted = min(longest, memory.MOST_PACK_TOKENS)
        if self.settings.pack_tokens == "auto" and self._budget_from_memory(longest) < wanted:
            self.network.recompute_activations()
        self.budget = self._chosen_budget(longest)

    def pack(self, trie: RunTrie, *, shared: bool) -> Packing:
        """Cut a trie, or a part of one, into packs within the budget."""
        self._packing = (SharedPacking if shared else PlainPacking)(trie, self.budget)
        return self._packing

    def _chosen_budget(self, longest: int) -> int:
        tokens = self.settings.pack_tokens
        if tokens == "auto":
            tokens = self._budget_from_memory(longest)
        return int(min(tokens, self._most_tokens))

    def _budget_from_memory(self, longest: int) -> int:
        return memory.pack_tokens(self.network, self._free_bytes, longest)

    @cached_property
    def _free_bytes(self) -> int:
        """The memory that is left for activations.

        It is read once, at the first batch, so that a batch's old and new log-probabilities come
        from the same packs, and are rounded alike.
        """
        self.network.free_sampler_memory()
        trained = sum(p.nbytes for group in self.optimizer.param_groups for p in group["params"])
        if self.team.is_sharded:
            trained //= self.team.size
        to_come = trained * (1 if self.optimizer.state else 3)  # gradients, and Adam's two moments
        if self.team.is_sharded:
            to_come += self.team.gathered_bytes
        elif self.network.is_mixed and self.network.holds_weights:
            # The casts of the weights are kept for the backward pass.
            to_come += sum(weight.nbytes for weight in self.network.model.parameters()) // 2
        return self.team.least(memory.free_bytes(self.network.device) - to_come)

    def within_memory(self, work: Callable[[], T]) -> T:
        """Call `work`, which computes a whole batch, and retry it if memory runs out.

        Several ranks cannot start a batch over, so each retries its own share by `retrying`.
        """
        self.network.free_sampler_memory()
        return work() if self.team.size > 1 else self.retrying(work)

    def retrying(self, work: Callable[[], T]) -> T:
        """Call `work` and return its result, retrying with less memory each time memory runs out.

        A retry first clears the gradients.

        Raises:
            ForkgymError: If memory runs out and no more can be saved, or the model is sharded.
        """
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
                if not (is_full or "allocate memory" in str(error)):
                    raise
                if self.team.is_sharded:  # the other ranks are in the middle of the same pass
                    raise ForkgymError(
                        f"Memory ran out on rank {self.team.rank}, in passes of {self.budget} "
                        f"tokens. Resume with learner.pack_tokens={self.budget // 2} and "
                        "learner.recompute=true, or on more ranks."
                    ) from error
            finally:
                packing, self._packing = self._packing, None
            self.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            self._save_memory(packing)

    def _save_memory(self, packing: Packing | None) -> None:
        """Take the next step to save memory.

        Long packs are halved first, then activations are recomputed, and then short packs are
        halved.
        """
        fullest = packing.divisible_tokens if packing else 0
        if packing and fullest < _SHORT_PASS and not self.network.recomputes:
            self.network.recompute_activations()
            log.warning("Memory ran out. Going on with learner.recompute=true.")
        elif fullest >= 2 * _FEWEST_TOKENS:
            self._most_tokens = self.budget = fullest // 2
            log.warning("Memory ran out. Going on with learner.pack_tokens=%d.", self._most_tokens)
        else:
            raise ForkgymError(
                "One sequence alone does not fit into memory, beside the weights and the "
                "optimiser. Shorten the context with max_context or a context strategy, or train "
                "LoRA, or a smaller model."
            )
