"""Forks that are told to answer at once. They are graded, but belong to no tree."""

import copy
from dataclasses import replace

from forkgym.core.errors import EnvError
from forkgym.core.messages import Message
from forkgym.core.tree import INEXACT_FORK, Episode, Tree, Turn
from forkgym.harness.rollout.branch import Branch, Node


def detached(node: Node) -> Node:
    """The same point of the same episode, but such that a branch from it changes no real tree.

    Since its turns are stored nowhere, nothing can train on them, count them or export them.
    """
    twin = copy.copy(node.turn)
    if twin is not None:
        twin.children = []
    return replace(node, tree=Tree(node.tree.task, meta=dict(node.tree.meta)), turn=twin)


async def conclusion(branch: Branch, node: Node, instruction: str) -> float | None:
    """Play one reply after `instruction`, and return the whole episode's reward.

    `branch` starts at the detached copy of `node`. Its tokens and its cost are charged to the
    node's own tree. The result is None after an error, if the token budget refused the branch, or
    if the environment went on after the answer and so gave no grade.
    """
    if branch.done:
        return None
    turn = await branch.sample(advice=[Message("user", instruction)])
    await branch.commit(turn)
    branch.discarded_tokens = branch.sampled_tokens
    reward: float | None = Episode.ending_at(turn).reward
    if turn.error or INEXACT_FORK in turn.details:
        reward = None
    elif _is_ungraded(branch, turn):
        made_calls = turn.message is not None and turn.message.tool_calls
        reward = await _stopped(branch, Episode.ending_at(turn).reward) if made_calls else None
    if payer := node.turn or next(iter(node.tree.roots), None):
        payer.cost += turn.cost + branch.meter.take()
    return reward


def _is_ungraded(branch: Branch, turn: Turn) -> bool:
    """Whether the environment would go on after a turn, even if the run's `max_turns` would not."""
    assert branch.driver is not None and branch.driver.last is not None
    return not turn.done or (turn.reason == "max_turns" and not branch.driver.last.truncated)


async def _stopped(branch: Branch, earned: float) -> float | None:
    """Give an empty answer for a model that went on calling tools, so that the state is graded."""
    assert branch.driver is not None
    try:
        outcome = await branch.driver.step(Message("assistant"))
    except EnvError:
        return None
    return earned + outcome.reward if outcome.terminated or outcome.truncated else None
