"""Learn from a chat template how its model writes tool calls."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from forkgym.agents.rendering.learn_layout import ReplyTexts
from forkgym.agents.rendering.probes import CALL, OTHER_CALL, TOOL, between
from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.syntax.call_arguments import (
    ArgumentSyntax,
    JsonArguments,
    LiteralArguments,
    TaggedArguments,
)
from forkgym.core.syntax.fixed_text import ID_SLOT, NAME_SLOT, TAG, common_prefix, common_suffix
from forkgym.core.syntax.framed_calls import FramedCalls
from forkgym.core.syntax.harmony import HARMONY_CALLS
from forkgym.core.syntax.named import SYNTAXES
from forkgym.core.syntax.replies import CallSyntax, parse_reply
from forkgym.core.syntax.xml_calls import XmlCalls

_BY_HAND = (*SYNTAXES.values(), XmlCalls(null="None"), HARMONY_CALLS)
"""These are tried first, since they also read what models write and templates do not."""
_KEY, _TEXT = "probe_key", "probe_value"
_SECOND_KEY = "second_key"  # after the first also where a template sorts the keys
_NUMBER, _SECOND_NUMBER = 7351902, 8462013
_JSON = re.compile(rf'\{{\s*"{_KEY}"\s*:\s*"{_TEXT}"\s*\}}')
_TYPED_VALUES: dict[str, tuple[Any, Any]] = {
    "digits": ("string", "123"),
    "flag": ("boolean", True),
    "nested": ("object", {"list": [1.5, "two", None], "object": {"key": False}}),
    "nothing": (["string", "null"], None),
    "number": ("integer", 7),
}
_TYPED_CALL = replace(CALL, arguments={key: value for key, (_, value) in _TYPED_VALUES.items()})
_TYPED_FIELDS = {key: {"type": kind} for key, (kind, _) in _TYPED_VALUES.items()}
_TYPED_TOOL: ToolSchema = {"name": CALL.name, "parameters": {"properties": _TYPED_FIELDS}}


def syntax_of(texts: ReplyTexts) -> CallSyntax | None:
    """The syntax that reads the template's calls back, with their types, or None if none does."""
    for syntax in _candidates(texts):
        has_types = _reads(syntax, texts, [_TYPED_CALL], _TYPED_TOOL)
        if has_types and _reads(syntax, texts, [replace(CALL, arguments={})], TOOL):
            return syntax
    return None


def plain_syntax_of(texts: ReplyTexts) -> CallSyntax | None:
    """The built-in syntax that reads a plain call back, from a template that garbles other ones."""
    return next((each for each in _BY_HAND if _reads(each, texts, [CALL], TOOL)), None)


def shows_two_calls(texts: ReplyTexts) -> bool:
    """Whether the template writes both calls of a reply. Some refuse, and some drop the second."""
    return OTHER_CALL.name in _text_of(texts, CALL, OTHER_CALL)


def _candidates(texts: ReplyTexts) -> Iterator[CallSyntax]:
    yield from _BY_HAND
    framed = _framed(texts)
    if framed and (framed.between is None or _reads(framed, texts, [CALL, OTHER_CALL], TOOL)):
        yield framed


def _reads(
    syntax: CallSyntax, texts: ReplyTexts, calls: Sequence[ToolCall], tool: ToolSchema
) -> bool:
    """Whether the syntax reads the template's text as these calls, with nothing left over."""
    text = texts.of(Message("assistant", tool_calls=tuple(calls)))
    read = parse_reply(text, syntax, [tool], layout=texts.layout)
    found = [(call.name, call.arguments, call.error) for call in read.tool_calls]
    return not read.content and found == [(call.name, call.arguments, None) for call in calls]


def _framed(texts: ReplyTexts) -> FramedCalls | None:
    """Cut the template's calls at their names, keys and values, and keep the text in between."""
    first, _, rest = _text_of(texts, CALL).partition(NAME_SLOT)
    arguments: ArgumentSyntax
    if json := _JSON.search(rest):
        after_name, last = rest[: json.start()], rest[json.end() :]
        arguments = JsonArguments()
        joint = between(_text_of(texts, CALL, OTHER_CALL), json[0], OTHER_CALL.name)
    elif _KEY in rest:
        numbers = replace(CALL, arguments={_KEY: _NUMBER, _SECOND_KEY: _SECOND_NUMBER})
        after_name, arguments, last = _pairs(texts, numbers)
        two_calls = _text_of(texts, numbers, OTHER_CALL)
        joint = between(two_calls, str(_SECOND_NUMBER), OTHER_CALL.name)
        if isinstance(arguments, TaggedArguments):
            joint = joint.removeprefix(arguments.after_value)
    else:
        return None
    if not (first + after_name).strip():  # any word of an answer would begin a call
        return None
    # A tag that also stands in a reply without calls says nothing about them.
    others = texts.of(Message("assistant", "answer", reasoning="thought"))
    tags = TAG.findall(first) + TAG.findall(after_name)
    marks = tuple(tag for tag in tags if tag not in others and "\0" not in tag)
    has_joint = shows_two_calls(texts)
    return FramedCalls(first, after_name, arguments, joint if has_joint else None, last, marks)


def _pairs(texts: ReplyTexts, numbers: ToolCall) -> tuple[str, ArgumentSyntax, str]:
    """Learn arguments that are pairs of a key and a value, from a call with two numbers.

    Returns the text after a call's name, the syntax of its arguments, and the text after them.
    """
    shown = _text_of(texts, numbers)
    name_to_key = between(shown, NAME_SLOT, _KEY)
    value_to_key = between(shown, str(_NUMBER), _SECOND_KEY)
    value_to_end = shown.partition(str(_SECOND_NUMBER))[2]
    before_number = between(shown, _KEY, str(_NUMBER))
    before_text = between(_text_of(texts, CALL), _KEY, _TEXT)

    null = "None" if "None" in _text_of(texts, replace(CALL, arguments={_KEY: None})) else "null"

    before_key = common_suffix(name_to_key, value_to_key)
    between_pairs = value_to_key.removesuffix(before_key)
    after_value = common_prefix(between_pairs, value_to_end)
    if not after_value.strip():
        quote = before_text.removeprefix(before_number) or '"'
        literals = LiteralArguments(before_number, value_to_key, quote, null)
        return name_to_key, literals, value_to_end
    tagged = TaggedArguments(
        before_key,
        before_text,
        before_number,
        after_value,
        separator=between_pairs.removeprefix(after_value),
        null=null,
    )
    return name_to_key.removesuffix(before_key), tagged, value_to_end.removeprefix(after_value)


def _text_of(texts: ReplyTexts, *calls: ToolCall) -> str:
    """The template's text for these calls, with slots for their ids and the first one's name."""
    text = texts.of(Message("assistant", tool_calls=calls)).replace(CALL.name, NAME_SLOT)
    return text.replace(CALL.id, ID_SLOT).replace(OTHER_CALL.id, ID_SLOT)
