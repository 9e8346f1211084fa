"""What a batch tells a part about each token, and the clip widths that a shaper can set."""

import math
from dataclasses import replace

import pytest
import torch

from forkgym import Message, ToolCall
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.rendering.spans import call_spans
from forkgym.agents.settings import Chat
from forkgym.algos import parts as algos
from forkgym.core import Path, Turn
from forkgym.core.spans import Span
from forkgym.engine.layout import Layout
from forkgym.harness.training.shaping import with_verdicts
from tests.support import kit
from tests.support.batches import batch
from tests.support.toy import Agree


def laid_out(paths, *needs):
    layout = Layout(paths, torch.device("cpu"), needs=needs)
    return layout.batch({"logprobs": layout.blank()})


def said_by_span(syntax, reply):
    renderer = Renderer(kit.tokenizer(), Chat(syntax=syntax))
    tools = Agree().reset(seed=0)[1]["tools"]
    ids = renderer.tokenizer.encode(reply)
    turn = Turn(action_ids=ids, message=renderer.read([], ids, tools))
    turn.spans = call_spans(renderer, turn, tools)
    given = laid_out([Path.per_turn([turn], [1.0])], "spans", "tokens")
    return {span: renderer.decode(given.tokens[given.spans == span].tolist()) for span in Span}


def hermes(arguments):
    return f'<tool_call>{{"name": "read_skill", "arguments": {arguments}}}</tool_call>'


def test_each_token_has_the_span_of_its_part_of_the_reply():
    assert said_by_span("hermes", "<think>Hm.</think>So: " + hermes('{"name": "a"}')) == {
        Span.REASONING: "<think>Hm.</think>",
        Span.TEXT: "So: ",
        Span.NAME: "<read_skill",
        Span.ARGUMENT: "a",
        Span.SYNTAX: 'tool_call>{"name": "", "arguments": {"name": ""}}</tool_call>',
    }
    assert said_by_span("hermes", "<think>Cut o")[Span.REASONING] == "<think>Cut o"


@pytest.mark.parametrize(
    ("syntax", "reply", "values"),
    [
        ("hermes", hermes(r'{"name": "x\n\"y\""}'), r"x\n\"y\""),
        ("hermes", hermes('{"name": "name", "n": 1, "m": 1, "on": true}'), "name11true"),
        ("hermes", hermes('{"name": [1,2]}'), '", "arguments": {"name": [1,2]}}</tool_call>'),
        ("python", "read_skill('a')", "a"),
        ("python", 'read_skill("name")', '("name")'),
    ],
)
def test_no_value_is_taken_for_syntax(syntax, reply, values):
    assert said_by_span(syntax, reply)[Span.ARGUMENT] == values


def test_the_fields_follow_masks_and_shared_turns_and_come_only_on_request():
    message = Message("assistant", tool_calls=(ToolCall("f"),))
    first = Turn(action_ids=[50, 7, 9], message=message, spans=[("forced", 0, 1), ("call:0", 2, 3)])
    second = Turn(parent=first, action_ids=[30], spans=[("reasoning", 0, 1)])
    paths = [Path.per_turn([first, second], [1.0, 1.0]), Path.per_turn([first], [1.0])]
    paths[1].success_rate = 0.25
    given = laid_out(paths, "tokens", "spans", "success_rates")
    assert given.tokens.tolist() == [7, 9, 30, 7, 9]
    assert given.spans.tolist() == [0, 2, 1, 0, 2]
    assert given.success_rates.tolist() == [0, 0, 0, 0.25, 0.25]
    assert given.only(given.tokens > 7).tokens.tolist() == [9, 30, 9]
    plain = laid_out(paths)
    assert (plain.tokens, plain.spans, plain.success_rates) == (None, None, None)


def test_an_error_is_no_part_of_a_success_rate():
    trees = [kit.flat_tree([1], [0], [0], [0], [{"error": "down"}]), kit.flat_tree([1], [1])]
    paths = with_verdicts(trees, algos.GRPO()(trees))
    assert {path.group: path.success_rate for path in paths} == {0: 0.25, 1: 1}


def test_a_width_for_one_side_replaces_the_width_for_both():
    nan, up, down = math.nan, math.log(2), math.log(0.1)
    given = batch([1.0] * 3 + [-1.0] * 3, [0] * 6, logprobs=[up] * 3 + [down] * 3)
    given = replace(
        given,
        clip=torch.tensor([nan, 0.3, 0.3] * 2),
        clip_low=torch.tensor([nan, nan, 0.6] * 2),
        clip_high=torch.tensor([nan, nan, 0.5] * 2),
    )
    assert algos.Clipped().terms(given).tolist() == pytest.approx([-1.2, -1.3, -1.5, 0.8, 0.7, 0.4])
