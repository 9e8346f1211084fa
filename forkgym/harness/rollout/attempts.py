"""Agents that improve by trying a task again, with no training.

A sample is then a series of attempts, each an episode from a reset. Attempt `a` of sample `s` is
the root of rank `s * count + a`, and the reflection before it, if any, has the same rank.
"""

import itertools

from forkgym.core.messages import Message
from forkgym.core.transcript import opening, transcript
from forkgym.core.tree import Episode
from forkgym.harness.config.schema import Attempts
from forkgym.harness.rollout.branch import Node
from forkgym.harness.rollout.rollouts import Rollouts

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
    """Play one sample of a task into its tree: one episode, or a series of attempts."""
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
            if plan.method == "icrl_choice":
                order = _CHOOSE
            elif number % 2 == 0:
                order = _EXPLORE
            else:
                order = _EXPLOIT
        advice = [Message("user", "\n\n".join([*_newest(history, plan.max_chars), order]))]


def _newest(entries: list[str], room: int) -> list[str]:
    """The newest entries that fit in `room` characters, and always at least the last one's end."""
    sizes = itertools.accumulate(len(entry) for entry in reversed(entries))
    count = max(1, sum(size <= room for size in sizes))
    return [entry[-room:] for entry in entries[-count:]]
