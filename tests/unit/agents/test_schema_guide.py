"""Calls that are made up from a schema, in each built-in call syntax."""

import asyncio

import pytest

from forkgym import Message, Task
from forkgym.agents.copied_calls import calls_by_copying, phrases
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.schema_guide import made_up_replies
from forkgym.agents.settings import Chat
from forkgym.agents.token_policy import TokenPolicy
from forkgym.core import Request
from forkgym.core.syntax.named import SYNTAXES
from tests.support import kit

LINE = {
    "type": "object",
    "properties": {"item": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["item", "count"],
}
PARAMETERS = {
    "type": "object",
    "$defs": {"Line": LINE},
    "properties": {
        "lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}},
        "speed": {"enum": ["slow", "fast"]},
        "gift": {"type": "boolean"},
        "note": {"type": "string"},
    },
    "required": ["lines", "speed", "gift"],
}
ORDER = {"type": "function", "function": {"name": "order", "parameters": PARAMETERS}}


def made_up(syntax, *values, task="Go"):
    renderer = Renderer(kit.tokenizer(), Chat(syntax=syntax))
    policy = TokenPolicy(renderer, kit.Replies(renderer, *values))
    request = Request(task=Task(), prompt=(Message("user", task),), tools=(ORDER,))
    return asyncio.run(made_up_replies(request, policy.act, renderer))


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_the_form_is_the_schemas_and_the_values_are_the_models(syntax):
    (reply,) = made_up(syntax, 'rope" and so on', " 3, or so", "Fast!", " false")
    arguments = {"lines": [{"item": "rope", "count": 3}], "speed": "fast", "gift": False}
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("order", arguments)]


def test_other_calls_copy_their_values_from_the_task():
    replies = made_up("auto", "x", "many", task='Send 3 "tin cups" fast.')
    calls = [reply.tool_calls[0].arguments for reply in replies]
    assert {call["speed"] for call in calls} == {"fast"}
    assert {call["lines"][0]["count"] for call in calls} == {3}
    assert {call["lines"][0]["item"] for call in calls} >= {"tin cups", "Send", "3"}


def test_no_call_is_made_up_around_a_value_of_the_wrong_type():
    assert made_up(next(iter(SYNTAXES)), "rope", "many") == []


def test_a_negative_number_is_copied_with_its_sign_and_a_boolean_required_is_no_list():
    inner = {"type": "object", "required": True}
    schema = {"properties": {"by": {"type": "integer"}, "how": inner}, "required": ["by", "how"]}
    tool = {"type": "function", "function": {"name": "move", "parameters": schema}}
    (call,) = calls_by_copying(tool, phrases(["Move by -5."]), (), 4)
    assert call.arguments == {"by": -5, "how": {}}


def test_a_nested_value_ends_at_the_quote_that_opened_it():
    tool = {"type": "function", "function": {"name": "ship", "parameters": {"required": ["to"]}}}
    to = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool["function"]["parameters"]["properties"] = {"to": to}
    renderer = Renderer(kit.tokenizer(), Chat(syntax="python"))
    policy = TokenPolicy(renderer, kit.Replies(renderer, "Cork'})"))
    request = Request(task=Task(), prompt=(Message("user", "Go"),), tools=(tool,))
    own, *_ = asyncio.run(made_up_replies(request, policy.act, renderer))
    assert own.tool_calls[0].arguments == {"to": {"city": "Cork"}}
