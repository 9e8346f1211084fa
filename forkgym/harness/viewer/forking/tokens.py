"""Give an episode's earlier turns the tokens of the model that is to go on from them."""

import dataclasses
from collections.abc import Sequence

from forkgym.agents.rendering import encode_reply
from forkgym.agents.rendering.renderer import Renderer
from forkgym.core.tree import Turn, offered


def fit_tokens(turns: Sequence[Turn], renderer: Renderer) -> set[Turn]:
    """Write in this model's tokens each turn whose stored ids are not its own. Returns those turns.

    A model's name does not tell, since its folder may have changed, and a branch may have had
    several models. So ids stay only if this tokenizer gives the same context and the same reply.
    """
    rewritten = set()
    for turn in turns:
        if not _is_own(turn, renderer):
            _rewrite(turn, renderer)
            rewritten.add(turn)
    return rewritten


def _is_own(turn: Turn, renderer: Renderer) -> bool:
    if not turn.action_ids or turn.message is None:
        return False
    anew = renderer.rendered(dataclasses.replace(turn))
    context = anew.full_context()
    if context != turn.full_context() or max(turn.action_ids) >= len(renderer.tokenizer):
        return False
    read = renderer.read(context, turn.action_ids, offered(turn))
    if turn.kind == "summary":  # its message was made of all that the model wrote
        return turn.message.content in f"{read.reasoning} {read.text or read.content}"
    return read == turn.message


def _rewrite(turn: Turn, renderer: Renderer) -> None:
    assert turn.message is not None
    tools = offered(turn)
    # Without the text of its calls, which may be in another model's syntax.
    reply = turn.message = dataclasses.replace(turn.message, text="")
    context = renderer.rendered(turn).full_context()
    spelt = encode_reply.spell(renderer, context, reply, tools)
    turn.action_ids = spelt or encode_reply.written(renderer, context, reply)


def without_tokens(turn: Turn) -> Turn:
    """A copy of a turn that has its text and its counts, but no token ids."""
    return dataclasses.replace(
        turn,
        extends=None,
        reuses=None,
        reused=0,
        context_ids=[],
        action_ids=[],
        logprobs=[],
        versions=[],
        top_logprobs=[],
        spans=[],
        advantages=[],
    )
