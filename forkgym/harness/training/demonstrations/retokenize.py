"""Encode a demonstration as if the model had sampled it, in the contexts it would have seen."""

import dataclasses
from collections.abc import Sequence

from forkgym.agents.memory import Memory
from forkgym.agents.rendering import encode_reply
from forkgym.agents.rendering.renderer import Renderer
from forkgym.core.messages import Message
from forkgym.core.task import Task
from forkgym.core.tree import CONTEXT_ONLY, UNFINISHED, Episode, Tree, Turn, acts, offered
from forkgym.harness.rollout.branch import cued

_COPIED = ("kind", "observation", "reward", "rewards", "terminated", "success", "reason")


class UnusableError(Exception):
    """A demonstration cannot be used. The arguments are the reason and, optionally, a detail."""


def as_sampled(
    task: Task, episode: Episode, cue: str | None, memory: Memory, limit: int | None
) -> Tree:
    """Copy an episode into a new tree, in the model's own tokens.

    Contexts follow this run's context strategy, unless the user's own agent chose what the model
    saw. Raises `UnusableError` if a turn exceeds `limit` tokens, or a reply cannot be written in
    the model's syntax.
    """
    renderer = memory.renderer
    assert renderer is not None
    tree, last, copies = Tree(task), None, dict[Turn | None, Turn]()
    originals = episode.turns if memory.context.summarises else acts(episode.turns)
    for given in originals:
        assert given.message is not None
        tools = offered(given)
        turn = copies[given] = Turn(
            parent=last,
            prompt=given.prompt if last else cued(_uncued(given), cue),
            tools=None if tools == offered(last) else tools,
            message=encode_reply.in_own_words(renderer, given.message, tools),
            origin="continue" if last else "start",
            marks={"cue": cue} if cue and not last else {},
            **{name: getattr(given, name) for name in _COPIED},
        )
        if given.kind == "captured":
            turn.history = given.history
            turn.follows = copies[given.follows] if given.follows else None
        else:
            memory.recall(turn)
        is_learnt = given.marks.keys().isdisjoint((UNFINISHED, CONTEXT_ONLY))
        _spell(renderer, renderer.rendered(turn), is_learnt)
        if limit and (length := len(turn.full_context()) + len(turn.action_ids)) > limit:
            raise UnusableError("it does not fit the context", f"{length} tokens, over {limit}")
        last = tree.add(turn)
    assert last is not None
    if not last.terminated:
        last.truncated, last.reason = True, last.reason or UNFINISHED
    return tree


def _spell(renderer: Renderer, turn: Turn, is_learnt: bool) -> None:
    reply, context = turn.message, turn.full_context()
    assert reply is not None
    if not is_learnt or any(call.error for call in reply.tool_calls):  # it is only shown
        turn.action_ids = encode_reply.written(renderer, context, reply)
        turn.spans = [("forced", 0, len(turn.action_ids))]
    elif ids := encode_reply.spell(renderer, context, reply, offered(turn)):
        turn.action_ids = ids
    else:
        raise UnusableError("a reply would be read as another in this model's syntax")
    turn.logprobs, turn.versions = [None] * len(turn.action_ids), [0] * len(turn.action_ids)


def _uncued(first: Turn) -> Sequence[Message]:
    if not (cue := first.marks.get("cue")):
        return first.prompt
    *opening, last = first.prompt
    text = last.content.removesuffix(cue).removesuffix("\n\n")
    return [*opening, dataclasses.replace(last, content=text)] if text else opening
