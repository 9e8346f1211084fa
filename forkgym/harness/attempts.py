"""Agents that improve by trying a task again, with no training.

A sample is then a series of attempts, each an episode from a reset. Attempt `a` of sample `s` is
the root of rank `s * count + a`, and the reflection before it, if any, has the same rank.
"""

import itertools
from collections import defaultdict
from typing import Any

from forkgym.core.messages import Message
from forkgym.core.retelling import opening, transcript
from forkgym.core.tree import Episode, Tree
from forkgym.harness.branch import Node
from forkgym.harness.config import Attempts
from forkgym.harness.estimates import Mean
from forkgym.harness.rollouts import Rollouts

_REFLECT = (
    "Below is a task and your attempt at it, which did not succeed. In a few sentences, say what "
    "went wrong and what to do differently next time. Do not try the task now."
)
_EXPLORE = "Now try the task again, in a way that differs from every attempt above."
_EXPLOIT = "Now try the task again, and improve on the attempt with the highest reward."
_CHOOSE = (
    "Now try the task again. Either try a way that differs from every attempt above, or improve "
    "on the attempt with the highest reward, as you think best."
)


async def play_sample(rollouts: Rollouts, root: Node, sample: int, plan: Attempts) -> None:
    history: list[str] = []
    advice: list[Message] = []
    for number in range(plan.count):
        rank = sample * plan.count + number
        async with rollouts.branch(root, rank=rank) as branch:
            if advice and not branch.done:
                await branch.commit(await branch.sample(advice=advice))
            await branch.finish()
            assert branch.last is not None
            episode = Episode.ending_at(branch.last)
        if episode.last.error or number + 1 == plan.count:
            return
        if plan.method == "reflect":
            if episode.success:
                return
            prompt = f"{_REFLECT}\n\n{opening(episode)}\n\n{transcript(episode)[-plan.max_chars :]}"
            turn = await rollouts.reflect(root, Message("user", prompt), rank=rank + 1)
            if turn is None or turn.error:
                return
            history.append(
                f"Your notes on attempt {number + 1}: {turn.message and turn.message.content}"
            )
            order = "Now try the task again."
        else:
            history.append(f"Attempt {number + 1}:\n{transcript(episode)}")
            order = _CHOOSE if plan.method == "icrl_choice" else (_EXPLORE, _EXPLOIT)[number % 2]
        advice = [Message("user", "\n\n".join([*_newest(history, plan.max_chars), order]))]


def _newest(entries: list[str], room: int) -> list[str]:
    """As many as fit. The last is always there, if only its end."""
    sizes = itertools.accumulate(len(entry) for entry in reversed(entries))
    count = max(1, sum(size <= room for size in sizes))
    return [entry[-room:] for entry in entries[-count:]]


def samples_of(tree: Tree) -> dict[int, list[Episode]]:
    """Each sample's finished episodes, in order."""
    count, found = tree.meta.get("attempts", 1), defaultdict(list)
    for episode in tree.episodes():
        if episode.last.done:
            found[episode.last.lineage()[0].rank // count].append(episode)
    return found


def drop_later_attempts(tree: Tree) -> None:
    """Their prompts tell how the earlier ones went, so they are no data to train on."""
    tree.roots = [r for r in tree.roots if r.rank % tree.meta.get("attempts", 1) == 0]


def last_attempts(tree: Tree) -> list[Episode]:
    """The finished episodes that count for a score."""
    if "attempts" not in tree.meta:
        return [episode for episode in tree.episodes() if episode.last.done]
    return [series[-1] for series in samples_of(tree).values()]


class AttemptTally:
    def __init__(self) -> None:
        self._means: list[defaultdict[str, Mean]] = []

    def add(self, tree: Tree) -> None:
        if not (count := tree.meta.get("attempts")):
            return
        self._means = self._means or [defaultdict(Mean) for _ in range(count)]
        whole = [series for series in samples_of(tree).values() if not series[-1].last.error]
        for number, means in enumerate(self._means, 1):
            so_far = [series[:number] for series in whole]  # one that has stopped keeps its last
            means["mean_reward"].add(*(series[-1].reward for series in so_far))
            means["success_rate"].add(*(float(series[-1].success) for series in so_far))
            means["best_reward"].add(*(max(e.reward for e in series) for series in so_far))
            means["any_success"].add(*(float(any(e.success for e in series)) for series in so_far))

    def figures(self) -> dict[str, Any]:
        rows = [{name: mean.value for name, mean in means.items()} for means in self._means]
        return {"by_attempt": rows} if rows else {}
