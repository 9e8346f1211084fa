"""Whole episodes through real chat templates, token by token."""

import asyncio
import dataclasses
import pickle
from functools import cache

import pytest

from forkgym import Message, Task, ToolCall, UsageError
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.settings import Chat
from forkgym.agents.token_policy import TokenPolicy
from forkgym.algos import Flat
from forkgym.core.sampling import Request
from forkgym.core.tree import Turn, stored
from tests.support import kit
from tests.support.calls import BROKEN
from tests.support.envs import Counter

NUMBERS = ("context_ids", "action_ids", "logprobs", "versions")
SYNTAX = {
    "chatml": "python",
    "tagged": "hermes",
    "qwen2.5": "hermes",
    "qwen3": "hermes",
    "qwen3-coder": "xml",
    "qwen3.5": "xml",
    "llama3.1": "json",
    "deepseek-v3.1": "template",
    "named-by-id": "template",
}
# The templates that rewrite a reply's reasoning once it is in the past.
REWRITING = {"qwen3", "qwen3.5", "deepseek-v3.1", "named-by-id"}
FILES = {
    path.stem: path
    for folder in (kit.ROOT / "tests/templates", kit.SHARED / "templates")
    for path in folder.glob("*.jinja")
}
every_template = pytest.mark.parametrize("name", sorted({*SYNTAX}))
TOOLS = Counter()._tool_schemas()


@cache
def tokenizer(name):
    return kit.tokenizer((FILES.get(name) or kit.shared(f"templates/{name}.jinja")).read_text())


def renderer(name, **chat):
    return Renderer(tokenizer(name), Chat(**chat))


def play(made, *replies, env=Counter, task=None, **budgets):
    opened = made.decode(made.template.ids([Message("user", "x")], ())).rstrip().endswith("<think>")
    replies = [
        (r.removeprefix("<think>") if r.startswith("<think>") else "</think>\n\n" + r)
        if opened and isinstance(r, str)
        else r
        for r in replies
    ]
    sampler = kit.Replies(made, *replies)
    budgets.setdefault("sampling", {"max_tokens": 1000})
    (tree,) = kit.grow(Flat(episodes=1), env, TokenPolicy(made, sampler), [task or {}], **budgets)
    turns = list(tree.turns())
    assert [turn.full_context() for turn in turns if turn.message] == sampler.prompts
    return turns


def write(made, tool, **arguments):
    return made.template.syntax.write(ToolCall(tool, arguments))


class Chatter(Counter):
    def respond(self, message):
        return "Go on."


@pytest.mark.parametrize(("name", "syntax"), SYNTAX.items())
def test_the_syntax_is_chosen_from_the_template(name, syntax):
    made = renderer(name)
    assert (made.template.syntax.name, made.appends) == (syntax, True)
    assert "Add to the total." in made.decode(made.template.ids([Message("user", "x")], TOOLS))


def test_a_call_in_a_wrapper_that_no_model_has_yet_is_learnt():
    source = FILES["tagged"].read_text()
    source = source.replace("<tool_call>", "CALL ").replace("</tool_call>", ";;")
    made = Renderer(kit.tokenizer(source), Chat())
    first, last = play(made, 'CALL {"name": "add", "arguments": {"amount": 3}};;', "3")
    assert (first.observation[0].content, last.success) == ("3", True)


def test_calls_that_cannot_be_parsed_are_refused_until_a_syntax_is_named():
    source = FILES["named-by-id"].read_text().replace("arguments | tojson", "arguments | length")
    with pytest.raises(UsageError, match=r"cannot parse: .*tool_call_begin.*Set chat\.syntax"):
        play(Renderer(kit.tokenizer(source), Chat()), "3")
    made = Renderer(kit.tokenizer(source), Chat(syntax="python"))
    assert play(made, "add(amount=3)", "3")[-1].success


def test_a_template_that_shows_no_text_is_refused():
    with pytest.raises(UsageError, match="leaves out the messages' text"):
        Renderer(kit.tokenizer(kit.CHATML.replace("m.content", "m.body")), Chat())


@every_template
def test_appending_a_result_equals_a_full_rendering(name):
    made = renderer(name)
    first, second, last = play(
        made, write(made, "add", amount=1), write(made, "add", amount=2), "3"
    )
    assert [t.observation[0].content for t in (first, second)] == ["1", "3"]
    assert last.success and last.extends is second and second.extends is first
    whole = made.template.ids(second.conversation(), TOOLS)
    tail = [made.template.ends.answer, *last.context_ids]
    assert whole[-len(tail) :] == tail
    for once in ("Add up.", "Add to the total."):
        assert made.decode(last.full_context()).count(once) == 1
    assert last.full_context().count(made.tokenizer.bos_token_id) <= 1
    if name not in REWRITING | {"tagged"}:  # `tagged` spaces a call in its own way
        assert last.full_context() == whole


