"""Files of chats, in the forms in which people have them."""

import csv
import json
from pathlib import Path

import pyarrow.parquet
import pytest

from forkgym import Task, UsageError
from forkgym.core.tree import offered
from forkgym.harness.training.demonstrations.chat_files import read_chat, read_chats
from forkgym.harness.training.demonstrations.chat_messages import inline_reasoning

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
NAMES = ("heat", "rain")
FUNCTIONS = [{"name": name, "description": "Ask.", "parameters": SCHEMA} for name in NAMES]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
OSLO = {"city": "Oslo"}
CALLS = [{"name": name, "arguments": OSLO} for name in NAMES]
ASK, YES = {"role": "user", "content": "Is it?"}, {"role": "assistant", "content": "yes."}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def turn(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def tagged(tag, *values):
    return "\n".join(f"<{tag}>\n{value}\n</{tag}>" for value in values)


THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
USES = [{"type": "tool_use", "id": name, "name": name, "input": OSLO} for name in NAMES]
RESULTS = [
    {"type": "tool_result", "tool_use_id": "heat", "content": "3"},
    {"type": "tool_result", "tool_use_id": "rain", "content": [text("0")]},
]
ANTHROPIC_TOOLS = [{"name": name, "description": "Ask.", "input_schema": SCHEMA} for name in NAMES]
FORMS = {
    "openai": {
        "tools": TOOLS,
        "messages": [
            says("developer", "Be brief."),
            ASK,
            says(
                "assistant",
                "So.",
                reasoning_content="Hm.",
                tool_calls=[
                    {"id": name, "function": {"name": name, "arguments": json.dumps(OSLO)}}
                    for name in NAMES
                ],
            ),
            says("tool", "3", tool_call_id="heat"),
            says("tool", [text("0")], tool_call_id="rain"),
            YES,
        ],
    },
    "sharegpt": {
        "system": "Be brief.",
        "tools": json.dumps(FUNCTIONS),
        "conversations": [
            turn("human", "Is it?", weight=0.0),
            turn("gpt", "<think>Hm.</think>So."),
            turn("function_call", json.dumps(CALLS)),
            turn("observation", "3"),
            turn("observation", 0),
            turn("gpt", "yes.", weight=1.0),
        ],
    },
    "tags in sharegpt": {
        "tools": [json.dumps(tool) for tool in TOOLS],
        "conversations": [
            turn("system", "Be brief."),
            turn("Human", "Is it?"),
            turn("gpt", "<think>Hm.</think>So.\n" + tagged("tool_call", *map(json.dumps, CALLS))),
            turn("tool", tagged("tool_response", 3, 0)),
            turn("gpt", "yes."),
        ],
    },
    "a role for each call": {
        "system_prompt": "Be brief.",
        "functions": [{"type": "function"} | function for function in FUNCTIONS],
        "messages": [
            ASK,
            says("assistant", "So.", thinking="Hm."),
            *(says("tool_call", json.dumps({"name": name, "parameters": OSLO})) for name in NAMES),
            says("tool_response", "3"),
            says("tool_response", "0"),
            YES,
        ],
    },
    "anthropic": {
        "system": [text("Be brief.", cache_control={"type": "ephemeral"})],
        "tools": ANTHROPIC_TOOLS,
        "messages": [
            says("user", [text("Is it?")]),
            says("assistant", [THOUGHT, text("S"), text("o."), *USES]),
            says("user", RESULTS),
            says("assistant", [text("yes.")]),
        ],
    },
    "anthropic, a block a message": {
        "system": "Be brief.",
        "tools": ANTHROPIC_TOOLS,
        "messages": [
            ASK,
            *(says("assistant", [block]) for block in (THOUGHT, text("So."), *USES)),
            *(says("user", [block]) for block in RESULTS),
            YES,
        ],
    },
}
MEANT = [
    ("system", "Be brief."),
    ("user", "Is it?"),
    ("learnt", "Hm.", "So.", [("heat", OSLO), ("rain", OSLO)]),
    ("heat", "3"),
    ("rain", "0"),
    ("learnt", "", "yes.", []),
]


def meaning(tree):
    """A chat's messages, in which a result stands under its tool's name."""
    learnt, found = [each.message for each in tree.turns()], []
    for message in tree.episodes()[0].last.conversation():
        if any(message is each for each in learnt):
            reasoning = message.reasoning or inline_reasoning(message)
            calls = [(call.name, call.arguments) for call in message.tool_calls]
            found.append(("learnt", reasoning, message.content.split("</think>")[-1], calls))
        else:
            found.append((message.name or message.role, message.content))
    return found


def read(*rows, template_args=None):
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [tree for _, tree in read_chats("chats.jsonl", {}, template_args or {})]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_the_same_chat(form, caplog):
    (tree,) = read(FORMS[form])
    assert meaning(tree) == MEANT and list(offered(tree.roots[0])) == TOOLS
    assert not caplog.text


@pytest.mark.parametrize("cell", [json.dumps, repr])
@pytest.mark.parametrize("form", FORMS)
def test_and_so_it_is_in_a_table(form, cell):
    row = {
        key: value if isinstance(value, str) else cell(value) for key, value in FORMS[form].items()
    }
    with open("chats.csv", "w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    ((_, tree),) = read_chats("chats.csv", {}, {})
    assert meaning(tree) == MEANT


def test_the_keys_that_parquet_fills_in_change_nothing():
    row = {"messages": [says("user", [text("Is it?")]), says("assistant", [THOUGHT, text("yes.")])]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "chats.parquet")
    ((_, tree),) = read_chats("chats.parquet", {}, {})
    assert meaning(tree) == [("user", "Is it?"), ("learnt", "Hm.", "yes.", [])]


KEYS = ("reasoning", "reasoning_content", "reasoning_text", "thinking", "thought")


@pytest.mark.parametrize(
    "row",
    [
        *({"messages": [ASK, YES | {key: "Hm."}]} for key in KEYS),
        {"messages": [ASK, YES | {"reasoning": "Hm.", "reasoning_content": "Hm.\n"}]},
        {"messages": [ASK, YES | {"thinking_blocks": [THOUGHT]}]},
        {"messages": [ASK, YES | {"reasoning_details": [text("Hm.", type="reasoning.text")]}]},
        {
            "messages": [
                ASK,
                says("assistant", [THOUGHT | {"thinking": [text("Hm.")]}, text("yes.")]),
            ]
        },
        {"conversations": [turn("human", "Is it?"), turn("gpt", "yes.", reasoning="Hm.")]},
        {
            "conversations": {
                "from": ["human", "gpt"],
                "value": ["Is it?", "<think>Hm.</think>yes."],
            }
        },
        {"prompt": "Is it?", "completion": "yes.", "reasoning": "Hm."},
        {"messages": [ASK, YES | {"thinking": "Hm."}], "reasoning": "Hm."},
        {"messages": [ASK, YES | {"thinking": "Hm."}], "reasoning": "on"},
    ],
)
def test_reasoning_is_found_wherever_it_is_kept(row):
    assert meaning(read_chat(Task(row))) == [("user", "Is it?"), ("learnt", "Hm.", "yes.", [])]


def test_an_old_function_call_and_a_tag_inside_an_argument_are_read():
    odd = {"city": "<tool_call>{}</tool_call>"}
    call = json.dumps({"name": "heat", "arguments": odd})
    for reply in (
        says("assistant", None, function_call={"name": "heat", "arguments": json.dumps(odd)}),
        turn("function_call", call),
        turn("gpt", tagged("tool_call", call)),
    ):
        tree = read_chat(Task(messages=[ASK, reply], tools=TOOLS))
        assert meaning(tree)[1] == ("learnt", "", "", [("heat", odd)])


def test_a_completion_that_is_json_stays_text():
    answer = '[{"from": "Oslo", "value": 3}]'
    assert meaning(read_chat(Task(prompt="Is it?", completion=answer)))[1][2] == answer


def test_flags_leave_out_rows_and_replies(caplog):
    chat = {"messages": [ASK, YES]}
    flags = [{"weight": 0}, {"sample_weight": "0E+00"}, {"kto_tag": False}, {"label": 0.0}]
    assert len(read(*(chat | flag for flag in flags), chat | {"weight": 1, "mask": "User"})) == 1
    assert "4 rows of" in caplog.text
    no = [turn("human", "Is it?"), turn("gpt", "No!", loss=False)]
    (tree,) = read({"conversations": [*no, turn("human", "Is it?"), turn("gpt", "yes.")]})
    assert [each.message.content for each in tree.turns()] == ["yes."]


def test_a_row_for_thinking_turned_off_needs_that_setting():
    row = {"messages": [ASK, YES], "enable_thinking": False}
    assert read(row, template_args={"enable_thinking": False})
    with pytest.raises(UsageError, match=r"template_args = \{'enable_thinking': False\}"):
        read(row)


def test_the_fields_that_have_no_effect_are_named(caplog):
    read({"id": 1, "source": "web", "images": [], "messages": [ASK | {"name": "Ada"}, YES]})
    assert "are not learnt from: name, source." in caplog.text


def replying(reply, **columns):
    return {"messages": [ASK, reply], "tools": TOOLS} | columns


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (replying(YES, weight=0.5), "a row's weight must be 0 or 1"),
        (replying(YES, loss_mask=[0, 1]), "`loss_mask` is not supported"),
        (replying(YES, mask="Assistant"), "`mask` is not supported"),
        (replying(YES, images=["cat.png"]), "`images` cannot be learnt"),
        (replying(YES, history=[["a", "b"]]), "`history` cannot be learnt"),
        (replying(YES, reasoning="It just is."), "must be moved into the reply"),
        ({"messages": [ASK, YES, ASK], "chosen": YES}, "last reply is in `chosen`"),
        ({"messages": [says("system", "A"), ASK, YES], "system": "B"}, "system message differ"),
        ({"messages": [ASK | {"train": True}, YES]}, "user's `train` must be 0"),
        ({"messages": [ASK | {"images": ["cat.png"]}, YES]}, "`images` cannot be learnt"),
        ({"messages": [ASK | {"reasoning": "Hm."}, YES]}, "cannot have reasoning"),
        (
            {"messages": [says("user", [RESULTS[0] | {"content": [{"type": "image"}]}]), YES]},
            "image",
        ),
        ({"conversations": [turn("system", "A"), turn("human", None), YES]}, "has no text"),
        ({"messages": "[{"}, "messages are not valid JSON"),
        (replying(YES | {"loss_scale": 2}), "loss_scale must be 0 or 1"),
        (replying(YES | {"train_detail": [{"train": False}]}), "`train_detail` is not supported"),
        (replying(says("assistant", [text("a", train=False), text("b")])), "whole or not at all"),
        (replying(says("assistant", [text("Hm.", type="reasoning"), text("b")])), "'reasoning'"),
        (replying(YES | {"reasoning": "A", "thinking": "B"}), "in reasoning and thinking"),
        (replying(says("assistant", "<think>A</think>b", reasoning="B")), "different reasoning"),
        (replying(says("assistant", [THOUGHT | {"thinking": ""}, text("b")])), "or omitted"),
        (replying(says("assistant", [{"type": "redacted_thinking"}, text("b")])), "encrypted"),
        (replying(says("assistant", [{"type": "server_tool_use"}])), "'server_tool_use'"),
        (replying(turn("function_call", "heat(Oslo)")), "function_call must be JSON"),
        (replying(turn("gpt", "<tool_call>heat</tool_call>")), "must hold JSON"),
        (replying(turn("function_call", '{"name": "heat", "city": "Oslo"}')), "needs `arguments`"),
        (replying(turn("function_call", '{"name": "wind"}')), "not among the row's `tools`"),
        (replying(YES, tools=[{"type": "bash_20250124", "name": "bash"}]), "only function tools"),
        (
            {"messages": [ASK, YES | {"weight": 0}, turn("function_call", CALLS)], "tools": TOOLS},
            "differ in weight",
        ),
    ],
)
def test_what_would_change_the_lesson_is_refused_by_its_line(row, complaint):
    with pytest.raises(UsageError, match=f"chats.jsonl, line 2: .*{complaint}"):
        read(replying(YES), row)


def test_results_that_come_out_of_order_stand_in_the_order_of_their_calls():
    calls = [{"id": name, "function": call} for name, call in zip(NAMES, CALLS, strict=True)]
    results = [says("tool", f"of {name}", tool_call_id=name) for name in reversed(NAMES)]
    messages = [ASK, says("assistant", "", tool_calls=calls), *results, YES]
    (episode,) = read_chat(Task(messages=messages, tools=TOOLS)).episodes()
    shown = [(result.name, result.content) for result in episode.turns[0].observation]
    assert shown == [("heat", "of heat"), ("rain", "of rain")]


@pytest.mark.parametrize("label", [-1, "Rejected"])
def test_a_label_that_may_condemn_the_reply_is_refused(label):
    with pytest.raises(UsageError, match="Give false to leave the row out"):
        read(replying(YES) | {"label": label})
