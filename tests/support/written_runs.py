"""Run folders written directly, with more kinds of episode than a quick run would play."""

import random
from pathlib import Path

import tomli_w

from forkgym.core import tree_format
from forkgym.core.messages import Message, ToolCall
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn

_WORDS = "river stone Lantern quiet harbour seven meadow copper winter orchard".split()
_ENDINGS = [
    {"terminated": True, "success": True, "reward": 1.0},
    {"terminated": True, "success": True, "reward": 1.0},
    {"terminated": True, "success": False, "reward": -0.5},
    {"terminated": True, "success": False, "reason": "crash", "details": {"crash": "KeyError: 3"}},
    {"truncated": True, "reason": "max_turns"},
    {"truncated": True, "reason": "context"},
    {"error": "The server is down.\nTraceback"},
    {"error": "Timed out, after 5 s"},
    {},
]


def write(folder, kind, trees, name="trees.jsonl"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    config = {"env": "Made-v0", "model": "none", "samples": 4, "validation": {"samples": 4}}
    config["record"] = {"format": 1, "kind": kind}
    Path(folder, "config.toml").write_text(tomli_w.dumps(config))
    Path(folder, name).write_text("".join(tree_format.dumps(tree) + "\n" for tree in trees))


def saying(task_id, text, step=1):
    """A tree of one turn with this reply."""
    tree = Tree(Task(id=task_id, n=task_id), meta={"step": step, "seed": 0})
    tree.add(Turn(message=Message("assistant", text), terminated=True))
    return tree


def varied(folder):
    """Write three steps with forks, tools, tags and every ending. Returns the training trees."""
    luck = random.Random(0)
    trees = [_tree(luck, number, step) for step in (1, 2, 3) for number in range(8)]
    write(folder, "train", trees)
    validated = [_tree(luck, number, step) for step in (0, 3) for number in (20, 21)]
    write(folder, "train", validated, "validation_trees.jsonl")
    return trees


def _tree(luck, number, step):
    task = Task(id=f"task-{number}", level=number % 2, question=f"Question {number}?")
    tree = Tree(task, meta={"step": step, "seed": number})
    prompt = (Message("system", "Be brief."), Message("user", task["question"]))

    def sentence():
        return luck.choice(" \n").join(luck.sample(_WORDS, 3))

    def grow(parent, rank, depth):
        turn = Turn(parent=parent, rank=rank, prompt=() if parent else prompt, sampled_tokens=5)
        turn.origin = "entropy" if parent and rank else "continue"
        if depth == 0:
            turn.message = Message("assistant", sentence(), reasoning=sentence())
            vars(turn).update(luck.choice(_ENDINGS))
        else:
            tool = luck.choice(["search", "open"])
            turn.message = Message("assistant", tool_calls=(ToolCall(tool, {"x": sentence()}),))
            turn.observation = (
                Message("tool", sentence(), name=tool, is_error=luck.random() < 0.2),
            )
        tree.add(turn)
        for child in range(luck.choice([1, 1, 2]) if depth else 0):
            grow(turn, child, depth - 1)

    for rank in range(4):
        grow(None, rank, luck.randrange(4))
    return tree