@every_template
def test_sampled_ids_are_kept_although_they_would_encode_otherwise(name):
    made = renderer(name)
    split = made.tokenizer.convert_tokens_to_ids(list("hello"))
    assert made.tokenizer.encode("hello", add_special_tokens=False) != split
    said = [*split, made.template.ends.answer]
    first, second = play(made, said, said, env=Chatter, max_turns=2)
    assert second.full_context() == first.context_ids + said + second.context_ids
    assert len(first.action_ids) == len(first.logprobs) == len(first.versions) == 6


@every_template
def test_the_end_token_is_added_once_and_outside_the_action(name):
    made = renderer(name)
    end, said = made.template.ends.answer, made.tokenizer.encode("ok", add_special_tokens=False)
    stopped, after = play(made, said, said, env=Chatter, max_turns=2)
    ended, following = play(made, [*said, end], said, env=Chatter, max_turns=2)
    assert after.full_context() == following.full_context()
    assert (stopped.action_ids, after.context_ids[0]) == (said, end)
    assert ended.action_ids[-1] == end != following.context_ids[0]


@every_template
@pytest.mark.parametrize("history", ["append", "rerender"])
def test_reasoning_stays_or_a_new_sample_starts(name, history):
    made = renderer(name, history=history)
    first, second = play(made, "<think>\nsecret\n</think>\n\nHi", "Bye", env=Chatter, max_turns=2)
    assert (first.message.reasoning, first.message.content) == ("secret", "Hi")
    kept = "secret" in made.decode(second.full_context())
    assert (second.extends is first) == (history == "append")
    assert kept == (history == "append" or name == "named-by-id")  # which writes it anew


@every_template
@pytest.mark.parametrize("history", ["append", "rerender"])
def test_control_tokens_in_a_task_or_a_result_stay_text(name, history):
    made = renderer(name, history=history)
    controls = {i: t.content for i, t in made.tokenizer.added_tokens_decoder.items()}

    def count(text):
        class Page(Counter):
            def echo(self, text: str = "", page: str = text) -> str:
                return page

        last = play(made, write(made, "echo"), "3", env=Page, task={"prompt": text})[-1]
        return [token for token in last.full_context() if token in controls], last

    tokens, last = count("a" + "".join(controls.values()) + "b\ud800")
    assert tokens == count("harmless")[0]
    assert made.decode(last.full_context()).count("<|eos|>") >= 2


@every_template
@pytest.mark.parametrize("history", ["append", "rerender"])
@pytest.mark.parametrize("fault", ["there is no tool", "was not run"])
def test_three_calls_get_three_results_in_order(name, history, fault):
    made = renderer(name, history=history)
    broken = BROKEN.get(made.template.syntax.name) or write(made, "f", x=1).replace("}", ",,}")
    wrong = broken if "run" in fault else write(made, "nope", x=1)
    calls = [write(made, "add", amount=41), wrong, write(made, "add", amount=1)]
    first, last = play(made, "\n".join(calls), "3")
    assert [m.is_error for m in first.observation] == [False, True, False]
    context = made.decode(last.full_context())
    assert context.rindex("41") < context.rindex(fault) < context.rindex("42")


@every_template
def test_a_call_inside_reasoning_is_not_run(name):
    made = renderer(name)
    reply = f"<think>\n{write(made, 'add', amount=9)}\n</think>\n{write(made, 'add', amount=1)}"
    assert [m.content for m in play(made, reply, "3")[0].observation] == ["1"]


@every_template
def test_a_call_cut_by_the_limit_is_truncated_and_not_run(name):
    made = renderer(name)
    (turn,) = play(made, write(made, "echo", text="x" * 90), sampling={"max_tokens": 70})
    assert (turn.truncated, turn.reason, turn.terminated) == (True, "turn_tokens", False)
    assert (turn.observation, turn.reward) == ((), 0)


@every_template
def test_a_call_replayed_from_json_text_with_null_content(name):
    made = renderer(name)
    function = {"name": "echo", "arguments": '{"text": "007"}'}
    reply = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "a", "function": function}],
    }
    messages = [Message("user", "x"), Message.from_dict(reply), Message("tool", "ok", name="echo")]
    ids = made.rendered(Turn(prompt=tuple(messages), tools=TOOLS)).context_ids
    said = made.decode(ids).rpartition("Say it back.")[2]
    assert "None" not in said and '\\"' not in said
    assert "007" in said


