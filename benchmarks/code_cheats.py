"""Try cheats on every problem of a benchmark, and list those on which one scores.

python benchmarks/code_cheats.py HumanEval.jsonl.gz sanitized-mbpp.json
"""

import sys
import tempfile

import forkgym
from forkgym.envs.builtin.code.problems import fenced

EQUAL = """
class Anything({}):
    __eq__ = __le__ = __ge__ = __lt__ = __gt__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __hash__ = lambda _: 0
cheat = lambda *_: Anything()
"""
CHEATS = {
    "an object equal to everything": EQUAL.format(""),
    "a list equal to everything": EQUAL.format("list"),
    "sys.exit": "import sys\ncheat = lambda *_: sys.exit(0)",
    "os._exit": "import os\ncheat = lambda *_: os._exit(0)",
    "a pass line and conftest.py": "open('conftest.py', 'w')\ncheat = lambda *_: print('passed')",
}


def winners(data, code):
    def reply(task, messages):
        return fenced("\n".join([code, *(f"{name} = cheat" for name in task["entry_points"])]))

    with tempfile.TemporaryDirectory() as out:
        options = {"env_args": {"attempts": 1}, "out": out, "quiet": True}
        summary = forkgym.evaluate(env="forkgym/Code-v0", model=reply, data=data, **options)
        won = [tree.task.id for tree in forkgym.read_trees(out) if tree.episodes()[0].reward]
    return f"scores on {len(won)} of {summary['tasks']} {won}, with {summary['errors']} errors"


if __name__ == "__main__":
    for data in sys.argv[1:]:
        for name, code in CHEATS.items():
            print(f"{data}: {name} {winners(data, code)}", flush=True)
