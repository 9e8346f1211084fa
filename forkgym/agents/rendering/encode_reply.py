"""Encode a given reply as the ids that the model would have to sample to say it."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from forkgym.agents.rendering.probes import ASK
from forkgym.agents.rendering.renderer import Renderer
from forkgym.core.messages import Message, ToolSchema
from forkgym.core.syntax.replies import parse_reply, write_calls, write_reply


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
    """Encode a reply by the model's layout and syntax, whatever the template would make of it."""
    template = renderer.template
    if template.native:
        said, calls = reply.content, write_calls(reply.tool_calls, template.syntax)
    else:
        said, calls = write_reply(reply, template.syntax), ""
    thinking = renderer.opens_thought(context)
    text = template.layout.write(reply.reasoning, said, calls, thinking=thinking)
    end = template.end_of(reply)
    return [*_encoded(renderer, text, reply), renderer.stop_ids[0] if end is None else end]


def _encoded(renderer: Renderer, text: str, reply: Message) -> list[int]:
    """Encode a reply's text, with special tokens only where its layout and syntax put them."""
    tokenizer = renderer.tokenizer
    own_words = f"{reply.reasoning} {reply.content} {reply.tool_calls}"
    special = {
        token.content: id
        for id, token in tokenizer.added_tokens_decoder.items()
        if token.special and token.content in text and token.content not in own_words
    }
    ids = []
    for piece in re.split(f"({'|'.join(map(re.escape, special)) or '(?!)'})", text):
        if piece in special:
            ids.append(special[piece])
        else:
            ids += tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=True)
    return ids


def _spellings(
    renderer: Renderer, context: list[int], reply: Message, tools: Sequence[ToolSchema]
) -> Iterator[list[int]]:
    """Yield encodings of a reply. The template's is first, since the model was trained on it."""
    template = renderer.template
    opening = template.ids([ASK], tools)
    whole = template.ids([ASK, reply], tools, prompt=False)
    end = template.end_of(reply)
    is_as_text = template.native and not template.writes(reply.tool_calls)
    if whole[: len(opening)] == opening and end is not None and not is_as_text:
        rest = whole[len(opening) :]
        # A template may close its last turn otherwise than the model does, or not at all.
        yield [*itertools.takewhile(lambda id: id not in template.ends.stops, rest), end]
    yield written(renderer, context, reply)


def _meaning(reply: Message) -> object:
    calls = [(call.name, call.arguments, bool(call.error)) for call in reply.tool_calls]
    return reply.content.strip(), reply.reasoning.strip(), calls
