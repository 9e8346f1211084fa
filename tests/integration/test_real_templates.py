"""Every real chat template with tools: its replies parse, and training sees its very tokens.

To write the table of docs/templates.md anew: FORKGYM_WRITE_TABLE=1 pytest -m long THIS_FILE
"""

import os
import re
from collections import defaultdict

import pytest
from trl.chat_template_utils import supports_tool_calling

from forkgym import Message, ToolCall, UsageError
from forkgym.agents.rendering import encode_reply
from tests.support import kit
from tests.support.templates import (
    OWN_FOLDER,
    PROPERTIES,
    QUESTION,
    TOOLS,
    TRL_FOLDER,
    reasoning_switch,
    renderer_of,
    two_turns,
)

pytestmark = pytest.mark.long

PAGE = kit.ROOT / "docs/templates.md"
REAL = sorted(TRL_FOLDER.glob("*.jinja"))
OTHERS = sorted([*OWN_FOLDER.glob("*.jinja"), *(kit.SHARED / "templates").glob("*.jinja")])
FAMILIES = {
    "deepseek": "DeepSeek",
    "diffusion": "DiffusionGemma",
    "gemma": "Gemma 4",
    "glm": "GLM",
    "gptoss": "gpt-oss",
    "lfm": "LFM",
    "olmo": "OLMo",
}
CLOSE_NO_THOUGHT = {"deepseekv3_v5_training", "deepseekv3_v6_training"}
"""With reasoning switched on, these open a thought before an answer and never close it."""


def with_tools(paths):
    """Each template that writes calls, by forkgym's probes or by TRL's, with its renderer."""
    for path in paths:
        made = renderer_of(path)
        if made.template.dialect.shown_call or supports_tool_calling(made.tokenizer):
            yield path, made


@pytest.fixture(scope="module")
def real():
    return dict(with_tools(REAL))


def assert_has_the_properties(path, made):
    assert made.template.native, path.stem
    for check in PROPERTIES:
        try:
            check(made)
        except AssertionError as error:
            error.add_note(f"in {path.stem}")
            raise


def table_row(family, renderers):
    usable = [made for made in renderers if not made.template.refusal]

    def cell(texts):
        return ", ".join(f"`{text}`".replace("|", r"\|") for text in sorted(set(texts)))

    templates = [made.template for made in usable]
    ends = [
        made.decode([end]).replace("<|eos|>", "EOS")
        for made in usable
        for end in (made.template.ends.answer, made.template.ends.calls)
    ]
    cells = [
        family,
        f"{len(usable)} of {len(renderers)}",
        cell(template.syntax.name for template in templates),
        cell(template.layout.opening.strip() for template in templates),
        cell(ends),
    ]
    return f"| {' | '.join(cells)} |"


def test_each_has_the_three_properties_or_is_refused_and_the_docs_say_so(real):
    families = defaultdict(list)
    for path, made in real.items():
        if made.template.refusal:
            with pytest.raises(UsageError, match="The chat template writes"):
                made.template.ids([QUESTION], TOOLS)
        else:
            assert_has_the_properties(path, made)
        stem = re.match(r"[a-z]+?(?=v\d|[\d_]|$)", path.stem)[0]
        families[FAMILIES.get(stem, stem.capitalize())].append(made)
    assert sum(not made.template.refusal for made in real.values()) >= 0.95 * len(real) > 100

    rows = "".join(f"{table_row(*family)}\n" for family in families.items())
    page = re.sub(r"(?<=\|---\|---\|---\|---\|---\|\n)(\|.*\n)*", lambda _: rows, PAGE.read_text())
    if os.environ.get("FORKGYM_WRITE_TABLE"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page


def test_so_have_the_other_templates():
    others = dict(with_tools(OTHERS))
    assert others
    for path, made in others.items():
        assert_has_the_properties(path, made)


def test_they_hold_with_reasoning_switched_on(real):
    switched = [path for path in real if reasoning_switch(path)]
    assert switched
    for path in switched:
        made = renderer_of(path, template_args=reasoning_switch(path))
        if not made.template.refusal and path.stem not in CLOSE_NO_THOUGHT:
            assert_has_the_properties(path, made)


@pytest.mark.parametrize("code", ["def f():\n    print(\"a\\n\", 'b')", "  <b>, x=1) ]}"])
def test_code_in_an_argument_is_taught_unchanged(real, code):
    reply = Message("assistant", "Here.", tool_calls=(ToolCall("search", {"query": code}),))
    for path, made in real.items():
        if made.template.refusal:
            continue
        context = made.template.ids([QUESTION], TOOLS)
        ids = encode_reply.spell(made, context, reply, TOOLS)
        assert ids, path.stem
        assert made.read(context, ids, TOOLS).tool_calls[0].arguments == {"query": code}


@pytest.mark.parametrize("history", ["append", "rerender"])
def test_the_model_is_told_of_a_broken_call_and_its_good_calls_run(real, history):
    good = [ToolCall("search", {"query": word}) for word in ("first", "last")]
    for path, usual in real.items():
        if usual.template.refusal or path.stem.endswith("_training"):
            continue
        made = renderer_of(path, history=history)
        write = made.template.syntax.write
        broken = write(ToolCall("search", {"query": "cut"}))
        broken = broken[: broken.index("cut")] + broken[broken.index("cut") + 8 :]
        texts = [write(good[0]), broken, write(good[1])]
        if not made.template.dialect.shows_two_calls:
            texts = [broken]
        first, second = two_turns(made, "\n".join(texts))
        calls = first.message.tool_calls
        assert [call for call in calls if not call.error] == good[: len(texts) - 1], path.stem
        assert len(calls) == len(texts), path.stem
        context = made.decode(second.full_context())
        assert all(f"Result {number}." in context for number in range(len(calls))), path.stem


def test_a_template_without_tools_shows_every_message():
    messages = [Message("system", "Rule."), QUESTION, Message("assistant", "Bern."), QUESTION]
    for path in REAL:
        made = renderer_of(path, syntax="python")
        text = made.decode(made.template.ids(messages, TOOLS))
        assert all(part in text for part in ("Rule.", "Bern.", "get_time")), path.stem
        assert text.count(QUESTION.content) == 2, path.stem
