"""The learner: gradients of any loss over trees of turns, one pack at a time."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from forkgym.core.batch import Logits, Path, Reduction
from forkgym.core.errors import MismatchError, UsageError
from forkgym.core.protocols import Loss, Scores
from forkgym.core.tree import Turn
from forkgym.engine.descent import Descent
from forkgym.engine.layout import Layout
from forkgym.engine.network import Network
from forkgym.engine.packing import Pack, pack
from forkgym.engine.settings import Learning
from forkgym.engine.team import Team

_FEW_TOKENS = 32
"""Among stale ones, fewer fresh tokens than these say little beside bfloat16's noise."""


class Scored(dict[Turn, Tensor]):
    def __init__(self, names: Sequence[str]) -> None:
        self.reduced: dict[str, dict[Turn, Tensor]] = {name: {} for name in names}


class PackedLearner(Descent):
    """The loss always sees the whole batch, so its divisors cannot depend on how that is packed."""

    def __init__(
        self,
        network: Network,
        settings: Learning,
        *,
        temperature: float = 1.0,
        reference: bool = False,
        teacher: Network | None = None,
        decode: Callable[[list[int]], str] | None = None,
        team: Team | None = None,
    ) -> None:
        """With `reference`, keep a copy of the trained weights as they are now."""
        super().__init__(network, settings, team=team)
        self._fresh = 0
        self.temperature = temperature
        self._initial = self._copies() if reference else []
        self._teacher = teacher
        self._decode = decode

    def score(self, turns: Sequence[Turn], loss: Loss | None = None) -> Scores:
        reductions = getattr(loss, "old_reductions", {})
        return self._within_memory(lambda: self._score(self.network, turns, reductions))

    def begin_step(self) -> None:
        """From now on, tokens of earlier weights are stale, and say nothing about the sampler."""
        self._fresh = self.network.version

    def reference(self, turns: Sequence[Turn]) -> Scores:
        """Under the weights that training started from."""
        if not self._initial:
            raise UsageError("The loss needs a reference: build the learner with reference=True.")
        with self._using(self._initial):
            return self.score(turns)

    def update(
        self, paths: Sequence[Path], loss: Loss, old: Scores | None = None, *, moved: bool = False
    ) -> dict[str, float]:
        try:
            metrics = self._within_memory(lambda: self.backward(paths, loss, old))
            if moved:
                metrics = {k: v for k, v in metrics.items() if not k.startswith("logprob_gap")}
            if not metrics["trained_tokens"]:
                # Adam's momentum would move the weights although the batch says nothing.
                return metrics
            if (gap := metrics.get("logprob_gap", 0.0)) > self.settings.max_logprob_gap:
                raise MismatchError(
                    f"The sampler's log-probabilities differ from the learner's by {gap:.3g} a "
                    f"token, over learner.max_logprob_gap = {self.settings.max_logprob_gap}. It "
                    "is probably serving other weights, or sampling with other settings."
                )
            return metrics | {"grad_norm": self._step()}
        finally:
            self.optimizer.zero_grad()

    def backward(
        self, paths: Sequence[Path], loss: Loss, old: Scores | None = None
    ) -> dict[str, float]:
        """Add the loss's gradient to the parameters."""
        if any(not turn.action_ids for path in paths for turn in path.turns):
            self._pack([turn for path in paths for turn in path.turns])  # refuses them by name
        needs = getattr(loss, "needs", ())
        layout = Layout(paths, self.network.device, self._decode if "sentences" in needs else None)
        skip = getattr(loss, "needs_advantage", False)
        turns = [turn for turn in layout.starts if not skip or turn in layout.advantaged]
        if not turns:
            return {"trained_tokens": 0}

        fixed = self._constants(layout, turns, loss, old)
        reductions = _reductions(loss, on_policy=old is None)
        score = partial(
            self.network.score,
            temperature=self.temperature,
            reductions=[*reductions.values()],
            teacher=self._teacher if "teacher_logits" in needs else None,
        )
        packs = [(each, layout.columns(each.turns)) for each in self._pack(turns)]
        scores = layout.recorded.new_zeros(1 + len(reductions), len(layout.recorded))
        scores[0] = fixed.get("old", layout.blank())

        def value_of(scores: Tensor) -> Tensor:
            return loss(
                layout.batch(fixed | dict(zip(("logprobs", *reductions), scores, strict=True)))
            )

        team, share = self.team, self.team.share([each for each, _ in packs])
        is_own = torch.zeros_like(layout.recorded, dtype=torch.bool)
        for own in (place for place in share if place is not None):
            is_own[packs[own][1]] = True
        with self.network.attention():
            if len(packs) > 1 and not getattr(loss, "separable", False):
                # A token's gradient may depend on any other pack, so all are scored first.
                with torch.no_grad():
                    for place in share:
                        found = team.run(
                            partial(score, _idle() if place is None else packs[place][0])
                        )
                        if place is not None:
                            scores[:, packs[place][1]] = found
                scores = team.joined(scores, is_own)
            for count, place in enumerate(share, 1):
                with team.accumulating(count < len(share)):
                    if place is None:
                        (team.run(partial(score, _idle()))[0].sum() * 0).backward()
                        continue
                    each, columns = packs[place]
                    live = scores.index_copy(1, columns, team.run(partial(score, each)))
                    value = value_of(live)
                    if not (
                        isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad
                    ):
                        raise UsageError("A loss must return a scalar tensor that has a gradient.")
                    (value * team.size).backward()  # torch averages over the ranks
                    scores = live.detach()
        scores = team.joined(scores, is_own)

        columns, sampled = layout.counted(turns), layout.counted(turns, sampled=True)
        gaps = (fixed.get("old", scores[0]) - layout.recorded)[sampled].abs()
        is_known, is_stale = (
            layout.recorded[sampled].isfinite(),
            layout.versions[sampled] < self._fresh,
        )
        known, stale = gaps[is_known & ~is_stale], gaps[is_known & is_stale]
        metrics = {
            "loss": value_of(scores).item(),
            "trained_tokens": len(columns),
            "packed_tokens": sum(len(each.trie) for each, _ in packs),
            "advantage_share": len(layout.advantaged) / len(layout.starts),
            "missing_logprobs": len(sampled) - len(known) - len(stale),
        }
        if len(stale):
            metrics["stale_gap"] = stale.mean().item()
        if len(known) and (len(known) >= _FEW_TOKENS or not len(stale)):
            metrics |= {"logprob_gap": known.mean().item(), "logprob_gap_max": known.max().item()}
        means = dict(zip(reductions, scores[1:], strict=True))
        gaps_to = {"kl": "reference", "teacher_kl": "teacher"}
        means |= {name: scores[0] - fixed[key] for name, key in gaps_to.items() if key in fixed}
        if old is not None:
            means["log_ratio"] = (scores[0] - fixed["old"]).abs()
        for name in sorted(means.keys() - getattr(loss, "old_reductions", {}).keys()):
            metrics[name] = means[name][sampled if len(sampled) else columns].mean().item()
        return metrics

    def _constants(
        self, layout: Layout, turns: Sequence[Turn], loss: Loss, old: Scores | None
    ) -> dict[str, Tensor]:
        """By column, what the loss reads that does not depend on the current weights."""
        needs, found = getattr(loss, "needs", ()), {}
        if old is not None:
            found["old"] = old
            for name in getattr(loss, "old_reductions", {}):
                if name not in getattr(old, "reduced", {}):
                    raise UsageError("For this loss, a schedule must call score(turns, loss).")
                found[name] = old.reduced[name]  # type: ignore[attr-defined]
        if "reference" in needs:
            found["reference"] = self.reference(turns)
        if "teacher" in needs and self._teacher:
            found["teacher"] = self._score(self._teacher, turns, {})
        return {name: layout.spread(scores, turns) for name, scores in found.items()}

    @torch.no_grad()
    def _score(
        self, network: Network, turns: Sequence[Turn], reductions: Mapping[str, Reduction]
    ) -> Scores:
        scores, team = Scored([*reductions]), self.team
        packs = self._pack(list(dict.fromkeys(turns)))
        ends = [0, *itertools.accumulate(len(each.targets) for each in packs)]
        rows = torch.zeros(1 + len(reductions), ends[-1], device=self.network.device)
        is_own = torch.zeros_like(rows[0], dtype=torch.bool)
        with network.attention():
            for place in team.share(packs):
                each = _idle() if place is None else packs[place]
                call = partial(network.score, each, self.temperature, [*reductions.values()])
                found = team.run(call) if network is self.network else call()
                if place is not None:
                    rows[:, ends[place] : ends[place + 1]] = found
                    is_own[ends[place] : ends[place + 1]] = True
        ordered = [turn for each in packs for turn in each.turns]
        lengths = [len(turn.action_ids) for turn in ordered]
        for own, row in zip(
            (scores, *scores.reduced.values()), team.joined(rows, is_own), strict=True
        ):
            own.update(zip(ordered, row.split(lengths), strict=True))
        return scores

    def _pack(self, turns: Sequence[Turn]) -> list[Pack]:
        """The teacher reads the same packs."""
        plain = self._teacher and not self._teacher.packs
        self._fullest = 0
        return pack(turns, 0) if plain else super()._pack(turns)


def _idle() -> Pack:
    return pack([Turn(context_ids=[0], action_ids=[0])], 0)[0]


def _reductions(loss: Loss, *, on_policy: bool) -> dict[str, Reduction]:
    """Those to compute in the pass that has a gradient."""
    found: dict[str, Reduction] = dict(getattr(loss, "reductions", {}))
    if "entropy" in getattr(loss, "needs", ()):
        found["entropy"] = _entropy
    for name, reduce in getattr(loss, "old_reductions", {}).items() if on_policy else ():
        found[name] = torch.no_grad()(reduce)
    return found


def _entropy(logits: Logits) -> Tensor:
    logprobs = logits.own.log_softmax(-1)
    return -(logprobs.exp() * logprobs.clamp_min(-1e4)).sum(-1)
