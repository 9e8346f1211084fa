"""The optimiser that the policy's learner and the critic's have in common."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from forkgym.core.errors import ForkgymError
from forkgym.core.tree import Turn
from forkgym.engine.network import Network
from forkgym.engine.packing import Pack, pack
from forkgym.engine.settings import Learning
from forkgym.engine.team import Team

log = logging.getLogger(__name__)

T = TypeVar("T")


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
        self.pack_tokens = settings.pack_tokens
        self._fullest = 0
        """The largest of the latest packs that could be split."""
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
            # transformers' own switch works only in training mode, which turns dropout on.
            for layer in network.model.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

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

    def _pack(self, turns: Sequence[Turn]) -> list[Pack]:
        packs = pack(turns, self.pack_tokens if self.network.packs else 0)
        if self.network.packs and 0 < len(packs) < self.team.size:  # or some would stand idle
            packs = pack(turns, sum(len(each.trie) for each in packs) // self.team.size + 1)
        self._fullest = max((len(p.trie) for p in packs if len(p.chains) > 1), default=0)
        return packs

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Do it again with packs of half the size, for as long as memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
                if self.team.size > 1 or not (is_full or "allocate memory" in str(error)):
                    raise  # other ranks are in the middle of a pass, and cannot start over
            self.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            if not self._fullest:
                raise ForkgymError(
                    "One sequence alone does not fit into memory. Set learner.recompute=true, or "
                    "shorten the context with max_context or a context strategy."
                )
            self.pack_tokens = min(self.pack_tokens, self._fullest) // 2
            log.warning("Memory ran out. Going on with learner.pack_tokens=%d.", self.pack_tokens)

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
