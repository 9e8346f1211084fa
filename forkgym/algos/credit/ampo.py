"""AMPO's credit, which chooses the guide's solutions that the policy can best follow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from forkgym.algos.credit.baselines import comparable, standardized
from forkgym.algos.credit.likelihood import mean_logprobs
from forkgym.core.batch import Path
from forkgym.core.probes import Prober
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree, Turn


class AMPOCredit(Settings):
    """AMPO (arXiv 2510.02227) puts a guide's solutions in place of failures, and gives R - mean R.

    The authors rank solutions by how likely each one's reasoning makes the reference answer. Ours
    ranks by the mean log-probability of the solution's own tokens, which needs no such answer.
    The chosen ones are marked as demonstrations, for the loss `ampo`.
    """

    needs: ClassVar[tuple[str, ...]] = ("prober",)

    replacements: int = Field(2, ge=1)
    """The most failures of a group to replace. One always stays."""

    def __call__(self, trees: Sequence[Tree], prober: Prober) -> list[Path]:
        groups = [comparable(tree) for tree in trees]
        # Only a group with more solutions than places has a choice to make.
        choices = [_solutions(group) for group in groups if self._has_a_choice(group)]
        likelihood = mean_logprobs([episode for each in choices for episode in each], prober)
        paths = []
        for number, group in enumerate(groups):
            mixed = self._mixed(group, likelihood)
            advantages = standardized([episode.reward for episode in mixed], divide=False)
            for episode, advantage in zip(mixed, advantages, strict=True):
                path = Path.per_episode(episode, advantage, group=number)
                paths.append(replace(path, demonstration=episode.guided))
        prober.report(guide_solutions=sum(path.demonstration for path in paths))
        return paths

    def _places(self, group: list[Episode]) -> int:
        failures = len(group) - len(_solutions(group))
        return max(0, min(self.replacements, failures - 1))

    def _has_a_choice(self, group: list[Episode]) -> bool:
        return len(_solutions(group)) > self._places(group)

    def _mixed(self, group: list[Episode], likelihood: dict[Turn, float]) -> list[Episode]:
        """The group with the likeliest solutions in place of the policy's worst episodes."""
        solutions = _solutions(group)
        if self._has_a_choice(group):
            solutions.sort(key=lambda episode: -likelihood[episode.last])
        chosen = solutions[: self._places(group)]
        own = [episode for episode in group if not episode.guided]
        worst = sorted(own, key=lambda episode: episode.reward)[: len(chosen)]
        replaced = {episode.last for episode in worst}
        mixed = [episode for episode in own if episode.last not in replaced] + chosen
        return mixed if len(mixed) > 1 else []  # a lone episode has no baseline


def _solutions(group: list[Episode]) -> list[Episode]:
    return [episode for episode in group if episode.guided]
