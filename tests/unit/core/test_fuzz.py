"""Any input is read or refused, and what is read can be stored. `make fuzz` tries many more."""

import contextlib
import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkgym import Message, UsageError
from forkgym.algos import Graph
from forkgym.core import tree_format
from forkgym.core.syntax.named import SYNTAXES
from forkgym.core.syntax.replies import MAX_PARTS, parse_reply
from forkgym.envs import read_tasks
from forkgym.harness import resolve
from forkgym.harness.config.values import parse_assignments
from forkgym.harness.metrics import stats
from forkgym.harness.runs import tree_store
from tests.support import strategies as s
from tests.support.calls import TOOLS, every_syntax

JSON = (*'{}[],:"\\\n ', "", "null", "true", "NaN", "1e999", "-1", "9" * 400, '"\\ud83d"')
CALLS = (
    *JSON, *"()'=`;", '"""', "```", "f(", "g(", "text=", "+1j", "<think>", "</think>", "<answer>",
    "</answer>", "<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=count>",
    "<parameter=text>", "</parameter>", '{"name": "f", "arguments": ', '{"name": ', "\ud83d", "\0",
)  # fmt: skip
TABLES = (*JSON, *";|\t\r", "id", "split", "question", '"data"', '"train"', '"columns"', "sep=")
EXAMPLE = Message.from_dict(
    {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"text": "a", "count": 1}}]}
).tool_calls[0]
written = st.sampled_from([f"{syntax.write(EXAMPLE)}\n" * 2 for syntax in SYNTAXES.values()])


@given(s.soup(*CALLS) | s.damaged(written, CALLS), st.booleans())
def test_any_reply_is_read(text, thinking):
    for syntax in SYNTAXES.values():
        message = parse_reply(text, syntax, TOOLS, thinking=thinking)
        stored = json.dumps(message.to_dict(), allow_nan=False)
        assert json.dumps(Message.from_dict(json.loads(stored)).to_dict()) == stored
        assert message.tool_calls or thinking or "<think>" in text or message.content == text


@every_syntax
def test_a_reply_that_repeats_itself_is_read_up_to_the_limit(syntax):
    *read, last = parse_reply(f"{syntax.write(EXAMPLE)}\n" * 1000, syntax, TOOLS).tool_calls
    assert read == [EXAMPLE] * MAX_PARTS and f"at most {MAX_PARTS}" in last.error
    answers = "<answer>1</answer>" * 1000
    assert parse_reply(answers, syntax, TOOLS).content == answers


files = st.sampled_from(['id,question\n1,"a, b"\n2,c\n', '{"question": "a"}\n{"id": 2.50}\n'])


@given(
    s.soup(*TABLES) | s.damaged(files, TABLES) | s.data.map(json.dumps),
    st.sampled_from(["csv", "tsv", "json", "jsonl", "txt"]),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    st.sampled_from([bytes, gzip.compress, lambda data: gzip.compress(data)[:-5]]),
)
def test_any_task_file_is_read_or_refused_by_its_name(text, suffix, encoding, packed):
    Path(name := f"tasks.{suffix}").write_bytes(packed(text.encode(encoding, "replace")))
    try:
        tasks = read_tasks(name)
    except UsageError as error:
        assert name in str(error)
    else:
        assert json.loads(json.dumps(tasks, allow_nan=False)) == tasks
        assert all(isinstance(task.id, str) for task in tasks)


@st.composite
def with_a_wrong_value(draw):
    whole = holder = json.loads(tree_format.dumps(draw(s.trees())))
    key = draw(st.sampled_from(["turns"] * 9 + [*whole]))
    while holder[key] and isinstance(holder[key], dict | list) and draw(st.integers(0, 5)):
        holder = holder[key]
        key = draw(st.sampled_from([*holder] if isinstance(holder, dict) else range(len(holder))))
    holder[key] = draw(s.data)
    return json.dumps(whole)


@given(with_a_wrong_value() | s.damaged(s.trees().map(tree_format.dumps), JSON))
def test_any_line_is_refused_or_a_tree_that_can_be_used(line):
    try:
        tree = tree_format.loads(line)
    except ValueError as error:
        assert len(str(error)) < 400
        return
    again = tree_format.loads(tree_format.dumps(tree))
    assert tree_store.score_row(again, 0) == tree_store.score_row(tree, 0)
    assert stats.summarize([tree]).figures()["episodes"] <= len(tree.episodes())
    assert all(path.turns for path in Graph()([tree]))


def test_a_fork_that_ranks_before_its_source_is_refused():
    turns = [{"id": 0, "rank": 1}, {"id": 1, "reuses": 0}]
    with pytest.raises(ValueError, match="ranks after it"):
        tree_format.loads(json.dumps({"format": 1, "task": {}, "meta": {}, "turns": turns}))


KEYS = "env mix shaping growth chat vllm agent wrappers env_args data demonstrations sampling"
KEYS += " model teacher algo out columns learner context validation name template stop"
keys = st.lists(st.sampled_from(KEYS.split()), min_size=1, max_size=2).map(".".join)
values = st.sampled_from(
    ["1", "x", "[]", "[1]", "[{}]", "{}", "true", "<none>", "", "[['a']]", "{name=1}"]
)


@pytest.mark.parametrize(
    "read", [resolve.train_config, lambda _, given: resolve.eval_config({}, given)]
)
@given(st.lists(st.tuples(keys, values).map("=".join), max_size=2))
def test_any_setting_is_taken_or_refused(read, assignments):
    with contextlib.suppress(UsageError):
        config, *_ = read(None, {"env": "e", "model": "m"} | parse_assignments(assignments))
        assert config.model and config.env
