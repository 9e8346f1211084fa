"""SkillGate's credit rule, which credits the choice of a skill apart from the episode's outcome."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from pydantic import Field

from forkgym.algos.credit.baselines import standardized
from forkgym.core.batch import Path
from forkgym.core.errors import UsageError
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree, calls_made, offered


@dataclass
class _Read:
    """One tool call that reads a skill, with the ranges of its tokens and of the skill's name."""

    path: Path
    turn: int
    call: range
    naming: range
    advantage: float


class SkillGate(Settings):
    """SkillGate (DeepExperience/SkillGate) is GRPO with a separate advantage for skill choice.

    GRPO's advantage applies outside the tool calls that read a skill. The tokens of the skill's
    name get 1 if the call is the episode's only read and names the right skill, and otherwise 0,
    minus the mean over the group's reads.

    The authors add two losses. Here the losses' weights are in the advantages, which comes to the
    same under a clipped loss with a token mean.
    """

    needs: ClassVar[tuple[str, ...]] = ("spans",)

    tool: str = "read_skill"
    """The name of the tool that reads a skill."""
    argument: str = "name"
    """That tool's argument that names the skill."""
    field: str = "skill"
    """The task's field that names the right skill."""
    selector_weight: float = Field(0.2, ge=0)
    """The weight of the loss on the choice of skill, relative to GRPO's loss."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths, reads = [], []
        for group, tree in enumerate(trees):
            episodes = tree.kept()
            self._check(tree, episodes)
            advantages = standardized([episode.reward for episode in episodes])
            if len(episodes) < 2 or not any(advantages):
                continue
            own: list[_Read] = []
            for episode, advantage in zip(episodes, advantages, strict=True):
                paths.append(Path.per_episode(episode, advantage, group=group))
                own += self._reads(paths[-1], tree.task[self.field])
            mean = fmean([read.advantage for read in own] or [0.0])
            for read in own:
                read.advantage -= mean
            reads += own
        self._weigh(paths, reads)
        return paths

    def _check(self, tree: Tree, episodes: list[Episode]) -> None:
        tools = {each["function"]["name"] for e in episodes for each in offered(e.last)}
        if episodes and (self.tool not in tools or self.field not in tree.task):
            raise UsageError(
                f"SkillGate needs a tool {self.tool!r} and tasks with a field {self.field!r}, as "
                "in forkgym/Skills-v0. Name yours with credit.tool and credit.field."
            )

    def _reads(self, path: Path, right: object) -> list[_Read]:
        reads = []
        for t, turn in enumerate(path.turns):
            spans = {label: range(start, end) for label, start, end in turn.spans}
            for number, call in enumerate(calls_made(turn)):
                if call.name == self.tool:
                    whole = spans.get(f"call:{number}", range(0))
                    naming = spans.get(f"argument:{number}:{self.argument}", range(0))
                    is_right = call.arguments.get(self.argument) == right
                    reads.append(_Read(path, t, whole, naming, float(is_right)))
        if len(reads) > 1:  # a read counts as right only if it is the episode's only one
            for read in reads:
                read.advantage = 0.0
        return reads

    def _weigh(self, paths: list[Path], reads: list[_Read]) -> None:
        total = sum(sum(counts) for path in paths for counts in path.counts)
        inside = {
            (id(read.path), read.turn, k)
            for read in reads
            for k in read.call
            if read.path.counts[read.turn][k]
        }
        for path in paths:
            scale = total / max(1, total - len(inside))
            path.advantages = [[a * scale for a in row] for row in path.advantages]
        for read in reads:
            for k in read.call:
                read.path.advantages[read.turn][k] = 0.0
        chosen = [read for read in reads if read.advantage and read.naming]
        for read in chosen:
            weight = self.selector_weight * total / (len(chosen) * len(read.naming))
            for k in read.naming:
                read.path.advantages[read.turn][k] = read.advantage * weight
