"""What shapers are given, and what they change, outside the loss."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from forkgym.core.batch import Path
from forkgym.core.contracts import ShaperContract
from forkgym.core.errors import UsageError
from forkgym.core.tree import Tree, Turn


def with_verdicts(trees: Sequence[Tree], paths: Sequence[Path]) -> list[Path]:
    """The paths, each with its `verdict` and its `success_rate`.

    The verdict is 1 or -1 if its tree has several episodes that all succeeded or all failed with
    the same reward, and 0 otherwise.
    """
    verdicts: dict[Turn, int] = {}
    rates: dict[Turn, float] = {}
    for tree in trees:
        if successes := [episode.solved for episode in tree.unforked()]:
            rates |= dict.fromkeys(tree.turns(), sum(successes) / len(successes))
        ends = {(round(episode.reward, 9), episode.solved) for episode in tree.scored()}
        if len(ends) == 1 and len(tree.scored()) > 1:
            _, solved = ends.pop()
            verdicts |= dict.fromkeys(tree.turns(), 1 if solved else -1)

    def judged(path: Path) -> Path:
        first = path.turns[0]
        return replace(path, verdict=verdicts.get(first, 0), success_rate=rates.get(first, 0.0))

    return [judged(path) if path.turns else path for path in paths]


@contextlib.contextmanager
def shaped_rewards(
    trees: Sequence[Tree],
    shapers: Iterable[ShaperContract],
    episode_tokens: int,
    provide: Callable[[str], object] | None = None,
) -> Iterator[None]:
    """Add the shapers' rewards to the turns inside this context, and take them off at its end.

    The rewards that are stored and reported thus stay the environment's own. `provide` gives what a
    shaper names in its `pay_arguments`.
    """
    extra: defaultdict[Turn, float] = defaultdict(float)
    for shaper in shapers:
        if shaper.pay is None:
            continue
        further = map(provide, shaper.pay_arguments) if provide else ()
        for turn, amount in shaper.pay(trees, episode_tokens, *further).items():
            if not math.isfinite(amount):
                raise UsageError(f"A shaper must pay finite amounts, not {amount!r}.")
            extra[turn] += float(amount)
    episodes = [episode for tree in trees for episode in tree.scored()] if extra else []
    changed = [*extra, *(episode.last for episode in episodes)]
    usual = [(turn, turn.reward, turn.success) for turn in changed]
    for episode in episodes:
        episode.last.success = episode.solved  # which may rest on the reward
    for turn, amount in extra.items():
        turn.reward = turn.reward + amount
        turn.marks["shaped_reward"] = amount
    try:
        yield
    finally:
        for turn, reward, success in usual:
            turn.reward, turn.success = reward, success
