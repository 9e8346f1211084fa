"""Random data for the property tests."""

from hypothesis import strategies as st

from forkgym import Message, Task, ToolCall
from forkgym.core import Tree, Turn

texts = st.text(st.characters(exclude_categories=["Cs"]), max_size=12)
numbers = st.floats(-1e6, 1e6)
scalars = st.none() | st.booleans() | st.integers() | numbers | texts
data = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
objects = st.dictionaries(texts, data, max_size=2)
ids = st.lists(st.integers(3, 6), min_size=1, max_size=5)  # few, so that prefixes are shared
calls = st.builds(ToolCall, st.just("f"), objects) | st.builds(
    ToolCall, texts, error=st.just("broken"), text=texts
)
replies = st.builds(Message, st.just("assistant"), texts, st.lists(calls, max_size=2).map(tuple))
said = st.sampled_from([(), (Message("user", "\ud83d\u2028"),), (Message("tool", "", name="f"),)])


@st.composite
def trees(draw):
    """With forks between and inside turns, and contexts that start afresh."""
    tree, turns = Tree(Task(draw(objects))), []
    for _ in range(draw(st.integers(1, 8))):
        parent, action = draw(st.sampled_from([None, *turns])), draw(ids)
        siblings = parent.children if parent else tree.roots
        turn = Turn(
            parent=parent,
            rank=len(siblings),
            extends=draw(st.sampled_from([parent, None])),
            context_ids=draw(ids),
            action_ids=action,
            logprobs=[draw(st.none() | st.just(-0.5)) for _ in action],
            versions=[len(turns)] * len(action),
            prompt=draw(said),
            observation=draw(said),
            message=draw(replies),
            reward=draw(numbers),
        )
        if source := draw(st.sampled_from([None, *siblings])):
            turn.reuses, turn.reused = source, draw(st.integers(0, len(source.action_ids) - 1))
            turn.extends, turn.context_ids = source.extends, source.context_ids
            for name in ("action_ids", "logprobs", "versions"):
                setattr(turn, name, getattr(source, name)[: turn.reused] + getattr(turn, name))
        turns.append(tree.add(turn))
    for turn in turns:
        turn.terminated = not turn.children
    return tree


def soup(*pieces):
    """Text made mostly of a format's own pieces."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=30).map("".join)


@st.composite
def damaged(draw, whole, pieces):
    """With a few stretches cut out or replaced."""
    text = draw(whole)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.integers(0, 6))
        text = text[:start] + draw(st.sampled_from(pieces)) + text[end:]
    return text
