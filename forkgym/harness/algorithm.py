"""An algorithm's parts at work in one step."""

import contextlib
import inspect
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from forkgym.algos.shaping.stack import Shaped
from forkgym.core.batch import Path, is_constant
from forkgym.core.critics import CriticSpec
from forkgym.core.errors import UsageError
from forkgym.core.protocols import Curriculum, Growth, Learner, Loss, Rollouts, Schedule, Stateful
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn
from forkgym.harness.config import TrainConfig

if TYPE_CHECKING:
    from forkgym.harness.critics import Counsel
    from forkgym.harness.trainee import Trainee

T = TypeVar("T")


@dataclass(frozen=True)
class Algorithm:
    growth: Growth
    credit: Any
    """A `Credit`, or an async function that also takes a critic."""
    loss: Loss
    schedule: Schedule
    shaping: dict[str, Any] = field(default_factory=dict)
    curriculum: Curriculum | None = None

    @property
    def parts(self) -> dict[str, Any]:
        own = {k: part for k, part in vars(self).items() if k != "shaping" and part is not None}
        return own | {f"shaping.{label}": shaper for label, shaper in self.shaping.items()}

    @property
    def needs(self) -> set[str]:
        return {need for part in self.parts.values() for need in getattr(part, "needs", ())}

    @property
    def samples(self) -> bool:
        """Whether the model plays the training episodes itself."""
        return "demonstrations" not in getattr(self.growth, "needs", ())

    @property
    def taught(self) -> bool:
        return bool(self.needs & {"teacher", "teacher_logits"})

    @property
    def critic(self) -> CriticSpec | None:
        return getattr(self.credit, "critic", None)

    def budgets(self, config: TrainConfig) -> TrainConfig:
        """The config with the statistics that the growth rule needs."""
        count = max(config.sampling.top_logprobs, getattr(self.growth, "top_logprobs", 0))
        sampling = config.sampling.model_copy(update={"top_logprobs": count})
        return config.model_copy(update={"sampling": sampling})

    async def grow(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        growing = self.growth(tasks, rollouts)
        if not inspect.isawaitable(growing):
            raise UsageError("A growth rule must be an async function.")
        return _listed(await growing, Tree, "A growth rule")

    async def mixed_in(self, trees: Sequence[Tree], rollouts: Rollouts) -> list[Tree]:
        """The demonstrations that go with these trees, if a shaper mixes any in."""
        for shaper in (each for each in self.shaping.values() if hasattr(each, "mix")):
            episodes = sum(len(tree.kept()) for tree in trees)
            return await rollouts.demonstrations(shaper.demonstrations(episodes))
        return []

    async def learn(
        self,
        trees: Sequence[Tree],
        shown: Sequence[Tree],
        trainee: "Trainee",
        counsel: "Counsel | None",
        staleness: int,
    ) -> dict[str, float]:
        if self.curriculum:
            self.curriculum.observe(trees)
        if staleness:
            await trainee.backend.run(trainee.learner.begin_step)
        with _paid(trees, self.shaping.values(), trainee.backend.config.episode_tokens):
            if counsel:
                made = self.credit(trees, counsel)
                if not inspect.isawaitable(made):
                    raise UsageError("A credit rule with a critic must be an async function.")
                paths = _listed(await made, Path, "A credit rule")
            else:
                paths = await trainee.backend.run(self._paths, trees)
        metrics = counsel.metrics() if counsel else {}
        shown = () if metrics.get("warming_up") else shown
        metrics |= await trainee.backend.run(self._update, trees, paths, shown, trainee.learner)
        for shaper in (each for each in self.shaping.values() if hasattr(each, "adapt")):
            metrics |= shaper.adapt(metrics) or {}
        return {k: float(v) if not isinstance(v, int) else v for k, v in metrics.items()}

    def _paths(self, trees: Sequence[Tree]) -> list[Path]:
        return _listed(self.credit(trees), Path, "A credit rule")

    def _update(
        self, trees: Sequence[Tree], paths: list[Path], shown: Sequence[Tree], learner: Learner
    ) -> dict[str, float]:
        _note_advantages(paths)
        if not self.shaping:
            return dict(self.schedule(paths, self.loss, learner))
        paths = with_verdicts(trees, paths)
        # They join the groups, so that no minibatch holds demonstrations alone.
        groups = [*dict.fromkeys(path.group for path in paths)] or [0]
        for group, tree in zip(itertools.cycle(groups), shown):
            path = Path.per_episode(tree.episodes()[0], 1.0, group=group)
            paths.append(replace(path, demonstration=True))
        return dict(self.schedule(paths, Shaped(self.loss, [*self.shaping.values()]), learner))

    def state_dict(self) -> dict[str, Any]:
        """A copy, checked to come back from a checkpoint as it is."""
        states = {k: p.state_dict() for k, p in self.parts.items() if isinstance(p, Stateful)}
        with contextlib.suppress(TypeError, ValueError):
            if (stored := json.loads(json.dumps(states, allow_nan=False))) == states:
                return dict(stored)
        raise UsageError(
            f"The state_dict of the {' or '.join(states)} must be plain JSON data: lists, finite "
            "numbers, and dicts with text keys."
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for kind, own in state.items():
            self.parts[kind].load_state_dict(own)


def with_verdicts(trees: Sequence[Tree], paths: Sequence[Path]) -> list[Path]:
    verdicts: dict[Turn, int] = {}
    for tree in trees:
        ends = {(round(episode.reward, 9), episode.solved) for episode in tree.scored()}
        if len(ends) == 1 < len(tree.scored()):
            verdicts |= dict.fromkeys(tree.turns(), 1 if ends.pop()[1] else -1)
    return [replace(p, verdict=verdicts.get(p.turns[0], 0)) if p.turns else p for p in paths]


@contextlib.contextmanager
def _paid(trees: Sequence[Tree], shapers: Iterable[Any], episode_tokens: int) -> Iterator[None]:
    """Within this, rewards include the shapers'. What is stored and reported does not."""
    extra: defaultdict[Turn, float] = defaultdict(float)
    for shaper in (each for each in shapers if hasattr(each, "pay")):
        for turn, amount in shaper.pay(trees, episode_tokens).items():
            if not math.isfinite(amount):
                raise UsageError(f"A shaper must pay finite amounts, not {amount!r}.")
            extra[turn] += float(amount)
    episodes = [episode for tree in trees for episode in tree.scored()] if extra else []
    usual = [(t, t.reward, t.success) for t in (*extra, *(episode.last for episode in episodes))]
    for episode in episodes:
        episode.last.success = episode.solved  # which may rest on the reward
    for turn, amount in extra.items():
        turn.reward, turn.marks["shaped_reward"] = turn.reward + amount, amount
    try:
        yield
    finally:
        for turn, reward, success in usual:
            turn.reward, turn.success = reward, success


def _note_advantages(paths: Sequence[Path]) -> None:
    """Store on each turn what its tokens were given. On several paths, that is a weighted mean."""
    given: defaultdict[Turn, list[tuple[float, list[float], list[bool]]]] = defaultdict(list)
    for path in paths:
        for turn, values, counts in zip(path.turns, path.advantages, path.counts, strict=True):
            given[turn].append((path.weight, values, counts))
    for turn, shares in given.items():
        # The mean is the same for a whole stretch of tokens in which no path's entries change.
        rows = [row for _, values, counts in shares for row in (values, counts)]
        edges = sorted({0, *(end for row in rows for end in _ends_of_runs(row))})
        turn.advantages = []
        for start, end in itertools.pairwise(edges):
            counted = [(w, values[start]) for w, values, counts in shares if counts[start]]
            length, mean = end - start, _weighted_mean(counted)
            if turn.advantages and turn.advantages[-1][1] == mean:
                length += turn.advantages.pop()[0]
            turn.advantages.append((length, mean))


def _ends_of_runs(values: Sequence[Any]) -> Iterable[int]:
    if is_constant(values):
        return [len(values)]
    return itertools.accumulate(len(list(run)) for _, run in itertools.groupby(values))


def _weighted_mean(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Of pairs of a weight and a value, rounded for storage. None if there is no finite mean."""
    weight = sum(w for w, _ in pairs)
    mean = float(sum(w * value for w, value in pairs) / weight) if weight else math.nan
    return round(mean, 6) if math.isfinite(mean) else None


def _listed(made: Any, kind: type[T], maker: str) -> list[T]:
    """As a list, since a generator would be empty on its second use."""
    items = list(made) if isinstance(made, Iterable) else [made]
    if not all(isinstance(item, kind) for item in items):
        raise UsageError(f"{maker} must return {kind.__name__} objects.")
    return items
