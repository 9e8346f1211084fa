"""How the viewer renders text: it may hide Markdown's own marks, and must alter nothing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkgym.core import redaction
from forkgym.core.messages import Message, ToolCall
from forkgym.harness.viewer.reading import code
from forkgym.harness.viewer.reading.markdown import markdown
from forkgym.harness.viewer.reading.messages import output, shown_message, shown_tool
from forkgym.harness.viewer.reading.nodes import source_of
from forkgym.harness.viewer.reading.preformatted import preformatted

PIECES = [
    *'* ** _ ` ``` ~~~ | \\ # > - 1. [ ] ( ) { } : , " <a> &amp; word 7 python'.split(),
    *["\n", "\n\n", "\r", "\t", " ", "    ", "\0", "\x0c", "\u2028", "\ud800", "\x1b[31m"],
    *["|-|-|\n", "a|b\n", "@@ -1 +1 @@\n"],
]


def visible(nodes):
    """The text that the page shows of some nodes."""
    shown = [node for node in nodes if isinstance(node, str) or node[0] != "hidden"]
    return "".join(node if isinstance(node, str) else visible(node[1:]) for node in shown)


def texts_of(kind, nodes):
    """The visible text of each node of a kind."""
    found = []
    for node in nodes:
        if isinstance(node, list):
            found += [visible(node[1:])] if node[0] == kind else texts_of(kind, node[1:])
    return found


def arguments_of(name, **arguments):
    message = Message("assistant", tool_calls=(ToolCall(name, arguments),))
    return dict(shown_message(message)["calls"][0]["arguments"])


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=60).map("".join))
def test_the_nodes_hold_the_source_and_hide_only_marks(text):
    for nodes in (markdown(text), [preformatted(text)]):
        assert source_of(nodes) == text
        hidden = "".join(texts_of("hidden", nodes)).replace("\x1b[31m", "")
        assert set("".join(hidden.split())) <= set("*`~|-:")


@pytest.mark.parametrize(
    "said",
    [
        "<think>\nhm\n</think>\n<answer>4 &lt; 5</answer>",
        "a*b*c and 2**3**4 and x * y * z",
        "call __init__ or _private_ with f(*args, **kwargs) and g(**a, **b)",
        "rm *.py foo.* src/**/a/**/b",
        r"\(a_1 \cdot b_1\) \[ \{x\} \\ \*y\* \]",
        '[ref]: http://example.com "title"\n[text](http://example.com) ![a](b.png)',
        "3. three\n7. seven\n7) again\n+ plus\n- minus",
        "    indented = a ** b ** c\n    `more`",
        "#### 42\nTitle\n=====\n***\ntwo spaces  \nand a backslash\\",
        "```python\nnever closed",
    ],
)
def test_what_only_looks_like_markdown_stays_as_it_was_written(said):
    text = f"First line.\n\n{said}\n"
    assert visible(markdown(text)) == text


def test_markdown_is_rendered():
    nodes = markdown(
        "# Plan\nBe **bold**, *calm* and `` a`b ``.\n\n1. one\n\n"
        "| a | b |\n|--|--|\n| 1 | 2 | 3 |\n"
        "after\n```python\ndef f():\n    return 1\n```\n"
    )
    found = {kind: texts_of(kind, nodes) for kind in ("heading", "strong", "em", "code", "item")}
    assert found == {
        "heading": ["# Plan\n"],
        "strong": ["bold"],
        "em": ["calm"],
        "code": [" a`b "],
        "item": ["1. one\n"],
    }
    assert texts_of("cell", nodes) == [" 1 ", " 2 ", " 3 "]
    assert texts_of("line", nodes) == ["def f():\n", "    return 1\n"]
    assert texts_of("keyword", nodes) == ["def", "return"]


def test_an_answer_of_one_line_keeps_its_marks_in_sight():
    assert visible(markdown("**42**")) == "**42**"


@pytest.mark.parametrize(
    "block",
    [
        "# # # #\n# . @ #\n# # # #\n",
        "SFFF\nFHFH\nHFFG\n",
        "+--+--+\n| *a* |\n+--+--+\n",
        "name     size\na.txt    12\n",
        'Traceback (most recent call last):\n  File "a", line 1, in <module>\nKeyError: 1\n',
        "# a comment\ndef f(x):\n    return x\n",
    ],
)
def test_grids_and_code_without_a_fence_are_preformatted(block):
    nodes = markdown(f"Look:\n\n{block}\nGo on.")
    assert texts_of("grid", nodes) + texts_of("pre", nodes) == [block]


def test_an_observation_is_not_markdown():
    text = "some **words**\nand `more`"
    assert shown_message(Message("user", text), is_observation=True)["content"] == [["pre", text]]


def test_json_is_indented_with_its_numbers_and_repeated_keys():
    text = '{"id":12345678901234567890123,"a":1.10,"a":[1e400, -0.0],"b":{},"c":"x, [y]\\nz"}'
    assert source_of(output(text)) == text
    assert visible(output(text)).split("\n") == [
        "{",
        '  "id": 12345678901234567890123,',
        '  "a": 1.10,',
        '  "a": [',
        "    1e400,",
        "    -0.0",
        "  ],",
        '  "b": {},',
        '  "c": "x, [y]\\n',
        'z"',
        "}",
    ]


def test_colour_codes_become_colours_and_a_carriage_return_erases_nothing():
    nodes = output("\x1b[1;31mbad\nworse\x1b[0m 1%\r2% \x1b[38;2;0;200;0;44mok")
    assert visible(nodes) == "bad\nworse 1%\r2% ok"
    assert texts_of("red", nodes) == texts_of("strong", nodes) == ["bad\nworse"]
    assert texts_of("green", nodes) == texts_of("on-blue", nodes) == ["ok"]
    assert texts_of("red", output("long\n" * 50_000 + "\x1b[31mend")) == ["end"]


def test_a_diff_is_coloured_from_where_it_begins():
    nodes = output("- a note\n--- a/f\n+++ b/f\n@@ -1 +1 @@\n-old\n+new\n")
    assert (texts_of("deleted", nodes), texts_of("inserted", nodes)) == (["-old\n"], ["+new\n"])


def test_an_argument_is_code_by_its_name_or_its_file():
    assert texts_of("keyword", arguments_of("run", code="import os")["code"]) == ["import"]
    written = arguments_of("write", path="src/a.rs", content="fn main() {\n}\n")
    assert texts_of("keyword", written["content"]) == ["fn"]
    others = arguments_of("redeem", code="SAVE10", text="1", count=2**70)
    assert others["code"] == [["quoted", "SAVE10"]] and others["text"] == [["quoted", "1"]]
    assert texts_of("number", others["count"]) == ["1180591620717411303424"]


@pytest.mark.parametrize("schema", [None, [], {"properties": {"a": True}, "required": 3}])
def test_a_tool_with_an_odd_schema_is_shown(schema):
    assert shown_tool({"function": {"name": "odd", "parameters": schema}})["name"] == "odd"


def test_a_key_is_masked_before_it_is_cut_into_pieces(monkeypatch):
    key = "sk-1a2b*3c4d*5e6f"
    monkeypatch.setattr(redaction, "_known", {key})
    coloured = f"\x1b[31m{key[:3]}\x1b[0m{key[3:]}"
    assert visible(output(coloured)) == "<secret>"
    assert visible(arguments_of("run", code=f"x = {key}")["code"]) == "x = <secret>"


@pytest.mark.parametrize(
    "text",
    [
        "> " * 20_000 + "a\nb",
        "- " * 20_000 + "a\nb",
        "*a " * 99 + "b* " * 99 + "\nc",
        "**a *" * 15_000 + "\nb",
        "[" * 40_000 + "]" * 40_000,
        ("|" * 501 + "\n" + "|-" * 500 + "\n" + "|a\n" * 130 + "\n") * 20,
        " " * 3_000_000 + "!",
    ],
    ids=["quotes", "lists", "emphasis", "stars", "json", "tables", "megabytes"],
)
def test_pathological_text_is_shown_whole(text):
    assert source_of(shown_message(Message("assistant", text))["content"]) == text
    assert source_of(arguments_of("run", code=text)["code"]) == text


def test_a_lexer_that_hangs_is_given_up(tmp_path, monkeypatch):
    plugin = tmp_path / "hanging-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: hanging\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[pygments.lexers]\nhanging = hanging:Hanging\n")
    (tmp_path / "hanging.py").write_text(
        "from pygments.lexer import RegexLexer\n"
        "from pygments.token import Keyword\n"
        "class Hanging(RegexLexer):\n"
        "    aliases = ['hanging']\n"
        "    tokens = {'root': [('(a+)+b', Keyword)]}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(code, "_lexers", code._LexerProcess())
    assert code.code_block("a" * 100, "hanging") == ["listing", ["line", "a" * 100]]
    assert code.code_block("ab", "hanging") == ["listing", ["line", ["keyword", "ab"]]]


def test_colours_come_back_after_the_lexers_process_has_died():
    code.code_block("pass", "python")
    process = code._lexers._process
    process.kill()
    process.wait()
    assert code.code_block("pass", "python") == ["listing", ["line", "pass"]]
    assert texts_of("keyword", [code.code_block("pass", "python")]) == ["pass"]
