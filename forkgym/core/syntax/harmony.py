"""Harmony, the syntax of gpt-oss, in which a reply is a series of messages on channels.

It is not learnt from the chat template, which writes a call's recipient before its channel. The
models mostly write it after.
"""

import json
import re
from collections.abc import Sequence

from forkgym.core.messages import ToolCall, ToolSchema
from forkgym.core.syntax.json_calls import EXAMPLE, describe_schemas
from forkgym.core.syntax.layout import Layout
from forkgym.core.syntax.replies import Found

_ANALYSIS = "<|channel|>analysis<|message|>"
_COMMENTARY = "<|channel|>commentary<|message|>"
_FINAL = "<|channel|>final<|message|>"
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_CONTENT_TYPE = r"[^<\n]{0,32}(?:<\|constrain\|>[^<\n]{0,32})?"
_TEXT_HEADER = re.compile(
    rf"<\|channel\|>(analysis|commentary|final)({_CONTENT_TYPE})<\|message\|>"
)


class _Channels(Layout):
    def tidied(self, text: str) -> str:
        """Drop the content types of messages that are no calls.

        Commentary before a final message is no part of the answer, and so counts as analysis.
        """

        def plain(header: re.Match[str]) -> str:
            return header[0] if "to=" in header[2] else f"<|channel|>{header[1]}<|message|>"

        before, final, answer = _TEXT_HEADER.sub(plain, text).partition(_FINAL)
        return before.replace(_COMMENTARY, _ANALYSIS) + final + answer if final else before


HARMONY_LAYOUT = _Channels(
    _ANALYSIS,
    "<|end|>",
    {
        ("start", "reasoning"): _ANALYSIS,
        ("start", "answer"): _FINAL,
        ("start", "remark"): _COMMENTARY,
        ("reasoning", "answer"): _NEXT_MESSAGE + _FINAL,
        ("reasoning", "remark"): _NEXT_MESSAGE + _COMMENTARY,
        ("reasoning", "calls"): _NEXT_MESSAGE,
        ("remark", "calls"): _NEXT_MESSAGE,
    },
)

_RECIPIENT = r" ?\bto=(?P<name>[^\s<]{1,256})"
_RECIPIENT_FIRST = re.compile(rf"{_RECIPIENT} ?<\|channel\|>{_CONTENT_TYPE}<\|message\|>")
_CHANNEL_FIRST = re.compile(
    rf"<\|channel\|>\w+{_CONTENT_TYPE}{_RECIPIENT}{_CONTENT_TYPE}(?:<\|message\|>)?"
)
_MESSAGE_END = re.compile(r"<\|call\|>|(?=<\|end\|>)|\Z")


class HarmonyCalls:
    """A call is a message to `functions.NAME`, whose body is the arguments as JSON."""

    name = "harmony"

    def find(self, text: str, start: int, tools: Sequence[ToolSchema]) -> Found | None:
        headers = [order.search(text, start) for order in (_RECIPIENT_FIRST, _CHANNEL_FIRST)]
        header = min(filter(None, headers), key=lambda each: each.start(), default=None)
        if header is None:
            return None
        end = _MESSAGE_END.search(text, header.end())
        assert end
        name = header["name"].removeprefix("functions.")
        body, source = text[header.end() : end.start()], text[header.start() : end.start()]
        return Found(header.start(), end.end(), [ToolCall.read(name, body, text=source)])

    def write(self, call: ToolCall) -> str:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return f" to=functions.{call.name}<|channel|>commentary json<|message|>{arguments}"

    def describe(self, tools: Sequence[ToolSchema]) -> str:
        return describe_schemas(tools, self.write(EXAMPLE))


HARMONY_CALLS = HarmonyCalls()
