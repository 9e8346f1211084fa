"""The optimiser that the policy's learner and the critic's have in common."""

import gc
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from forkgym.core.errors import ForkgymError
from forkgym.engine import memory
from forkgym.engine.network import Network
from forkgym.engine.packing import Packing, PlainPacking, SharedPacking, divided
from forkgym.engine.settings import Learning
from forkgym.engine.team import Team
from forkgym.engine.trie import Trie

log = logging.getLogger(__name__)

T = TypeVar("T")
_SHORT_PASS = 2048
"""Rather than make shorter passes, the learner recomputes activations."""
_FEWEST_TOKENS = 32
"""Smaller packs would save next to no memory."""


class Descent:
    """Trains those of a network's parameters that require a gradient, and any `more`."""

    def __init__(
        self,
        network: Network,
        settings: Learning,
        more: Mapping[str, nn.Parameter] | None = None,
        team: Team | None = None,
    ) -> None:
        self.team = team or Team()
        self.pack_tokens = 0
        """The token budget of the latest batch."""
        self._most_tokens = math.inf
        """What the budget has been cut to, after memory ran out."""
        self._packing: Packing | None = None
        self.network = network
        self.settings = settings
        self.parameters = {n: p for n, p in network.model.named_parameters() if p.requires_grad}
        self.parameters |= more or {}
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(),
            lr=settings.lr,
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        if settings.recompute:
            network.recompute_activations()

    def moments(self) -> dict[str, Tensor]:
        return {
            f"{name}:{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }

    def load_moments(self, moments: Iterable[tuple[str, Tensor]]) -> None:
        numbers = {name: number for number, name in enumerate(self.parameters)}
        state: dict[str, Any] = self.optimizer.state_dict() | {"state": {}}
        for label, value in moments:
            name, key = label.rsplit(":", 1)
            own = self.team.like(self.parameters[name], value) if value.dim() else value
            state["state"].setdefault(numbers[name], {})[key] = own
        self.optimizer.load_state_dict(state)

    def _step(self) -> float:
        """Apply the gradient, and return its norm."""
        norm = nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.max_grad_norm)
        if not (norm := self.team.whole(norm)).isfinite():
            raise ForkgymError("The gradient is not finite, so the update was not applied.")
        if norm:
            for group in self.optimizer.param_groups:
                group["lr"] = self.settings.rate(self.network.version)
            self.optimizer.step()
            self.network.version += 1
        return norm.item()

    def _pack(self, trie: Trie, *, shared: bool) -> Packing:
        """This rank's packs of a trie. Without `shared`, they hold plain sequences."""
        # A plain sequence cannot be cut. A shared one can, but short passes leave a GPU idle, and
        # compute most tokens twice in any case.
        wanted = min(trie.longest, _SHORT_PASS) if shared else trie.longest
        if self.settings.pack_tokens == "auto" and self._budget_from_memory(trie) < wanted:
            self.network.recompute_activations()
        self.pack_tokens = self._budget(trie)
        if self.team.size > 1:
            trie = Trie(divided(trie, self.team.size, shared=shared)[self.team.rank])
        self._packing = (SharedPacking if shared else PlainPacking)(trie, self.pack_tokens)
        return self._packing

    def _budget(self, trie: Trie) -> int:
        tokens = self.settings.pack_tokens
        if tokens == "auto":
            tokens = self._budget_from_memory(trie)
        return int(min(tokens, self._most_tokens))

    def _budget_from_memory(self, trie: Trie) -> int:
        return memory.pack_tokens(self.network, self._free_bytes, trie.longest)

    @cached_property
    def _free_bytes(self) -> int:
        """What is left for activations. It is read once, at the first batch, so that a batch's old
        and new log-probabilities come from the same packs, and are rounded alike."""
        self.network.free_sampler_memory()
        trained = sum(parameter.nbytes for parameter in self.parameters.values())
        if self.team.is_sharded:
            trained //= self.team.size
        to_come = trained * (1 if self.optimizer.state else 3)  # gradients, and Adam's two moments
        if self.network.is_mixed:  # the casts of the weights are kept for the backward pass
            to_come += sum(weight.nbytes for weight in self.network.model.parameters()) // 2
        return self.team.least(memory.free_bytes(self.network.device) - to_come)

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Do the work, and again in less memory for as long as memory runs out."""
        self.network.free_sampler_memory()
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
                if self.team.size > 1 or not (is_full or "allocate memory" in str(error)):
                    raise  # other ranks are in the middle of a pass, and cannot start over
            finally:
                packing, self._packing = self._packing, None
            self.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            self._save_memory(packing)

    def _save_memory(self, packing: Packing | None) -> None:
        """Halve long packs, then recompute activations, and then halve short packs too."""
        fullest = packing.divisible_tokens if packing else 0
        if packing and fullest < _SHORT_PASS and not self.network.recomputes:
            self.network.recompute_activations()
            log.warning("Memory ran out. Going on with learner.recompute=true.")
        elif fullest >= 2 * _FEWEST_TOKENS:
            self._most_tokens = fullest // 2
            log.warning("Memory ran out. Going on with learner.pack_tokens=%d.", self._most_tokens)
        else:
            raise ForkgymError(
                "One sequence alone does not fit into memory, beside the weights and the "
                "optimiser. Shorten the context with max_context or a context strategy, or train "
                "LoRA, or a smaller model."
            )

    def _copies(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters.values()]

    @contextmanager
    def _using(self, copies: Sequence[Tensor]) -> Iterator[None]:
        def swap() -> None:
            for parameter, other in zip(self.parameters.values(), copies, strict=True):
                if self.team.is_sharded:  # FSDP holds on to the storage
                    own = parameter.detach().clone()
                    parameter.detach().copy_(other)
                    other.copy_(own)
                else:
                    parameter.data, other.data = other.data, parameter.data

        swap()
        try:
            yield
        finally:
            swap()
