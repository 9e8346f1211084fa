"""SWEET-RL's credit rule, with a judge of turns that sees what the policy cannot."""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence

from pydantic import Field

from forkgym.algos.credit.learned import Learned
from forkgym.algos.losses.preference import Preference
from forkgym.algos.notes.privileged import reference
from forkgym.core.batch import Path
from forkgym.core.critics import CriticSpec, Judge
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn

Pair = tuple[list[Turn], list[Turn]]
"""The better turns, and the worse."""


class SweetRL(Learned):
    """SWEET-RL (arXiv 2503.15478) ranks new actions by a judge that sees privileged information.

    The judge learns from pairs of a better and a worse episode. The policy then samples new actions
    in the contexts of played turns, and the judge sorts them into pairs of a winner and a loser,
    for the `Preference` loss.
    """

    fields: tuple[str, ...] = ()
    """The task's fields that the judge sees, in place of the environment's `privileged` text."""
    beta: float = Field(0.1, gt=0)
    """The beta of the DPO loss that trains the judge."""
    episode_pairs: int = Field(8, ge=1)
    """The most pairs of episodes of each task that the judge trains on."""
    contexts: int = Field(4, ge=1)
    """The most turns of each task in whose context the policy samples new actions."""
    candidates: int = Field(16, ge=2)
    """How many new actions are sampled in each such context."""
    pairs: int = Field(4, ge=1)
    """The most pairs of a winner and a loser that are drawn from each context's candidates."""
    critic_lr: float = Field(1e-4, gt=0)
    warmup_steps: int = Field(10, ge=0)

    @property
    def critic(self) -> CriticSpec:
        return CriticSpec(heads=0, lr=self.critic_lr)

    async def __call__(self, trees: Sequence[Tree], judge: Judge) -> list[Path]:
        rng = random.Random(judge.seed)
        notes = {tree: self.note(tree.task, judge.privileged) for tree in trees}
        lessons = [pair for tree in trees for pair in self._lessons(tree, notes[tree], judge, rng)]
        judge.report(judge_pairs=len(lessons))
        loss = Preference(beta=self.beta, imitation=0, turn_means=True)
        if lessons:
            for _ in range(self.critic_steps):
                await judge.update(_paths(lessons), loss)
        if self._warms_up(judge):
            return []

        logged = []
        for tree in trees:
            turns = [*dict.fromkeys(turn for episode in tree.kept() for turn in episode.turns)]
            logged += [(tree, turn) for turn in rng.sample(turns, min(self.contexts, len(turns)))]
        drawn = iter(await judge.propose([t for _, t in logged for _ in range(self.candidates)]))
        groups = []
        for tree, _ in logged:
            actions = filter(None, itertools.islice(drawn, self.candidates))
            with_note = {action: judge.informed(action, notes[tree]) for action in actions}
            groups.append({action: seen for action, seen in with_note.items() if seen})
        gains = await judge.gains([seen for group in groups for seen in group.values()])
        pairs = []
        for group in groups:
            pairs += self._ranked({turn: gains[seen] for turn, seen in group.items()}, rng)
        return _paths(pairs)

    def note(self, task: Task, privileged: Callable[[Task], str]) -> str:
        """The text about a task that only the judge sees: its `fields`, or else `privileged`'s."""
        return reference(task, self.fields, privileged, setting="credit.fields")

    def _lessons(self, tree: Tree, note: str, judge: Judge, rng: random.Random) -> list[Pair]:
        """Draw pairs of a tree's episodes with unequal rewards, with the note in their context."""
        seen = []
        for episode in tree.kept():
            with_note = [judge.informed(turn, note) for turn in episode.turns]
            turns = [turn for turn in with_note if turn]
            if turns and len(turns) == len(episode.turns):
                seen.append((round(episode.reward, 9), turns))
        pairs = [
            (better, worse)
            for (reward, better), (other_reward, worse) in itertools.permutations(seen, 2)
            if reward > other_reward
        ]
        return rng.sample(pairs, min(self.episode_pairs, len(pairs)))

    def _ranked(self, gains: dict[Turn, float], rng: random.Random) -> list[Pair]:
        """Draw pairs of a winner from the better half of the actions and a loser from the worse.

        A pair is left out if the judge cannot tell its actions apart.
        """
        best_first = sorted(gains, key=lambda turn: -round(gains[turn], 5))
        half = len(gains) // 2
        if not half:
            return []
        pairs: list[Pair] = []
        for _ in range(self.pairs):
            winner = rng.choice(best_first[:half])
            loser = rng.choice(best_first[half:])
            if gains[winner] - gains[loser] > 1e-4:
                pairs.append(([winner], [loser]))
        return pairs


def _paths(pairs: Iterable[Pair]) -> list[Path]:
    return [
        Path.per_turn(turns, [sign] * len(turns), group=group)
        for group, pair in enumerate(pairs)
        for turns, sign in zip(pair, (1.0, -1.0), strict=True)
    ]