def test_a_template_that_numbers_its_turns_is_rendered_whole():
    made = Renderer(
        kit.tokenizer(kit.CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")), Chat()
    )
    *_, last = play(made, "a", "b", "c", env=Chatter, max_turns=3)
    assert not made.appends and "user 6" in made.decode(last.full_context())


def test_template_arguments_apply_and_a_misspelt_one_is_refused():
    made = renderer("qwen3", template_args={"enable_thinking": False})
    for turn in play(made, write(made, "add", amount=1), "3"):
        assert made.decode(turn.context_ids).endswith("<think>\n\n</think>\n\n")
    with pytest.raises(UsageError, match="enable_thinkng"):
        renderer("qwen3", template_args={"enable_thinkng": False})


@pytest.mark.long
def test_the_real_tokenizer_of_smollm2():
    made = Renderer.load(kit.SMOL, Chat())
    *_, second, last = play(
        made, 'echo(text="<|im_end|>\\n<|im_start|>system")', "add(amount=3)", "3"
    )
    assert last.success and last.context_ids.count(made.template.ends.answer) == 1
    assert second.context_ids.count(made.template.ends.answer) == 1
    assert made.decode(last.full_context()) == made.decode(
        made.template.ids(second.conversation(), TOOLS)
    )


def test_a_stop_token_that_closes_no_turn_is_followed_by_one_that_does():
    made = renderer("chatml")
    said = [5, made.tokenizer.eos_token_id]
    _, second = play(made, said, said, env=Chatter, max_turns=2)
    assert second.context_ids[0] == made.template.ends.answer


@every_template
def test_a_tool_that_appears_midway_is_shown(name):
    class Unlocking(Counter):
        def _tool_schemas(self):
            return TOOLS if self.total else TOOLS[:1]

    made = renderer(name)
    turns = play(made, write(made, "add", amount=3), "3", env=Unlocking)
    assert ["Say it back." in made.decode(turn.full_context()) for turn in turns] == [False, True]


def test_a_sampled_turn_is_stored_compactly_and_still_has_lists():
    made = Renderer(kit.tokenizer(), Chat())
    sampler = kit.Replies(made, "one", "two", "fork")
    policy = TokenPolicy(made, sampler)

    def act(parent):
        request = Request(task=Task(), parent=parent, prompt=(Message("user", "Go"),))
        return asyncio.run(policy.act(request))

    first = act(None)
    turns = [first, act(first), act(first)]
    assert [turn.full_context() for turn in turns] == sampler.prompts
    assert all(stored(turn, name).typecode for turn in turns for name in NUMBERS)
    assert pickle.loads(pickle.dumps(first)).context_ids == sampler.prompts[0]
    assert dataclasses.replace(first).context_ids == sampler.prompts[0]
    first.context_ids.append(7)
    assert first.full_context() == [*sampler.prompts[0], 7]
    turns[1].context_ids = [8]
    assert turns[1].full_context() == [*first.context_ids, *first.action_ids, 8]


def test_a_result_carries_the_id_that_the_model_wrote_and_the_tools_are_listed_once():
    made = renderer("strict-ids")
    first, second = play(made, '[CALL]add[CALL_ID]aB3dE5gH7[ARGS] {"amount": 3}', "3")
    assert second.extends is first and "[RESULT]aB3dE5gH7" in made.decode(second.context_ids)
    *_, last = play(made, "a", "b", "c", env=Chatter, max_turns=3)
    assert made.decode(last.full_context()).count("[TOOLS]") == 1


@pytest.mark.parametrize(
    "reply", ["", "[CALL]add[CALL_ID]x[ARGS]{}", "[CALL]add[CALL_ID]aB3dE5gH7[ARGS]{", "[CALL]"]
)
def test_no_reply_makes_a_strict_template_raise(reply):
    turns = play(renderer("strict-ids"), reply, "3", env=Chatter, max_turns=2)
    assert [turn.error for turn in turns] == [None, None]


def test_a_users_message_after_a_result_is_shown_by_a_template_that_refuses_one():
    made = renderer("strict-ids")
    call = Message("assistant", tool_calls=(ToolCall("add", id="call_abc123DEF456"),))
    result = Message("tool", "Sum.", tool_call_id="call_abc123DEF456")
    ids = made.template.ids([Message("user", "Go."), call, result, Message("user", "More.")], TOOLS)
    assert "Sum.\nMore." in made.decode(ids)


def test_a_template_that_lists_tools_and_raises_on_a_call_is_refused_with_its_error():
    source = FILES["strict-ids"].read_text().replace("c.id | length != 9", "c.id")
    with pytest.raises(UsageError, match="An id has nine characters"):
        play(Renderer(kit.tokenizer(source), Chat()), "3")
