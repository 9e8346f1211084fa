"""A causal language model as the learner and the sampler use it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from forkgym.core.batch import Logits, Reduction
from forkgym.core.errors import describe
from forkgym.core.tree import Turn
from forkgym.engine import flex
from forkgym.engine.attention import NAME, Cache, Chain, Plan
from forkgym.engine.cpu_linear import apply_linear
from forkgym.engine.packing import Pack, pack

log = logging.getLogger(__name__)

LOGITS_PER_CHUNK = 2**24


class Network:
    """Runs a model over tries where a probe shows that this is exact, else over plain sequences."""

    def __init__(self, model: Any, *, packing: bool = True, attention: str = "auto") -> None:
        # Dropout would make the learner's log-probabilities differ from the sampler's.
        self.model = model.eval()
        self.config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.max_context: int | None = getattr(self.config, "max_position_embeddings", None)
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Beyond this, later tokens change the encoding of earlier ones, and so their scores.
            self.max_context = rope["original_max_position_embeddings"]
            log.warning("This model's context is limited to %d tokens.", self.max_context)
        self.version = 0
        """How many updates the weights have seen."""
        self._head = model.get_output_embeddings()
        self._own_head = self._probe_head()
        self.packs = False
        self.flex = attention == "flex" or (attention == "auto" and self.device.type == "cuda")
        if packing and self.flex and (obstacle := self._obstacle()):
            self.flex = False
            if not self._obstacle():
                log.warning("FlexAttention is not used: %s.", obstacle)
        if packing and (obstacle := self._obstacle()):
            log.warning("Shared prefixes are computed apart for this model: %s.", obstacle)
        else:
            self.packs = packing

    @contextmanager
    def attention(self) -> Iterator[None]:
        """Hold this around a forward pass and its backward pass, which may recompute it."""
        usual = self.config._attn_implementation
        if self.packs:
            self.config._attn_implementation = NAME
        try:
            yield
        finally:
            self.config._attn_implementation = usual

    def logits(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        keep: Sequence[int],
        plan: Plan | None,
    ) -> Tensor:
        """One pass; the logits at the indices `keep`."""
        packed = {"trie_plan": plan, "position_ids": self.tensor([positions])} if plan else {}
        logits: Tensor = self.model(
            input_ids=self.tensor([tokens]),
            logits_to_keep=self.tensor(keep),
            use_cache=False,
            **packed,
        ).logits[0]
        assert len(logits) in (1, len(keep)), "the model ignores logits_to_keep"
        return logits

    def plan(self, chains: Sequence[Chain], cache: Cache | None = None) -> Plan:
        if self.flex and cache is None and len(chains) > 1:
            mask = flex.block_mask([chain.path for chain in chains], self.device)
            return Plan(none := self.tensor([]), 0, none, [], flex=mask)
        return Plan.of(chains, self.device, self.model.dtype, cache)

    def tensor(self, ids: Sequence[Any]) -> Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self.device)

    @torch.no_grad()
    def embed(self, ids: Sequence[int]) -> Any:
        """Input embeddings as a NumPy array."""
        return self.model.get_input_embeddings()(self.tensor(ids)).float().cpu().numpy()

    def score(
        self,
        pack: Pack,
        temperature: float = 1.0,
        reductions: Sequence[Reduction] = (),
        teacher: "Network | None" = None,
    ) -> Tensor:
        """One column per target of the pack: its log-probability, then each reduction."""
        assert self.packs or len(pack.chains) == 1, "a trie would be read as one sequence"
        plan = self.plan(pack.chains) if self.packs else None
        return self._score(pack, plan, temperature, reductions, teacher)

    @torch.no_grad()
    def logprobs(self, turn: Turn, temperature: float = 1.0) -> list[float]:
        """The log-probability of each of a turn's action ids, computed without a gradient."""
        with self.attention():
            logprobs: list[float] = self.score(pack([turn], 0)[0], temperature)[0].tolist()
        return logprobs

    def hidden(self, pack: Pack) -> Tensor:
        """One row per target of the pack: the last layer's state just before it."""
        plan = self.plan(pack.chains) if self.packs else None
        slots = [slot for slot, _ in pack.targets]
        return self._hidden(pack.trie.tokens, pack.trie.positions, slots, plan)

    def _score(
        self,
        pack: Pack,
        plan: Plan | None,
        temperature: float = 1.0,
        reductions: Sequence[Reduction] = (),
        teacher: "Network | None" = None,
    ) -> Tensor:
        columns = {pair: column for column, pair in enumerate(dict.fromkeys(pack.targets))}
        slots, targets = zip(*columns, strict=True)
        inputs = [self._rows(pack, slots, plan), self.tensor(targets)]
        if teacher:
            with torch.no_grad(), teacher.attention():
                theirs = teacher.plan(pack.chains) if teacher.packs else None
                inputs.append(teacher._rows(pack, slots, theirs))

        def score(rows: Tensor, targets: Tensor, taught: Tensor | None = None) -> Tensor:
            own = self._finished(rows) / temperature
            chosen = own.log_softmax(-1).gather(1, targets[:, None])[:, 0]
            logits = Logits(own, targets)
            if teacher and taught is not None:
                other = teacher._finished(taught).detach() / temperature
                # Models with one tokenizer may pad their output layers differently.
                shared = min(own.shape[1], other.shape[1])
                logits = Logits(own[:, :shared], targets, other[:, :shared])
            return torch.stack([chosen, *(reduce(logits) for reduce in reductions)])

        # Logits dwarf everything else, so they exist one chunk at a time, in the backward pass too.
        size = max(1, LOGITS_PER_CHUNK // self.config.vocab_size)
        chunks = list(zip(*(each.split(size) for each in inputs), strict=True))
        scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        scores.append(score(*chunks[-1]))
        return torch.cat(scores, dim=1)[:, self.tensor([columns[pair] for pair in pack.targets])]

    def _rows(self, pack: Pack, slots: Sequence[int], plan: Plan | None) -> Tensor:
        """What `_finished` turns into logits."""
        arguments = (pack.trie.tokens, pack.trie.positions, slots, plan)
        return self._hidden(*arguments) if self._own_head else self.logits(*arguments)

    def _finished(self, rows: Tensor) -> Tensor:
        return (self._rescaled(apply_linear(self._head, rows)) if self._own_head else rows).float()

    def _hidden(self, *arguments: Any) -> Tensor:
        """What the output layer would have been given."""
        seen = []

        def divert(_: Any, inputs: tuple[Tensor]) -> Tensor:
            seen.append(inputs[0][0])
            return inputs[0][:, :1].detach()

        with self._head.register_forward_pre_hook(divert):
            self.logits(*arguments)
        return seen[0]

    def _rescaled(self, logits: Tensor) -> Tensor:
        """What Cohere, Granite and Gemma models do after their output layer."""
        if factor := getattr(self.config, "logit_scale", None):
            logits = logits * factor
        if divisor := getattr(self.config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    @torch.no_grad()
    def _probe_head(self) -> bool:
        """Whether the logits can be computed here, in chunks, from the output layer's input."""
        seen = []
        with self._head.register_forward_hook(lambda _, __, out: seen.append(out.clone())):
            logits = self.logits([1, 2, 3], [0, 1, 2], [1, 2], None)
        return len(seen) == 1 and torch.equal(self._rescaled(seen[0][0]).float(), logits.float())

    @torch.no_grad()
    def _obstacle(self) -> str | None:
        """Why the model cannot run over a trie, if it cannot."""
        # A short probe cannot see what only starts at long range, so the config is read too.
        kinds = set(getattr(self.config, "layer_types", None) or ())
        if other := sorted(kinds - {"full_attention"}):
            return f"it has {other[0]} layers"
        if not kinds and getattr(self.config, "sliding_window", None):
            return "it has sliding-window attention"

        turns = [
            Turn(context_ids=[3, 4, 5], action_ids=action)
            for action in ([6, 7, 8, 9, 10, 11], [6, 12, 13, 14], [15, 16, 17, 18])
        ]
        plain = torch.cat([self._score(p, None) for p in pack(turns, 0)], dim=1)
        (joined,) = pack(turns, 100)
        plan = self.plan(joined.chains)
        self.packs = True
        try:
            with self.attention():
                packed = self._score(joined, plan)
                if self.flex and self.device.type == "cuda":
                    self._try_backward(joined)
        except Exception as error:  # a model that is built differently can fail in any way
            return describe(error).removeprefix("UnsupportedError: ")
        finally:
            self.packs = False
        if len(plan.layers) != self.config.num_hidden_layers:
            return "some of its layers do not use the standard attention interface"
        if (packed - plain).abs().mean() > (1e-3 if self.model.dtype == torch.float32 else 0.2):
            return "a probe gave different log-probabilities when packed"
        return None

    @torch.enable_grad()
    def _try_backward(self, probe: Pack) -> None:
        """FlexAttention compiles that pass apart, and it may fail by itself."""
        if (scores := self._score(probe, self.plan(probe.chains))).requires_grad:
            scores.sum().backward()
            self.model.zero_grad()
