"""Reading calls from a reply, in every syntax."""

import random

import pytest

from forkgym import ToolCall
from forkgym.core.syntax.named import SYNTAXES
from forkgym.core.syntax.replies import final_answer, parse_reply
from tests.support.calls import BROKEN, TOOLS, every_syntax


def call(**arguments):
    return ToolCall("f", arguments)


@every_syntax
@pytest.mark.parametrize(
    "text",
    ["007", "null", "true", "", "    if x:\n        y\n", "\n a \n", 'a "b" \\ (c', "é😀",
     "</tool_call> <think> <answer>1</answer>", "x</parameter>y",
     '{"name": "f", "parameters": {}}'],
)  # fmt: skip
def test_a_string_arrives_unchanged_and_other_types_come_from_the_schema(syntax, text):
    written = call(text=text, count=7, flag=False, items=[1, "2"], note=None)
    assert parse_reply(syntax.write(written), syntax, TOOLS).tool_calls == (written,)


@every_syntax
@pytest.mark.parametrize("opened_by_prompt", [False, True])
def test_a_call_inside_reasoning_is_not_run(syntax, opened_by_prompt):
    text = f"Maybe\n{syntax.write(call(count=1))}\n</think>\n{syntax.write(call(count=2))}"
    text = text if opened_by_prompt else "<think>" + text
    message = parse_reply(text, syntax, TOOLS, thinking=opened_by_prompt)
    assert message.tool_calls == (call(count=2),)
    assert message.reasoning.startswith("Maybe")


@every_syntax
def test_a_broken_call_keeps_its_place_and_its_neighbours(syntax):
    text = "\n".join(
        [syntax.write(call(count=1)), BROKEN[syntax.name], syntax.write(call(count=3))]
    )
    message = parse_reply(text, syntax, TOOLS)
    first, broken, third = message.tool_calls
    assert (first, third) == (call(count=1), call(count=3))
    assert broken.error and broken.name == "f"
    assert message.text == text


@every_syntax
@pytest.mark.parametrize("text", ["sqrt(2)", '{"name": "Ada", "age": 3}', "It is f of x."])
def test_an_answer_is_not_taken_for_a_call(syntax, text):
    message = parse_reply(text, syntax, TOOLS)
    assert (message.tool_calls, final_answer(message)) == ((), text)


@every_syntax
def test_no_text_makes_a_parser_raise(syntax):
    rng = random.Random(0)
    whole = syntax.write(call(text="a", items=[[1]])) + BROKEN[syntax.name]
    for _ in range(1500):
        cuts = [sorted(rng.sample(range(len(whole) + 1), 2)) for _ in range(rng.randint(1, 4))]
        text = rng.choice(["", "\0", "\ud800", "[" * 3000]).join(whole[a:b] for a, b in cuts)
        message = parse_reply(text, syntax, TOOLS)
        assert message.text == text if message.tool_calls else message.content == text


def test_xml_reads_values_as_the_templates_write_them():
    text = "<function=f>\n<parameter=flag>\nTrue\n</parameter>\n</function>"
    assert parse_reply(text, SYNTAXES["xml"], TOOLS).tool_calls == (call(flag=True),)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think><answer>1</answer></think> 2", "2"),
        ("<answer>1</answer> no, <answer> 2 </answer>", "2"),
        ("<think>never closed, 2", ""),
    ],
)
def test_the_final_answer(text, answer):
    assert final_answer(parse_reply(text, None, [])) == answer


@pytest.mark.parametrize(
    ("syntax", "text", "broken"),
    [
        ("json", '{"name":"f","parameters":{}}; {"name":"f" "count":2}; {"name":"f"}', [0, 1, 0]),
        ("json", '{"type": "function", "function": {"name": "f", "parameters": {}}}', [0]),
        ("json", '{"name": "f", "count": 2}', [1]),
        ("json", '{"parameters": {"count": 1,}, "name": "f"}', [1]),
        ("json", "{'name': 'f', 'parameters': {}}", [1]),
        ("xml", "<function=f><parameter=text>a\n<parameter=count>2</parameter></function>", [1]),
        ("xml", "<function=f><parameter=text>a</parameter></tool_call>"
                "<function=f><parameter=text>b</parameter></function>", [1, 0]),
        ("python", 'f(text="""never closed\nf(count=5)', [1]),
        ("hermes", 'I need no <think> tag. <tool_call>{"name": "f"}</tool_call>', [0]),
    ],
)  # fmt: skip
def test_an_attempted_call_is_run_or_reported_and_never_misread(syntax, text, broken):
    calls = parse_reply(text, SYNTAXES[syntax], TOOLS).tool_calls
    assert [int(bool(each.error)) for each in calls] == broken
