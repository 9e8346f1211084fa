"""Calls as each family's models write them, read without a chat template."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkgym import ToolCall
from forkgym.core.syntax.harmony import HARMONY_CALLS, HARMONY_LAYOUT
from forkgym.core.syntax.literals import read_literal, write_literal
from forkgym.core.syntax.replies import MAX_PARTS, parse_reply
from forkgym.core.syntax.unparsed import read_content, syntax_left_in
from tests.support.calls import TOOLS

ARGUMENTS = '{"text": "007", "count": 2}'
DEEPSEEK = "<|tool calls begin|><|tool call begin|>%s<|tool call end|><|tool calls end|>"


def deepseek(call):
    """A call between DeepSeek's tokens, whose bars are full-width and whose spaces are blocks."""
    text = (DEEPSEEK % call).replace("|", "\uff5c")
    for word in ("tool", "calls", "call"):
        text = text.replace(f"{word} ", f"{word}\u2581")
    return text


WRITTEN = {
    "deepseek 3": deepseek(f"function<|tool sep|>f\n```json\n{ARGUMENTS}\n```"),
    "deepseek 3.1": deepseek(f"f<|tool sep|>{ARGUMENTS}"),
    "gemma": '<|tool_call>call:f{text:<|"|>007<|"|>,count:2}<tool_call|>',
    "glm": "<tool_call>f\n<arg_key>text</arg_key>\n<arg_value>007</arg_value>\n"
    "<arg_key>count</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    "gpt-oss": "<|channel|>commentary to=functions.f <|constrain|>json"
    f"<|message|>{ARGUMENTS}<|call|>",
    "gpt-oss, recipient first": f" to=functions.f<|channel|>analysis<|message|>{ARGUMENTS}<|call|>",
    "kimi": "<|tool_calls_section_begin|>\n<|tool_call_begin|>functions.f:12"
    f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>\n<|tool_calls_section_end|>",
    "llama": f'{{"name": "f", "parameters": {ARGUMENTS}}}',
    "mistral": f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}",
}
every_family = pytest.mark.parametrize("text", WRITTEN.values(), ids=WRITTEN)


def read(text):
    return read_content(text, syntax_left_in(text, TOOLS), TOOLS)


@every_family
def test_a_call_that_a_server_left_in_the_content_is_run(text):
    message = read(text)
    (call,) = message.tool_calls
    assert (call.name, call.arguments, call.error) == ("f", {"text": "007", "count": 2}, None)
    assert not message.content


@every_family
def test_a_call_that_stops_short_is_broken_and_no_answer(text):
    (call,) = read(text[: text.index("007") + 1]).tool_calls
    assert call.error and call.text


@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "Bob", "parameters": {"age": 3}}',
        'Send {"name": "f", "parameters": {}} to the server.',
        "Use to=functions.f [ARGS] here.",
    ],
)
def test_an_answer_that_resembles_a_call_stays_an_answer(answer):
    assert (read(answer).content, read(answer).tool_calls) == (answer, ())


@pytest.mark.parametrize(
    "text",
    [
        "[THINK]Hm. [TOOL_CALLS]f[ARGS]{}[/THINK]Bern",
        "<|channel>thought\nHm. <|tool_call>call:f{}<tool_call|>\n<channel|>Bern",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Bern",
    ],
)
def test_each_familys_reasoning_is_neither_the_answer_nor_run(text):
    message = read(text)
    assert (message.reasoning[:3], message.content, message.tool_calls) == ("Hm.", "Bern", ())


def test_harmonys_remark_before_a_call_reads_back():
    call = ToolCall("f", {"count": 1})
    text = HARMONY_LAYOUT.write("Hm.", "One moment.", HARMONY_CALLS.write(call))
    message = parse_reply(text, HARMONY_CALLS, TOOLS, layout=HARMONY_LAYOUT)
    assert (message.reasoning, message.content) == ("Hm.", "One moment.")
    assert message.tool_calls == (call,)


def test_a_value_that_runs_into_the_next_argument_is_broken():
    (call,) = read(WRITTEN["glm"].replace("007</arg_value>", "007")).tool_calls
    assert call.error


@every_family
def test_a_reply_that_repeats_itself_for_ever_gives_a_bounded_number_of_calls(text):
    calls = read(text * 1000).tool_calls
    assert len(calls) <= 2 * MAX_PARTS and calls[-1].error


PIECES = [
    text[start : start + size] for text in WRITTEN.values() for start, size in ((0, 40), (30, 99))
]


@given(st.lists(st.sampled_from([*PIECES, *WRITTEN.values()]) | st.text(max_size=4), max_size=6))
def test_any_mix_of_pieces_is_read_without_an_exception(pieces):
    message = read("".join(pieces))
    assert all(call.error or call.name for call in message.tool_calls)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.from_regex(r"[a-z_]+", fullmatch=True), inner)
    ),
    max_leaves=8,
)


@pytest.mark.parametrize("quote", ['"', "'", '<|"|>'])
@given(VALUES)
def test_a_literal_reads_back(quote, value):
    text = write_literal(value, quote, "None")
    assert read_literal(f"{text}, next", 0, quote) == (value, len(text))


@pytest.mark.parametrize(
    "text",
    [
        "<|channel|>commentary<|message|>Step 1<|end|>"
        "<|start|>assistant<|channel|>final<|message|>42",
        "<|channel|>final <|constrain|>json<|message|>42",
    ],
)
def test_harmonys_answer_is_its_final_message_alone(text):
    assert read(text).content == "42"


def test_harmonys_recipient_may_follow_the_content_type():
    message = read("<|channel|>commentary <|constrain|>json to=functions.f<|message|>{}")
    assert (message.content, message.tool_calls) == ("", (ToolCall("f"),))
