"""Real chat templates, and the three properties that each must have for training to be right."""

import asyncio
import importlib.util
import itertools
import operator
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from forkgym import Message, Task, ToolCall
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.settings import Chat
from forkgym.agents.token_policy import TokenPolicy
from forkgym.core.sampling import Request
from tests.support import kit

TRL_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
OWN_FOLDER = kit.ROOT / "tests/templates"
FIELDS = {
    "count": {"type": "integer"},
    "filters": {"type": "object", "properties": {}},
    "limit": {"type": ["string", "null"]},
    "query": {"type": "string"},
    "zip": {"type": "string"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Find things.",
            "parameters": {
                "type": "object",
                "properties": {key: FIELDS[key] | {"description": key} for key in keys},
                "required": [],
            },
        },
    }
    for name, keys in (("search", FIELDS), ("get_time", ["zip"]))
]
SEARCH = ToolCall(
    "search",
    {
        "count": -3,
        "filters": {"near": {"km": 1.5, "of": None}, "tags": ["a b", "7", False]},
        "limit": None,
        "query": "Zürich, or {Bern}: (both)",
        "zip": "8001",
    },
)
TIME = ToolCall("get_time", {})
QUESTION = Message("user", "Where is it?")


def renderer_of(path, **chat):
    return Renderer(_tokenizer(path), Chat(**chat))


def reasoning_switch(path):
    """The template's arguments that switch reasoning on, if it has such a switch."""
    for name in ("enable_thinking", "thinking"):
        if re.search(rf"(?<![.\w]){name}( is (not )?(un)?defined| ?\| ?default)", path.read_text()):
            return {name: True}
    return {}


@cache
def _tokenizer(path):
    return kit.tokenizer(path.read_text())


def replies_for(made):
    """An episode's replies: several calls, a remark beside a call, and two answers."""
    dialect = made.template.dialect
    several = (SEARCH, TIME) if dialect.shows_two_calls else (SEARCH,)
    replies = [
        Message("assistant", tool_calls=several, reasoning="I should look."),
        Message("assistant", "One moment.", tool_calls=(TIME,), reasoning="And the time."),
        Message("assistant", "It is in Bern.", reasoning="Now I know."),
        Message("assistant", "You are welcome.", reasoning="They thank me."),
    ]
    prompt = made.decode(made.template.ids([QUESTION], TOOLS))
    if prompt.rstrip().endswith(made.template.layout.closing):  # its reasoning is switched off
        replies = [replace(reply, reasoning="") for reply in replies]
    # What the template does not write, it cannot be compared on.
    shown = [made.decode(made.template.ids([QUESTION, r], TOOLS, prompt=False)) for r in replies]
    return [
        replace(
            reply,
            content=reply.content if reply.content in text else "",
            reasoning=reply.reasoning if reply.reasoning in text else "",
        )
        for reply, text in zip(replies, shown, strict=True)
    ]


def templates_tokens(made, before, reply):
    """The prompt, the reply's ids as the template renders them, and whether those follow it.

    They do not where a template's prompt opens or closes reasoning and its reply does otherwise.
    """
    prompt = made.template.ids(before, TOOLS)
    whole = made.template.ids([*before, reply], TOOLS, prompt=False)
    shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, prompt, whole)))
    if shared < len(prompt) and len(before) > 1:  # it has rewritten an earlier turn
        return templates_tokens(made, [QUESTION], reply)
    action = [*itertools.takewhile(lambda id: id not in made.stop_ids, whole[shared:])]
    closes_at_once = made.decode(action).startswith(made.template.layout.closing)
    return prompt if closes_at_once else whole[:shared], action, shared == len(prompt)


def meaning(reply):
    calls = [(call.name, call.arguments, call.error) for call in reply.tool_calls]
    return reply.reasoning, reply.content.strip(), calls


def check_replies_parse_back(made):
    for reply in replies_for(made):
        context, action, _ = templates_tokens(made, [QUESTION], reply)
        assert meaning(made.read(context, action, TOOLS)) == meaning(reply), made.decode(action)


def taught_turns(made):
    """The episode as supervised training writes it, and the messages before each turn."""
    policy = TokenPolicy(made, kit.Replies(made))
    turn, seen, taught = None, [QUESTION], []
    for reply in replies_for(made):
        prompt = () if turn else (QUESTION,)
        request = Request(task=Task(), parent=turn, prompt=prompt, tools=TOOLS, reply=reply)
        turn = asyncio.run(policy.act(request))
        assert turn.message is not None, f"cannot be spelt: {reply}"
        results = [
            Message("tool", f"Found {call.name}.", name=call.name, tool_call_id=call.id)
            for call in turn.message.tool_calls
        ]
        turn.observation = tuple(results) or (Message("user", "Thanks."),)
        taught.append((turn, [*seen], reply))
        seen += [turn.message, *turn.observation]
    return taught


def two_turns(made, said):
    """A turn in which the model says this, and the next one, after a result for each call."""
    if made.opens_thought(made.template.ids([QUESTION], TOOLS)):
        said = made.template.layout.closing + said
    ids = [*made.tokenizer.encode(said, add_special_tokens=False), made.template.ends.calls]
    policy = TokenPolicy(made, kit.Replies(made, ids, "Done."))
    first = asyncio.run(policy.act(Request(task=Task(), prompt=(QUESTION,), tools=TOOLS)))
    first.observation = tuple(
        Message("tool", f"Result {number}.", name=call.name, tool_call_id=call.id)
        for number, call in enumerate(first.message.tool_calls)
    )
    return first, asyncio.run(policy.act(Request(task=Task(), parent=first, tools=TOOLS)))


def check_context_is_a_full_rendering(made):
    """If the template rewrites an earlier reply, which appending keeps, what follows is equal."""
    for turn, before, _ in taught_turns(made):
        whole, context = made.template.ids(before, TOOLS), turn.full_context()
        earlier = turn.extends
        past = earlier.full_context() + earlier.action_ids if earlier else []
        if whole[: len(past)] == past:
            assert made.decode(context) == made.decode(whole)
            assert context == whole
        else:
            new = [past[-1], *turn.context_ids]
            assert made.decode(whole[-len(new) :]) == made.decode(new)


def check_the_templates_tokens_are_taught(made):
    for turn, before, reply in taught_turns(made):
        *said, end = turn.action_ids
        context, action, follows_prompt = templates_tokens(made, before, turn.message)
        # After a result, a prompt may open reasoning that it leaves to the model otherwise.
        if follows_prompt and made.opens_thought(context) == made.opens_thought(
            turn.full_context()
        ):
            assert made.decode(said) == made.decode(action)
            assert said == action
        else:
            shorter, longer = sorted([made.decode(said), made.decode(action)], key=len)
            extra = longer.removesuffix(shorter).strip()
            assert extra in ("", made.template.layout.opening, made.template.layout.closing)
        assert end in made.stop_ids
        as_last = made.template.ids([*before, reply], TOOLS, prompt=False)
        gone_on = made.template.ids([*before, turn.message, *turn.observation], TOOLS)
        ending = made.decode([*said[-3:], end])
        assert ending in made.decode(as_last[-len(action) - 3 :]) or ending in made.decode(gone_on)


PROPERTIES = (
    check_replies_parse_back,
    check_context_is_a_full_rendering,
    check_the_templates_tokens_are_taught,
)
