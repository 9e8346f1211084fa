"""SPAE's credit rule, which probes after each turn how near the model is to the right answer."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import Field

from forkgym.algos.credit.baselines import comparable, standardized
from forkgym.core.batch import Path
from forkgym.core.probes import LEAD, Chances, Probe, Prober
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree, Turn


class SPAE(Settings):
    """SPAE (arXiv 2601.03823) adds each turn's change in `potential` to GRPO's advantage.

    Once the potential is saturated the model knows the answer, so a good episode's further turns
    get less credit, until the one that answers. The potential and its threshold are the authors'.
    Their code has no trainer, so `weight`, `damping` and the way in which they act are ours.
    """

    needs: ClassVar[tuple[str, ...]] = ("prober", "answer")

    answer_field: str | None = None
    """The task's field with the reference answer. By default the environment's `answer` is used."""
    lead: str = LEAD
    weight: float = Field(0.5, ge=0)
    """The weight of a turn's change in potential."""
    saturation: float = 0.9
    """The potential above which the model counts as knowing the answer."""
    damping: float = Field(0.5, ge=0, le=1)
    """The factor on a positive advantage in the turns after saturation."""
    from_start: bool = True
    """Whether to probe before the first turn too, so that an agent's first call can earn credit.
    The authors do not, and give the first step no change."""

    def __call__(self, trees: Sequence[Tree], prober: Prober) -> list[Path]:
        groups = [comparable(tree) for tree in trees]
        probes: dict[Turn, list[Probe | None]] = {}
        for tree, episodes in zip(trees, groups, strict=True):
            answer = prober.answer(tree.task, self.answer_field)
            probes |= {episode.last: self._probes(episode, answer) for episode in episodes}
        found = prober.chances([probe for own in probes.values() for probe in own if probe])
        potentials = {probe: potential(chances) for probe, chances in found.items()}
        for probe, value in potentials.items():
            if probe.where == "after":
                probe.turn.marks["potential"] = round(value, 6)
        if potentials:
            prober.report(mean_potential=statistics.fmean(potentials.values()))

        paths = []
        for group, episodes in enumerate(groups):
            outcomes = standardized([episode.reward for episode in episodes])
            for episode, outcome in zip(episodes, outcomes, strict=True):
                advantages = self._advantages(episode, outcome, probes[episode.last], potentials)
                paths.append(Path.per_turn(episode.turns, advantages, group=group))
        return paths

    def _probes(self, episode: Episode, answer: str) -> list[Probe | None]:
        """The probe before an episode's first turn, and one after each turn. None is no probe."""
        after: list[Probe | None] = []
        for turn in episode.turns:
            # Nothing follows an answer, or a reply that was cut off.
            could_go_on = not turn.done or (turn.observation and not turn.terminated)
            after.append(Probe(turn, "after", answer, self.lead) if could_go_on else None)
        if not (self.from_start and any(after)):
            return [None, *after]
        return [Probe(episode.turns[0], "before", answer, self.lead), *after]

    def _advantages(
        self,
        episode: Episode,
        outcome: float,
        probes: Sequence[Probe | None],
        potentials: Mapping[Probe, float],
    ) -> list[float]:
        before, *afters = (potentials.get(probe) if probe else None for probe in probes)
        is_saturated = False
        advantages = []
        for turn, after in zip(episode.turns, afters, strict=True):
            is_needless = is_saturated and outcome > 0 and not turn.terminated
            advantage = outcome * self.damping if is_needless else outcome
            if after is not None:
                if before is not None:
                    advantage += self.weight * (after - before)
                is_saturated = is_saturated or after > self.saturation
                before = after
            advantages.append(advantage)
        return advantages


def potential(chances: Chances) -> float:
    """1 if the model is sure of the right answer, -1 if of a wrong one, and near 0 if unsure."""
    correctness = chances.mean_probability
    confidence = math.exp(-statistics.fmean(chances.entropies))
    return 1.5 * correctness * confidence + 0.5 * correctness - confidence
