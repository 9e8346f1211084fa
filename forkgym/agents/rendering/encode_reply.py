"""Encode a given reply as the ids that the model would have to sample to say it."""

import dataclasses
from collections.abc import Iterator, Sequence

from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.rendering.template import ASK
from forkgym.core.messages import Message, ToolSchema
from forkgym.core.syntax.replies import parse_reply, write_reply


def in_own_words(renderer: Renderer, reply: Message, tools: Sequence[ToolSchema]) -> Message:
    """Prepare another model's reply to be written in this model's syntax.

    The original text of its calls is dropped, and any calls and reasoning in its content move to
    their own fields.
    """
    read = parse_reply(reply.content, None if reply.tool_calls else renderer.template.syntax, tools)
    calls = reply.tool_calls or read.tool_calls
    return dataclasses.replace(
        read, tool_calls=calls, reasoning=reply.reasoning or read.reasoning, text=""
    )


def spell(
    renderer: Renderer, context: list[int], reply: Message, tools: Sequence[ToolSchema]
) -> list[int] | None:
    """Encode a reply as action ids, or return None if no encoding reads back as this reply.

    Ids that read back differently would teach the model something else.
    """
    for ids in _spellings(renderer, context, reply, tools):
        if _meaning(renderer.read(context, ids, tools)) == _meaning(reply):
            return ids
    return None


def written(renderer: Renderer, context: list[int], reply: Message) -> list[int]:
    """Encode a reply in forkgym's own layout, whatever the template would make of it."""
    tokenizer, template = renderer.tokenizer, renderer.template
    if renderer.opens_thought(context):
        thought = f"{reply.reasoning}\n</think>\n\n"
    elif reply.reasoning:
        thought = f"<think>\n{reply.reasoning}\n</think>\n\n"
    else:
        thought = ""
    text = thought + write_reply(reply, template.syntax)
    ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    return [*ids, renderer.stop_ids[0] if template.end_id is None else template.end_id]


def _spellings(
    renderer: Renderer, context: list[int], reply: Message, tools: Sequence[ToolSchema]
) -> Iterator[list[int]]:
    """Yield encodings of a reply. The template's is first, since the model was trained on it."""
    template = renderer.template
    opening = template.ids([ASK], tools)
    whole = template.ids([ASK, reply], tools, prompt=False)
    rest = whole[len(opening) :]
    if whole[: len(opening)] == opening and template.end_id in rest:
        yield rest[: rest.index(template.end_id) + 1]
    yield written(renderer, context, reply)


def _meaning(reply: Message) -> object:
    calls = [(call.name, call.arguments, bool(call.error)) for call in reply.tool_calls]
    return reply.content.strip(), reply.reasoning.strip(), calls
