"""Read a reply in which a chat endpoint has left the model's calls or reasoning as plain text.

A server does so where its parser gives up, or where it has none for the model. The call would
otherwise count as the final answer.
"""

from collections.abc import Sequence

from forkgym.core.messages import Message, ToolSchema, parameters
from forkgym.core.syntax.call_arguments import JsonArguments, LiteralArguments, TaggedArguments
from forkgym.core.syntax.framed_calls import FramedCalls
from forkgym.core.syntax.harmony import HARMONY_CALLS, HARMONY_LAYOUT
from forkgym.core.syntax.layout import KNOWN_LAYOUTS, THINK_TAGS
from forkgym.core.syntax.named import SYNTAXES
from forkgym.core.syntax.replies import CallSyntax, parse_reply


def _deepseek(*words: str) -> str:
    """One of DeepSeek's control tokens, which have full-width bars and low blocks for spaces."""
    return "<\uff5c" + "\u2581".join(words) + "\uff5c>"


def _json_calls(section: tuple[str, str], call: tuple[str, str], after_name: str) -> FramedCalls:
    """A syntax with one pair of tags round all calls, and another round each."""
    first, between, last = section[0] + call[0], call[1] + call[0], call[1] + section[1]
    return FramedCalls(first, after_name, JsonArguments(), between, last, marks=(section[0],))


_DEEPSEEK_SECTION = (_deepseek("tool", "calls", "begin"), _deepseek("tool", "calls", "end"))
_DEEPSEEK_BEGIN = _deepseek("tool", "call", "begin")
_DEEPSEEK_END = _deepseek("tool", "call", "end")
_DEEPSEEK_SEP = _deepseek("tool", "sep")
_GLM_TAGS = "</arg_key><arg_value>"
_BY_MARK: dict[str, CallSyntax] = {
    "<|channel|>": HARMONY_CALLS,
    "[TOOL_CALLS]": FramedCalls(
        "[TOOL_CALLS]", "[ARGS]", JsonArguments(), "[TOOL_CALLS]", "", marks=("[TOOL_CALLS]",)
    ),
    f"function{_DEEPSEEK_SEP}": _json_calls(
        _DEEPSEEK_SECTION,
        (f"{_DEEPSEEK_BEGIN}function{_DEEPSEEK_SEP}", f"\n```{_DEEPSEEK_END}\n"),
        "\n```json\n",
    ),
    _DEEPSEEK_SECTION[0]: _json_calls(
        _DEEPSEEK_SECTION, (_DEEPSEEK_BEGIN, _DEEPSEEK_END), _DEEPSEEK_SEP
    ),
    "<|tool_calls_section_begin|>": _json_calls(
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        ("<|tool_call_begin|>functions.", "<|tool_call_end|>"),
        ":0<|tool_call_argument_begin|>",
    ),
    "<|tool_call>": FramedCalls(
        "<|tool_call>call:",
        "{",
        LiteralArguments(":", ",", '<|"|>'),
        "}<tool_call|><|tool_call>call:",
        "}<tool_call|>",
        marks=("<|tool_call>",),
    ),
    "<function=": SYNTAXES["xml"],
    "<arg_key>": FramedCalls(
        "<tool_call>",
        "",
        TaggedArguments("<arg_key>", _GLM_TAGS, _GLM_TAGS, "</arg_value>"),
        "</tool_call><tool_call>",
        "</tool_call>",
        marks=("<tool_call>",),
    ),
}
"""Each family's syntax, by a text that gives it away. The first that occurs in a reply is used."""


def read_content(text: str, syntax: CallSyntax | None, tools: Sequence[ToolSchema]) -> Message:
    """Read the content of an endpoint's reply, with whichever reasoning markers it has."""
    layout = next((each for each in KNOWN_LAYOUTS if each.opening in text), THINK_TAGS)
    if "<|channel|>" in text:
        layout = HARMONY_LAYOUT
    opened_by_prompt = "</think>" in text and "<think>" not in text.partition("</think>")[0]
    if opened_by_prompt:
        text = "<think>" + text
    return parse_reply(text, syntax, tools, layout=layout)


def syntax_left_in(text: str, tools: Sequence[ToolSchema]) -> CallSyntax | None:
    """The syntax of the calls in an endpoint's text, or None if the text is an answer."""
    for mark, syntax in _BY_MARK.items():
        if mark in text:
            return syntax
    if "<tool_call>" in text:
        is_json = text.partition("<tool_call>")[2].lstrip().startswith("{")
        return SYNTAXES["hermes"] if is_json else _BY_MARK["<arg_key>"]
    # An answer may be JSON too, so a bare object counts only if it opens the text and names a tool.
    bare = SYNTAXES["json"].find(text.lstrip(), 0, tools)
    is_call = bare and bare.start == 0 and bare.calls[0].name in parameters(tools)
    return SYNTAXES["json"] if is_call else None
